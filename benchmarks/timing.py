"""Timing contenders in turn, on the ranks of torch's default process group."""

import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

import symwin

REPEATS = 9
Call = Callable[[], object]
Timer = Callable[[], float]


@contextlib.contextmanager
def job(device: str | None = "cuda", sms: int | None = None) -> Iterator[tuple[symwin.Comm, int]]:
    """This rank's communicator and its SMs, with a gloo group beside it. It ends the process."""
    size = int(os.environ["SYMWIN_SIZE"])
    sms = sms or min(64, 128 // size)
    comm = symwin.init(device=device, timeout=60.0, max_sms=sms)
    if comm.device == "cpu":
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // size, 1))
    else:
        torch.cuda.set_device(comm.device)
        torch.cuda.set_stream(torch.cuda.Stream())
    # NCCL refuses to share a GPU unless told to, and all its ranks' blocks must fit on it at once.
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS=str(sms), NCCL_IB_DISABLE="1")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    store = os.path.join(tempfile.gettempdir(), f"symwin-benchmark-{os.getppid()}")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=comm.rank, world_size=size)
    yield comm, sms
    comm.close()
    with contextlib.suppress(FileNotFoundError):
        os.unlink(store)
    sys.stdout.flush()
    os._exit(0)  # NCCL's teardown waits for ever for graphs that Python has not yet freed


def line_up() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.barrier()


def host_us(call: Call, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) / calls * 1e6


def second_run_us(run: Call) -> float:
    """The first run lines the ranks up, and the second is timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for event in events:
        run()
        event.record()
    events[1].synchronize()
    return events[0].elapsed_time(events[1]) * 1e3


def stream_timer(call: Call, calls: int) -> Timer:
    """The GPU's time for one of `calls` eager calls."""
    return lambda: second_run_us(lambda: host_us(call, calls)) / calls


def graph_timer(call: Call, calls: int, refresh: Call = lambda: None) -> Timer:
    """The same in a CUDA graph. `refresh` comes before each timing."""
    graph = torch.cuda.CUDAGraph()
    line_up()
    graph.capture_begin(capture_error_mode="thread_local")
    for _ in range(calls):
        call()
    graph.capture_end()

    def timer() -> float:
        refresh()
        return second_run_us(graph.replay) / calls

    return timer


def interleave(timers: dict[str, Timer]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(REPEATS):
        for name, timer in timers.items():
            line_up()
            samples[name].append(timer())
    medians = torch.tensor([statistics.median(times) for times in samples.values()])
    dist.all_reduce(medians, dist.ReduceOp.MAX)
    return dict(zip(timers, medians.tolist(), strict=True))


def copy_rate() -> float:
    """Bytes read and written in a microsecond by the fastest copy, with the GPU to itself."""
    source, target = torch.empty(2, 256 << 20, device="cuda").normal_()
    copies = {
        "memcpy": lambda: target.copy_(source),
        "kernel": lambda: torch.neg(source, out=target),
    }
    alone = dist.get_rank() == 0
    timers = {
        name: stream_timer(copy, 1) if alone else lambda: 0.0 for name, copy in copies.items()
    }
    return 2 * source.nbytes / min(interleave(timers).values())
