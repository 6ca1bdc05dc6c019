"""An all-gather fused with a matrix product, which starts on each shard as it arrives.

symwin run -n 2 --mps -- python gather_matmul.py
TRITON_INTERPRET=1 symwin run -n 2 --device cpu -- python gather_matmul.py

Each rank has ROWS rows of A and a B of its own, and wants all of A times its B.
"""

import torch
import triton
import triton.language as tl

import symwin
import symwin.triton as sw

ROWS, K, N, TILE = 128, 128, 128, 64


@triton.jit
def gather_matmul(
    comm: sw.Handle,
    a: sw.Window,
    arrived: sw.Handle,
    b: tl.tensor,
    c: tl.tensor,
    step: tl.tensor,
    rows: tl.constexpr,
    k: tl.constexpr,
    n: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    rank, size, program = sw.rank(comm), sw.size(comm), tl.program_id(0)
    # The first programs send this rank's shard, one to each peer. They start first, and never wait.
    if program < size - 1:
        start, peer = rank * rows * k, (rank + 1 + program) % size
        sw.put(a, peer, start, sw.slice(a, start, rows * k), sw.signal(arrived, rank))
    else:
        # Each of the rest has one tile of every shard, and takes them in the order sent.
        place, i = program - (size - 1), tl.arange(0, tile)
        row, column = place // (n // tile) * tile + i, place % (n // tile) * tile + i
        hops = size * 0
        while hops < size:
            source = (rank + size - hops) % size
            if sw.wait_until(sw.signal(arrived, source), tl.where(hops == 0, 0, step)):
                lines = source * rows + row[:, None]
                total = tl.zeros((tile, tile), tl.float32)
                for inner in range(0, k, tile):
                    left = tl.load(sw.local(a) + lines * k + (inner + i)[None, :])
                    right = tl.load(b + (inner + i)[:, None] * n + column[None, :])
                    total = tl.dot(left, right, total)
                tl.store(c + lines * n + column[None, :], total)
            hops += 1


with symwin.init() as comm:
    if comm.device != "cpu":
        torch.cuda.set_device(comm.device)
    window = comm.window((comm.size, ROWS, K), "float16")
    handles = [sw.handle(x) for x in (comm.device_comm(), window, comm.signals(comm.size))]
    a, c = torch.from_dlpack(window.local), torch.empty(comm.size * ROWS, N, device=comm.device)
    programs = comm.size - 1 + ROWS // TILE * (N // TILE)
    for step in (1, 2):
        torch.manual_seed(step)
        whole = torch.randint(-4, 5, a.shape).to(a)
        b = (torch.randint(-4, 5, (K, N)) + comm.rank).to(a)
        a[comm.rank] = whole[comm.rank]
        gather_matmul[(programs,)](*handles, b, c, step, ROWS, K, N, TILE)
        comm.barrier()  # every rank has read its shards, so they may be written again
        error = (c - whole.flatten(0, 1).float() @ b.float()).abs().max()
        print(f"rank {comm.rank}, step {step}: the largest error is {error:.0f}\n", end="")
