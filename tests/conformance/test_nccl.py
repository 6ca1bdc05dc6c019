"""GPUs that NCCL joins: on several hosts, or on a switch."""

import contextlib
import ctypes
import os
import signal
import threading
import time

import numpy as np
import pytest

import symwin
from harness import cuda
from harness.collectives import COLLECTIVES, check
from harness.faults import is_poisoned
from harness.rank import await_fault, die_among, meet_on_host, warm_up
from harness.reference import assert_same_bits, reduce, sample

pytestmark = pytest.mark.only("mock", "cuda")
across_hosts = pytest.mark.only("hosts")


def numbers(count, first=0):
    return np.arange(first, first + count, dtype=np.int32)


@across_hosts
@pytest.mark.parametrize("layout", [[0, 0, 1, 1], [0, 1, 1]], ids=["even", "uneven"])
def test_every_collective_has_the_bits_of_one_host(world, layout):
    @world.ranks(len(layout), layout=layout, timeout=120.0)
    def _(r):
        memory = [r.memory(1 << 20) for _ in range(2)]
        for name in COLLECTIVES:
            check(r, memory, name, 0)
            check(r, memory, name, 5, root=1, in_place=name not in ("uneven", "ring"))
            check(r, memory, name, 4999, root=r.size - 1, steps=(1 + r.rank % 2, 2 - r.rank % 2))


@across_hosts
def test_equal_hosts_send_at_most_twice_what_a_hierarchical_all_reduce_does(world):
    @world.ranks(4, timeout=120.0)
    def _(r):
        count, scales = 50_000, np.array([0.3, -2.5, 1.7, 3], "bfloat16")
        for dtype, options in [("float32", {}), ("bfloat16", {"scale": scales[r.rank :][:1]})]:
            data = [sample(rank, count, dtype) for rank in range(4)]
            x, before = r.array(data[r.rank]), r.comm.network_stats()["sent_bytes"]
            r.comm.all_reduce(x, **{key: r.array(value) for key, value in options.items()})
            assert_same_bits(x.read(), reduce(data, scales=scales if options else None))
            # It reduces half of the buffer with one partner: a quarter there, and a quarter back.
            hierarchical = data[0].nbytes / 2
            assert 1 <= (r.comm.network_stats()["sent_bytes"] - before) / hierarchical <= 2


