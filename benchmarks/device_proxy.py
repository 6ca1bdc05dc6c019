"""Puts to another host: by a kernel, and by the host from either memory.

    symwin run --mps -n 2 -- python benchmarks/device_proxy.py

Two ranks pose as two hosts. On one GPU without MPS they take turns, and it times their turns.
"""

import argparse
import functools
import os
import statistics
import struct
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import symwin
from tables import binary, print_table

FILL, CHECK, PING_PONG, FLOOD = range(4)
REPEATS = 7


class Side:
    """The windows of one size on one device."""

    def __init__(self, comm: symwin.Comm, count: int) -> None:
        self.comm, self.count = comm, count
        self.outbox, self.inbox = comm.window(count, "int32"), comm.window(count, "int32")
        self.ready, self.wrong = comm.signals(2)
        self.owners = comm.device_comm(), self.outbox, self.inbox, self.ready, self.wrong

    def launch(self, what: int, rounds: int = 0, seed: int = 0, threads: int = 0) -> None:
        handles = b"".join(owner.handle for owner in self.owners)
        call = handles + struct.pack("4i", what, self.count, rounds, seed)
        kernel(self.comm.device).launch(call, grid=1, block=threads or OPTIONS.threads)

    def ping_pong(self, rounds: int) -> None:
        rank, x = self.comm.rank, self.outbox.local
        for _ in range(rounds):
            if rank == 1:
                self.ready.wait()
            self.inbox.put(1 - rank, x, signal=self.ready)
            if rank == 0:
                self.ready.wait()

    def flood(self, rounds: int, seed: int = 0) -> None:
        if self.comm.rank == 0:
            self.launch(FLOOD, rounds, seed, threads=self.count)
            self.ready.add(1)
        self.ready.wait()
        if self.comm.rank == 1:
            self.ready.add(0)

    def check(self, move: Callable[[], object], seed: int, ranks: tuple[int, ...] = (0, 1)) -> None:
        self.launch(FILL, seed=seed)
        move()
        if self.comm.rank in ranks:
            self.launch(CHECK, seed=seed)
        assert self.wrong.read() == 0
        self.comm.barrier()


@functools.cache
def kernel(device: str) -> symwin.Kernel:
    return symwin.Kernel(Path(__file__).with_suffix(".cu").read_text(), "proxy", device=device)


def seconds(near: symwin.Comm, runs: list[tuple[Side, Callable[[], object]]]) -> list[float]:
    """The median time of each run. They take turns."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + REPEATS):
        for (side, run), own in zip(runs, times, strict=True):
            near.barrier()
            start = time.perf_counter()
            run()
            side.comm.synchronize()
            own.append(time.perf_counter() - start)
    return [statistics.median(own[1:]) for own in times]


def join(near: symwin.Comm, device: str) -> symwin.Comm:
    job = symwin.unique_id(interface="lo") if near.rank == 0 else bytes(128)
    job = near.broadcast(np.frombuffer(job, np.uint8).copy(), 0).tobytes()
    os.environ.update(SYMWIN_HOST_ID=str(near.rank), NCCL_HOSTID=f"rank-{near.rank}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo")
    return symwin.Comm(job, near.rank, 2, device=device)


def measure(near: symwin.Comm, gpu: symwin.Comm, cpu: symwin.Comm) -> None:
    rows, rounds = [], OPTIONS.rounds
    for count in (2, 4096):
        side, on_cpu = Side(gpu, count), Side(cpu, count)
        by_kernel = functools.partial(side.launch, PING_PONG, rounds)
        by_host = functools.partial(side.ping_pong, rounds)
        side.check(by_kernel, 1), side.check(by_host, 2)
        from_cpu = functools.partial(on_cpu.ping_pong, rounds)
        runs = [(side, by_kernel), (side, by_host), (on_cpu, from_cpu)]
        us = [1e6 * each / (2 * rounds) for each in seconds(near, runs)]
        extra = [f"{us[0] - other:+.1f}" for other in us[1:]]
        rows.append([binary(4 * count), *(f"{each:.1f}" for each in us), *extra])
    side = Side(gpu, OPTIONS.threads)
    side.check(lambda: side.flood(1, seed=3), 3, ranks=(1,))
    large = Side(gpu, rounds << 12)
    large.check(lambda: large.ping_pong(1), 4)
    flood, bulk = seconds(
        near, [(side, lambda: side.flood(rounds)), (large, lambda: large.ping_pong(1))]
    )
    if near.rank == 0:
        header = ["put with signal, µs", "kernel", "host, GPU memory", "host, CPU memory"]
        print_table([*header, "kernel - host", "kernel - CPU"], rows)
        print(f"The ring sustains {rounds * side.count / flood:,.0f} commands a second.")
        print(f"A put of {binary(4 * large.count)} moves {8 * large.count / bulk / 1e9:.2f} GB/s.")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=1024)
parser.add_argument("--threads", type=int, default=256)
OPTIONS = parser.parse_args()


def main() -> None:
    with symwin.init(device="cpu") as near, join(near, "cuda") as gpu, join(near, "cpu") as cpu:
        measure(near, gpu, cpu)


if __name__ == "__main__":
    main()
