"""Streams, graphs and communicators that are at work at the same time."""

import contextlib
import itertools
import time

import numpy as np
import pytest

import symwin
from harness import cuda, other_job, programs
from harness.collectives import COLLECTIVES, check
from harness.rank import meet_on_host
from harness.reference import assert_same_bits, sample

pytestmark = pytest.mark.only("mock", "cuda")


@contextlib.contextmanager
def stalled(r, stream):
    """Keeps `stream` busy until shortly after the block."""
    with symwin.Comm.local(1, device=r.comm.device)[0] as other:
        never = other.signals(1)[0]
        never.wait(stream=stream)
        yield
        time.sleep(0.3)
        other.abort()
        stream.drain()
        other.__exit__(Exception, None, None)


def captured(r, x):
    with r.stream.capture() as replay:
        r.comm.all_reduce(x, stream=r.stream)
    return replay


@pytest.mark.only("processes")
@pytest.mark.parametrize("forms", ["eager replay", "replay eager", "replay replay"])
@pytest.mark.also_on("hosts", forms="eager replay")
def test_calls_and_replays_on_different_streams_run_in_the_order_made(world, forms):
    @world.ranks(2)
    def _(r):
        side = cuda.Stream()
        x, y = (r.comm.all_reduce(r.array(np.zeros(256, np.float32))) for _ in range(2))
        calls = [
            captured(r, z) if form == "replay" else lambda s, z=z: r.comm.all_reduce(z, stream=s)
            for z, form in zip((y, x), forms.split(), strict=True)
        ]
        x.write(r.rank + 1), y.write(100 * (r.rank + 1))
        # On rank 0 the first call is late, and on rank 1 the second.
        with stalled(r, r.stream if r.rank else side):
            calls[0](side), calls[1](r.stream)
        r.sync()
        assert (x.read() == 3).all() and (y.read() == 300).all()


@pytest.mark.parametrize("allocates", [False, True])
@pytest.mark.also_on("hipmock", allocates=False)
def test_a_replay_is_awaited_to_its_last_call(world, allocates):
    @world.ranks(2)
    def _(r):
        x, side = r.comm.all_reduce(r.array(np.ones(256, np.int32))), cuda.Stream()
        with r.stream.capture() as replay:
            if allocates:
                address = cuda.make("cuMemAllocAsync", 256, r.stream.ptr)
                cuda.call("cuMemFreeAsync", address, r.stream.ptr)
            for _ in range(5):
                r.comm.all_reduce(x)
                assert r.comm.poll() is None
        time.sleep(0.2 * r.rank)
        replay(side)
        r.sync()
        assert (x.read() == 64).all()


@pytest.mark.one_host
@pytest.mark.parametrize("count", [256, 400_000, 1 << 21])
def test_calls_that_run_at_once_are_a_fault(world, count, tmp_path):
    is_real = world.real_gpu

    @world.ranks(2, order_streams=False)
    def _(r):
        x, y = (r.comm.all_reduce(r.array(np.ones(count, np.float32))) for _ in range(2))
        r.sync()
        meet_on_host(tmp_path, r, "ready")
        try:
            if r.rank == 0:
                # Streams that are made one after the other get different hardware queues.
                first, second = cuda.Stream(), cuda.Stream()
                r.comm.all_reduce(x, stream=first)
                # Two kernels that begin at the very same moment can miss each other.
                time.sleep(0.5 * is_real)
                r.comm.all_reduce(y, stream=second)
                with pytest.raises(symwin.InvalidUsage, match="at the same time as another call"):
                    r.comm.synchronize(stream=second)
                first.drain()
        finally:
            meet_on_host(tmp_path, r, "done")
        r.comm.__exit__(Exception, None, None)


@pytest.mark.only("processes")
@pytest.mark.parametrize("count", [3, 1_500_000])
@pytest.mark.also_on("hosts", count=3)
def test_unordered_messages_pass_a_collective_that_waits(world, count):
    @world.ranks(2, order_messages=False)
    def _(r):
        x, y = r.array(np.full(count, r.rank, np.int32)), r.array(np.ones(256, np.int32))
        r.comm.all_reduce(y), r.sync()
        if r.rank == 0:
            r.comm.all_reduce(y, stream=cuda.Stream())
            r.comm.send(x, 1)
        else:
            r.comm.recv(x, 0)
            r.comm.all_reduce(y)
        r.sync()
        assert (x.read() == 0).all() and (y.read() == 4).all()


