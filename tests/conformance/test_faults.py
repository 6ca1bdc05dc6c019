"""Ranks that disagree, are late, leave or die: every one gets an error that names them."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import symwin
from harness.collectives import perform
from harness.faults import fault, is_poisoned
from harness.rank import await_fault, meet_on_host


def is_poisoned_on_a_gpu(r, x):
    """The CPU leaves the output of a call that never began."""
    return r.stream is None or is_poisoned(x)


def warm_up(r, dtype="float32"):
    """Compiles and loads the kernel, so that no timing includes that."""
    r.comm.all_reduce(r.array(np.ones(1, dtype)))
    r.sync()


@pytest.mark.parametrize("counts", [(256_000, 512_000), (0, 1), (10, 11), (100, 600_000)])
@pytest.mark.parametrize("kind", ["plain", "window"])
@pytest.mark.also_on("hipmock")
@pytest.mark.quick
def test_different_counts(world, counts, kind, tmp_path):
    @world.ranks(2)
    def _(r):
        warm_up(r)
        whole = r.array(np.ones(max(counts), np.float32), kind)
        x = whole[: counts[r.rank]]
        error = fault(r, symwin.Mismatch, lambda: r.comm.all_reduce(x))
        assert error.ranks == [0, 1]
        assert all(f"count={count}," in str(error) for count in counts)
        assert is_poisoned_on_a_gpu(r, x)
        assert (whole[counts[r.rank] :].read() == 1).all()


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float16", "bfloat16")])
def test_different_dtypes(world, dtypes):
    @world.ranks(3)
    def _(r):
        x = r.array(np.ones(1, dtypes[r.rank > 0]))
        error = fault(r, symwin.Mismatch, lambda: r.comm.all_reduce(x))
        assert error.ranks == [0]
        assert all(f"dtype={dtype}" in str(error) for dtype in dtypes)


@pytest.mark.parametrize("other", ["max", "barrier", "window", "close"])
def test_different_calls(world, other):
    @world.ranks(3)
    def _(r):
        x = r.array(np.ones(4, np.float32))
        calls = {
            "sum": lambda: r.comm.all_reduce(x),
            "max": lambda: r.comm.all_reduce(x, op="max"),
            "barrier": r.barrier,
            "window": lambda: r.comm.window(4, "float32"),
            "close": r.comm.close,
        }
        error = fault(r, symwin.Mismatch, calls[other if r.rank == 2 else "sum"])
        assert error.ranks == [2]
        assert other in str(error) and "op=sum" in str(error)


@pytest.mark.parametrize("odd", [((2, 4), "int32"), ((3, 2), "int32"), ((2, 3), "float32")])
@pytest.mark.also_on("hosts", odd=((2, 4), "int32"))
def test_different_windows(world, odd):
    @world.ranks(3)
    def _(r):
        arguments = odd if r.rank == 1 else ((2, 3), "int32")
        assert fault(r, symwin.Mismatch, lambda: r.comm.window(*arguments)).ranks == [1]


@pytest.mark.parametrize(("count", "kind"), [(5, "plain"), (500_000, "plain"), (500_000, "window")])
@pytest.mark.also_on("hipmock")
def test_a_late_rank_is_named_and_the_fault_stays(world, count, kind, tmp_path):
    @world.ranks(3)
    def _(r):
        warm_up(r)
        x = r.array(np.ones(count, np.float32), kind)
        r.barrier()
        r.sync()
        meet_on_host(tmp_path, r, "ready")
        r.comm.timeout = 1.0
        if r.rank != 1:
            error = fault(r, symwin.Timeout, lambda: r.comm.all_reduce(x))
            assert error.ranks == [1]
            assert "Rank 1 is still before all_reduce #" in str(error)
            assert "its last call was barrier #" in str(error)
            assert is_poisoned_on_a_gpu(r, x)
        meet_on_host(tmp_path, r)
        await_fault(r)
        assert fault(r, symwin.Timeout, r.barrier).ranks == [1]

    assert world.run(2, lambda r: warm_up(r) or True) == [True, True]


def test_ranks_that_trickle_in_do_not_put_off_the_timeout(world, tmp_path):
    # Across hosts, the wait for this host's ranks and that for the others are two.
    timeout = 0.6 if world.hosts else 1.0

    @world.ranks(4)
    def _(r):
        warm_up(r)
        meet_on_host(tmp_path, r)
        r.comm.timeout = 30.0 if r.rank else timeout
        time.sleep(0.7 * r.rank)
        assert 3 in fault(r, symwin.Timeout, r.barrier).ranks


@pytest.mark.only("cpu")
@pytest.mark.parametrize(
    "wait", ["in a send or receive with rank 1", "for a signal: it wants the count 1,"]
)
def test_a_timeout_says_what_else_a_missing_rank_waits_in(world, wait, tmp_path):
    @world.ranks(3)
    def _(r):
        (arrival,) = r.comm.signals(1)
        meet_on_host(tmp_path, r)
        r.comm.timeout = 1.0 if r.rank == 1 else 30.0
        x = r.array(np.zeros(1, np.int32))
        stray = arrival.wait if "signal" in wait else lambda: r.comm.recv(x, 1)
        error = fault(r, symwin.Timeout, r.barrier if r.rank else stray)
        assert error.ranks == [0] and f"Rank 0 waits {wait}" in str(error)


@pytest.mark.only("cpu")
@pytest.mark.only("processes")
@pytest.mark.parametrize(("late", "victim"), [(1, 2), (2, 1)])
@pytest.mark.kills
def test_a_death_is_told_while_another_rank_is_awaited(world, late, victim, tmp_path):
    @world.ranks(3, timeout=20.0)
    def outcomes(r):
        meet_on_host(tmp_path, r)
        if r.rank == victim:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
        if r.rank == late:
            await_fault(r, "barrier #1")
        return fault(r, symwin.PeerLost, r.barrier).ranks

    assert outcomes == [-9 if rank == victim else [victim] for rank in range(3)]


def test_the_timeout_can_be_raised_during_a_wait(world, tmp_path):
    @world.ranks(2)
    def _(r):
        meet_on_host(tmp_path, r)
        if r.rank == 0:
            r.comm.timeout = 1.0
            threading.Timer(0.1, setattr, (r.comm, "timeout", 20.0)).start()
        else:
            time.sleep(1.5)
        r.barrier()
        r.sync()
        assert r.comm.timeout == (30 if r.rank else 20)


def test_abort_ends_every_wait(world):
    @world.ranks(3)
    def _(r):
        if r.rank == 2:
            time.sleep(0.3)
            r.comm.abort()
        since = time.monotonic()
        error = fault(r, symwin.Aborted if r.rank == 2 else symwin.PeerLost, r.barrier)
        assert r.rank == 2 or error.ranks == [2]
        assert time.monotonic() - since < 10


@pytest.mark.also_on("hosts")
def test_a_rank_that_leaves_is_only_missed_when_needed(world, tmp_path):
    @world.ranks(3)
    def _(r):
        x = r.array(np.ones(3, np.float32))
        r.comm.all_reduce(x)
        if r.rank == 0:
            r.comm.__exit__(RuntimeError, None, None)
        assert x.read().tolist() == [3, 3, 3]
        meet_on_host(tmp_path, r)
        if r.rank > 0:
            time.sleep(0.1)
            error = fault(r, symwin.PeerLost, r.barrier)
            assert error.ranks == [0] and "dropped" in str(error)


@pytest.mark.only("processes")
@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("count", [8, 2_000_000])
@pytest.mark.kills
@pytest.mark.quick
def test_a_killed_rank_is_named_long_before_the_timeout(world, victim, count, tmp_path):
    @world.ranks(3, timeout=600.0)
    def outcomes(r):
        warm_up(r)
        x = r.array(np.zeros(count, np.float32))
        meet_on_host(tmp_path, r)
        if r.rank == victim:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGKILL)).start()

        def work():
            while True:
                r.comm.all_reduce(x)
                r.sync()

        return fault(r, symwin.PeerLost, work).ranks

    assert outcomes == [-9 if rank == victim else [victim] for rank in range(3)]


@pytest.mark.only("processes")
def test_a_forked_child_neither_uses_nor_harms_the_communicator(world):
    @world.ranks(2)
    def _(r):
        window = r.comm.window(4, "int32")
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(symwin.Closed, match="forked"):
                    r.barrier()
                del window
                r.comm.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        time.sleep(0.2 * r.rank)
        r.barrier()
        r.sync()


@pytest.mark.only("processes")
@pytest.mark.only("cpu", "mock")
@pytest.mark.kills
def test_a_child_that_outlives_its_parent_does_not_hide_the_death(world, tmp_path):
    @world.ranks(2, timeout=20.0)
    def outcomes(r):
        if r.rank == 1:
            if os.fork() == 0:
                while not (tmp_path / "done").exists():
                    time.sleep(0.05)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            error = fault(r, symwin.PeerLost, r.barrier)
            assert "the process of rank 1 ended" in str(error)
            return error.ranks
        finally:
            (tmp_path / "done").touch()

    assert outcomes == [[1], -9]


@pytest.mark.only("processes")
def test_ctrl_c_interrupts_a_wait(world, tmp_path):
    @world.ranks(2, timeout=600.0)
    def _(r):
        if r.rank == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            fault(r, KeyboardInterrupt, r.barrier)
        meet_on_host(tmp_path, r)
        await_fault(r)
        fault(r, symwin.PeerLost if r.rank else symwin.Aborted, r.barrier)


def test_a_refused_call_was_never_made(world):
    @world.ranks(2)
    def _(r):
        x = r.array(np.ones(8, np.float32))
        repeated = x.like(lambda view: np.lib.stride_tricks.as_strided(view, (8,), (0,)))
        refusals = {
            "partly overlaps": lambda: r.comm.all_reduce(x[:4], out=x[2:6]),
            "4 elements and the output 3": lambda: r.comm.all_reduce(x[:4], out=x[5:]),
            "the output of int32": lambda: r.comm.all_reduce(x, out=x.like(lambda v: v.view("i4"))),
            "no bor of float32": lambda: r.comm.all_reduce(x, op="bor"),
            'operator "xor"': lambda: r.comm.all_reduce(x, op="xor"),
            "share memory": lambda: r.comm.all_reduce(repeated),
            "list is not an array": lambda: r.comm.all_reduce([1.0]),
            "larger than any memory": lambda: r.comm.window((1 << 40, 1 << 40), "uint8"),
            "cannot be negative": lambda: r.comm.window(-1, "uint8"),
            "above zero": lambda: setattr(r.comm, "timeout", 0),
        }
        if r.stream:
            refusals["is on cpu"] = lambda: r.comm.all_reduce(np.ones(8, np.float32))
        for words, call in refusals.items() if r.rank == 0 else []:
            with pytest.raises(symwin.InvalidArgument, match=words):
                call()
        assert (r.comm.all_reduce(x).read() == 2).all()


@pytest.mark.parametrize("count", [4, 300_000])
@pytest.mark.parametrize("name", ["broadcast", "reduce", "gather", "scatter"])
def test_different_roots(world, name, count):
    @world.ranks(3)
    def _(r):
        part, whole = (r.array(np.ones(n, np.float32)) for n in (count, 3 * count))
        x, out = (whole, part) if name == "scatter" else (part, whole if name == "gather" else part)
        error = fault(r, symwin.Mismatch, lambda: perform(r, name, x, out, int(r.rank == 1), count))
        assert error.ranks == [1]
        assert "root=0" in str(error) and "root=1" in str(error)


@pytest.mark.parametrize("count", [3, 300_000])
def test_different_collectives_of_the_same_size(world, count):
    @world.ranks(3)
    def _(r):
        part, whole = (r.array(np.ones(n, np.float32)) for n in (count, 3 * count))
        call = (
            r.comm.all_gather if r.rank else lambda part, whole: r.comm.reduce_scatter(whole, part)
        )
        assert fault(r, symwin.Mismatch, lambda: call(part, whole)).ranks == [0]
        assert is_poisoned_on_a_gpu(r, whole if r.rank else part)


def test_uneven_counts_that_do_not_match_between_two_ranks(world):
    @world.ranks(3)
    def _(r):
        receives = [2, 2, 5 if r.rank == 1 else 2]
        x, out = r.array(np.ones(6, np.int32)), r.array(np.zeros(sum(receives), np.int32))
        queued = []

        def call():
            queued.append(r.comm.all_to_all(x, out, send_counts=[2] * 3, recv_counts=receives))

        error = fault(r, symwin.Mismatch, call)
        assert error.ranks == [1, 2]
        assert "rank 2 sent 2 elements of int32 and rank 1 expected 5" in str(error)
        # The other ranks may have had all their data before they heard of it, or have heard of it
        # before their call.
        assert is_poisoned_on_a_gpu(r, out) or (r.rank != 1 and (out.read() == len(queued)).all())
