"""Thread-block clusters in CuTe DSL, for sm_90 and newer: the counterpart of symwin/cluster.cuh.

A block's shared memory exists only while the block runs. So a cluster must `sync()` before its
first access to a peer, and again after its last. Blocks are one-dimensional.
"""

from collections.abc import Callable

import cutlass
from cutlass import Boolean, Constexpr, Int32, Int64, Numeric, cute

from symwin.cute import _ptx

__all__ = [
    "arrive",
    "arrive_relaxed",
    "count",
    "first_block",
    "for_each_tile",
    "index",
    "init_arrivals",
    "is_canceled",
    "load",
    "put",
    "rank",
    "reduce",
    "size",
    "store",
    "sync",
    "try_cancel",
    "wait",
    "wait_arrivals",
]

_LANES = 32
_MAX_SIZE = 16
_ANSWER_BYTES = 16
_FENCE_ASYNC = "fence.proxy.async.shared::cta;"


def rank() -> Int32:
    """This block's number in its cluster."""
    return _ptx.register("cluster_ctarank")


def size() -> Int32:
    """The number of blocks in the cluster."""
    return _ptx.register("cluster_nctarank")


def index() -> Int32:
    """This cluster's number in the grid, with x running fastest."""
    return _flatten(*_triple("clusterid"))


def count() -> Int32:
    """The number of clusters in the grid."""
    x, y, z = _triple("nclusterid")
    return x * y * z


def arrive() -> None:
    """The first half of a barrier of the cluster's threads. It releases what this thread did."""
    _ptx.run("barrier.cluster.arrive.release;")


def arrive_relaxed() -> None:
    """Like `arrive`, and publishes nothing."""
    _ptx.run("barrier.cluster.arrive.relaxed;")


def wait() -> None:
    """The second half of the barrier. It acquires what every thread did before its `arrive`."""
    _ptx.run("barrier.cluster.wait.acquire;")


def sync() -> None:
    """Both halves."""
    arrive()
    wait()


def store(peer: Int32, at: cute.Pointer, value: Numeric) -> None:
    """Writes the element of block `peer` that `at` names in this block's shared memory."""
    _element(_map(peer, at))[0] = value


def load(peer: Int32, at: cute.Pointer) -> Numeric:
    """Reads that element. Both accesses are as unordered as local ones, until a `sync`."""
    return _element(_map(peer, at))[0]


@cute.jit
def init_arrivals() -> cute.Pointer:
    """Makes an mbarrier that counts the bytes reaching this block. The whole cluster calls it."""
    arrivals = cute.arch.alloc_smem(Int64, 1, 8)
    if _thread() == 0:
        _ptx.run("mbarrier.init.shared::cta.b64 [$0], 1;" + _FENCE_ASYNC, _address(arrivals))
    sync()
    return arrivals