@pytest.mark.one_host
@pytest.mark.only("processes")
def test_a_collective_and_a_message_that_fail_side_by_side_name_the_peer(world, tmp_path):
    @world.ranks(2, order_messages=False)
    def _(r):
        x, y, side = r.array(np.ones(9, np.float32)), r.array(np.ones(9, np.float32)), cuda.Stream()
        r.comm.all_reduce(y), r.sync()
        if r.rank == 0:
            r.comm.timeout = 0.5
            r.comm.all_reduce(y, stream=side), r.comm.recv(x, 1)
            with pytest.raises(symwin.Timeout) as caught:
                r.sync()
            side.drain()
            assert caught.value.ranks == [1]
            assert np.isnan(x.read()).all() and np.isnan(y.read()).all()
        meet_on_host(tmp_path, r)
        r.comm.__exit__(Exception, None, None)


def count_for(world, size):
    """The elements of an all-reduce that takes all its SMs, with each way of giving them up."""
    packets, gated = 17 if world.real_gpu else 13, 24 if world.large else 21
    return 1 << {"packets": packets, "bulk": 19, "gated": gated}[size]


@pytest.mark.one_host
@pytest.mark.parametrize("size", ["packets", "bulk", "gated"])
@pytest.mark.parametrize("order", ["same", "reversed"])
@pytest.mark.also_on("processes", order="reversed")
def test_groups_do_not_lock_each_other_out_while_a_rank_is_late(world, size, order):
    count = count_for(world, size)

    @world.ranks(2)
    def _(r):
        # A new stream may wait for a sibling's kernel, so these come before the last meeting.
        groups = [(r.comm.split(0), stream) for stream in [cuda.Stream() for _ in range(4)]]
        buffers = [r.comm.all_reduce(r.array(np.ones(count, np.float32))) for _ in groups]
        r.sync()
        work = list(zip(groups, buffers, strict=True))
        with cuda.limited_sms():
            time.sleep(0.1 * r.rank)
            for (group, stream), x in work[:: -1 if r.rank and order == "reversed" else 1]:
                group.all_reduce(x, stream=stream)
            for group, stream in groups:
                group.synchronize(stream=stream)
            r.barrier()
            r.sync()
        assert all((x.read() == 4).all() for x in buffers)
        for group, _ in groups:
            group.close()


@pytest.mark.only("threads")
@pytest.mark.parametrize("size", ["packets", "bulk", "gated"])
def test_a_call_that_waits_leaves_the_gpu_to_others(world, size):
    count = count_for(world, size)

    def program():
        from harness.rank import Rank

        late, prompt = (symwin.Comm.local(2, device=cuda.device(), timeout=20) for _ in range(2))
        ranks = [Rank(comm) for comm in late + prompt]
        buffers = [r.array(np.ones(count, np.float32)) for r in ranks]
        for order in ([0, 1, 2, 3], [0, 2, 3]):
            with cuda.limited_sms():
                for i in order:
                    ranks[i].comm.all_reduce(buffers[i])
                ranks[2].sync(), ranks[3].sync()
        ranks[1].comm.all_reduce(buffers[1])
        return [float(x.read()[-1]) for x in buffers]

    assert world.workers.run([program]) == [[4, 4, 4, 4]]


@pytest.mark.one_host
@pytest.mark.parametrize("kind", ["plain", "window"])
@pytest.mark.parametrize("name", COLLECTIVES[:8])
@pytest.mark.also_on("hipmock", name="all_to_all")
def test_the_blocks_that_give_way_to_a_late_rank_leave_no_work_undone(world, name, kind):
    @world.ranks(3)
    def _(r):
        memory = [r.memory(4 << 20, kind) for _ in range(2)]
        for turn, (count, in_place) in enumerate(
            itertools.product([9000, 60_000, 240_000], [0, 1])
        ):
            time.sleep(0.05 * (r.rank == turn % 3))
            check(r, memory, name, count, in_place=in_place)


@pytest.mark.only("mock", "cuda")
@pytest.mark.only("threads")
@pytest.mark.parametrize("name", ["all_reduce", "all_gather", "uneven"])
def test_a_call_with_a_gate_ends_although_another_job_holds_most_sms(world, name, tmp_path):
    other_job.skip_without_ptx(world)

    @world.ranks(2)
    def _(r):
        memory, count = (
            [r.memory(20 << 20) for _ in range(2)],
            9000 if name == "uneven" else 1 << 21,
        )
        check(r, memory, name, count)
        with other_job.leaving(4, r, world.real_gpu, tmp_path):
            # The second would not pass its gate if the first had kept some of the budget.
            for _ in range(2):
                check(r, memory, name, count)


