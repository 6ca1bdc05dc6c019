"""A fault in the middle of a call leaves nothing that could be taken for a result."""

import contextlib
import ctypes
import mmap
import signal
import threading

import numpy as np
import pytest

import symwin
from harness.collectives import perform
from harness.experts import Round, small
from harness.faults import fault, is_poisoned
from harness.rank import meet_on_host

pytestmark = pytest.mark.only("processes")

PART = 1 << 20


@contextlib.contextmanager
def stalling(x, index, until):
    """In this process, whoever touches the page of `x[index]` stalls until `until` returns."""
    libc = ctypes.CDLL(None)
    libc.signal.restype = ctypes.c_void_p
    page = ctypes.c_void_p((x.address + index * x.dtype.itemsize) & -mmap.PAGESIZE)
    # This handler naps, and the access is then tried again.
    handler = libc.signal(signal.SIGSEGV, libc.usleep)
    assert libc.mprotect(page, mmap.PAGESIZE, 0) == 0

    def release():
        until()
        libc.mprotect(page, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE)

    (thread := threading.Thread(target=release)).start()
    try:
        yield
    finally:
        thread.join()
        libc.signal(signal.SIGSEGV, ctypes.c_void_p(handler))


@pytest.mark.only("cpu", "mock")
@pytest.mark.one_host
@pytest.mark.parametrize("name", ["all_to_all", "reduce_scatter"])
def test_a_slow_rank_does_not_read_on_in_a_buffer_that_its_owner_has_given_up(
    world, name, tmp_path
):
    @world.ranks(2)
    def _(r):
        x = r.array(np.ones(2 * PART, np.float32), "window")
        out = r.array(np.zeros(2 * PART if name == "all_to_all" else PART, np.float32))
        perform(r, name, x, out, 0, PART), r.sync()
        meet_on_host(tmp_path, r, "warm")
        if r.rank == 0:
            r.comm.timeout = 1.0
            fault(r, symwin.Timeout, lambda: perform(r, name, x, out, 0, PART))
            x.write(7)
            return meet_on_host(tmp_path, r)
        with stalling(out, PART - 20_000, lambda: meet_on_host(tmp_path, r)):
            fault(r, symwin.Timeout, lambda: perform(r, name, x, out, 0, PART))
        assert is_poisoned(out), np.unique(out.read())


@pytest.mark.only("cpu", "mock")
@pytest.mark.one_host
@pytest.mark.parametrize("layout", ["expert_major", "rank_major"])
def test_a_slow_combine_does_not_read_on_in_a_batch_that_has_failed_since(world, layout, tmp_path):
    @world.ranks(2)
    def _(r):
        moe = small(r, layout, hidden=2048, max_tokens=32, top_k=1, in_flight=1, dtype="float32")
        case = Round(moe.settings, 2, 0, ids=[np.zeros((32, 1), int)] * 2)
        case.play(r, moe, in_place=True)
        batch, out = case.dispatch(r, moe), r.array(case.x[r.rank])
        results = r.part(batch.results).write(case.results(r.rank))
        meet_on_host(tmp_path, r, "dispatched")
        if r.rank == 0:
            moe.combine(batch, results, out=out), r.sync()
            r.comm.timeout = 1.0
            fault(r, symwin.Timeout, lambda: case.dispatch(r, moe))
            return meet_on_host(tmp_path, r)
        with stalling(out, 8192, lambda: meet_on_host(tmp_path, r)):
            fault(r, symwin.Timeout, lambda: moe.combine(batch, results, out=out))
        assert is_poisoned(out) or (out.read() == case.sums(1)).all(), np.isnan(out.read()).mean()


@pytest.mark.only("cpu")
@pytest.mark.parametrize("kind", ["plain", "window"])
@pytest.mark.parametrize(("name", "stall"), [("all_reduce", 11 * PART), ("all_to_all", 3 * PART)])
def test_a_call_in_place_leaves_no_mix_of_inputs_and_results(world, name, stall, kind, tmp_path):
    count = 12 * PART

    @world.ranks(3)
    def _(r):
        x = r.array(np.full(count, r.rank, np.float32), kind)
        meet_on_host(tmp_path, r, "ready")
        if r.rank == 2:
            with stalling(x, stall, lambda: meet_on_host(tmp_path, r)):
                fault(r, symwin.Timeout, lambda: perform(r, name, x, x, 0, count // 3))
            return
        r.comm.timeout = 1.5
        fault(r, symwin.Timeout, lambda: perform(r, name, x, x, 0, count // 3))
        was_poisoned = is_poisoned(x)
        meet_on_host(tmp_path, r)
        assert was_poisoned


@pytest.mark.only("cpu")
@pytest.mark.parametrize("count", [4, PART])
@pytest.mark.parametrize("error", [symwin.Timeout, symwin.Mismatch])
def test_on_the_cpu_a_call_that_never_began_can_be_made_again(world, count, error, tmp_path):
    @world.ranks(3)
    def _(r):
        x = r.array(np.ones(count, np.float32))
        meet_on_host(tmp_path, r, "ready")
        r.comm.timeout = 0.3 if error is symwin.Timeout else 60.0
        if r.rank < 2 or error is symwin.Mismatch:
            with pytest.raises(error):
                r.comm.all_reduce(x, op="sum" if r.rank < 2 else "max")
        meet_on_host(tmp_path, r)
        r.comm.timeout = 60.0
        with r.comm.shrink() as again:
            assert (again.all_reduce(x).read() == 3).all()
