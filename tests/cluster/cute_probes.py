"""The kernels of probes.cu, in CuTe DSL. They compile without a GPU:

python cute_probes.py sm_90a FOLDER      writes NAME.cubin and NAME.ptx for each
"""

import sys
import tempfile
from pathlib import Path

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from symwin.cute import _ptx, cluster


def words(at):
    if not isinstance(at, cute.Pointer):
        at = cute.make_ptr(Uint32, at, cutlass.AddressSpace.gmem)
    return cute.make_tensor(at, cute.make_layout(1 << 30))


def place():
    """The thread's number in its block, their count, and the block's number in the grid."""
    block = cluster.index() * cluster.size() + cluster.rank()
    return cute.arch.thread_idx()[0], cute.arch.block_dim()[0], block


def next_rank():
    return (cluster.rank() + 1) % cluster.size()


@cute.kernel
def ring(source: Int64, output: Int64, counter: Int64, count: Int32, shift: Int32):
    thread, threads, block = place()
    slot, me = cute.arch.alloc_smem(Uint32, 256) + thread, block * threads + thread
    cluster.arrive_relaxed()
    cluster.wait()
    cluster.store(next_rank(), slot, words(source)[me])
    cluster.arrive()
    cluster.wait()
    words(output)[2 * me] = words(slot)[0]
    words(output)[2 * me + 1] = cluster.load(next_rank(), slot)
    cluster.sync()


@cute.kernel
def relay(source: Int64, output: Int64, counter: Int64, count: Int32, shift: Int32):
    thread, threads, block = place()
    outbox = cute.arch.alloc_smem(Uint32, 1024, 16)
    inbox = cute.arch.alloc_smem(Uint32, 1024, 16) + shift
    for i in range(thread, count, threads):
        words(inbox)[i] = words(source)[block * count + i]
    arrivals = cluster.init_arrivals()
    for phase in range(3):
        for i in range(thread, count, threads):
            words(outbox)[i] = words(inbox)[i] + Uint32(1)
        cute.arch.fence_view_async_shared()
        cluster.sync()
        cluster.put(next_rank(), inbox, outbox, count, arrivals)
        if not cluster.wait_arrivals(arrivals, 4 * count, phase, 5 * 10**9):
            words(counter)[0] = Uint32(1)
        cluster.sync()
    for i in range(thread, count, threads):
        words(output)[block * count + i] = words(inbox)[i]


@cute.kernel
def wait_in_vain(source: Int64, output: Int64, counter: Int64, count: Int32, shift: Int32):
    thread, threads, block = place()
    reached = cluster.wait_arrivals(cluster.init_arrivals(), 16, 0, 10**6)
    words(output)[block * threads + thread] = Uint32(2) - Uint32(reached)


def unsigned(word):
    return Int64(word) & 0xFFFF_FFFF


def compose(f, g):
    """A map x -> a * x + b is a above b."""
    a = Uint32(g >> 32)
    return Int64(a * Uint32(f >> 32)) << 32 | unsigned(a * Uint32(f) + Uint32(g))


@cute.kernel
def reduce(source: Int64, output: Int64, counter: Int64, count: Int32, shift: Int32):
    thread, threads, block = place()
    me = block * threads + thread
    value, sums = unsigned(words(source)[me]), cute.recast_tensor(words(output), Float32)
    sums[3 * me] = cluster.reduce(Float32(value), lambda a, b: a + b)
    sums[3 * me + 1] = cluster.reduce(-Float32(value), lambda a, b: a + b)
    packed = (value | 1) << 32 | value
    words(output)[3 * me + 2] = Uint32(cluster.reduce(packed, compose))


@cute.kernel
def tiles(source: Int64, output: Int64, counter: Int64, count: Int32, shift: Int32):
    thread, threads, _ = place()

    def visit(tile):
        slow = Int32(cluster.rank() == cluster.size() - 1) * Int32(tile % 7 == 0)
        _ptx.run("nanosleep.u32 $0;", slow * 20_000)
        at = (tile * cluster.size() + cluster.rank()) * threads + thread
        cute.arch.atomic_add(words(output).iterator + at, Uint32(1))

    cluster.for_each_tile(words(counter).iterator, count, visit)


@cute.jit
def launch(kernel: cutlass.Constexpr, a: Int64, b: Int64, c: Int64, d: Int32, e: Int32):
    # A block size that is not a constant leaves it to the launch.
    kernel(a, b, c, d, e).launch(grid=[d, 1, 1], block=[e, 1, 1])


def main(target, folder):
    for kernel in (ring, relay, wait_in_vain, reduce, tiles):
        with tempfile.TemporaryDirectory() as dump:
            options = f"--gpu-arch {target} --keep-ptx --keep-cubin --dump-dir {dump}"
            cute.compile(launch, kernel, *[Int64(0)] * 3, *[Int32(1)] * 2, options=options)
            for suffix in (".ptx", ".cubin"):
                (made,) = Path(dump).glob(f"*{suffix}")
                Path(folder, kernel.__name__ + suffix).write_bytes(made.read_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
