"""As much of the CUDA driver as the suite needs. It is the same for a GPU and for the double."""

import contextlib
import ctypes
import functools
import os


@functools.cache
def driver():
    return ctypes.CDLL(os.environ.get("SYMWIN_CUDA_LIBRARY", "libcuda.so.1"))


def status(name, *arguments):
    words = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
    return getattr(driver(), name)(*words)


def call(name, *arguments):
    code = status(name, *arguments)
    assert code == 0, f"{name} failed with {code}"


def make(name, *arguments):
    """Calls a function whose first argument is its result."""
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def use(ordinal):
    call("cuInit", 0)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", ordinal))


def current():
    return make("cuCtxGetDevice")


def free_bytes():
    return make("cuMemGetInfo_v2", ctypes.byref(ctypes.c_uint64()))


class Stream:
    def __init__(self):
        self.ptr = make("cuStreamCreate", 1)

    def copy(self, source, target, nbytes):
        if nbytes:
            call("cuMemcpyAsync", target, source, nbytes, self.ptr)

    def drain(self):
        call("cuStreamSynchronize", self.ptr)

    @contextlib.contextmanager
    def capture(self):
        """Yields a function that replays what the block queued."""
        graph = ctypes.c_uint64()
        call("cuStreamBeginCapture_v2", self.ptr, 1)
        try:
            yield lambda: call("cuGraphLaunch", replayable, self.ptr)
        finally:
            call("cuStreamEndCapture", self.ptr, ctypes.byref(graph))
        replayable = make("cuGraphInstantiateWithFlags", graph, 0)