@cute.jit
def put(
    peer: Int32, to: cute.Pointer, source: cute.Pointer, count: Int32, arrivals: cute.Pointer
) -> None:
    """Copies `count` elements of shared memory to block `peer`, whose `arrivals` count the bytes.

    The whole block calls it. Leave the source alone until a `sync` that follows the peer's wait.
    The copy engine does the work if both addresses and the size are multiples of 16 bytes.
    """
    nbytes = Int32(count * (source.dtype.width // 8))
    remote = _address(arrivals, peer)
    _ptx.run(_FENCE_ASYNC)
    cute.arch.sync_threads()
    if nbytes > 0:
        if (_address(to) | _address(source) | nbytes) & 15 == 0 and peer != rank():
            if _thread() == 0:
                _ptx.run(
                    "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
                    " [$0], [$1], $2, [$3];",
                    *(_address(to, peer), _address(source), nbytes, remote),
                )
        else:
            for i in range(_thread(), count, cute.arch.block_dim()[0]):
                store(peer, to + i, _element(source + i)[0])
            cute.arch.sync_threads()
            if _thread() == 0:
                _ptx.run(
                    "fence.acq_rel.cluster;"
                    "mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [$0], $1;",
                    *(remote, nbytes),
                )


@cute.jit
def wait_arrivals(
    arrivals: cute.Pointer, nbytes: Int32, phase: Int32, timeout_ns: Int64 = 600 * 10**9
) -> Boolean:
    """Waits for a round of exactly `nbytes`, fewer than 2^20. `phase` counts the rounds before.

    The whole block calls it, and no byte of the next round may be sent before it returns. It
    gives false after `timeout_ns`, and then `arrivals` is of no further use.
    """
    at = _address(arrivals)
    if _thread() == 0:
        _ptx.run("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", at, Int32(nbytes))
    reached = _ptx.run(
        """{ .reg .pred p, late; .reg .u64 start, now;
        mov.u64 start, %globaltimer;
        again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [$1], $2;
        mov.u64 now, %globaltimer; sub.u64 now, now, start; setp.ge.or.u64 late, now, $3, p;
        @!late bra again;
        barrier.red.and.pred p, 0, p; selp.u32 $0, 1, 0, p; }""",
        *(at, Int32(phase) & 1, Int64(timeout_ns)),
        result=Int32,
    )
    return reached != 0


@cute.jit
def reduce(value: Numeric, combine: Constexpr[Callable[[Numeric, Numeric], Numeric]]) -> Numeric:
    """Combines one value from every thread, in order of rank and then of thread, for all of them.

    `combine` is associative, and a block is whole warps. It needs no `sync` around it.
    """
    of_warp = cute.arch.alloc_smem(value.dtype, _LANES)
    of_block = cute.arch.alloc_smem(value.dtype, _MAX_SIZE)
    thread, warps = _thread(), cute.arch.block_dim()[0] // _LANES
    value = _fold_lanes(value, Int32(_LANES), combine)
    lane = cute.arch.lane_idx()
    if lane == 0:
        _element(of_warp + thread // _LANES)[0] = value
    sync()
    value = _fold_lanes(_element(of_warp + cutlass.min(lane, warps - 1))[0], warps, combine)
    if thread < size():
        store(thread, of_block + rank(), value)
    sync()
    return _fold_lanes(_element(of_block + cutlass.min(lane, size() - 1))[0], size(), combine)


def try_cancel(answer: cute.Pointer, arrivals: cute.Pointer, *, multicast: bool = False) -> None:
    """One thread asks to take over a cluster that has not started. It needs sm_100a.

    16 bytes arrive at `answer`, aligned shared memory, in this block or with `multicast` in
    every block of the cluster. Never ask again after a refusal.
    """
    _ptx.run(
        "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
        f"{'.multicast::cluster::all' if multicast else ''}.b128 [$0], [$1];",
        *(_address(answer), _address(arrivals)),
    )


def is_canceled(answer: cute.Pointer) -> Boolean:
    """Whether a cluster was canceled, whose work is now this one's."""
    return _query(answer, "is_canceled.pred.b128 p, answer; selp.u32 $0, 1, 0, p") != 0


def first_block(answer: cute.Pointer) -> tuple[Int32, ...]:
    """The x, y and z of the canceled cluster's first block."""
    return tuple(_query(answer, f"get_first_ctaid::{axis}.b32.b128 $0, answer") for axis in "xyz")


@cute.jit
def for_each_tile(
    counter: cute.Pointer, tiles: Int32, visit: Constexpr[Callable[[Int32], None]]
) -> None:
    """Calls `visit(tile)` for each tile, on every thread of exactly one cluster: whichever is free.

    Every thread of the grid calls this, once. A `sync` comes before and after each visit. With a
    cluster for each tile, sm_100a uses cluster launch control. Otherwise tiles are drawn from
    `counter`, a 32-bit zero in global memory that is zero again when the kernel ends.
    """
    if cutlass.const_expr(_ptx.has_launch_control()):
        if count() == tiles:
            _steal_tiles(visit)
        else:
            _draw_tiles(counter, tiles, visit)
    else:
        _draw_tiles(counter, tiles, visit)


@cute.jit
def _draw_tiles(
    counter: cute.Pointer, tiles: Int32, visit: Constexpr[Callable[[Int32], None]]
) -> None:
    """There are tiles + clusters draws in all, and the last wraps the counter to zero."""
    tickets = cute.arch.alloc_smem(Int32, 2)
    slot, busy = Int32(0), Boolean(True)
    sync()
    while busy:
        if rank() + _thread() == 0:
            operands = Int64(counter.toint()), Int32(tiles + count() - 1)
            ticket = _ptx.run("atom.global.inc.u32 $0, [$1], $2;", *operands, result=Int32)
            for peer in range(size()):
                store(peer, tickets + slot, ticket)
        sync()
        tile = _element(tickets + slot)[0]
        slot, busy = slot ^ 1, tile >= 0 and tile < tiles
        if busy:
            visit(tile)


@cute.jit
def _steal_tiles(visit: Constexpr[Callable[[Int32], None]]) -> None:
    """The sync before a request says that every block has read the answer before."""
    answer, arrivals = cute.arch.alloc_smem(Int64, 2, _ANSWER_BYTES), init_arrivals()
    tile, phase, busy = index(), Int32(0), Boolean(True)
    while busy:
        visit(tile)
        sync()
        if rank() + _thread() == 0:
            if size() == 1:
                try_cancel(answer, arrivals)
            else:
                try_cancel(answer, arrivals, multicast=True)
        # The hardware always answers, and to give up would lose a tile.
        wait_arrivals(arrivals, _ANSWER_BYTES, phase, 2**63 - 1)
        phase, busy = phase + 1, is_canceled(answer)
        if busy:
            tile = _cluster_of_block(first_block(answer))
    sync()


@cute.jit
def _fold_lanes(
    value: Numeric, lanes: Int32, combine: Constexpr[Callable[[Numeric, Numeric], Numeric]]
) -> Numeric:
    """Combines the values of a warp's first lanes, neighbours first, for all its lanes."""
    lane = cute.arch.lane_idx()
    for level in cutlass.range_constexpr(5):
        other = cute.arch.shuffle_sync_down(value, 1 << level)
        if lane + (1 << level) < lanes:
            value = combine(value, other)
    return cute.arch.shuffle_sync(value, 0)


def _query(answer: cute.Pointer, instructions: str) -> Int32:
    """The fence lets a request that follows a sync overwrite the answer."""
    return _ptx.run(
        "{ .reg .b128 answer; .reg .b64 low, high; .reg .pred p;"
        "ld.shared.v2.b64 {low, high}, [$1]; mov.b128 answer, {low, high};"
        f"clusterlaunchcontrol.query_cancel.{instructions}; {_FENCE_ASYNC} }}",
        _address(answer),
        result=Int32,
    )


def _thread() -> Int32:
    return cute.arch.thread_idx()[0]


def _triple(name: str) -> list[Int32]:
    return [_ptx.register(f"{name}.{axis}") for axis in "xyz"]


def _flatten(x: Int32, y: Int32, z: Int32) -> Int32:
    return x + _ptx.register("nclusterid.x") * (y + _ptx.register("nclusterid.y") * z)


def _cluster_of_block(block: tuple[Int32, ...]) -> Int32:
    return _flatten(*(at // n for at, n in zip(block, _triple("cluster_nctaid"), strict=True)))


def _element(at: cute.Pointer) -> cute.Tensor:
    return cute.make_tensor(at, cute.make_layout(1))


def _address(at: cute.Pointer, peer: Int32 | None = None) -> Int32:
    """The 32-bit address of shared memory, in this block or in `peer`."""
    if peer is None:
        return Int32(at.toint())
    return _ptx.run("mapa.shared::cluster.u32 $0, $1, $2;", _address(at), Int32(peer), result=Int32)


def _map(peer: Int32, at: cute.Pointer) -> cute.Pointer:
    text = "cvt.u64.u32 $0, $1; cvta.shared::cluster.u64 $0, $0;"
    address = _ptx.run(text, _address(at, peer), result=Int64)
    return cute.make_ptr(at.dtype, address, cutlass.AddressSpace.generic)
