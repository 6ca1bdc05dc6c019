"""Timing contenders in turn, on the ranks of torch's default process group."""

import statistics
from collections.abc import Callable

import torch
import torch.distributed as dist

REPEATS = 9


def line_up() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    dist.barrier()


def second_run_us(run: Callable[[], object]) -> float:
    """The first run lines the ranks up, and the second is timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for event in events:
        run()
        event.record()
    events[1].synchronize()
    return events[0].elapsed_time(events[1]) * 1e3


def interleave(timers: dict[str, Callable[[], float]]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(REPEATS):
        for name, timer in timers.items():
            line_up()
            samples[name].append(timer())
    medians = torch.tensor([statistics.median(times) for times in samples.values()])
    dist.all_reduce(medians, dist.ReduceOp.MAX)
    return dict(zip(timers, medians.tolist(), strict=True))
