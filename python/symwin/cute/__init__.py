"""Device functions for kernels in CuTe DSL. They need `pip install 'symwin[cute]'`.

The types here are those of symwin/device.cuh, with the same methods:

    @cute.kernel
    def shift(comm: sw.Comm, outbox: sw.Window, inbox: sw.Window, ready: sw.Signal, n: Int32):
        next_rank = (comm.rank() + 1) % comm.size()
        inbox.at(next_rank).put(sw.BLOCK, 0, outbox.slice(0, n), signal=ready)
        if ready.wait(sw.BLOCK):
            ...  # use inbox.tensor(layout)
            comm.barrier(sw.BLOCK)

`handle` makes the arguments on the host. `symwin.cute.cluster` has thread-block clusters.
"""

from symwin.cute._device import (
    BLOCK,
    HOST,
    RAIL,
    THREAD,
    WARP,
    WORLD,
    Barrier,
    Comm,
    Remote,
    Signal,
    Window,
    Word,
    handle,
)

__all__ = [
    "BLOCK",
    "HOST",
    "RAIL",
    "THREAD",
    "WARP",
    "WORLD",
    "Barrier",
    "Comm",
    "Remote",
    "Signal",
    "Window",
    "Word",
    "handle",
]
