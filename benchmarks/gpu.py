"""symwin's all-reduce beside NCCL's and torch's symmetric memory, interleaved, in CUDA graphs.

    symwin run --mps -n 4 -- python benchmarks/gpu.py

It needs torch, nccl4py, and NCCL 2.30 or newer as the NCCL that the process loads. Each figure is
the slowest rank's median. Every contender's result is checked before it is timed.
"""

import argparse
import contextlib
import os
import statistics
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

KIB, MIB = 1 << 10, 1 << 20
REPEATS = 9


@dataclass
class Contender:
    name: str
    memory: torch.Tensor
    all_reduce: Callable[[torch.Tensor], torch.Tensor]
    most_bytes: int = 1 << 62


def contenders(comm: symwin.Comm, most: int, sms: int) -> Iterator[Contender]:
    def empty() -> torch.Tensor:
        return torch.empty(most, dtype=torch.uint8, device="cuda")

    yield Contender(
        "symwin window", torch.from_dlpack(comm.window(most, "uint8").local), comm.all_reduce
    )
    yield Contender("symwin plain", empty(), comm.all_reduce)

    # NCCL refuses to share a GPU unless told to, and all its ranks' blocks must fit on it at once.
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS=str(sms), NCCL_IB_DISABLE="1")
    token = [nccl.get_unique_id().as_bytes]
    dist.broadcast_object_list(token)
    peer = nccl.Communicator.init(comm.size, comm.rank, nccl.UniqueId.from_bytes(token[0]))
    stream, registered = (
        torch.cuda.current_stream().cuda_stream,
        nccl_torch.empty(most, dtype=torch.uint8),
    )
    window = peer.register_window(registered, nccl.WindowFlag.COLL_SYMMETRIC)

    def nccl_all_reduce(x: torch.Tensor, _keep: object = window) -> torch.Tensor:
        peer.allreduce(x, x, nccl.SUM, stream=stream)
        return x

    yield Contender("NCCL window", registered, nccl_all_reduce)
    yield Contender("NCCL plain", empty(), nccl_all_reduce)

    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    group, ops = dist.group.WORLD.group_name, torch.ops.symm_mem
    shared = torch_symmetric.empty(most, dtype=torch.uint8, device=comm.device)
    torch_symmetric.rendezvous(shared, group)
    # With 8 ranks on one GPU, the grids of torch's larger messages do not fit at once and hang.
    crowded = comm.size > 4 * torch.cuda.device_count()
    yield Contender(
        "torch two-shot",
        shared,
        lambda x: ops.two_shot_all_reduce_(x, "sum", group),
        MIB if crowded else most,
    )
    yield Contender(
        "torch one-shot",
        shared,
        lambda x: ops.one_shot_all_reduce(x, "sum", group),
        128 * KIB if crowded else MIB,
    )


