"""What starting, waiting, losing a rank and compiling cost: `python benchmarks/costs.py`."""

import argparse
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue

import symwin
from tables import print_table

Report = Callable[[float, float], None]


def start(job: bytes, rank: int, device: str, report: Report) -> None:
    began = time.monotonic()
    with symwin.Comm(job, rank, 8, device=device) as comm:
        comm.barrier()
        report(began, time.monotonic())


def wait(job: bytes, rank: int, device: str, report: Report) -> None:
    with symwin.Comm(job, rank, 2, device=device) as comm:
        time.sleep(rank)
        began = time.process_time()
        comm.barrier()
        comm.synchronize()
        report(began, time.process_time())


def lose(job: bytes, rank: int, device: str, report: Report) -> None:
    comm = symwin.Comm(job, rank, 4, device=device)
    if rank == 2:
        time.sleep(0.3)
        report(time.monotonic(), 0)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        comm.barrier()
        comm.synchronize()
    except symwin.PeerLost:
        noticed = time.monotonic()
        with comm.shrink():
            report(noticed, time.monotonic())


def run(
    body: Callable[[bytes, int, str, Report], None], size: int, device: str
) -> list[tuple[float, float]]:
    """Each rank's two times."""
    context, job = multiprocessing.get_context("fork"), symwin.unique_id()
    queue: SimpleQueue[tuple[float, float]] = context.SimpleQueue()
    ranks = [
        context.Process(target=body, args=(job, r, device, lambda *times: queue.put(times)))
        for r in range(size)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return [queue.get() for _ in ranks if not queue.empty()]


def time_compiler() -> None:
    """Logs the time for each kernel. At a first use, those of a reduction compile side by side."""
    command = [sys.executable, "-m", "symwin", "warm", "-n", "8", "--arch", "sm_90"]
    with tempfile.TemporaryDirectory() as cache:
        for dtype, op, log in [
            ("uint8", "min", "off"),
            ("float32", "sum", "info"),
            ("bfloat16", "sum", "info"),
            ("float8_e4m3fn", "avg", "info"),
        ]:
            environment = {**os.environ, "SYMWIN_CACHE": cache, "SYMWIN_LOG": log}
            environment["CUDA_CACHE_DISABLE"] = "1"  # NVRTC has a cache of its own
            options = ["--dtypes", dtype, "--ops", op]
            subprocess.run([*command, *options], env=environment, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", default="cpu", help="it kills a rank, so never use it under MPS"
    )
    parser.add_argument("--compile", action="store_true", help="also time the compiler")
    options = parser.parse_args()
    if options.compile:
        time_compiler()
    began, ready = zip(*run(start, 8, options.device), strict=True)
    busy = max(after - before for before, after in run(wait, 2, options.device))
    (died, _), *survivors = sorted(run(lose, 4, options.device))
    noticed, shrunk = (max(times) for times in zip(*survivors, strict=True))
    rows = [
        ["8 ranks start", f"{max(ready) - min(began):.3f} s"],
        ["A rank that waits for a second", f"{busy:.1%} of a core"],
        ["From a rank's death until every survivor has raised", f"{noticed - died:.3f} s"],
        ["From then until they have shrunk", f"{shrunk - noticed:.3f} s"],
    ]
    print_table(["", ""], rows)


if __name__ == "__main__":
    main()
