"""As much of the CUDA driver as the suite needs. It is the same for a GPU and for the mock.

Where SYMWIN_HIP_LIBRARY is set, the same calls go to HIP.
"""

import contextlib
import ctypes
import functools
import os

HIP = os.environ.get("SYMWIN_HIP_LIBRARY")
VENDOR = "hip" if HIP else "cuda"
IN_HIP = {
    "cuCtxGetDevice": "hipGetDevice",
    "cuCtxSynchronize": "hipDeviceSynchronize",
    "cuMemAlloc_v2": "hipMalloc",
    "cuMemAllocAsync": "hipMallocAsync",
    "cuMemAllocManaged": "hipMallocManaged",
    "cuMemFree_v2": "hipFree",
    "cuStreamCreate": "hipStreamCreateWithFlags",
    "cuEventCreate": "hipEventCreateWithFlags",
}


@functools.cache
def driver():
    return ctypes.CDLL(HIP or os.environ.get("SYMWIN_CUDA_LIBRARY", "libcuda.so.1"))


def device(ordinal=0):
    """The name of a GPU. Call it in the worker."""
    return f"{VENDOR}:{ordinal}"


def status(name, *arguments):
    if HIP and name == "cuMemcpyAsync":
        arguments = (*arguments[:3], 4, arguments[3])  # hipMemcpyDefault
    if HIP and name.startswith("cu"):
        name = IN_HIP.get(name, "hip" + name[2:].removesuffix("_v2"))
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
    if HIP:
        return call("hipSetDevice", ordinal)
    call("cuInit", 0)
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", ordinal))


def current():
    return make("cuCtxGetDevice")


def free_bytes():
    return make("cuMemGetInfo_v2", ctypes.byref(ctypes.c_uint64()))


def limited_sms():
    """Makes kernels on the mock wait for each other's SMs, as they do on a GPU."""
    return limited("mock_limit_sms")


def one_queue():
    """Gives the mock one hardware queue, as CUDA_DEVICE_MAX_CONNECTIONS=1 does a GPU."""
    return limited("mock_limit_queues")


def slow_streams():
    """Makes each new stream on the mock wait for the GPU, as some do on a real one."""
    return limited("mock_limit_streams")


@contextlib.contextmanager
def limited(switch):
    limit = getattr(driver(), switch, lambda _: None)
    limit(True)
    try:
        yield
    finally:
        limit(False)


class Event:
    def __init__(self, stream):
        self.ptr = make("cuEventCreate", 2)
        call("cuEventRecord", self.ptr, stream.ptr)

    def is_reached(self):
        return status("cuEventQuery", self.ptr) == 0

    def destroy(self):
        call("cuEventDestroy_v2", self.ptr)


class Stream:
    def __init__(self):
        self.ptr, self.graphs = make("cuStreamCreate", 1), []

    def destroy(self):
        """NCCL frees nothing while a graph has one of its calls."""
        while self.graphs:
            call("cuGraphExecDestroy", self.graphs.pop())
        call("cuStreamDestroy_v2", self.ptr)

    def copy(self, source, target, nbytes):
        if nbytes:
            call("cuMemcpyAsync", target, source, nbytes, self.ptr)

    def drain(self):
        call("cuStreamSynchronize", self.ptr)

    @contextlib.contextmanager
    def capture(self, is_global=False):
        """Yields a function that replays what the block queued, on this stream or another."""
        graph = ctypes.c_uint64()
        call("cuStreamBeginCapture_v2", self.ptr, int(not is_global))
        try:
            yield lambda stream=self: call("cuGraphLaunch", replayable, stream.ptr)
        finally:
            call("cuStreamEndCapture", self.ptr, ctypes.byref(graph))
        replayable = make("cuGraphInstantiateWithFlags", graph, 0)
        self.graphs.append(replayable)
        call("cuGraphDestroy", graph)
