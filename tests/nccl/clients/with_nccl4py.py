"""A program for nccl4py that knows nothing of symwin. Its last call is a mistake."""

import os
import sys
import time
from pathlib import Path

import cupy
import nccl.core as nccl
from nccl.core.interop.cupy import empty

rank, size, token = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[1])
if rank == 0:
    token.with_suffix(".new").write_bytes(nccl.get_unique_id().as_bytes)
    token.with_suffix(".new").rename(token)
while not token.exists():
    time.sleep(0.01)
cupy.cuda.Device(0).use()
unique_id, config = nccl.UniqueId.from_bytes(token.read_bytes()), nccl.NCCLConfig(comm_name="main")
comm, everyones = nccl.Communicator.init(size, rank, unique_id, config), list(range(1, size + 1))

x, y = (cupy.asarray([rank + 1.0] * size, cupy.float32) for _ in range(2))
comm.register_buffer(x)
comm.allreduce(x, y, nccl.SUM)
assert y.tolist() == [sum(everyones)] * size
comm.alltoall(x, y)
assert y.tolist() == everyones
with nccl.group():
    comm.recv(y, (rank - 1) % size)
    comm.send(x, (rank + 1) % size)
assert y.tolist() == [everyones[rank - 1]] * size

large = empty((1 << 22,), dtype=cupy.float32)
window = comm.register_window(large, nccl.WindowFlag.COLL_SYMMETRIC)
large.set(x.get()[:1].repeat(large.size))
comm.allreduce(large, large, nccl.SUM)
assert (large.get() == sum(everyones)).all()
window.close()

half = comm.split(rank % 2, -rank)
assert (half.nranks, half.rank) == (size // 2, (size - 1 - rank) // 2)
half.destroy()
if rank:
    rest = comm.shrink([0])
    rest.allgather(x[:1], y[1:])
    assert y.tolist()[1:] == everyones[1:]
    rest.destroy()
print(f"rank {rank} is right\n", end="", flush=True)

comm.allreduce(x[: 1 + (rank == size - 1)], y[: 1 + (rank == size - 1)], nccl.SUM)
comm.finalize()
