"""Communication inside a kernel, in three languages and beside NVSHMEM, interleaved.

    python benchmarks/device.py build
    symwin run --mps -n 2 -- python benchmarks/device.py latency      also with more ranks
    symwin run --mps -n 2 -- python benchmarks/device.py bandwidth

It needs torch, Triton, CuTe DSL, nvcc and the NVSHMEM wheel that comes with torch. Each contender
runs one block, and gets its best block size and form of the call.
"""

import argparse
import ctypes
import functools
import importlib.util
import itertools
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

import symwin
from tables import binary, print_table

HERE = Path(__file__).parent
PEER = HERE.parent / ".peers/device_nvshmem.so"
ROUNDS, REPEATS = 500, 7
# An address may lie in the near or the far half of the L2, so a launch goes through several.
PLACES = 8
THREADS = (32, 256, 1024)
# The elements of a put. None is the barrier.
MOST = 4096
CASES = (2, MOST, None)

Launch = Callable[[], object]


def build() -> None:
    wheel = Path(importlib.util.find_spec("nvidia.nvshmem").submodule_search_locations[0])
    PEER.parent.mkdir(exist_ok=True)
    command = ["nvcc", "-O3", "-arch=sm_90", "-rdc=true", "-shared", "-Xcompiler", "-fPIC"]
    command += [f"-I{wheel}/include", f"-L{wheel}/lib", "-lnvshmem_device"]
    command += ["-l:libnvshmem_host.so.3", HERE / "device_nvshmem.cu", "-o", PEER]
    subprocess.run(command, check=True)


class Nvshmem:
    def __init__(self, comm: symwin.Comm, values: torch.Tensor) -> None:
        os.environ.update(NVSHMEM_REMOTE_TRANSPORT="none", NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="lo")
        os.environ.update(NVSHMEM_SYMMETRIC_SIZE="64M", NVSHMEM_DISABLE_NCCL="1")
        self.library = ctypes.CDLL(PEER)
        token = torch.zeros(self.library.id_bytes(), dtype=torch.uint8)
        if comm.rank == 0:
            self.call("make_id", token)
        token = comm.broadcast(token.cuda(), 0).cpu()
        self.call("start", token, comm.rank, comm.size, values.device.index, values, MOST, PLACES)

    def call(self, name: str, *arguments: torch.Tensor | int) -> None:
        words = [ctypes.c_void_p(x.data_ptr()) if torch.is_tensor(x) else x for x in arguments]
        if code := getattr(self.library, name)(*words):
            raise RuntimeError(f"NVSHMEM's {name} failed with {code}")

    def launches(self, threads: int, count: int | None) -> Iterator[Launch]:
        for form in range(4 if count else 2):
            rest = (
                ("launch_ping_pong", threads, form, count)
                if count
                else ("launch_barriers", threads, form)
            )
            yield functools.partial(self.call, *rest, ROUNDS)


def own_launches(places: list[tuple], threads: int, count: int | None) -> dict[str, Launch]:
    import device_dsl as dsl

    name, numbers = ("ping_pong", (count, ROUNDS)) if count else ("barriers", (ROUNDS,))
    places = places if count else [places[0][:1]] * PLACES
    owners = places[0]
    source, device = (HERE / "device.cu").read_text(), owners[0].device
    kernel = symwin.Kernel(f"#define SYMWIN_ONE_HOST\n{source}", name, device=device)
    whole = symwin.Kernel(f"#define THREADS {threads}\n{source}", name, device=device)
    in_cpp = [[*owners, *np.int32(numbers)] for owners in places]
    in_triton = [[*map(dsl.ts.handle, owners), *numbers] for owners in places]
    in_cute = [[*map(dsl.cs.handle, owners), *numbers] for owners in places]
    triton_kernel, warps = getattr(dsl, f"triton_{name}"), threads // 32
    triton_kernel.warmup(*in_triton[0], num_warps=warps, grid=(1,))
    cute_kernel = dsl.cute.compile(getattr(dsl, f"cute_{name}"), threads, *in_cute[0])
    return {
        "C++": lambda: [kernel.launch(*each, grid=1, block=threads) for each in in_cpp],
        "C++, any hosts": lambda: [whole.launch(*each, grid=1, block=threads) for each in in_cpp],
        "Triton": lambda: [triton_kernel[(1,)](*each, num_warps=warps) for each in in_triton],
        "CuTe": lambda: [cute_kernel(*each) for each in in_cute],
    }


