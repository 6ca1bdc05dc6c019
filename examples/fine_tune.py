"""GPT-2 fine-tuned for a few steps, with DDP or FSDP2. Only the backend's name is symwin's.

torchrun --nproc-per-node 2 examples/fine_tune.py ddp:symwin fsdp:symwin ddp:gloo
"""

import argparse
import os
import statistics
import time

import gpt2
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import symwin.torch  # noqa: F401 - registers the backend, which torch 2.14 and newer do themselves

TEXT = (
    "Every rank holds a part of the window, and maps the parts of all the others. A rank that "
    "waits for too long gives up, and says which of its peers never came. The same program gives "
    "the same bits on a laptop and on a machine full of graphics cards."
)


def fine_tune(options: argparse.Namespace, method: str, group: dist.ProcessGroup) -> None:
    device = gpt2.own_device(int(os.environ["LOCAL_RANK"]))
    model, tokenizer = gpt2.load(options.model, device)
    model.wte.requires_grad_(False)
    if method == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        mesh = dist.DeviceMesh.from_group(group, device.type)
        for part in *model.h, model:
            fully_shard(part, mesh=mesh)
    lines = torch.tensor(tokenizer.encode(TEXT).ids, device=device).unfold(0, 17, 8)
    tokens = lines[group.rank() % len(lines)][None]
    optimizer, losses, seconds = torch.optim.SGD(model.parameters(), lr=1e-3), [], []
    for _ in range(options.steps):
        start = time.perf_counter()
        loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1])[0], tokens[0, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach(), group=group)
        losses.append(round(total.item() / group.size(), 5))
        seconds.append(time.perf_counter() - start)
    if group.rank() == 0:
        name = f"{method} on {dist.get_backend(group)}"
        print(f"{name}: losses {losses}, {statistics.median(seconds):.3f} s a step", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="{ddp,fsdp}:BACKEND", default=["ddp:symwin"])
    parser.add_argument("--model", default=gpt2.DEFAULT)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    runs = [run.partition(":")[::2] for run in options.runs]
    if not all(method in ("ddp", "fsdp") and backend for method, backend in runs):
        parser.error("a run is ddp:BACKEND or fsdp:BACKEND")
    dist.init_process_group(runs[0][1])
    for method, backend in runs:
        fine_tune(options, method, dist.new_group(backend=backend))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
