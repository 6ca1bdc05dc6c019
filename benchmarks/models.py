"""Whole programs on torch's backends: training steps in each kind of parallelism, and decoding.

    symwin run --mps -n 4 -- python benchmarks/models.py [WORK ...]

symwin and NCCL run the same steps in turn, from the same seed, and their losses must agree. Where
ranks share a GPU, that needs NCCL 2.30 or newer, and NCCL sits out the works with several groups,
in which its kernels lock each other out. A time is the slowest rank's median. "alone" is the bare
model's arithmetic. "fake" is the parallel program on torch's backend that communicates nothing, so
it also has the copies, casts and host time of DDP, FSDP2 and DTensor. Both libraries get the
same number of SMs.
"""

import argparse
import functools
import gc
import math
import os
import sys
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import symwin.torch  # noqa: F401
from tables import print_table
from timing import host_us, interleave, line_up

BACKENDS = ("symwin", "nccl")
TIMEOUT = timedelta(seconds=20)
# The CPU runs a model that is only large enough to check the program.
ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
WIDTH, LAYERS, SEQUENCE, HEAD = (2048, 6, 1024, 128) if ON_GPU else (32, 2, 8, 8)
SEQUENCES = 4
Step = Callable[[], Tensor | None]


class Block(nn.Module):
    """A transformer's layer."""

    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query, self.key, self.value, self.out = (linear(1, 1) for _ in range(4))
        self.up, self.down = linear(1, 4), linear(4, 1)

    def forward(self, x: Tensor) -> Tensor:
        normal = self.first_norm(x)
        heads = (
            project(normal).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(self.second_norm(x))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.up(x)))


class ExpertBlock(Block):
    """Its feed-forward is this rank's expert, which gets an equal share of every rank's tokens."""

    group: dist.ProcessGroup | None = None

    def feed_forward(self, x: Tensor) -> Tensor:
        if self.group is None:
            return super().feed_forward(x)
        tokens = AllToAll.apply(x.flatten(0, 1).bfloat16(), self.group)
        return AllToAll.apply(super().feed_forward(tokens), self.group).view_as(x)


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(context: torch.autograd.Function, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group, out = group, torch.empty_like(x)
        dist.all_to_all_single(out, x.contiguous(), group=group)
        return out

    @staticmethod
    def backward(context: torch.autograd.Function, gradient: Tensor) -> tuple[Tensor, None]:
        return AllToAll.apply(gradient, context.group), None


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs * WIDTH, outputs * WIDTH, bias=False)


def model(layers: int = LAYERS, block: type[Block] = Block) -> nn.Sequential:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return nn.Sequential(*(block() for _ in range(layers)))


def batch(seed: int, sequences: int = SEQUENCES) -> Tensor:
    generator = torch.Generator(DEVICE).manual_seed(seed)
    return torch.randn(sequences, SEQUENCE, WIDTH, device=DEVICE, generator=generator)


def descent(net: nn.Module, backend: str | None) -> torch.optim.SGD:
    optimizer = torch.optim.SGD(net.parameters(), 1e-2, foreach=False)
    if backend == "fake":
        # It leaves garbage in gradients, and weights of NaN would make the arithmetic faster.
        zeros = [(weight, torch.zeros_like(weight)) for weight in net.parameters()]

        def replace_gradients(*_: object) -> None:
            for weight, zero in zeros:
                weight.grad = zero

        optimizer.register_step_pre_hook(replace_gradients)
    return optimizer


