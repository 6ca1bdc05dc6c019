"""Send and receive, their handles, and batches."""

import itertools
import time

import numpy as np
import pytest

import symwin
from harness.rank import Rank, await_fault, meet_on_host
from harness.reference import assert_same_bits, bits

# Too large for any buffer between two ranks, so a send must wait for its receive.
LARGE = 5_000_000


def numbers(count, first=0):
    return np.arange(first, first + count, dtype=np.int32)


def test_messages_of_any_size_arrive_in_order(world):
    @world.ranks(2)
    def _(r):
        counts = [0, 1, 3, 10, 11, 1000, 30_001, 1, 700_000, 2, LARGE, *[5] * 30]
        buffers = [r.array(numbers(n, i) * (1 - r.rank)) for i, n in enumerate(counts)]
        for x in buffers:
            r.comm.recv(x, 0) if r.rank else r.comm.send(x, 1)
        for i, (x, count) in enumerate(zip(buffers, counts, strict=True)):
            assert_same_bits(x.read(), numbers(count, i))


def test_an_exchange_cannot_deadlock_in_any_order(world):
    @world.ranks(3)
    def _(r):
        x, inboxes = (
            r.array(numbers(LARGE // 4, r.rank)),
            [r.array(numbers(LARGE // 4)) for _ in range(3)],
        )
        total = r.array(numbers(4))
        calls = [(r.comm.send, x, peer) for peer in range(3)]
        calls += [(r.comm.recv, inboxes[peer], peer) for peer in range(3)]
        calls += [(lambda x, _: r.comm.all_reduce(x), total, None)]
        for turn in range(3):
            for inbox in inboxes:
                inbox.write(0)
            with r.comm.batch():
                for i in np.random.default_rng((turn, r.rank)).permutation(len(calls)):
                    with r.comm.batch():
                        calls[i][0](*calls[i][1:])
            for peer, inbox in enumerate(inboxes):
                assert_same_bits(inbox.read(), numbers(LARGE // 4, peer))
        assert_same_bits(total.read(), 27 * numbers(4))


@pytest.mark.also_on("hipmock")
@pytest.mark.quick
def test_many_messages_in_one_batch_keep_their_order(world):
    @world.ranks(2)
    def _(r):
        counts = [3, 200_000, 1, 9000] * 16
        sent = [r.array(numbers(n, i + r.rank)) for i, n in enumerate(counts)]
        received = [r.array(numbers(n)) for n in counts]
        with r.comm.batch():
            for x, out in zip(sent, received, strict=True):
                r.comm.recv(out, 1 - r.rank)
                r.comm.send(x, 1 - r.rank)
        for i, out in enumerate(received):
            assert_same_bits(out.read(), numbers(counts[i], i + 1 - r.rank))


@pytest.mark.parametrize("form", ["batch", "graph", "started"])
@pytest.mark.also_on("hosts")
@pytest.mark.also_on("hipmock", form="batch")
def test_hundreds_of_messages_complete_in_any_order_of_the_peers(world, form, tmp_path):
    """Rank 0 has them all under way. Its peers take theirs one by one, the last peer first."""
    if form == "graph" and world.device == "cpu":
        pytest.skip("graphs are for GPUs")
    # NCCL takes its peers in turn, so there no peer may wait for another to finish.
    in_turn = world.hosts and world.device != "cpu"
    counts = [3, 1, 0, 700] * 37 + [200_000, 5]
    ends = np.cumsum([0, *counts])

    @world.ranks(3, layout=[0, 1, 2])
    def _(r):
        def parts(whole):
            return [whole[start:end] for start, end in itertools.pairwise(ends)]

        own, inbox = r.array(numbers(ends[-1], r.rank)), r.array(numbers(ends[-1], 9))
        with r.comm.batch():
            for peer in {0, 1, 2} - {r.rank}:
                r.comm.send(own[:1], peer)
                r.comm.recv(inbox[peer : peer + 1], peer)
        r.sync()
        calls = [("send", x, peer) for peer in (1, 2) for x in parts(own)]
        calls += [("recv", x, 2) for x in parts(inbox)]

        def batch():
            with r.comm.batch():
                for name, x, peer in calls:
                    getattr(r.comm, name)(x, peer)

        if r.rank == 0 and form == "started":
            for transfer in [getattr(r.comm, f"i{name}")(x, peer) for name, x, peer in calls]:
                transfer.wait()
        elif r.rank == 0 and form == "graph":
            with r.stream.capture() as replay:
                batch()
            replay()
        elif r.rank == 0:
            batch()
        else:
            if r.rank == 1 and not in_turn:
                meet_on_host(tmp_path, r, count=2)
            for x in parts(own) if r.rank == 2 else []:
                r.comm.send(x, 0)
            for x in parts(inbox):
                r.comm.recv(x, 0)
        r.sync()
        if r.rank == 2 and not in_turn:
            meet_on_host(tmp_path, r, count=2)
        assert_same_bits(inbox.read(), numbers(ends[-1], 0 if r.rank else 2))


@pytest.mark.also_on("hosts")
def test_the_last_of_hundreds_of_messages_is_compared_too(world):
    @world.ranks(2)
    def _(r):
        x = r.array(numbers(202))
        with pytest.raises(symwin.Mismatch, match=r"sent 1 elements .* expected 2"):
            with r.comm.batch():
                for i in range(200):
                    r.comm.recv(x[i : i + 1 + (i == 199)], 0) if r.rank else r.comm.send(x[:1], 1)
            r.barrier()
            r.sync()


@pytest.mark.only("cpu")
def test_a_long_batch_is_checked_for_overlaps_and_completes(world):
    @world.ranks(2)
    def _(r):
        x, out = np.arange(5000, dtype=np.int32) + r.rank, np.zeros(5000, np.int32)

        def trade(extra=None):
            with r.comm.batch():
                for i in range(len(x)):
                    r.comm.send(x[i : i + 1], 1 - r.rank)
                    r.comm.recv(out[i : i + 1], 1 - r.rank)
                if extra is not None:
                    r.comm.all_reduce(extra)

        with pytest.raises(symwin.InvalidArgument, match=r"call 10000 .* call 154 uses"):
            trade(x[77:78])
        trade()
        assert (out == x + 1 - 2 * r.rank).all()


@pytest.mark.only("cpu")
@pytest.mark.one_host
def test_a_batch_of_forty_thousand_tiny_sums_completes(world):
    @world.ranks(2)
    def _(r):
        x = numbers(40_000, r.rank)
        with r.comm.batch():
            for i in range(len(x)):
                r.comm.all_reduce(x[i : i + 1])
        assert_same_bits(x, 2 * numbers(len(x)) + 1)


@pytest.mark.only("cpu")
def test_a_batch_misses_a_rank_that_leaves_while_another_is_late(world, tmp_path):
    @world.ranks(3, layout=[0, 1, 2], timeout=600.0)
    def _(r):
        if r.rank == 2:
            r.comm.__exit__(Exception, None, None)
        if r.rank == 0:
            with pytest.raises(symwin.PeerLost) as caught, r.comm.batch():
                for peer in 1, 2:
                    r.comm.recv(np.zeros(1), peer)
            assert caught.value.ranks == [2]
        meet_on_host(tmp_path, r)
        r.comm.__exit__(Exception, None, None)


@pytest.mark.only("mock", "cuda")
@pytest.mark.one_host
def test_a_deputy_never_reads_a_slots_earlier_chunk_again(world):
    """A receive that has waited is left to one block, which reads each slot many times."""
    count = 2 * LARGE if world.real_gpu else LARGE

    @world.ranks(2)
    def _(r):
        for turn in range(3):
            x = r.array(numbers(count, turn) * r.rank)
            r.barrier(), r.sync()
            time.sleep(0.1 * r.rank)
            r.comm.send(x, 0) if r.rank else r.comm.recv(x, 1)
            assert_same_bits(x.read(), numbers(count, turn))


def test_handles(world, tmp_path):
    @world.ranks(2)
    def _(r):
        x, out = r.array(numbers(LARGE, r.rank)), r.array(numbers(LARGE))
        if r.rank:
            meet_on_host(tmp_path, r)
        sending, receiving = r.comm.isend(x, 1 - r.rank), r.comm.irecv(out, 1 - r.rank)
        assert r.rank or not receiving.test()
        meet_on_host(tmp_path, r)
        r.barrier()
        while not sending.test():
            time.sleep(0.001)
        assert sending.wait(stream=r.stream) is x and not sending.was_pending
        assert receiving.wait(stream=r.stream) is out
        assert_same_bits(out.read(), numbers(LARGE, 1 - r.rank))
        r.comm.isend(x[:9], r.rank)  # a dropped handle's message still goes
        assert_same_bits(r.comm.recv(out[:9], r.rank).read(), numbers(9, r.rank))


def test_started_messages_hold_up_neither_each_other_nor_later_calls(world):
    @world.ranks(2)
    def _(r):
        counts, peer = [LARGE, 3, 40_000], 1 - r.rank
        sent = [r.array(numbers(n, r.rank)) for n in counts]
        inboxes, total = [r.array(numbers(n, 7)) for n in counts], r.array(numbers(4))
        handles = [r.comm.irecv(x, peer) for x in inboxes]
        # This may load a kernel, and the read waits for the stream.
        assert_same_bits(r.comm.all_reduce(total).read(), 2 * numbers(4))
        r.comm.window(1, "uint8")
        handles += [r.comm.isend(x, peer) for x in sent]
        for handle in handles[:: 1 - 2 * r.rank]:
            handle.wait(stream=r.stream)
        for x, count in zip(inboxes, counts, strict=True):
            assert_same_bits(x.read(), numbers(count, peer))


@pytest.mark.parametrize("started", ["isend", "irecv"])
def test_a_started_message_moves_while_its_rank_waits_in_a_collective(world, started):
    if world.real_gpu and world.hosts:
        world.workers.stop()  # In new processes, NCCL has launched no message yet.

    @world.ranks(2)
    def _(r):
        sends = (r.rank == 0) == (started == "isend")
        x = r.array(numbers(LARGE) * sends)
        if r.rank:
            time.sleep(0.05)
            r.comm.send(x, 0) if sends else r.comm.recv(x, 0)
        else:
            handle = getattr(r.comm, started)(x, 1)
        r.barrier()
        if not r.rank:
            handle.wait(stream=r.stream)
        assert_same_bits(x.read(), numbers(LARGE))


@pytest.mark.also_on("hipmock")
def test_started_and_blocking_messages_keep_one_order(world):
    @world.ranks(2)
    def _(r):
        random, peer, handles = np.random.default_rng(r.rank), 1 - r.rank, []
        counts = [0, 900_000, 5, 20_000] * 10
        buffers = [r.array(numbers(n, i) * peer) for i, n in enumerate(counts)]
        for x in buffers:
            if random.integers(4):
                handles.append((r.comm.irecv if r.rank else r.comm.isend)(x, peer))
            else:
                (r.comm.recv if r.rank else r.comm.send)(x, peer)
            if handles and random.integers(2):
                handles.pop(random.integers(len(handles))).wait(stream=r.stream)
        r.sync()
        assert all(handle.test() for handle in handles)
        for i, (x, count) in enumerate(zip(buffers, counts, strict=True)):
            assert_same_bits(x.read(), numbers(count, i))


@pytest.mark.parametrize("fault", [symwin.Mismatch, symwin.PeerLost], ids=["mismatch", "loss"])
def test_a_rank_that_only_tests_a_handle_learns_of_a_fault(world, fault, tmp_path):
    @world.ranks(2)
    def _(r):
        x = r.array(numbers(4 + r.rank))
        if r.rank == 0:
            meet_on_host(tmp_path, r)
            if fault is symwin.Mismatch:
                r.comm.send(x, 1)
                with pytest.raises(fault):
                    r.barrier()
                    r.sync()
            r.comm.__exit__(Exception, None, None)
            return
        handle = r.comm.irecv(x, 0)
        meet_on_host(tmp_path, r)
        with pytest.raises(fault, match="rank 0"):
            while not handle.test():
                time.sleep(0.001)


@pytest.mark.parametrize(
    "wrong", [numbers(10), numbers(400_000), np.zeros(80, np.float32)], ids=len
)
def test_a_receive_that_differs_from_its_send(world, wrong):
    @world.ranks(2)
    def _(r):
        x, untouched = r.guarded(wrong if r.rank else numbers(80))
        with pytest.raises(symwin.Mismatch) as caught:
            r.comm.recv(x, 0) if r.rank else r.comm.send(x, 1)
            r.barrier()
            r.sync()
        expected = f"rank 1 expected {wrong.size} elements of {wrong.dtype}"
        assert "rank 0 sent 80 elements of int32" in str(caught.value)
        assert expected in str(caught.value) and caught.value.ranks == [0, 1]
        assert untouched()
        assert not (r.rank and r.stream) or (~bits(x.read()) == 0).all()


def test_a_receive_names_the_rank_that_never_sent(world):
    @world.ranks(3)
    def _(r):
        x = r.array(numbers(4))
        if r.rank == 0:
            r.comm.timeout = 0.3
        with pytest.raises(symwin.Timeout, match="send/recv timed out") as caught:
            r.barrier() if r.rank else r.comm.recv(x, 2)
            r.sync()
        assert caught.value.ranks == [2]


def test_a_batch_that_raises_or_only_estimates_makes_no_call(world):
    @world.ranks(2)
    def _(r):
        x, seconds = r.array(numbers(LARGE)), []
        for count in [1, LARGE - 1][: 2 - r.rank]:
            with r.comm.estimate() as estimate:
                r.comm.all_reduce(x[:count])
                r.comm.send(x[-1:], 1)
            seconds.append(estimate.seconds)
        assert r.rank or 0 < 5 * seconds[0] < seconds[1] < 0.1
        with pytest.raises(symwin.InvalidArgument, match="can hold only"), r.comm.batch():
            r.comm.all_reduce(x)
            r.sync()
        assert r.comm.calls == 0
        assert_same_bits(x.read(), numbers(LARGE))


def test_a_batch_spans_communicators_in_any_order(world):
    @world.ranks(2)
    def _(r):
        with r.comm.split(0) as other:
            pairs = [(r.comm, r.array(numbers(300_000))), (other, r.array(numbers(7)))]
            with r.comm.batch():
                for comm, x in pairs[:: 1 - 2 * r.rank]:
                    comm.all_reduce(x)
            for _, x in pairs:
                assert_same_bits(x.read(), 2 * numbers(x.view.size))


@pytest.mark.only("threads")
def test_one_thread_drives_all_ranks_on_one_stream(world):
    def drive(device):
        job = symwin.unique_id()
        creations = [
            symwin.Comm.begin(job, rank, 3, device=device, timeout=30.0) for rank in range(3)
        ]
        ranks = [Rank(creation.wait()) for creation in creations]
        buffers = [
            [r.array(numbers(n, r.rank).astype("u4")) for n in (5, 5, LARGE, LARGE)] for r in ranks
        ]
        stream = ranks[0].stream
        with ranks[0].comm.batch():
            for r, (a, b, x, out) in zip(ranks, buffers, strict=True):
                r.comm.all_reduce(a, op="min", stream=stream)
                r.comm.all_reduce(b, op="max", stream=stream)
                r.comm.send(x, (r.rank + 1) % 3, stream=stream)
                r.comm.recv(out, (r.rank - 1) % 3, stream=stream)
        return [int(x.read()[-1]) for x in itertools.chain(*buffers)]

    expected = [[4, 6, LARGE - 1 + r, LARGE - 1 + (r - 1) % 3] for r in range(3)]
    assert world.workers.run([lambda device=world.device: drive(device)]) == [
        list(itertools.chain(*expected))
    ]


@pytest.mark.only("mock", "cuda")
@pytest.mark.also_on("hipmock")
@pytest.mark.quick
def test_a_captured_batch_replays(world):
    @world.ranks(3)
    def _(r):
        x, out = r.array(numbers(50_000)), r.array(numbers(50_000))

        def shift():
            with r.comm.batch():
                r.comm.send(x, (r.rank + 1) % 3)
                r.comm.recv(out, (r.rank - 1) % 3)

        shift()
        with r.stream.capture() as replay:
            if r.rank:
                shift()
            else:
                for handle in [r.comm.irecv(out, 2), r.comm.isend(x, 1)]:
                    handle.wait(stream=r.stream)
                    assert handle.was_pending
        for turn in range(6):
            x.write(10 * turn + r.rank)
            replay() if (turn + r.rank) % 3 else shift()
            assert (out.read() == 10 * turn + (r.rank - 1) % 3).all()


@pytest.mark.parametrize("count", [8, 1 << 20])
@pytest.mark.quick
def test_a_buffer_is_not_shared_with_a_started_message_until_that_is_over(world, count):
    @world.ranks(2)
    def _(r):
        x, y, peer = r.array(numbers(count, r.rank)), r.array(numbers(count)), 1 - r.rank
        window, comm = r.comm.window(count, "int32"), r.comm
        sent = comm.isend(x, peer)
        for write in [
            comm.all_reduce,
            lambda x: comm.irecv(x[1:], peer),
            lambda x: window.get(0, x),
        ]:
            with pytest.raises(symwin.InvalidArgument, match=f"an isend to rank {peer}"):
                write(x)
        received = comm.irecv(y, peer)
        for use in [comm.isend, comm.irecv, comm.recv, comm.broadcast]:
            with pytest.raises(symwin.InvalidArgument, match=f"an irecv from rank {peer}"):
                use(y, peer)
        comm.all_reduce(x, out=r.array(numbers(count)))
        received.wait()
        while not sent.test():
            time.sleep(0.001)
        assert (comm.all_reduce(y, out=x).read() == 2 * numbers(count) + 1).all()
        handles = comm.isend(x, peer), comm.irecv(y, peer)
        r.sync()
        assert (comm.all_reduce(y, out=x).read() == 4 * numbers(count) + 2).all() and handles


def test_a_batch_refuses_what_would_give_wrong_data(world):
    @world.ranks(1)
    def _(r):
        x = r.array(numbers(8))
        with pytest.raises(symwin.InvalidArgument, match="can hold only"), r.comm.estimate():
            r.comm.isend(x, 0)
        for write in [lambda: r.comm.recv(x[4:], 0), lambda: r.comm.all_reduce(x)]:
            with pytest.raises(symwin.InvalidArgument, match=r"call 0 .* call 1"), r.comm.batch():
                write()
                r.comm.send(x[2:6], 0)


@pytest.mark.only("cpu")
def test_a_chain_of_receives_blames_its_end(world, tmp_path):
    @world.ranks(4)
    def _(r):
        r.comm.timeout = 30 if r.rank else 1.5
        meet_on_host(tmp_path, r)
        if r.rank == 3:
            await_fault(r)
        with pytest.raises(symwin.Timeout) as caught:
            r.comm.recv(r.array(numbers(1)), (r.rank + 1) % 4)
        assert caught.value.ranks == [3]


@pytest.mark.parametrize("count", [4, LARGE])
@pytest.mark.also_on("hosts", count=4)
def test_close_finishes_the_messages_that_were_started(world, count):
    @world.ranks(2)
    def _(r):
        x = r.array(numbers(count) * r.rank)
        r.comm.isend(x, 0) if r.rank else r.comm.irecv(x, 1)
        r.comm.close()
        assert (x.read() == numbers(count)).all()


@pytest.mark.only("cpu")
def test_a_fault_ends_the_stuck_calls_of_a_batchs_other_communicators(world, tmp_path):
    @world.ranks(2, timeout=20.0)
    def _(r):
        other, x = r.comm.split(0), r.array(numbers(2))
        meet_on_host(tmp_path, r)
        if r.rank:
            time.sleep(0.3)
            r.comm.abort()
        else:
            with pytest.raises(symwin.PeerLost), r.comm.batch():
                r.comm.all_reduce(x[:1])
                other.all_reduce(x[1:])
        assert "another call of its batch failed" in str(await_fault(Rank(other)))
        r.comm.__exit__(Exception, None, None)
