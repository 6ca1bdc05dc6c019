"""Put, get and signals from the host."""

import time
from contextlib import nullcontext

import numpy as np
import pytest

import symwin
from harness.rank import die_among, meet_on_host


def pattern(count, seed, dtype=np.uint8):
    return np.random.default_rng(seed).integers(0, 250, count).astype(dtype)


@pytest.mark.also_on("hipmock", "hosts")
@pytest.mark.quick
def test_a_signal_brings_its_put_and_earlier_ones(world):
    rounds = 40 if world.real_gpu or world.device == "cpu" else 6

    @world.ranks(3)
    def _(r):
        window, signals = r.comm.window(3000, "int32"), r.comm.signals(2)
        inbox, following, previous = r.part(window.local), (r.rank + 1) % 3, (r.rank - 1) % 3
        x = r.array(np.zeros(3000, np.int32))
        for turn in range(rounds):
            x.write(pattern(3000, 3 * turn + r.rank))
            window.put(following, x[:1001])
            window.put(following, x[1001:], offset=1001, signal=signals[0], amount=2)
            signals[0].wait(2, stream=r.stream)
            assert (inbox.read() == pattern(3000, 3 * turn + previous)).all()
            signals[-1].add(previous, stream=r.stream)
            signals[1].wait_until(turn + 1, stream=r.stream)
        assert [each.read(stream=r.stream) for each in signals] == [2 * rounds, rounds]


@pytest.mark.also_on("hosts")
def test_any_length_and_alignment_writes_only_its_range(world):
    longest = 5_000_003 if world.real_gpu or world.device == "cpu" else 5003

    @world.ranks(2)
    def _(r):
        window, ready = r.comm.window(longest + 64, "uint8"), r.comm.signals(1)[0]
        for count, offset, shift in [
            (0, 9, 0),
            (1, 0, 1),
            (8, 8, 8),
            (77, 16, 0),
            (999, 4, 12),
            (4096, 3, 1),
            (longest, 32, 0),
        ]:
            inbox = r.part(window.local).write(0xEE)
            x, _ = r.guarded(pattern(count, r.rank), shift=shift)
            out, untouched = r.guarded(np.zeros(count, np.uint8), shift=shift)
            r.barrier()
            window.put(1 - r.rank, x, offset=offset, signal=ready)
            ready.wait(stream=r.stream)
            expected = np.full(longest + 64, 0xEE, np.uint8)
            expected[offset : offset + count] = pattern(count, 1 - r.rank)
            assert (inbox.read() == expected).all()
            assert (window.get(1 - r.rank, out, offset=offset).read() == x.read()).all()
            assert untouched()
            r.barrier()


@pytest.mark.also_on("hipmock", "hosts")
def test_strided_buffers_go_in_logical_order(world):
    @world.ranks(2)
    def _(r):
        window, values = (
            r.comm.window(40, "float16"),
            pattern(70, r.rank, np.float16).reshape(7, 10),
        )
        window.put(1 - r.rank, r.array(values).like(lambda x: x.T[::-2]), offset=3)
        r.barrier()
        out = r.array(np.zeros((35, 2), np.float16))
        window.get(1 - r.rank, out[:, 1], offset=3)
        assert (out.read()[:, 1] == values.T[::-2].ravel()).all() and not out.read()[:, 0].any()


@pytest.mark.also_on("hosts")
def test_a_dropped_window_stays_in_reach_while_its_owner_closes(world):
    @world.ranks(2)
    def _(r):
        window, signals = r.comm.window(8, "int32"), r.comm.signals(1)
        if r.rank == 0:
            window.put(0, r.array(np.arange(8, dtype=np.int32)))
            del window, signals
        r.barrier(), r.comm.window(1, "int32")
        if r.rank == 1:
            time.sleep(0.1)
            window.put(0, r.array(np.full(2, 9, np.int32)), offset=6, signal=signals[0])
            out = window.get(0, r.array(np.zeros(8, np.int32)))
            assert out.read().tolist() == [0, 1, 2, 3, 4, 5, 9, 9]