def microseconds(comm: symwin.Comm, launch: Launch) -> float:
    """The slowest rank's time for one launch."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    comm.barrier()
    start.record(), launch(), end.record()
    comm.synchronize()
    time = torch.tensor([1e3 * start.elapsed_time(end)], device="cuda")
    return comm.all_reduce(time, op="max").item()


def best_medians(comm: symwin.Comm, launches: list[tuple[str, Launch]]) -> dict[str, float]:
    runs = [[microseconds(comm, launch) for _, launch in launches] for _ in range(1 + REPEATS)]
    best: dict[str, float] = {}
    for (name, _), times in zip(launches, zip(*runs[1:], strict=True), strict=True):
        best[name] = min(best.get(name, np.inf), statistics.median(times))
    return best


def latency(comm: symwin.Comm) -> tuple[list[str], list[list[str]]]:
    values = torch.arange(MOST, dtype=torch.int32, device="cuda") + comm.rank + 1
    device_comm, window = comm.device_comm(), functools.partial(comm.window, MOST, "int32")
    places = [(device_comm, window(), window(), comm.signals(1)) for _ in range(PLACES)]
    for _, outbox, _, _ in places:
        torch.from_dlpack(outbox.local).copy_(values)
    inbox = places[-1][2]
    peer, received, rows = Nvshmem(comm, values), torch.empty_like(values), []
    for count in CASES if comm.size == 2 else [None]:
        launches = []
        # NVSHMEM's barrier has too many registers for the largest block.
        for threads in THREADS if count else THREADS[:-1]:
            launches += own_launches(places, threads, count).items()
            launches += zip(itertools.repeat("NVSHMEM"), peer.launches(threads, count))
        for name, launch in launches if count else []:
            torch.from_dlpack(inbox.local).zero_()
            microseconds(comm, launch)
            inbox.get(comm.rank, received)
            if name == "NVSHMEM":
                peer.call("read_inbox", received, MOST)
            assert (received == values + 1 - 2 * comm.rank)[:count].all(), name
        hops = PLACES * ROUNDS * (2 if count else 1)
        times = {name: time / hops for name, time in best_medians(comm, launches).items()}
        case = f"put with signal, {binary(4 * count)}" if count else f"barrier, {comm.size} ranks"
        ratio = times["NVSHMEM"] / times["C++"]
        rows.append([case, *(f"{time:.2f}" for time in times.values()), f"{ratio:.2f}x"])
    peer.call("stop")
    return ["µs", *times, "NVSHMEM / C++"], rows


def bandwidth(comm: symwin.Comm) -> tuple[list[str], list[list[str]]]:
    """Rank 0 puts from the host's side, while rank 1 only waits."""
    window, ready, rows = comm.window(1 << 30, "uint8"), comm.signals(1)[0], []
    source, target = (
        torch.randint(256, window.shape, dtype=torch.uint8, device="cuda") for _ in range(2)
    )
    for nbytes in (64 << 20, 256 << 20, 1 << 30):
        x, out = source[:nbytes], target[:nbytes]
        calls = {
            "put": functools.partial(window.put, 1, x, signal=ready),
            "get": functools.partial(window.get, 1, out),
            "copy": functools.partial(out.copy_, x),
        }
        if comm.rank == 0:
            calls["put"](), calls["get"]()
            assert torch.equal(x, out)
        repeated = [
            (name, lambda call=call: comm.rank == 0 and [call() for _ in range(10)])
            for name, call in calls.items()
        ]
        times = best_medians(comm, repeated)
        rates = [f"{2 * 10 * nbytes / time / 1e6:.2f}" for time in times.values()]
        rows.append([binary(nbytes), *rates, f"{times['copy'] / times['put']:.0%}"])
    return ["TB/s", *times, "put / copy"], rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["build", "latency", "bandwidth"])
    what = parser.parse_args().what
    if what == "build":
        return build()
    if what == "latency":
        # NVSHMEM shares a GPU only if the ranks' shares add up to no more than the whole.
        share = 100 // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        os.environ["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(share)
    with symwin.init(device="cuda") as comm:
        torch.cuda.set_device(comm.device)
        table = latency(comm) if what == "latency" else bandwidth(comm)
        if comm.rank == 0:
            print_table(*table)


if __name__ == "__main__":
    main()
