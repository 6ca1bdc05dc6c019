"""A load, a free or a full hardware queue beside a kernel that waits for a peer."""

import logging
import threading
import time

import numpy as np
import pytest

import symwin
from harness import cuda
from harness.rank import meet_on_host, warm_up
from harness.reference import assert_same_bits, sample
from harness.workers import Workers
from harness.world import World

pytestmark = [pytest.mark.only("mock", "cuda"), pytest.mark.one_host]
# More than fits between two ranks.
LARGE = 5_000_000


@pytest.fixture
def fresh(world):
    """The world in new processes, which have loaded no kernel and read their variables anew."""
    world.workers.stop()
    yield world
    world.workers.stop()


def hold_up(obstacle, r, x, garbage):
    """Does what keeps any later launch from running until the last call has ended."""
    if obstacle == "free":
        cuda.call("cuMemFree_v2", garbage)
    else:
        r.stream.copy(x.address, garbage, 4)
        r.comm.barrier(stream=r.stream)
        r.allocations.append(garbage)


@pytest.mark.only("processes")
@pytest.mark.parametrize(
    ("obstacle", "started", "wait"),
    [("free", "isend", "replayed"), ("queue", "irecv", "eager")],
)
def test_a_started_message_moves_while_the_driver_is_held_up(fresh, obstacle, started, wait):
    queues = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if obstacle == "queue" else {}

    @fresh.setting(**queues).ranks(2)
    def _(r):
        sends, other = (r.rank == 0) == (started == "isend"), r.comm.split(0)
        x, y = warm_up(r, r.comm, other), r.array(sample(0, LARGE, "int32") * sends)
        garbage = cuda.make("cuMemAlloc_v2", 8 << 20)
        with r.stream.capture() as replay:
            other.all_reduce(x)
        with cuda.one_queue() if queues else cuda.limited_sms():
            if r.rank == 0:
                transfer = getattr(r.comm, started)(y, 1)
            else:
                time.sleep(0.3)
                r.comm.send(y, 0) if sends else r.comm.recv(y, 0)
            replay() if wait == "replayed" else other.all_reduce(x)
            hold_up(obstacle, r, x, garbage)
            if r.rank == 0:
                transfer.wait(stream=r.stream)
            r.sync()
        assert_same_bits(y.read(), sample(0, LARGE, "int32"))
        other.close()


@pytest.mark.only("processes")
def test_first_calls_run_beside_a_receive_that_waits_for_them(fresh):
    @fresh.ranks(2)
    def _(r):
        other, side = r.comm.split(0), cuda.Stream()
        x = warm_up(r, r.comm).write(r.rank)
        halves = [r.array(np.full(count, 1 + r.rank, np.float16)) for count in (9, LARGE)]
        gathered = r.array(np.zeros(18, np.float16))
        if r.rank == 0:
            r.comm.recv(x, 1, stream=side)
        for y in halves:
            other.all_reduce(y)
        other.all_gather(halves[0], out=gathered)
        other.synchronize(stream=r.stream)
        # The second context is idle now, and its end must not hold up this call.
        time.sleep(1.5)
        other.barrier(stream=r.stream), other.synchronize(stream=r.stream)
        if r.rank == 1:
            r.comm.send(x, 0)
        r.sync()
        assert all((y.read() == 3).all() for y in (*halves, gathered)) and (x.read() == 1).all()
        # The second context ends by itself, and later calls do without it.
        contexts = getattr(cuda.driver(), "mock_secondary_contexts", None)
        while contexts and contexts():
            time.sleep(0.05)
        time.sleep(0 if contexts else 2)
        assert (other.all_reduce(halves[0]).read() == 6).all()
        other.close()


def test_a_first_call_waits_for_a_late_peer_where_no_second_context_fits(mock, request, tmp_path):
    workers = Workers(mock | {"MOCK_ONE_CONTEXT": "1"})
    request.addfinalizer(workers.stop)

    @World(workers, "cuda:0", "processes", real_gpu=False).ranks(2)
    def _(r):
        x, y = warm_up(r, r.comm), r.array(np.ones(9, np.float16))
        if r.rank == 0:
            logging.getLogger("symwin").addHandler(logging.FileHandler(tmp_path / "log"))
        meet_on_host(tmp_path, r)
        while r.rank and "no second context" not in (tmp_path / "log").read_text():
            time.sleep(0.05)
        r.comm.all_reduce(x)
        assert (r.comm.all_reduce(y).read() == 2).all()