@pytest.mark.also_on("hosts")
def test_a_window_goes_back_once_every_rank_has_dropped_it(world):
    @world.ranks(3)
    def _(r):
        window = r.comm.window(8 << 20, "uint8")
        for rank in range(3):
            assert window is None or r.comm.memory_stats()["windows"] >= 8 << 20
            window = None if rank == r.rank else window
            r.barrier()
        if r.stream:
            r.comm.signals(1)
        assert r.comm.memory_stats()["windows"] == 0


def test_signals_count_as_memory_while_they_live(world):
    @world.ranks(2)
    def _(r):
        held = lambda: r.comm.memory_stats()["signals"]  # noqa: E731
        assert held() == 0
        signals = r.comm.signals(100_000)
        of_signals = held()
        device_comm = r.comm.device_comm(barriers=4)
        assert held() > of_signals >= 800_000
        del signals, device_comm
        r.barrier()
        r.comm.window(1, "uint8")
        assert held() == 0


@pytest.mark.also_on("hosts")
@pytest.mark.parametrize("is_late", [False, True], ids=["in time", "too late"])
def test_a_put_to_a_rank_that_leaves_arrives_or_fails(world, tmp_path, is_late):
    @world.ranks(2)
    def _(r):
        window, ready = r.comm.window(8, "int32"), r.comm.signals(1)[0]
        x = r.array(np.ones(8, np.int32))
        if r.rank == 0:
            ready.wait(stream=r.stream)
            r.sync()
            r.comm.__exit__(Exception, None, None)
            return meet_on_host(tmp_path, r)
        window.put(0, x, signal=ready, stream=r.stream)
        meet_on_host(tmp_path, r)
        is_lost = is_late and 0 not in r.comm.mapped_ranks
        with pytest.raises(symwin.PeerLost, match="rank 0 dropped") if is_lost else nullcontext():
            window.put(0, x, stream=r.stream) if is_late else ready.add(0, stream=r.stream)
            r.sync()
        r.comm.__exit__(Exception, None, None)


def test_wait_consumes_and_wait_until_does_not(world):
    @world.ranks(1, timeout=20)
    def _(r):
        ready = r.comm.signals(1)[0]
        options = {"stream": r.stream}
        ready.wait(0, **options), ready.wait_until(0, **options), ready.wait_until(-3, **options)
        ready.add(0, 2**64 - 2, **options), ready.add(0, 5, **options)
        ready.wait_until(2**64 + 3, **options), ready.wait(2, **options), ready.wait(**options)
        assert ready.read(**options) == 3
        ready.reset(**options), ready.add(0, **options), ready.wait(**options)
        assert ready.read(**options) == 1
        r.comm.timeout = 0.2
        with pytest.raises(symwin.Timeout, match="rank 0 wants the count 3, and has seen 1"):
            ready.wait(2, **options)
            r.sync()


@pytest.mark.only("cuda", "mock")
@pytest.mark.also_on("hosts")
def test_a_put_and_a_wait_replay_and_hold_up_only_the_stream(world, tmp_path):
    @world.ranks(2)
    def _(r):
        window, (ready, free) = r.comm.window(8, "int64"), r.comm.signals(2)
        x, out = r.array(np.zeros(8, np.int64)), r.array(np.zeros(8, np.int64))
        with r.stream.capture() as replay:
            window.put(1 - r.rank, x, signal=ready)
            ready.wait(stream=r.stream)
            window.get(r.rank, out)
            free.add(1 - r.rank, stream=r.stream)
            free.wait(stream=r.stream)
            with pytest.raises(symwin.InvalidArgument, match="cannot be captured"):
                ready.read(stream=r.stream)
        for turn in range(1, 6):
            x.write(10 * turn + r.rank)
            replay()
            assert (out.read() == 10 * turn + 1 - r.rank).all()
        if r.rank == 0:
            ready.wait(stream=r.stream)
        meet_on_host(tmp_path, r)
        if r.rank == 1:
            ready.add(0, stream=r.stream)
        r.sync()