def training(net: nn.Module, x: Tensor, backend: str | None) -> Step:
    optimizer = descent(net, backend)

    def step() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = net(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@functools.cache
def groups(backend: str) -> dict[str, dist.ProcessGroup]:
    """This rank's group of all ranks, of two neighbours, and of one rank from each such pair."""
    ranks = torch.arange(dist.get_world_size())
    shapes = {"all": ranks[None], "pair": ranks.view(-1, 2), "across": ranks.view(-1, 2).T}
    make = functools.partial(dist.new_subgroups_by_enumeration, backend=backend, timeout=TIMEOUT)
    return {name: make(members.tolist())[0] for name, members in shapes.items()}


def mesh(backend: str, *names: str) -> DeviceMesh:
    chosen = [groups(backend)[name] for name in names]
    if len(names) == 1:
        return DeviceMesh.from_group(chosen[0], DEVICE, mesh_dim_names=names)
    ranks = torch.arange(dist.get_world_size()).view(-1, 2)
    return DeviceMesh.from_group(chosen, DEVICE, mesh=ranks, mesh_dim_names=names)


def sharded(net: nn.Sequential, over: DeviceMesh) -> nn.Module:
    for part in (*net, net):
        fully_shard(part, mesh=over, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    return net


def ddp(backend: str | None) -> Step:
    net: nn.Module = model()
    if backend:
        group = groups(backend)["all"]
        net = DistributedDataParallel(net, process_group=group, gradient_as_bucket_view=True)
    if backend == "fake":
        net.register_comm_hook(None, noop_hook)  # That backend's futures have no value.
    return training(net, batch(dist.get_rank()), backend)


def fsdp(backend: str | None, names: tuple[str, ...] = ("all",)) -> Step:
    net = sharded(model(), mesh(backend, *names)) if backend else model().bfloat16()
    return training(net, batch(dist.get_rank()).bfloat16(), backend)


def hsdp(backend: str | None) -> Step:
    return fsdp(backend, ("across", "pair"))


def fsdp_tp(backend: str | None) -> Step:
    if not backend:
        return fsdp(None)
    net, both = model(), mesh(backend, "across", "pair")
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    plan |= dict.fromkeys(("out", "down"), RowwiseParallel())
    for block in net:
        parallelize_module(block, both["pair"], plan, src_data_rank=None)
    x = batch(dist.get_rank() // 2, 2 * SEQUENCES).bfloat16()
    return training(sharded(net, both["across"]), x, backend)


def pipeline_ddp(backend: str | None) -> Step:
    """Two stages. The micro-batches' forward passes all come before their backward ones."""
    rank, net = dist.get_rank(), model(LAYERS // 2)
    is_first, other = rank % 2 == 0, rank ^ 1
    parts = batch(rank // 2, 2 * SEQUENCES).chunk(4)
    optimizer = descent(net, backend)

    def send(x: Tensor) -> None:
        if backend:
            dist.send(x.detach(), other, groups(backend)["pair"])

    def receive(like: Tensor) -> Tensor:
        x = like.detach().clone()
        if backend:
            dist.recv(x, other, groups(backend)["pair"])
        return x

    def step() -> Tensor:
        passes = []
        for part in parts:
            x = part if is_first else receive(part).requires_grad_()
            with torch.autocast(DEVICE, torch.bfloat16):
                passes.append((x, net(x)))
            if is_first:
                send(passes[-1][1])
        for x, y in passes:
            loss = y.square().mean()
            y.backward(receive(y)) if is_first else loss.backward()
            if not is_first:
                send(x.grad)
        if backend:
            group, average = groups(backend)["across"], dist.ReduceOp.AVG
            for work in [dist.all_reduce(p.grad, average, group, True) for p in net.parameters()]:
                work.wait()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def experts(backend: str | None) -> Step:
    net = model(block=ExpertBlock)
    for block in net:
        block.group = None if backend in (None, "fake") else groups(backend)["all"]
    return training(net, batch(dist.get_rank()), backend)


def decode(backend: str | None, summed: int = 4096) -> Step:
    """One token through 32 layers of width 4096 in a graph, with two all-reduces in each layer."""
    torch.manual_seed(dist.get_rank())
    shard, like = 4096 // dist.get_world_size(), {"device": DEVICE, "dtype": torch.bfloat16}
    shapes = (4096, shard), (shard, 4096)
    weights = [[torch.randn(shape, **like) / 64 for shape in shapes] for _ in range(64)]
    token = torch.ones(1, 4096, **like)

    def step() -> None:
        x = token
        for up, down in weights:
            x = x @ up @ down
            if backend:
                dist.all_reduce(x[0, :summed], group=groups(backend)["all"])

    step()
    line_up()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    KEPT.append((graph, weights, token))
    return graph.replay


def meet(backend: str | None) -> Step:
    """Decoding in which the ranks meet as often, and sum next to nothing."""
    return decode(backend, summed=8)


def ring(backend: str | None) -> Step:
    """100 eager exchanges of 1 KiB with `batch_isend_irecv`."""
    rank, size = dist.get_rank(), dist.get_world_size()
    x, inbox = torch.zeros(2, 256, device=DEVICE)

    def step() -> None:
        for _ in range(100 if backend else 0):
            group = groups(backend)["all"]
            sends = dist.P2POp(dist.isend, x, (rank + 1) % size, group)
            receives = dist.P2POp(dist.irecv, inbox, (rank - 1) % size, group)
            for work in dist.batch_isend_irecv([sends, receives]):
                work.wait()

    return step


KEPT: list[object] = []
# Each work's name in the table, and the fewest ranks for it.
WORKS: dict[Callable[[str | None], Step], tuple[str, int]] = {
    ddp: ("DDP", 2),
    fsdp: ("FSDP2", 2),
    hsdp: ("HSDP", 4),
    fsdp_tp: ("FSDP2 x TP", 4),
    pipeline_ddp: ("pipeline x DDP", 4),
    experts: ("expert parallel", 2),
    decode: ("decoding, in a graph", 2),
    ring: ("100 rings of 1 KiB", 2),
    meet: ("decoding, with sums of 16 bytes", 2),
}


def measure(work: Callable[[str | None], Step], backends: list[str]) -> list[float]:
    """The milliseconds of a step alone, on the fake backend, and then on each of the others."""
    steps, losses = {name: work(name) for name in (None, "fake", *backends)}, {}

    def time_step(name: str | None) -> float:
        def run() -> None:
            losses[name] = steps[name]()
            torch.accelerator.synchronize() if ON_GPU else None

        return host_us(run, 1) / 1e3

    times = interleave({name: functools.partial(time_step, name) for name in steps})
    first, *others = (losses[name] for name in backends)
    if first is not None and not losses["fake"].isfinite():
        raise SystemExit(f"{work.__name__}: the fake backend's loss is not finite")
    if first is not None and not all(math.isclose(first, x, rel_tol=1e-3) for x in others):
        raise SystemExit(f"{work.__name__}: the losses differ: {losses}")
    return list(times.values())


def share(ours: float, theirs: float) -> str:
    """Of the times that two backends add to a step. Only noise makes one add nothing."""
    return f"{ours / theirs:.2f}" if min(ours, theirs) > 0 else "noise"


def main() -> None:
    by_name = {work.__name__: work for work in WORKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=", ".join(by_name))
    parser.set_defaults(works=[name for name in by_name if name != "meet"])
    parser.add_argument("--backends", nargs=2, default=BACKENDS)
    arguments = parser.parse_args()
    # NCCL refuses to share a GPU unless told to, and its ranks' blocks must all fit at once.
    size = int(os.environ["SYMWIN_SIZE"])
    sms = str(min(32, 128 // size))
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS=sms, SYMWIN_MAX_SMS=sms)
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("gloo", timeout=6 * TIMEOUT)
    if ON_GPU:
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
    (ours, theirs), rows = arguments.backends, []
    for work in (by_name[name] for name in arguments.works):
        label, fewest = WORKS[work]
        if size >= fewest:
            sits_out = fewest > 2 and ON_GPU and size > torch.cuda.device_count()
            alone, fake, *times = measure(work, [ours] if sits_out else [ours, theirs])
            cells = [f"{x:.2f}" for x in (alone, fake, *times)]
            cells += [share(times[0] - x, other - x) for other in times[1:] for x in (alone, fake)]
            rows.append([label, str(size), *cells, *[""] * (6 - len(cells))])
            if dist.get_rank() == 0:
                print(*rows[-1], file=sys.stderr)
            gc.collect()
            torch.cuda.empty_cache()
    if dist.get_rank() == 0:
        print(f"Milliseconds for a step on {torch.cuda.get_device_name() if ON_GPU else 'the CPU'}")
        shares = [f"added to {name}, {ours} / {theirs}" for name in ("alone", "fake")]
        print_table(["work", "ranks", "alone", "fake", ours, theirs, *shares], rows)
    line_up()
    os._exit(0)  # NCCL's teardown waits for ever for graphs that Python has not yet freed


if __name__ == "__main__":
    main()
