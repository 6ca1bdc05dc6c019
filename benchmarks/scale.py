"""What a large job costs each rank: processes on this machine that pose as hosts of 8 ranks.

python benchmarks/scale.py [RANKS...]
"""

import argparse
import multiprocessing
import os
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import symwin
from tables import print_table

PER_HOST = 8


def memory(field: str) -> float:
    """In MiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def play(rank: int, size: int, pipe: Connection) -> None:
    os.environ["SYMWIN_HOST_ID"] = str(rank // PER_HOST)
    x = np.full(1 << 16, rank, np.float32)
    before = memory("VmRSS")
    if rank == 0:
        pipe.send(symwin.unique_id(interface="lo"))
    with symwin.Comm(pipe.recv(), rank, size, device="cpu", timeout=100, host_timeout=60) as comm:
        report = {"ready": time.monotonic(), "at first": comm.network_stats()["connections"]}
        assert comm.all_reduce(np.ones(1)) == size
        report["small"] = comm.network_stats()["connections"]
        assert (comm.all_reduce(x) == size * (size - 1) // 2).all()
        report["large"] = comm.network_stats()["connections"]
    pipe.send(report | {"memory": memory("VmHWM") - before, "closed": time.monotonic()})


def run(size: int) -> list[str]:
    context = multiprocessing.get_context("fork")
    pipes, ranks = [], []
    for rank in range(size):
        near, far = context.Pipe()
        pipes.append(near)
        ranks.append(context.Process(target=play, args=(rank, size, far), daemon=True))
        ranks[-1].start()
        far.close()
    job, began = pipes[0].recv(), time.monotonic()
    for pipe in pipes:
        pipe.send(job)
    reports = [pipe.recv() for pipe in pipes]
    for process in ranks:
        process.join()
    most = {name: max(report[name] for report in reports) for name in reports[0]}
    return [
        f"{size} on {size // PER_HOST}",
        f"{most['ready'] - began:.1f}",
        f"{most['closed'] - began:.1f}",
        *(str(most[name]) for name in ("at first", "small", "large")),
        f"{statistics.median(report['memory'] for report in reports):.1f}",
        f"{most['memory']:.1f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int, nargs="*", default=[32, 64, 128, 256])
    header = ["ranks on hosts", "made after, s", "closed after, s", "most connections at first"]
    header += ["after 8 B", "after 256 KiB", "median MiB", "most MiB"]
    print_table(header, [run(size) for size in parser.parse_args().ranks])


if __name__ == "__main__":
    main()