@pytest.mark.only("cuda", "mock")
def test_after_a_fault_a_get_is_poisoned_and_a_put_sends_nothing(world):
    @world.ranks(1)
    def _(r):
        window, (never, ready) = r.comm.window(9, "float32"), r.comm.signals(2)
        x, out = r.array(np.ones(9, np.float32)), r.array(np.zeros(9, np.float32))
        never.wait(stream=r.stream)
        window.put(0, x, signal=ready)
        window.get(0, out)
        r.comm.timeout = 0.1
        with pytest.raises(symwin.Timeout):
            r.sync()
        assert np.isnan(out.read()).all() and not r.part(window.local).read().any()


@pytest.mark.also_on("hosts")
def test_a_wait_outlasts_a_rank_that_leaves_but_not_the_last(world):
    @world.ranks(3)
    def _(r):
        ready = r.comm.signals(1)[0]
        time.sleep(0.3 * (r.rank == 2))
        if r.rank == 2:
            ready.add(0, stream=r.stream)
            r.sync()
            time.sleep(0.2)
        if r.rank > 0:
            return r.comm.__exit__(Exception, None, None)
        ready.wait(stream=r.stream)
        r.sync()
        with pytest.raises(symwin.PeerLost) as caught:
            ready.wait(stream=r.stream)
            r.sync()
        assert caught.value.ranks == [1, 2]


@pytest.mark.only("processes")
@pytest.mark.kills
def test_a_wait_learns_of_a_death(world, tmp_path):
    @world.ranks(3)
    def outcomes(r):
        ready = r.comm.signals(1)[0]
        die_among(tmp_path, r, [1])
        with pytest.raises(symwin.PeerLost, match="the process of rank 1 ended") as caught:
            ready.wait(stream=r.stream)
            r.sync()
        return caught.value.ranks

    assert outcomes == [[1], -9, [1]]


def test_bad_arguments_are_refused_and_touch_nothing(world):
    apart = world.hosts

    @world.ranks(2)
    def _(r):
        other = r.comm.split(0)
        foreign, window, signals = other.signals(1), r.comm.window(8, "int32"), r.comm.signals(2)
        x = r.array(np.ones(4, np.int32))
        assert r.comm.mapped_ranks == ([r.rank] if apart else [0, 1])
        for message, call in {
            "4 elements at offset 5 are not within the window, which has 8": lambda: window.put(
                0, x, offset=5
            ),
            "at offset 9223372036854775807": lambda: window.get(0, x, offset=2**63 - 1),
            "offset is -1": lambda: window.put(0, x, offset=-1),
            "no rank 2 among 2": lambda: window.put(2, x),
            "of float32, and the window of int32": lambda: window.put(
                0, x.like(lambda x: x.view("f4"))
            ),
            "overlaps": lambda: window.put(r.rank, r.part(window.local)[:4], offset=2),
            "signal belongs to another communicator": lambda: window.put(0, x, signal=foreign[0]),
            "no signal to add it to": lambda: window.put(0, x, amount=2),
            "the peer is 2, and there are 2": lambda: signals[0].add(2),
            "-1 is not a count": lambda: signals[0].add(0, -1),
            "the most is 9223372036854775807": lambda: signals[0].wait(2**63),
            "the most is 16777216": lambda: r.comm.signals(2**24 + 1),
            "at most 65535": lambda: r.comm.device_comm(barriers=65536),
            "must be a context": lambda: r.comm.device_comm(contexts=0),
        }.items():
            with pytest.raises(symwin.InvalidArgument, match=message):
                call()
        with pytest.raises(IndexError, match="no signal 2 among 2"):
            signals[2]
        r.barrier()
        assert not r.part(window.local).read().any() and signals[0].read(stream=r.stream) == 0
        other.close()
        r.comm.close()
        for call in (
            lambda: window.put(0, x),
            lambda: window.get(0, x),
            signals[0].wait,
            signals[0].read,
        ):
            with pytest.raises(symwin.Closed):
                call()


@pytest.mark.parametrize("what", ["signals", "device_comm"])
def test_ranks_must_ask_for_the_same(world, what):
    @world.ranks(3)
    def _(r):
        count = 5 if r.rank == 1 else 4
        with pytest.raises(symwin.Mismatch, match=r"rank 1: \S*=5") as caught:
            r.comm.signals(count) if what == "signals" else r.comm.device_comm(barriers=count)
        assert caught.value.ranks == [1]
