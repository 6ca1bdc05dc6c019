"""A GPU array's own stream is awaited, and the array lives until its call has run."""

import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from harness import cuda
from harness.rank import meet_on_host

pytestmark = [pytest.mark.only("mock", "cuda"), pytest.mark.only("threads"), pytest.mark.quick]


class Foreign:
    """An array of a library that symwin does not know."""

    def __init__(self, buffer, stream):
        self.__cuda_array_interface__ = buffer.__cuda_array_interface__ | {"stream": stream.ptr}


def full(r, value):
    return r.array(np.full(4, value, np.int32))


def address(buffer):
    return buffer.__cuda_array_interface__["data"][0]


def load_kernels(r):
    """Loading one waits for the GPU, and so would hide what is late."""
    x = full(r, 0)
    r.comm.window(4, "int32").put(r.rank, r.comm.all_reduce(x))
    r.sync()


@pytest.mark.parametrize("name", ["cuda_stream", "native_handle", "ptr"])
def test_a_stream_may_be_torchs_of_either_class_or_cupys(world, name):
    @world.ranks(1)
    def _(r):
        x, out = full(r, 7), full(r, 0)
        load_kernels(r)
        with r.stream.capture() as replay:
            r.comm.all_reduce(x, out=out, stream=SimpleNamespace(**{name: r.stream.ptr}))
        assert (out.read() == 0).all()
        replay()
        assert (out.read() == 7).all()


@pytest.mark.parametrize("form", ["given", "output's", "batch", "isend", "put"])
def test_the_stream_that_an_array_names_is_awaited(world, form):
    @world.ranks(2)
    def _(r):
        window, gate, slow = r.comm.window(4, "int32"), r.comm.split(0), cuda.Stream()
        x, out, fresh = full(r, 0), full(r, 0), full(r, 7)
        load_kernels(r)
        time.sleep(0.3 * r.rank)
        gate.barrier(stream=slow)
        slow.copy(address(fresh), address(x), 16)
        if form == "given":
            r.comm.all_reduce(Foreign(x, slow), op="sum", out=out, stream=r.stream)
        elif form == "output's":
            slow.copy(address(fresh), address(out), 16)
            r.comm.all_reduce(fresh, out=Foreign(out, slow))
        elif form == "batch":
            with r.comm.batch():
                r.comm.all_reduce(Foreign(x, slow), out=out, stream=r.stream)
        elif form == "isend":
            r.comm.isend(Foreign(x, slow), 1 - r.rank, stream=r.stream)
            r.comm.all_reduce(r.comm.recv(out, 1 - r.rank))
        else:
            window.put(r.rank, Foreign(x, slow), stream=r.stream)
            r.comm.all_reduce(window.local, out=out)
        slow.drain()
        assert out.read().tolist() == [14] * 4
        gate.close()


def test_the_stream_of_an_output_waits_for_a_call_that_ran_on_another(world):
    @world.ranks(2)
    def _(r):
        x, out, seen, own = full(r, 7), full(r, 0), full(r, 0), cuda.Stream()
        load_kernels(r)
        time.sleep(0.3 * r.rank)
        r.comm.all_reduce(x, out=Foreign(out, own))
        own.copy(address(out), address(seen), 16)
        own.drain()
        assert seen.read().tolist() == [14] * 4


@pytest.mark.parametrize("form", ["call", "batch", "wait"])
def test_a_temporary_lives_until_its_call_has_run_and_no_longer(world, form, tmp_path):
    @world.ranks(2)
    def _(r):
        x, out = Foreign(full(r, 1), r.stream), full(r, 0)
        load_kernels(r)
        if r.rank == 1:
            meet_on_host(tmp_path, r)
        if form == "call":
            r.comm.all_reduce(x, out=out)
        elif form == "batch":
            with r.comm.batch():
                r.comm.all_reduce(x, out=out)
        else:
            (r.comm.isend if r.rank else r.comm.irecv)(x, 1 - r.rank).wait(stream=r.stream)
        x = weakref.ref(x)
        if r.rank == 0:
            time.sleep(0.1)
            was_kept = x() is not None
            meet_on_host(tmp_path, r)
            assert was_kept
        deadline = time.monotonic() + 20
        while x():
            assert time.monotonic() < deadline
            time.sleep(0.005)