def exchange(comm, form, sends, receives, stream):
    """Sends each array of `sends` to its peer and receives `receives`, in one of three forms."""
    if form == "started":
        started = [comm.irecv(x, peer, stream=stream) for x, peer in receives]
        started += [comm.isend(x, peer, stream=stream) for x, peer in sends]
        for transfer in started:
            transfer.wait(stream=stream)
        return
    parts = 70 if form == "listed" else 1
    with comm.batch():
        for call, arrays in (comm.send, sends), (comm.recv, receives):
            for x, peer in arrays:
                edges = np.linspace(x.view.size // 2, x.view.size, parts + 1, dtype=int)
                for start, end in itertools.pairwise([0, *edges[1:]]):
                    call(x[start:end], peer, stream=stream)


MESSAGE_FORMS = ["batch", "started", "listed"]


@pytest.mark.one_host
@pytest.mark.only("processes")
@pytest.mark.parametrize("count", [10_000, 600_000])
@pytest.mark.parametrize("form", MESSAGE_FORMS)
def test_messages_of_groups_in_opposite_orders_do_not_lock_each_other_out(world, form, count):
    @world.ranks(2)
    def _(r):
        streams, peer = [cuda.Stream() for _ in range(4)], 1 - r.rank
        groups = [(r.comm.split(0), stream) for stream in streams]
        sent = [r.array(sample((i, r.rank), count, "int32")) for i in range(4)]
        received = [r.array(np.zeros(count, np.int32)) for _ in groups]
        for group, stream in groups:
            exchange(group, form, [(received[0], peer)], [(received[1], peer)], stream)
            group.synchronize(stream=stream)
        with cuda.limited_sms():
            for i in range(4)[:: -1 if r.rank else 1]:
                group, stream = groups[i]
                exchange(group, form, [(sent[i], peer)], [(received[i], peer)], stream)
                time.sleep(0.02)
            for group, stream in groups:
                group.synchronize(stream=stream)
            r.barrier(), r.sync()
        for i, (group, _) in enumerate(groups):
            assert_same_bits(received[i].read(), sample((i, peer), count, "int32"))
            group.close()


@pytest.mark.one_host
@pytest.mark.parametrize("count", [10_000, 300_000])
@pytest.mark.parametrize("form", MESSAGE_FORMS)
def test_messages_that_were_left_to_a_deputy_arrive_from_peers_in_any_order(world, form, count):
    @world.ranks(3)
    def _(r):
        def pair(turn, peer):
            x = r.array(sample((turn, r.rank, peer), count, "int32"))
            return (x, peer), (r.array(np.zeros(count, np.int32)), peer)

        peers = [0] if r.rank else [1, 2]
        turns = [list(zip(*(pair(turn, peer) for peer in peers), strict=True)) for turn in range(3)]
        for turn, (sends, receives) in enumerate(turns):
            time.sleep(0.05 * ((r.rank + turn) % 3))
            exchange(r.comm, form, sends, receives, r.stream)
            r.sync()
            for x, peer in receives:
                assert_same_bits(x.read(), sample((turn, peer, r.rank), count, "int32"))


@pytest.mark.one_host
@pytest.mark.parametrize("form", MESSAGE_FORMS)
def test_a_deputy_that_waits_in_vain_names_the_peer_and_poisons_all(world, form, tmp_path):
    @world.ranks(2)
    def _(r):
        x, y = (r.array(np.ones(300_000, np.float32)) for _ in range(2))
        exchange(r.comm, form, [(x, 1 - r.rank)], [(y, 1 - r.rank)], r.stream), r.sync()
        if r.rank == 0:
            r.comm.timeout = 0.5
            with pytest.raises(symwin.Timeout) as caught:
                exchange(r.comm, form, [], [(y, 1)], r.stream), r.sync()
            assert caught.value.ranks == [1] and np.isnan(y.read()).all()
        meet_on_host(tmp_path, r)
        r.comm.__exit__(Exception, None, None)


def generated(world, seed):
    counts = [3, 1000, 300_000, 4_000_000 if world.large else 1 << 21]
    dtypes = ["float32"] * 8 + ["float16", "int32"]
    return programs.generate(seed, 40 if world.real_gpu else 16, counts, dtypes)


@pytest.mark.one_host
@pytest.mark.only("processes")
@pytest.mark.parametrize("seed", range(3))
def test_a_generated_program_gives_the_bits_of_the_reference(world, seed):
    program = generated(world, seed)

    @world.ranks(programs.SIZE)
    def errors(r):
        with cuda.limited_sms(), cuda.one_queue() if seed == 2 else contextlib.nullcontext():
            return programs.run(r, program, seed)

    assert errors == [[]] * programs.SIZE


@pytest.mark.one_host
@pytest.mark.only("processes")
@pytest.mark.parametrize("seed", range(3, 5))
def test_a_generated_program_that_loses_a_rank_gives_errors_and_no_wrong_bits(world, seed):
    program, lost = generated(world, seed), seed % programs.SIZE

    @world.ranks(programs.SIZE)
    def errors(r):
        with cuda.limited_sms():
            return len(programs.run(r, program, seed, (lost, len(program) // 3)))

    assert all(count > 0 for rank, count in enumerate(errors) if rank != lost)
