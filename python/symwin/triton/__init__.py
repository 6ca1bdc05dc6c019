"""Communication from inside a `@triton.jit` kernel: the calls of symwin/device.cuh.

    import symwin.triton as sw

    @triton.jit
    def shift(comm, outbox, inbox, ready, n):
        sw.put(inbox, (sw.rank(comm) + 1) % sw.size(comm), 0, sw.slice(outbox, 0, n), ready)
        if sw.wait(ready):
            ...  # use sw.local(inbox)
            sw.barrier(comm)

    shift[(1,)](*map(sw.handle, (device_comm, outbox, inbox, ready)), n)

Each program is the team of its calls. Offsets and counts are elements. A call that gives False has
found the communicator failed: the host gets the error, and the kernel should end. With
TRITON_INTERPRET=1 the same kernels run on the windows of a CPU communicator.
"""

from symwin.triton._calls import (
    HOST,
    RAIL,
    WORLD,
    add,
    barrier,
    barrier_arrive,
    barrier_wait,
    context,
    count,
    counter,
    flush,
    get,
    is_mapped,
    local,
    peer,
    put,
    put_value,
    rank,
    ranks,
    read,
    reset,
    signal,
    size,
    slice,
    wait,
    wait_until,
    word,
)
from symwin.triton._handles import Handle, Window, handle

__all__ = [
    "HOST",
    "RAIL",
    "WORLD",
    "Handle",
    "Window",
    "add",
    "barrier",
    "barrier_arrive",
    "barrier_wait",
    "context",
    "count",
    "counter",
    "flush",
    "get",
    "handle",
    "is_mapped",
    "local",
    "peer",
    "put",
    "put_value",
    "rank",
    "ranks",
    "read",
    "reset",
    "signal",
    "size",
    "slice",
    "wait",
    "wait_until",
    "word",
]
