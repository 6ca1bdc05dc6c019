"""`all_reduce_rms_norm` beside an all-reduce and a compiled add and RMSNorm, in CUDA graphs.

    symwin run --mps -n 4 -- python benchmarks/reduce_norm.py

It needs what benchmarks/gpu.py needs, and times in the same way.
"""

import argparse
import functools
import itertools

import torch

import symwin
from gpu import Contender, nccl_contenders, symwin_contenders
from tables import print_table
from timing import graph_timer, interleave, job, line_up

CALLS = 50
Tensor = torch.Tensor


@torch.compile(dynamic=True)
def add_and_normalize(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    residual += x
    return torch.nn.functional.rms_norm(residual, weight.shape, weight, 1e-6)


def randomize(*tensors: Tensor) -> None:
    for tensor in tensors:
        tensor.normal_()


def row(comm: symwin.Comm, field: list[Contender], tokens: int, hidden: int) -> list[str]:
    torch.manual_seed(0)
    pattern = torch.randint(-8, 8, (tokens, hidden), device="cuda").bfloat16()
    weight, out = torch.randn_like(pattern[0]), torch.empty_like(pattern)
    expected = torch.nn.functional.rms_norm(pattern.double(), [hidden], weight.double(), 1e-6)

    def fused(x: Tensor, residual: Tensor) -> Tensor:
        return comm.all_reduce_rms_norm(x, residual, weight, out=out)

    def two_steps(first: Contender, x: Tensor, residual: Tensor) -> Tensor:
        first.operations["all_reduce"](x, x)
        return add_and_normalize(x, residual, weight)

    steps = {c.name: (functools.partial(two_steps, c), c.memory) for c in field}
    timers = {}
    for name, (step, memory) in {"fused": (fused, field[0].memory), **steps}.items():
        x, residual = (
            memory[0][: pattern.nbytes].view(pattern.dtype).view_as(pattern),
            pattern.clone(),
        )
        x.copy_(pattern)
        line_up()
        torch.testing.assert_close(step(x, residual).double(), expected, rtol=0.01, atol=1e-6)
        call, refresh = (functools.partial(f, x, residual) for f in (step, randomize))
        timers[name] = graph_timer(call, CALLS, refresh)
    ours, own_steps, nccl = interleave(timers).values()
    others = [cell for us in (nccl, own_steps) for cell in (f"{us:.1f}", f"{us / ours:.2f}x")]
    return [str(comm.size), str(hidden), str(tokens), f"{ours:.1f}", *others]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, nargs="+", default=[4096, 8192])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 128])
    options = parser.parse_args()
    with job() as (comm, _):
        compare(comm, options)


def compare(comm: symwin.Comm, options: argparse.Namespace) -> None:
    size = comm.size
    most = 2 * max(options.hidden) * max(options.tokens)
    everyone = [*symwin_contenders(comm, most), *nccl_contenders(comm.rank, size, most)]
    field = [contender for contender in everyone if contender.name.endswith("plain")]
    shapes = itertools.product(options.hidden, options.tokens)
    rows = [row(comm, field, tokens, hidden) for hidden, tokens in shapes]
    if comm.rank == 0:
        print(f"{torch.cuda.get_device_name()}, bfloat16; µs")
        header = ["ranks", "hidden", "tokens", "fused", "NCCL, then norm", "ratio"]
        print_table([*header, "symwin, then norm", "ratio"], rows)


if __name__ == "__main__":
    main()