@across_hosts
@pytest.mark.parametrize("layout", [[0, 0, 1, 1], [0, 1, 1]], ids=["even", "uneven"])
def test_large_calls_have_the_same_bits(world, layout):
    # A round has up to 16 MiB, so a third takes over the scratch of the first.
    count = (33 << 18) + 5

    @world.ranks(len(layout), layout=layout, timeout=120.0)
    def _(r):
        memory = [r.memory(4 * count + 1024) for _ in range(2)]
        check(r, memory, "all_reduce", count, in_place=True)
        check(r, memory, "reduce", count // 2, root=1)
        check(r, memory, "reduce_scatter", count // 2 // r.size)
        for name in ["all_to_all", "gather", "scatter"]:
            check(r, memory, name, 100_001, root=1)
        before = r.comm.network_stats()["sent_bytes"]
        check(r, memory, "all_gather", 70_001, steps=(1, 1 + r.rank % 2))
        check(r, memory, "broadcast", 300_001, root=1, steps=(1 + r.rank % 2,) * 2)
        # NCCL's own algorithms are not counted.
        assert r.comm.network_stats()["sent_bytes"] - before < 1000


@across_hosts
def test_a_round_is_prepared_while_the_network_carries_the_one_before(world):
    is_real = world.real_gpu

    def with_stalled_network(call):
        if is_real:
            return call()
        stall = ctypes.CDLL(os.environ["SYMWIN_NCCL_LIBRARY"]).mock_stall_messages
        packed = cuda.make("mock_runs", b"nccl_pack")
        stall(True)
        call()
        while cuda.make("mock_runs", b"nccl_pack") < packed + 2:
            time.sleep(0.01)
        stall(False)

    @world.ranks(2, timeout=120.0)
    def _(r):
        x = r.array(numbers(17 << 18, r.rank))
        r.comm.all_reduce(x[:9000], op="max")
        r.sync()
        with r.stream.capture() as replay:
            r.comm.all_reduce(x, op="max")
        for call in (lambda: r.comm.all_reduce(x, op="max"), replay):
            x.write(numbers(17 << 18, r.rank))
            with_stalled_network(call)
            assert_same_bits(x.read(), numbers(17 << 18, 1))
        with pytest.raises(symwin.Mismatch):
            r.comm.all_reduce(x[r.rank :], op="max")
            r.sync()
        assert is_poisoned(x[1:])


@across_hosts
def test_nccl_reduces_if_any_order_is_allowed(world):
    @world.ranks(3, reproducible=False)
    def _(r):
        before = r.comm.network_stats()["sent_bytes"]
        memory = [r.memory(1 << 20) for _ in range(2)]
        for name in ["all_reduce", "reduce", "reduce_scatter", "all_gather", "broadcast"]:
            check(r, memory, name, 4999, "int32", root=1, steps=(1 + r.rank % 2,) * 2)
        x, untouched = r.guarded(np.full(999, r.rank, np.float32), shift=r.rank)
        assert (r.comm.all_reduce(x, op="avg").read() == 1).all() and untouched()
        assert r.comm.network_stats()["sent_bytes"] - before < 1000
        with pytest.raises(symwin.Mismatch) as caught:
            r.comm.all_reduce(x[: 500 + 499 * (r.rank == 1)])
            r.sync()
        assert caught.value.ranks == [1] and is_poisoned(x[:500]) and untouched()


@across_hosts
def test_a_graph_gives_nccl_no_window_that_a_peer_could_overrun(world):
    @world.ranks(2, reproducible=False)
    def _(r):
        x, untouched = r.guarded(numbers(9000, r.rank), "window")
        r.comm.all_reduce(x)
        with r.stream.capture() as replay:
            r.comm.all_reduce(x)
        with r.stream.capture() as differ:
            r.comm.all_reduce(x[: 9000 - 8000 * r.rank])
        replay()
        assert_same_bits(x.read(), 4 * numbers(9000) + 2)
        differ()
        with pytest.raises(symwin.Mismatch):
            r.sync()
        assert is_poisoned(x[:1000]) and untouched()
        assert r.rank == 0 or (x.read() == 4 * numbers(9000) + 2)[1000:].all()


@across_hosts
def test_graphs_replay_and_a_mismatch_poisons_all_that_is_queued(world):
    @world.ranks(3)
    def _(r):
        x, out = r.array(np.ones(9000, np.float32)), r.array(np.ones(9000, np.float32))

        def work(count=9000):
            r.comm.all_reduce(x[:count])
            with r.comm.batch():
                r.comm.send(x, (r.rank + 1) % 3)
                r.comm.recv(out, (r.rank - 1) % 3)

        work()
        with r.stream.capture() as replay:
            work()
        with r.stream.capture() as differ:
            work(9000 - 8000 * (r.rank == 2))
        for turn in range(3):
            x.write(turn)
            replay() if turn != r.rank else work()
            assert (out.read() == 3 * turn).all()
        differ()
        with pytest.raises(symwin.Mismatch, match=r"call #5: .*count=9000.*count=1000") as caught:
            r.sync()
        assert caught.value.ranks == [2] and is_poisoned(x[:1000]) and is_poisoned(out)
        with r.comm.shrink() as comm:
            assert (comm.lost, comm.last_completed) == ([], 4)
            assert (comm.all_reduce(x.write(1)).read() == 3).all()


@across_hosts
def test_replays_after_a_fault_all_end(world):
    # After an abort the real NCCL has room for 2,048 operations. A message has two.
    messages, replays = (128, 10) if world.real_gpu else (1, 20)

    @world.ranks(2)
    def _(r):
        x, out = r.array(numbers(2000)), r.array(numbers(messages))

        def work():
            r.comm.all_reduce(x)
            with r.comm.batch():
                for i in range(messages):
                    r.comm.send(x[i : i + 1], 1 - r.rank)
                    r.comm.recv(out[i : i + 1], 1 - r.rank)

        work()
        with r.stream.capture() as replay:
            work()
        replay()
        assert_same_bits(out.read(), 4 * numbers(messages))
        with pytest.raises(symwin.Mismatch):
            r.comm.all_reduce(x[: 9 + r.rank])
            r.sync()
        for _ in range(replays):
            replay()
        r.stream.drain()
        assert is_poisoned(x) and is_poisoned(out)
        with r.comm.shrink() as comm:
            assert (comm.all_reduce(x.write(1)).read() == 2).all()


@across_hosts
@pytest.mark.parametrize("count", [10, 400_000])
def test_a_message_that_would_hang_or_break_nccl_is_a_mismatch(world, count):
    @world.ranks(2)
    def _(r):
        x, untouched = r.guarded(numbers(count if r.rank else 80))
        words = f"rank 0 sent 80 elements of int32 and rank 1 expected {count}"
        with pytest.raises(symwin.Mismatch, match=words):
            r.comm.recv(x, 0) if r.rank else r.comm.send(x, 1)
            r.barrier()
            r.sync()
        assert untouched() and (r.rank == 0 or is_poisoned(x))


@across_hosts
def test_a_late_rank_on_another_host_is_named(world, tmp_path):
    @world.ranks(2)
    def _(r):
        x = r.comm.all_reduce(r.array(np.ones(9000, np.float32)))
        r.sync()
        meet_on_host(tmp_path, r)
        if r.rank == 0:
            r.comm.all_reduce(x)
            r.comm.timeout = 0.3
            with pytest.raises(symwin.Timeout, match="all_reduce #2 timed out") as caught:
                r.sync()
            assert caught.value.ranks == [1] and is_poisoned(x)
        await_fault(r)
        with pytest.raises(symwin.Timeout):
            r.barrier()
            r.sync()


@across_hosts
@pytest.mark.kills
def test_a_death_ends_the_kernels_of_nccl(world):
    @world.ranks(3, timeout=600.0)
    def outcomes(r):
        x = r.array(np.ones(9000, np.float32))
        with pytest.raises(symwin.PeerLost) as caught:
            for _ in range(2):
                r.comm.all_reduce(x)
                r.sync()
                if r.rank == 2:
                    os.kill(os.getpid(), signal.SIGKILL)
        with r.comm.shrink() as comm:
            return caught.value.ranks, comm.lost, comm.all_reduce(x.write(1)).read()[0]

    assert outcomes == [([2], [2], 2), ([2], [2], 2), -9]


@across_hosts
@pytest.mark.kills
def test_a_death_ends_a_started_message_that_nobody_waits_for(world, tmp_path):
    @world.ranks(2, timeout=600.0)
    def outcomes(r):
        x = r.array(numbers(8))
        r.comm.send(x, 0) if r.rank else r.comm.recv(x, 1)
        r.sync()
        started = r.rank or r.comm.irecv(x, 1)
        die_among(tmp_path, r, [1])
        while not is_poisoned(x):
            time.sleep(0.05)
        with pytest.raises(symwin.PeerLost) as caught:
            started.wait(stream=r.stream)
            r.sync()
        return caught.value.ranks

    assert outcomes == [[1], -9]


@across_hosts
@pytest.mark.only("mock")
def test_an_error_of_nccl_is_given_where_it_arose_and_named_elsewhere(world):
    @world.ranks(2)
    def _(r):
        if r.rank:
            os.environ["MOCK_NCCL_FAILS"] = "1"
        try:
            with pytest.raises(symwin.Native if r.rank else symwin.PeerLost) as caught:
                r.barrier()
                r.sync()
        finally:
            os.environ.pop("MOCK_NCCL_FAILS", None)
        assert "ncclSystemError" in str(caught.value)
        assert r.rank or caught.value.ranks == [1]


@across_hosts
def test_started_messages_wait_for_no_peer_on_the_host(world, tmp_path):
    @world.ranks(2)
    def _(r):
        x, out = r.array(numbers(200_000, r.rank)), r.array(numbers(400_000))
        while r.rank and not (tmp_path / "started").exists():
            time.sleep(0.01)
        handles = [r.comm.irecv(out[::2], 1 - r.rank), r.comm.isend(x, 1 - r.rank)]
        assert r.rank or not handles[0].test()
        (tmp_path / "started").touch()
        r.barrier()
        for handle in handles:
            handle.wait(stream=r.stream)
        assert_same_bits(out[::2].read(), numbers(200_000, 1 - r.rank))


@across_hosts
@pytest.mark.only("mock")
@pytest.mark.parametrize("eager", ["0", "1"])
def test_communicators_for_messages_are_made_by_their_two_ranks_when_needed(world, eager, tmp_path):
    @world.setting(SYMWIN_EAGER_CONNECT=eager).ranks(3, layout=[0, 1, 2])
    def made(r):
        nccl, x = ctypes.CDLL(os.environ["SYMWIN_NCCL_LIBRARY"]), r.array(numbers(9, r.rank))
        before, aborted = nccl.mock_made(), nccl.mock_aborted()
        with r.comm.split(0) as group:
            group.barrier(stream=r.stream)
            found = [nccl.mock_made() - before]
            for source, target in (0, 2), (0, 2), (2, 0):
                if r.rank != 1:
                    group.send(x, target) if r.rank == source else group.recv(x, source)
                    assert_same_bits(x.read(), numbers(9))
                found.append(nccl.mock_made() - before)
            # Rank 1 has made no call meanwhile.
            meet_on_host(tmp_path, r)
        assert nccl.mock_aborted() - aborted >= found[-1]
        return found

    pair, bystander = [1, 2, 2, 3], [1, 1, 1, 1]
    assert made == ([[3, 3, 3, 3]] * 3 if eager == "1" else [pair, bystander, pair])


@across_hosts
@pytest.mark.parametrize("first", ["eager", "captured", "shared"])
def test_a_batch_with_every_peer_runs_from_its_first_use_on(world, first):
    # Rank 0 has more links on a lane than run at once. No message fits between two ranks.
    size, count = 6 if first == "eager" else 3, 3_000_000 if world.large else 70_000
    world = world.setting(SYMWIN_EAGER_CONNECT=str(int(first == "shared")))

    @world.ranks(size, layout=range(size), timeout=120.0)
    def _(r):
        peers = [peer for peer in range(size) if peer != r.rank]
        x, inboxes = r.array(numbers(count)), {peer: r.array(numbers(count)) for peer in peers}

        def trade():
            with r.comm.batch():
                for peer in np.random.default_rng(r.rank).permutation(peers).tolist():
                    r.comm.recv(inboxes[peer], peer), r.comm.send(x, peer)

        def check(call, turn):
            x.write(numbers(count, r.rank + turn))
            call()
            for peer, inbox in inboxes.items():
                assert_same_bits(inbox.read(), numbers(count, peer + turn))

        if first != "captured":
            check(trade, 10)
        with r.stream.capture() as replay:
            trade()
        check(replay, 20)
        with cuda.one_queue() if first == "eager" else contextlib.nullcontext():
            check(trade, 30)


@across_hosts
@pytest.mark.only("cuda")
@pytest.mark.parametrize("cure", ["warm-up", "variable"])
def test_a_capture_in_global_mode_takes_messages_whose_ranks_have_connected(world, cure):
    @world.setting(SYMWIN_EAGER_CONNECT=str(int(cure == "variable"))).ranks(2)
    def _(r):
        x, inbox = warm_up(r, *[r.comm] * (cure == "warm-up")), r.array(np.zeros(4, np.float32))
        x.write(1 + r.rank)
        with r.stream.capture(is_global=True) as replay, r.comm.batch():
            r.comm.send(x, 1 - r.rank), r.comm.recv(inbox, 1 - r.rank)
        replay()
        assert (inbox.read() == 2 - r.rank).all()


@across_hosts
@pytest.mark.parametrize("form", ["batch", "graph"])
def test_a_first_message_names_the_peer_that_never_comes_to_connect(world, form, tmp_path):
    @world.ranks(3, layout=[0, 1, 2])
    def _(r):
        x, y = r.array(numbers(8, r.rank)), r.array(numbers(8))
        r.comm.send(x, 0) if r.rank == 2 else r.rank or r.comm.recv(y, 2)
        r.sync()
        meet_on_host(tmp_path, r)
        if r.rank == 0:
            r.comm.timeout = 0.5
            capture = r.stream.capture() if form == "graph" else contextlib.nullcontext()
            with pytest.raises(symwin.Timeout, match="send/recv timed out") as caught:
                with capture:
                    r.comm.recv(y, 1)
                r.sync()
            assert caught.value.ranks == [1]
        await_fault(r)
        r.comm.__exit__(Exception, None, None)


@pytest.mark.only("mock")
@pytest.mark.only("threads")
@pytest.mark.needs_p2p
def test_on_a_switch_nccl_takes_the_large_sums_of_ranks_with_a_gpu_each(world):
    def sums(r):
        # The tree gives (1 + 2^24) - 2^24, which is 0, and the mock's NCCL 1 + (2^24 - 2^24).
        x = r.array(np.full(1 << 20, [1, 2**24, -(2**24)][r.rank], np.float32))
        found = [r.comm.all_reduce(x[:9], out=r.array(np.zeros(9, np.float32))).read()[0]]
        found.append(r.comm.all_reduce(x).read()[-1])
        with pytest.raises(symwin.Mismatch) as caught:
            r.comm.all_reduce(x[: 9 if r.rank == 1 else None])
            r.sync()
        assert caught.value.ranks == [1] and is_poisoned(x[:9])
        return found

    has_switch = world.vendor == "cuda"
    assert world.run(3, sums, device="cuda", reproducible=False) == [[0, has_switch]] * 3
    assert world.run(3, sums, reproducible=False) == [[0, 0]] * 3


@across_hosts
def test_first_calls_run_beside_a_receive_from_another_host_that_waits_for_them(world):
    # New processes have loaded no kernel.
    world.workers.stop()

    @world.ranks(3, timeout=120.0)
    def _(r):
        x = r.array(numbers(8, r.rank))
        r.comm.send(x, 0) if r.rank == 2 else r.rank or r.comm.recv(x, 2)
        r.sync()
        arrays = [r.array(np.full(count, r.rank, np.int32)) for count in (9, 17 << 18)]
        started = r.rank or r.comm.irecv(x.write(0), 2)
        for array in arrays:
            r.comm.all_reduce(array, op="max")
        assert all((array.read() == 2).all() for array in arrays)
        r.comm.send(x, 0) if r.rank == 2 else r.rank or started.wait(stream=r.stream)
        assert_same_bits(x.read(), numbers(8, r.rank or 2))


@across_hosts
def test_a_small_send_needs_no_receive_once_its_ranks_have_connected(world, tmp_path):
    @world.ranks(2)
    def _(r):
        x, out = warm_up(r, r.comm).write(r.rank), r.array(np.zeros(4, np.float32))
        r.comm.send(x, 1 - r.rank)
        r.sync()
        meet_on_host(tmp_path, r)
        assert (r.comm.recv(out, 1 - r.rank).read() == 1 - r.rank).all()


@across_hosts
@pytest.mark.parametrize("eager", ["0", "1"])
def test_a_first_message_connects_before_a_free_can_hold_it_up(world, eager, tmp_path):
    @world.setting(SYMWIN_EAGER_CONNECT=eager).ranks(2, timeout=120.0)
    def _(r):
        x, y = r.array(numbers(200_000, r.rank)), r.comm.all_reduce(r.array(numbers(9)))
        r.sync()
        garbage = cuda.make("cuMemAlloc_v2", 8 << 20)
        meet_on_host(tmp_path, r)
        time.sleep(0.3 * r.rank)
        since, started = time.monotonic(), r.comm.recv(x, 0) if r.rank else r.comm.isend(x, 1)
        r.comm.all_reduce(y)
        # On a busy machine the peer may be so late that the collective has stopped waiting.
        if time.monotonic() - since >= 2:
            r.sync()
        cuda.call("cuMemFree_v2", garbage)
        r.rank or started.wait(stream=r.stream)
        assert_same_bits(x.read(), numbers(200_000))
        assert_same_bits(y.read(), 4 * numbers(9))


@across_hosts
@pytest.mark.parametrize("peer", ["is late", "waits for it"])
def test_a_free_beside_a_pending_receive_is_an_error_only_if_it_cannot_end(world, peer, tmp_path):
    @world.ranks(2)
    def _(r):
        x, garbage = warm_up(r, r.comm).write(r.rank), cuda.make("cuMemAlloc_v2", 8 << 20)
        if r.rank == 0:
            started = r.comm.irecv(x, 1)
        # That sees the receive onto the GPU.
        r.barrier(), r.stream.drain()
        if peer == "is late":
            time.sleep(6 * r.rank)
            r.comm.send(x, 0) if r.rank else cuda.call("cuMemFree_v2", garbage)
            r.rank or started.wait(stream=r.stream)
            assert (x.read() == 1).all()
            return
        cure = "rank 0 has a message .* CUDA_MODULE_LOADING=EAGER .* form a cycle"
        with pytest.raises(symwin.InvalidUsage, match=cure):
            if r.rank == 0:
                # The failed receive holds the GPU, and so the free, until the program is told.
                threading.Thread(target=await_fault, args=[r]).start()
                cuda.call("cuMemFree_v2", garbage)
            r.barrier(), r.sync()
        meet_on_host(tmp_path, r)