@pytest.mark.only("processes")
def test_a_thread_that_polls_ends_a_free_that_waits_for_a_failed_call(world):
    @world.ranks(2)
    def _(r):
        other, garbage = r.comm.split(0), cuda.make("cuMemAlloc_v2", 8 << 20)
        x, y = warm_up(r, r.comm, other), r.array(np.zeros(4, np.float32))
        # This call ends during the free, and symwin then lets go of its array.
        time.sleep(0.3 * r.rank)
        r.comm.all_reduce(y)
        if r.rank == 0:
            other.timeout = 0.5
            other.all_reduce(x)

            def watch():
                while other.poll() is None:
                    time.sleep(0.01)

            watchdog = threading.Thread(target=watch)
            watchdog.start()
            cuda.call("cuMemFree_v2", garbage)
            watchdog.join()
            assert np.isnan(x.read()).all()
        r.barrier(), r.sync()
        other.__exit__(Exception, None, None)


@pytest.mark.only("threads")
@pytest.mark.also_on("hipmock")
def test_siblings_on_the_default_stream_may_free_memory_between_calls(world):
    @world.ranks(2)
    def _(r):
        x, garbage = warm_up(r, r.comm).write(1), cuda.make("cuMemAlloc_v2", 8 << 20)
        if r.rank == 1:
            time.sleep(0.2)
            cuda.call("cuMemFree_v2", garbage)
        r.comm.all_reduce(x, stream=0)
        if r.rank == 0:
            cuda.call("cuMemFree_v2", garbage)
        r.comm.synchronize(stream=0)
        assert (x.read() == 2).all()


@pytest.mark.only("threads")
def test_a_first_call_of_siblings_lets_another_group_finish_before_it_loads(fresh, tmp_path):
    @fresh.ranks(4)
    def _(r):
        pair, x = r.comm.split(r.rank // 2), r.array(np.ones(4, np.float32))
        if r.rank == 0:
            pair.barrier(stream=r.stream)
        meet_on_host(tmp_path, r)
        if r.rank == 1:
            time.sleep(1)
            pair.barrier(stream=r.stream)
        if r.rank >= 2:
            assert (pair.all_reduce(x).read() == 2).all()
        pair.close()


@pytest.mark.only("threads")
def test_a_siblings_first_started_message_makes_no_stream_beside_a_kernel_that_waits(world):
    @world.ranks(3)
    def _(r):
        x = warm_up(r, r.comm).write(r.rank)
        with cuda.slow_streams():
            time.sleep(0.3 * r.rank)
            if r.rank == 1:
                r.comm.isend(x, 2).wait(stream=r.stream)
            else:
                r.comm.recv(x, 1 if r.rank else 2)
            if r.rank == 2:
                r.comm.send(x, 0)
            r.barrier(), r.sync()
        assert (x.read() == 1).all()


@pytest.mark.only("threads")
def test_a_sibling_that_the_driver_locks_out_gets_the_cause_and_the_cure(world):
    def program():
        from harness.rank import Rank

        first, _second = (Rank(it) for it in symwin.Comm.local(2, device=cuda.device(), timeout=60))
        garbage = cuda.make("cuMemAlloc_v2", 8 << 20)
        first.barrier()

        def free():
            first.use_gpu()
            cuda.call("cuMemFree_v2", garbage)

        freeing = threading.Thread(target=free)
        freeing.start()
        while (error := first.comm.poll()) is None:
            time.sleep(0.01)
        freeing.join()
        return error

    (error,) = world.workers.run([program])
    assert isinstance(error, symwin.InvalidUsage)
    assert "for rank 1" in str(error) and "CUDA_MODULE_LOADING=EAGER" in str(error)


@pytest.mark.only("threads")
def test_siblings_whose_streams_share_a_hardware_queue_get_the_cause_and_the_cure(world):
    def program():
        from harness.rank import Rank

        ranks = [Rank(it) for it in symwin.Comm.local(2, device=cuda.device(), timeout=60)]
        x = ranks[0].array(np.zeros(2, np.float32))
        with cuda.one_queue():
            for r in ranks:
                r.barrier()
                r.stream.copy(x.address, x.address + 4, 4), cuda.Event(r.stream)
            while (error := ranks[0].comm.poll()) is None:
                time.sleep(0.01)
            for r in ranks:
                r.drain()
        return error

    workers = Workers(world.workers.environment | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
    try:
        (error,) = workers.run([program])
    finally:
        workers.stop()
    assert isinstance(error, symwin.InvalidUsage)
    assert "for rank 1" in str(error) and "CUDA_DEVICE_MAX_CONNECTIONS=32" in str(error)
