"""Greedy decoding with GPT-2's layers split over the ranks, beside that of one process.

torchrun --nproc-per-node 2 examples/decode.py "The capital of France is"
"""

import argparse
import os

import gpt2
import torch
import torch.distributed as dist
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import symwin.torch  # noqa: F401 - registers the backend, which torch 2.14 and newer do themselves


@torch.no_grad()
def decode(model: gpt2.GPT2, tokens: torch.Tensor, count: int) -> list[int]:
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
    return tokens[0].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--model", default=gpt2.DEFAULT)
    parser.add_argument("--tokens", type=int, default=8)
    options = parser.parse_args()
    dist.init_process_group("symwin")
    device = gpt2.own_device(int(os.environ["LOCAL_RANK"]))
    model, tokenizer = gpt2.load(options.model, device)
    prompt = torch.tensor([tokenizer.encode(options.prompt).ids], device=device)
    alone = decode(model, prompt, options.tokens) if dist.get_rank() == 0 else []

    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    for block in model.h:
        parallelize_module(
            block, mesh, plan | {"mix": RowwiseParallel(), "down": RowwiseParallel()}
        )
    together = decode(model, prompt, options.tokens)

    if dist.get_rank() == 0:
        print(f"one process: {tokenizer.decode(alone)!r}")
        print(f"{mesh.size()} ranks: {tokenizer.decode(together)!r}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
