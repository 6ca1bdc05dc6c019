"""The kernels of device.cu in Triton and in CuTe DSL."""

import cutlass
import triton
import triton.language as tl
from cutlass import Int32, cute

import symwin.cute as cs
import symwin.triton as ts


@triton.jit(do_not_specialize=["count", "rounds"])
def triton_ping_pong(
    comm: ts.Handle,
    outbox: ts.Window,
    inbox: ts.Window,
    ready: ts.Handle,
    count: tl.tensor,
    rounds: tl.tensor,
) -> None:
    message, rank = ts.slice(outbox, 0, count), ts.rank(comm)
    for _ in range(rounds):
        if rank == 1:
            ts.wait(ready)
        ts.put(inbox, 1 - rank, 0, message, ready)
        if rank == 0:
            ts.wait(ready)


@triton.jit
def triton_barriers(comm: ts.Handle, rounds: tl.tensor) -> None:
    for _ in range(rounds):
        ts.barrier(comm)


@cute.kernel
def _ping_pong(
    comm: cs.Comm,
    outbox: cs.Window,
    inbox: cs.Window,
    ready: cs.Signal,
    count: Int32,
    rounds: Int32,
) -> None:
    message, rank = outbox.slice(0, count), comm.rank()
    for _ in cutlass.range(rounds, unroll=1):
        if rank == 1:
            ready.wait(cs.BLOCK)
        inbox.at(1 - rank).put(cs.BLOCK, 0, message, signal=ready)
        if rank == 0:
            ready.wait(cs.BLOCK)


@cute.kernel
def _barriers(comm: cs.Comm, rounds: Int32) -> None:
    for _ in cutlass.range(rounds, unroll=1):
        comm.barrier(cs.BLOCK)


@cute.jit
def cute_ping_pong(
    threads: cutlass.Constexpr,
    comm: cs.Comm,
    outbox: cs.Window,
    inbox: cs.Window,
    ready: cs.Signal,
    count: Int32,
    rounds: Int32,
) -> None:
    _ping_pong(comm, outbox, inbox, ready, count, rounds).launch(
        grid=[1, 1, 1], block=[threads, 1, 1]
    )


@cute.jit
def cute_barriers(threads: cutlass.Constexpr, comm: cs.Comm, rounds: Int32) -> None:
    _barriers(comm, rounds).launch(grid=[1, 1, 1], block=[threads, 1, 1])
