"""Random mixed operations for a time, after which no rank holds more than it did early on."""

import functools
import time

import numpy as np

import symwin
from harness.rank import Rank
from harness.workers import Workers
from soak.program import Program, holdings, pose_as

# How much of each holding may come and go. The allocator keeps a varying amount of freed memory.
SLACK = {"descriptors": 0, "threads": 0, "mappings": 40, "MiB": 48}


def play(job, rank, size, host, device, seconds, seed):
    pose_as(host)
    with symwin.Comm(job, rank, size, device=device, timeout=60) as comm:
        r = Rank(comm)
        program, elapsed, samples = Program(r, (seed,)), r.array(np.zeros(1)), []
        began = time.monotonic()
        while len(samples) < 4 or elapsed.read()[0] < seconds:
            comm.broadcast(elapsed.write(time.monotonic() - began), 0)
            for _ in range(20):
                program.step()
            samples.append(holdings())
        r.sync()
    return program.calls, np.array(samples)


def run(size, hosts, device, seconds, seed):
    """Gives the steps of each rank, and the holdings that have grown."""
    job, workers = symwin.unique_id(interface="lo" if hosts > 1 else None), Workers({})
    ranks = [(job, r, size, r * hosts // size, device, seconds, seed) for r in range(size)]
    results = workers.run([functools.partial(play, *rank) for rank in ranks], seconds + 150)
    workers.stop()
    # The first half warms up. A leak lifts even the least that a rank holds in the last quarter.
    parts = [np.array_split(samples, 4) for _, samples in results]
    growth = np.max([last.min(axis=0) - second.max(axis=0) for _, second, _, last in parts], axis=0)
    grown = zip(SLACK.items(), growth.tolist(), strict=True)
    leaks = [f"{more} more {name}" for (name, slack), more in grown if more > slack]
    return [calls for calls, _ in results], leaks
