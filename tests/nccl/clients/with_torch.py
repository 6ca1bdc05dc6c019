"""A program for torch's "nccl" backend that knows nothing of symwin. Its last call is a mistake."""

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

device = torch.device("cuda", 0)
dist.init_process_group("nccl", device_id=device)
rank, size = dist.get_rank(), dist.get_world_size()
everyones = torch.arange(1.0, size + 1, device=device)

x = torch.full((size * 1000,), rank + 1.0, device=device)
dist.all_reduce(y := x.clone(), dist._make_nccl_premul_sum(2.0))
assert (y == 2 * everyones.sum()).all()
dist.all_to_all_single(y, x)
assert (y[::1000] == everyones).all()
dist.gather(x[:1], list(y[:size].zero_().split(1)) if rank == 1 else None, 1)
assert rank != 1 or (y[:size] == everyones).all()
ring = [dist.P2POp(dist.irecv, y, (rank - 1) % size), dist.P2POp(dist.isend, x, (rank + 1) % size)]
dist.batch_isend_irecv(ring)[0].wait()
assert (y == everyones[rank - 1]).all()
dist.broadcast_object_list(objects := [rank], size - 1)
assert objects == [size - 1]

halves = dist.init_device_mesh("cuda", (size // 2, 2))
dist.all_reduce(y := x.clone(), dist.ReduceOp.MAX, halves.get_group(1))
assert (y == (rank | 1) + 1).all()

dist.all_reduce(y)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    dist.all_reduce(y)
y.fill_(1)
graph.replay()
assert (y == size).all()

for wrap in torch.nn.parallel.DistributedDataParallel, fully_shard:
    layer = torch.nn.Linear(4, size, device=device)
    model = wrap(layer)
    model(x[None, :4]).sum().backward()
    gradient = layer.weight.grad
    assert ((gradient.full_tensor() if wrap is fully_shard else gradient) == everyones.mean()).all()
print(f"rank {rank} is right\n", end="", flush=True)

dist.barrier()
dist.all_reduce(x[: 4 + (rank == size - 1)])
dist.destroy_process_group()
