"""symwin's collectives beside NCCL's and torch's symmetric memory, interleaved, in CUDA graphs.

    symwin run --mps -n 4 -- python benchmarks/gpu.py [OPERATION ...]

It needs torch, nccl4py, and NCCL 2.30 or newer as the NCCL that the process loads. A size is that
of the longer buffer. Each figure is the slowest rank's median, and every result is checked first.
"""

import argparse
import contextlib
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import nccl.core as nccl
import nccl.core.interop.torch as nccl_torch
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as torch_symmetric

import symwin
from tables import binary, print_table
from timing import interleave, line_up, second_run_us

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


def nccl_contenders(rank: int, size: int, most: int, sms: int) -> Iterator[Contender]:
    # NCCL refuses to share a GPU unless told to, and all its ranks' blocks must fit on it at once.
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS=str(sms), NCCL_IB_DISABLE="1")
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


def device_timer(
    contender: Contender, operation: str, nbytes: int, dtype: torch.dtype
) -> Callable[[], float]:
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
    graph, calls = torch.cuda.CUDAGraph(), 100 if nbytes <= MIB else 10 if nbytes <= 16 * MIB else 3
    line_up()
    graph.capture_begin(capture_error_mode="thread_local")
    for _ in range(calls):
        call()
    graph.capture_end()

    def timer() -> float:
        x.normal_()
        return second_run_us(graph.replay) / calls

    return timer


def host_us(contender: Contender) -> float:
    x, call = contender.memory[0][:KIB].view(torch.float32), contender.operations["all_reduce"]
    start = time.perf_counter()
    for _ in range(200):
        call(x, x)
    return (time.perf_counter() - start) / 200 * 1e6


def copy_rate() -> float:
    """Bytes read and written in a microsecond by the fastest copy, with the GPU to itself."""
    source, target = torch.empty(2, 256 * MIB, device="cuda").normal_()
    copies = {
        "memcpy": lambda: target.copy_(source),
        "kernel": lambda: torch.neg(source, out=target),
    }
    alone = dist.get_rank() == 0
    times = interleave(
        {name: lambda c=copy: second_run_us(c) if alone else 0.0 for name, copy in copies.items()}
    )
    return 2 * source.nbytes / min(times.values())


def report(operation: str, times: dict[int, dict[str, float]], rate: float) -> None:
    """Only an all-reduce has torch among its peers, and reads and writes as a copy does."""
    extra = operation == "all_reduce"
    sharing, rows = -(-dist.get_world_size() // torch.cuda.device_count()), []
    for nbytes, us in times.items():
        torch_best = min((t for name, t in us.items() if name.startswith("torch")), default=None)
        window, plain = us["symwin window"], us["symwin plain"]
        best = min(us["NCCL window"], torch_best or us["NCCL window"])
        row = [binary(nbytes), f"{window:.2f}", f"{us['NCCL window']:.2f}"]
        row += [f"{torch_best:.2f}" if torch_best else "hangs"] * extra + [f"{best / window:.2f}x"]
        row += [f"{2 * sharing * nbytes / rate / window:.0%}"] * extra
        rows.append(
            [*row, f"{plain:.2f}", f"{us['NCCL plain']:.2f}", f"{us['NCCL plain'] / plain:.2f}x"]
        )
    header = [
        "size",
        "symwin window",
        "NCCL window",
        *["torch"] * extra,
        "ratio",
        *["of copy"] * extra,
    ]
    print_table([*header, "symwin plain", "NCCL plain", "ratio"], rows)


@contextlib.contextmanager
def job(sms: int | None = None) -> Iterator[tuple[symwin.Comm, int]]:
    """This rank's communicator and its SMs, with a gloo group beside it. It ends the process."""
    size = int(os.environ["SYMWIN_SIZE"])
    sms = sms or min(64, 128 // size)
    comm = symwin.init(device="cuda", timeout=60.0, max_sms=sms)
    torch.cuda.set_device(comm.device)
    torch.cuda.set_stream(torch.cuda.Stream())
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    store = os.path.join(tempfile.gettempdir(), f"symwin-benchmark-{os.getppid()}")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=comm.rank, world_size=size)
    yield comm, sms
    comm.close()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(store)
    sys.stdout.flush()
    os._exit(0)  # NCCL's teardown waits for ever for graphs that Python has not yet freed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [KIB, 16 * KIB, 128 * KIB, MIB, 16 * MIB, 256 * MIB]
    parser.add_argument("operations", nargs="*", default=["all_reduce"], help=", ".join(OPERATIONS))
    parser.add_argument("--sizes", type=int, nargs="+", default=sizes, help="in bytes")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--sms", type=int, help="for each rank of NCCL and symwin")
    options = parser.parse_args()
    with job(options.sms) as (comm, sms):
        compare(comm, sms, options)


def compare(comm: symwin.Comm, sms: int, options: argparse.Namespace) -> None:
    size, most = comm.size, max(options.sizes)
    rate, card = copy_rate(), torch.cuda.get_device_name()
    field = [*symwin_contenders(comm, most), *nccl_contenders(comm.rank, size, most, sms)]
    field += torch_contenders(size, most)
    for operation in options.operations:
        for dtype in options.dtypes:
            times = {}
            for nbytes in options.sizes:
                able = [c for c in field if operation in c.operations and nbytes <= c.most_bytes]
                times[nbytes] = interleave(
                    {
                        c.name: device_timer(c, operation, nbytes, getattr(torch, dtype))
                        for c in able
                    }
                )
            if comm.rank == 0:
                print(f"{operation}, {dtype}, {size} ranks, {sms} SMs a rank, {card}; µs")
                report(operation, times, rate)
    eager = {c.name: functools.partial(host_us, c) for c in field if c.name.endswith("plain")}
    ours, theirs = interleave(eager).values()
    if comm.rank == 0:
        print(f"Host time of an eager all-reduce: {ours:.1f} µs; nccl4py {theirs:.1f} µs")
        print(f"Copy rate: {rate / 1e6:.2f} TB/s")


if __name__ == "__main__":
    main()
