"""DDP on torch's "nccl" backend. Rank 1 exits, and rank 0 trains on and then saves a checkpoint."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

device = torch.device("cuda", 0)
dist.init_process_group("nccl", device_id=device)
# To be captured, DDP must be made on a side stream, and run 11 steps there first.
torch.cuda.set_stream(stream := torch.cuda.Stream())
layer, x = torch.nn.Linear(256, 1, device=device), torch.ones(1, 256, device=device)
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)


def train():
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()


for _ in range(11):
    train()
step = train
if sys.argv[1] == "replayed":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        train()
    step = graph.replay
step()
assert layer.weight.isfinite().all()
print(f"rank {dist.get_rank()} has trained\n", end="", flush=True)
dist.barrier()
if dist.get_rank() == 1:
    os._exit(0)
for _ in range(1000):
    step()
torch.save(layer.weight.cpu(), Path(sys.argv[2], "weights"))