def capture(call: Callable[[], object], calls: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    dist.barrier()
    graph.capture_begin(capture_error_mode="thread_local")
    for _ in range(calls):
        call()
    graph.capture_end()
    return graph


def replay_us(graph: torch.cuda.CUDAGraph) -> float:
    """The first replay lines the ranks up, and the second is timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for event in events:
        graph.replay()
        event.record()
    events[1].synchronize()
    return events[0].elapsed_time(events[1]) * 1e3


def interleave(timers: dict[str, Callable[[], float]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(REPEATS):
        for name, timer in timers.items():
            dist.barrier()
            samples[name].append(timer())
    medians = torch.tensor([statistics.median(times) for times in samples.values()])
    dist.all_reduce(medians, dist.ReduceOp.MAX)
    return dict(zip(timers, medians.tolist(), strict=True))


def device_us(field: list[Contender], nbytes: int, dtype: torch.dtype) -> dict[str, float]:
    rank, size, calls = dist.get_rank(), dist.get_world_size(), 100 if nbytes <= MIB else 10
    pattern = (torch.arange(nbytes // dtype.itemsize, device="cuda") % 13).to(dtype)
    timers = {}
    for contender in (c for c in field if nbytes <= c.most_bytes):
        x = contender.memory[:nbytes].view(dtype).copy_(pattern + rank)
        expected = pattern * size + size * (size - 1) // 2
        torch.cuda.synchronize()
        dist.barrier()
        if not torch.equal(contender.all_reduce(x), expected):
            raise SystemExit(f"{contender.name} gave a wrong result at {nbytes} bytes")
        graph = capture(lambda c=contender, x=x: c.all_reduce(x), calls)

        def timer(graph: torch.cuda.CUDAGraph = graph, x: torch.Tensor = x) -> float:
            x.normal_()
            return replay_us(graph) / calls

        timers[contender.name] = timer
    return interleave(timers)


def host_us(field: list[Contender]) -> dict[str, float]:
    def timer(contender: Contender) -> float:
        x, call = contender.memory[:KIB].view(torch.float32), contender.all_reduce
        start = time.perf_counter()
        for _ in range(200):
            call(x)
        elapsed = time.perf_counter() - start
        torch.cuda.synchronize()
        return elapsed / 200 * 1e6

    return interleave({c.name: lambda c=c: timer(c) for c in field if c.name.endswith("plain")})


def copy_rate() -> float:
    """Bytes read and written in a microsecond by the fastest copy, with the GPU to itself."""
    source, target = torch.empty(2, 256 * MIB, device="cuda").normal_()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timer(copy: Callable[[], object]) -> float:
        if dist.get_rank() > 0:
            return 0.0
        for event in (start, end):
            copy()
            event.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    copies = {
        "memcpy": lambda: target.copy_(source),
        "kernel": lambda: torch.neg(source, out=target),
    }
    torch.cuda.synchronize()
    times = interleave({name: lambda copy=copy: timer(copy) for name, copy in copies.items()})
    return 2 * source.nbytes / min(times.values())


def row(nbytes: int, us: dict[str, float], copy_us: float) -> list[str]:
    torch_best = min((t for name, t in us.items() if name.startswith("torch")), default=None)
    window, plain = us["symwin window"], us["symwin plain"]
    best = min(us["NCCL window"], torch_best or us["NCCL window"])
    return [
        binary(nbytes),
        *(f"{t:.2f}" if t else "hangs" for t in (window, us["NCCL window"], torch_best)),
        f"{best / window:.2f}x",
        f"{copy_us / window:.0%}",
        *(f"{t:.2f}" for t in (plain, us["NCCL plain"])),
        f"{us['NCCL plain'] / plain:.2f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [KIB, 16 * KIB, 128 * KIB, MIB, 16 * MIB, 256 * MIB]
    parser.add_argument("--sizes", type=int, nargs="+", default=sizes, help="in bytes")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--sms", type=int, help="for each rank of NCCL and symwin")
    options = parser.parse_args()

    size = int(os.environ["SYMWIN_SIZE"])
    sms = options.sms or min(64, 128 // size)
    comm = symwin.init(device="cuda", timeout=60.0, max_sms=sms)
    torch.cuda.set_device(comm.device)
    torch.cuda.set_stream(torch.cuda.Stream())
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    store = os.path.join(tempfile.gettempdir(), f"symwin-benchmark-{os.getppid()}")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=comm.rank, world_size=size)

    rate, field = copy_rate(), list(contenders(comm, max(options.sizes), sms))
    sharing = -(-size // torch.cuda.device_count())
    header = ["size", "symwin window", "NCCL window", "torch", "ratio", "of copy"]
    header += ["symwin plain", "NCCL plain", "ratio"]
    for dtype in options.dtypes:
        times = {
            nbytes: device_us(field, nbytes, getattr(torch, dtype)) for nbytes in options.sizes
        }
        if comm.rank == 0:
            print(f"{size} ranks, {torch.cuda.get_device_name()}, {dtype}, {sms} SMs a rank; µs")
            print_table(header, [row(n, us, 2 * sharing * n / rate) for n, us in times.items()])
    ours, theirs = host_us(field).values()
    if comm.rank == 0:
        print(
            f"Host time of an eager call: {ours:.1f} µs, nccl4py {theirs:.1f} µs ({theirs / ours:.2f}x)"
        )
        print(f"Copy rate: {rate / 1e6:.2f} TB/s", flush=True)
    comm.close()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(store)
    os._exit(0)  # NCCL's teardown waits for ever for graphs that Python has not yet freed


if __name__ == "__main__":
    main()
