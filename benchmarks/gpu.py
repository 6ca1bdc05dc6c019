"""symwin's collectives beside NCCL's and torch's symmetric memory, interleaved, in CUDA graphs.

    symwin run --mps -n 4 -- python benchmarks/gpu.py [OPERATION ...]

It needs torch, nccl4py, and NCCL 2.30 or newer as the NCCL that the process loads. A size is that
of the longer buffer. Each figure is the slowest rank's median, and every result is checked first.
symwin stages ordinary memory here, as it does outside graphs.
"""

import argparse
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import nccl.core as nccl
import nccl.core.interop.torch as nccl_torch
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as torch_symmetric
import triton
import triton.language as tl

import symwin
from tables import MEMORIES, binary, print_ratios, print_table
from timing import Timer, copy_rate, graph_timer, host_us, interleave, job, line_up, stream_timer

KIB, MIB = 1 << 10, 1 << 20
OPERATIONS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "ring"]

# Takes an input and an output, and gives the result where that is neither.
Operation = Callable[[torch.Tensor, torch.Tensor], object]


@dataclass
class Contender:
    name: str
    memory: list[torch.Tensor]
    operations: dict[str, Operation]
    most_bytes: int = 1 << 62


@triton.jit
def copy_kernel(source: tl.tensor, target: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    for start in range(tl.program_id(0) * BLOCK, count, tl.num_programs(0) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        tl.store(target + at, tl.load(source + at))


def capped_copy_rate(sms: int) -> float:
    """As `copy_rate`, when each rank copies with a block on each of `sms` SMs."""
    source, target = torch.empty(2, 64 << 20, device="cuda").normal_()
    copy = functools.partial(copy_kernel[sms,], source, target, len(source), num_warps=32)
    timers = {str(n): stream_timer(functools.partial(copy, n), 1) for n in (1 << 14, 1 << 15)}
    return 2 * source.nbytes * ranks_on_gpu() / min(interleave(timers).values())


def ranks_on_gpu() -> int:
    return -(-dist.get_world_size() // torch.cuda.device_count())


def plain_memory(most: int) -> list[torch.Tensor]:
    return [torch.empty(most, dtype=torch.uint8, device="cuda") for _ in range(2)]


def symwin_contenders(comm: symwin.Comm, most: int) -> Iterator[Contender]:
    def ring(x: torch.Tensor, out: torch.Tensor) -> None:
        with comm.batch():
            comm.send(x, (comm.rank + 1) % comm.size)
            comm.recv(out, (comm.rank - 1) % comm.size)

    operations: dict[str, Operation] = {
        "all_reduce": lambda x, _: comm.all_reduce(x),
        "all_gather": comm.all_gather,
        "reduce_scatter": comm.reduce_scatter,
        "all_to_all": comm.all_to_all,
        "broadcast": lambda x, _: comm.broadcast(x, 0),
        "ring": ring,
    }
    windows = [torch.from_dlpack(comm.window(most, "uint8").local) for _ in range(2)]
    yield Contender("symwin window", windows, operations)
    yield Contender("symwin plain", plain_memory(most), operations)


def nccl_contenders(rank: int, size: int, most: int) -> Iterator[Contender]:
    token = [nccl.get_unique_id().as_bytes]
    dist.broadcast_object_list(token)
    comm = nccl.Communicator.init(size, rank, nccl.UniqueId.from_bytes(token[0]))
    stream = torch.cuda.current_stream().cuda_stream

    def ring(x: torch.Tensor, out: torch.Tensor) -> None:
        with nccl.group():
            comm.send(x, (rank + 1) % size, stream=stream)
            comm.recv(out, (rank - 1) % size, stream=stream)

    operations: dict[str, Operation] = {
        "all_reduce": lambda x, _: comm.allreduce(x, x, nccl.SUM, stream=stream),
        "all_gather": lambda x, out: comm.allgather(x, out, stream=stream),
        "reduce_scatter": lambda x, out: comm.reduce_scatter(x, out, nccl.SUM, stream=stream),
        "all_to_all": lambda x, out: comm.alltoall(x, out, stream=stream),
        "broadcast": lambda x, _: comm.broadcast(x, x, 0, stream=stream),
        "ring": ring,
    }
    registered = [nccl_torch.empty(most, dtype=torch.uint8) for _ in range(2)]
    for memory in registered:
        comm.register_window(memory, nccl.WindowFlag.COLL_SYMMETRIC)
    yield Contender("NCCL window", registered, operations)
    yield Contender("NCCL plain", plain_memory(most), operations)


def torch_contenders(size: int, most: int) -> Iterator[Contender]:
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    group, ops = dist.group.WORLD.group_name, torch.ops.symm_mem
    shared = torch_symmetric.empty(most, dtype=torch.uint8, device=torch.cuda.current_device())
    torch_symmetric.rendezvous(shared, group)
    # With 8 ranks on one GPU, the grids of torch's larger messages do not fit at once and hang.
    crowded = size > 4 * torch.cuda.device_count()
    for name, function, limit in [
        ("torch two-shot", ops.two_shot_all_reduce_, MIB if crowded else most),
        ("torch one-shot", ops.one_shot_all_reduce, 128 * KIB if crowded else MIB),
    ]:
        yield Contender(
            name, [shared] * 2, {"all_reduce": lambda x, _, f=function: f(x, "sum", group)}, limit
        )


def example(operation: str, count: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's input, and the output that it should get."""
    rank, size = dist.get_rank(), dist.get_world_size()
    pattern = (
        torch.arange(count // size if operation == "all_gather" else count, device="cuda") % 13
    ).to(dtype)
    total = pattern * size + size * (size - 1) // 2
    expected = {
        "all_reduce": lambda: total,
        "all_gather": lambda: torch.cat([pattern + r for r in range(size)]),
        "reduce_scatter": lambda: total.chunk(size)[rank],
        "all_to_all": lambda: torch.cat([pattern.chunk(size)[rank] + r for r in range(size)]),
        "broadcast": lambda: pattern,
        "ring": lambda: pattern + (rank - 1) % size,
    }
    return pattern + rank, expected[operation]()


def device_timer(contender: Contender, operation: str, nbytes: int, dtype: torch.dtype) -> Timer:
    own, expected = example(operation, nbytes // dtype.itemsize, dtype)
    x, out = (
        m[: t.nbytes].view(dtype) for m, t in zip(contender.memory, (own, expected), strict=True)
    )
    call = functools.partial(contender.operations[operation], x.copy_(own), out)
    line_up()
    result = call()
    if not isinstance(result, torch.Tensor):
        result = x if operation in ("all_reduce", "broadcast") else out
    if not torch.equal(result, expected):
        raise SystemExit(f"{contender.name} gave a wrong {operation} of {nbytes} bytes")
    return graph_timer(call, 100 if nbytes <= MIB else 10 if nbytes <= 16 * MIB else 3, x.normal_)


def measure(field: list[Contender], operation: str, nbytes: int, dtype: str) -> dict[str, float]:
    able = [c for c in field if operation in c.operations and nbytes <= c.most_bytes]
    return interleave(
        {c.name: device_timer(c, operation, nbytes, getattr(torch, dtype)) for c in able}
    )


def ratio(us: dict[str, float], memory: str) -> float:
    """To the fastest peer on that kind of memory. torch has only windows."""
    peers = (f"NCCL {memory}", *["torch"] * (memory == "window"))
    return min(t for name, t in us.items() if name.startswith(peers)) / us[f"symwin {memory}"]


def all_reduce_row(
    nbytes: int, times: list[dict[str, float]], rate: float, has_torch: bool
) -> dict[str, str]:
    """`times` has an entry for each dtype. The times shown are the first's."""
    size, us = dist.get_world_size(), times[0]
    torch_best = min((t for name, t in us.items() if name.startswith("torch")), default=None)
    copy_us = 2 * ranks_on_gpu() * nbytes / rate
    row = {"ranks": str(size), "size": binary(nbytes)}
    for memory in MEMORIES:
        row |= {name: f"{us[name]:.2f}" for name in (f"symwin {memory}", f"NCCL {memory}")}
        if memory == "window":
            if has_torch:
                row["torch"] = f"{torch_best:.2f}" if torch_best else "hangs"
            row["of copy"] = f"{copy_us / us['symwin window']:.0%}" if nbytes > 64 * MIB else ""
        row[f"ratio, {memory}"] = " / ".join(f"{ratio(each, memory):.2f}x" for each in times)
    return row


def report_all_reduce(field: list[Contender], options: argparse.Namespace) -> None:
    rate = capped_copy_rate(options.sms) if options.sms else copy_rate()
    card, rows = torch.cuda.get_device_name(), []
    for nbytes in options.sizes:
        times = [measure(field, "all_reduce", nbytes, dtype) for dtype in options.dtypes]
        rows.append(all_reduce_row(nbytes, times, rate, has_torch=not options.sms))
    if dist.get_rank() == 0:
        dtypes = " / ".join(options.dtypes)
        print(f"all_reduce on an {card}; µs for {options.dtypes[0]}, and ratios for {dtypes}")
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    if not options.sms:
        report_host_time(field, rate)


def report_host_time(field: list[Contender], rate: float) -> None:
    x = torch.zeros(KIB // 4, device="cuda")
    eager = {c.name: functools.partial(c.operations["all_reduce"], x, x) for c in field}
    plain = {n: functools.partial(host_us, c, 200) for n, c in eager.items() if "plain" in n}
    host = [f"{us:.1f}" for us in interleave(plain).values()]
    if dist.get_rank() == 0:
        print("The host's time for an eager call from Python, and the card's copy rate")
        header = ["ranks", "symwin, µs", "nccl4py, µs", "read plus written, TB/s"]
        print_table(header, [[str(dist.get_world_size()), *host, f"{rate / 1e6:.2f}"]])


def report_others(field: list[Contender], options: argparse.Namespace) -> None:
    ratios, dtype = {}, options.dtypes[0]
    for operation in (name for name in options.operations if name != "all_reduce"):
        times = [measure(field, operation, nbytes, dtype) for nbytes in options.sizes]
        by_memory = {memory: [ratio(us, memory) for us in times] for memory in MEMORIES}
        ratios[f"{operation}, {dist.get_world_size()} ranks"] = by_memory
    if ratios and dist.get_rank() == 0:
        print(f"Ratios to NCCL in {dtype}, as window / plain")
        print_ratios(options.sizes, ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [KIB, 16 * KIB, 128 * KIB, MIB, 16 * MIB, 256 * MIB]
    parser.add_argument("operations", nargs="*", default=OPERATIONS, help=", ".join(OPERATIONS))
    parser.add_argument("--sizes", type=int, nargs="+", default=sizes, help="in bytes")
    parser.add_argument(
        "--dtypes", nargs="+", default=["float32", "bfloat16"], help="the rest for all_reduce only"
    )
    parser.add_argument("--sms", type=int, help="for each rank of NCCL and symwin")
    options = parser.parse_args()
    os.environ["SYMWIN_REGISTER"] = "0"
    with job(sms=options.sms) as (comm, _):
        most = max(options.sizes)
        field = [*symwin_contenders(comm, most), *nccl_contenders(comm.rank, comm.size, most)]
        if "all_reduce" in options.operations:
            # torch's kernels take no cap.
            torchs = [] if options.sms else torch_contenders(comm.size, most)
            report_all_reduce([*field, *torchs], options)
        report_others(field, options)


if __name__ == "__main__":
    main()
