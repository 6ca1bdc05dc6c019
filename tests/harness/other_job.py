"""A stand-in for another job under MPS, which holds most of the GPU's SMs."""

import contextlib
import ctypes
import time

import pytest

from harness import cuda
from harness.rank import meet_on_host

SM_COUNT, MOST_SHARED_MEMORY, DYNAMIC_SHARED_MEMORY, MAPPED = 16, 97, 8, 2
# Block b sets the word b + 1, and then waits until the word 0 is set, or for 30 s.
HOLD = b"""
.version 7.0
.target sm_80
.address_size 64
.entry hold(.param .u64 words) {
  .reg .u64 first, own, until, now;
  .reg .u32 word;
  .reg .pred waits;
  ld.param.u64 first, [words];
  mov.u32 word, %ctaid.x;
  mad.wide.u32 own, word, 4, first;
  st.volatile.u32 [own + 4], 1;
  mov.u64 until, %globaltimer;
  add.u64 until, until, 30000000000;
again:
  nanosleep.u32 100000;
  ld.volatile.u32 word, [first];
  mov.u64 now, %globaltimer;
  setp.eq.u32 waits, word, 0;
  setp.lt.and.u64 waits, now, until, waits;
  @waits bra again;
}
"""


@contextlib.contextmanager
def held_on_the_mock(count):
    cuda.call("mock_take_sms", count)
    try:
        with cuda.limited_sms():
            yield
    finally:
        cuda.call("mock_take_sms", -count)


@contextlib.contextmanager
def held_by_a_kernel(count):
    """Each block takes all of an SM's shared memory, of which every other block needs some."""
    module, stream = cuda.make("cuModuleLoadData", HOLD), cuda.Stream()
    kernel = cuda.make("cuModuleGetFunction", module, b"hold")
    shared = cuda.make("cuDeviceGetAttribute", MOST_SHARED_MEMORY, 0)
    cuda.call("cuFuncSetAttribute", kernel, DYNAMIC_SHARED_MEMORY, shared)
    address = ctypes.c_uint64(cuda.make("cuMemHostAlloc", 4 * (count + 1), MAPPED))
    words = (ctypes.c_uint32 * (count + 1)).from_address(address.value)
    words[:] = [0] * len(words)
    parameters = ctypes.byref(ctypes.pointer(address))
    cuda.call("cuLaunchKernel", kernel, count, 1, 1, 1, 1, 1, shared, stream.ptr, parameters, 0)
    end = cuda.Event(stream)
    try:
        while sum(words) < count and not end.is_reached():
            time.sleep(0.001)
        yield
        assert not end.is_reached(), "the calls have waited for the other job to end"
    finally:
        words[0] = 1
        stream.drain()


def skip_without_ptx(world):
    if world.real_gpu and world.vendor == "hip":
        pytest.skip("the other job's kernel is PTX")


@contextlib.contextmanager
def leaving(free, r, real_gpu, folder):
    """Leaves ranks that are threads only `free` SMs. They must have loaded their kernels.

    Each wave of blocks waits for 0.1 s before it gives way, so a real GPU is left a seventh.
    """
    hold, sms = held_on_the_mock, cuda.make("cuDeviceGetAttribute", SM_COUNT, 0)
    if real_gpu:
        hold, free = held_by_a_kernel, sms // 7
    r.sync()
    meet_on_host(folder, r, "loaded")
    with contextlib.ExitStack() as stack:
        if r.rank == 0:
            stack.enter_context(hold(sms - free))
        meet_on_host(folder, r, "held")
        yield
        r.sync()
        meet_on_host(folder, r, "done")
