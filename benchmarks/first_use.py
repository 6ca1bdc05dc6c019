"""How long a job takes to its first all-reduce: `python benchmarks/first_use.py -n 8 --mps`.

The options go to `symwin run`. Each round starts the job with an empty kernel cache, and then again
with the cache that this has left. A time is the median of the rounds, for the slowest rank.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import symwin
from tables import cores, print_table

ROUNDS = 3


def rank() -> None:
    """Prints the seconds for a communicator with a window, and for its first all-reduce."""
    with symwin.init(device="cpu") as host:
        host.barrier()
        began = time.monotonic()
        with symwin.init(device="cuda") as comm:
            x = comm.window(1024, "float32").local
            comm.synchronize()
            made = time.monotonic()
            comm.all_reduce(x)
            comm.synchronize()
            print(f"{[made - began, time.monotonic() - made]}\n", end="")


def job(cache: str) -> list[float]:
    command = [sys.executable, "-m", "symwin", "run", *sys.argv[1:], "--", sys.executable, __file__]
    # NVRTC has a cache of its own.
    variables = os.environ | {"SYMWIN_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
    lines = subprocess.check_output(command, env=variables, text=True).splitlines()
    return [max(times) for times in zip(*map(json.loads, lines), strict=True)]


def main() -> None:
    rounds: dict[str, list[list[float]]] = {"empty": [], "filled": []}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            for jobs in rounds.values():
                jobs.append(job(cache))
    rows = [
        [name, *(f"{statistics.median(times):.3f}" for times in zip(*jobs, strict=True))]
        for name, jobs in rounds.items()
    ]
    print(f"Seconds, with {cores()}")
    print_table(["the kernel cache", "a communicator and a window", "its first all-reduce"], rows)


if __name__ == "__main__":
    rank() if "SYMWIN_RANK" in os.environ else main()
