"""An all-reduce of bfloat16 in a graph, beside the fastest of SGLang's own kernels at each size.

    python benchmarks/sglang_kernels.py build
    python benchmarks/sglang_kernels.py 2        also 4 or 8 ranks

Building needs nvcc, and `pip install --no-deps sglang==1.0.1 apache-tvm-ffi`. SGLang's kernels wait
without a limit, so the ranks are streams of one process, which can be ended safely. Do not use MPS.
"""

import argparse
import ctypes
import functools
import importlib.util
import itertools
import os
import statistics
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

import symwin
from tables import binary, print_table

HERE = Path(__file__).parent
PEER = HERE.parent / ".peers/sglang_kernels.so"
SIZES = (1 << 10, 16 << 10, 128 << 10, 1 << 20, 4 << 20, 16 << 20)
ALGORITHMS = ("one-shot push", "two-shot push", "one-shot pull", "two-shot pull")
THREADS = (128, 512, 1024)
# The most that a push takes.
SLOT_BYTES = 4 << 20
CALLS, REPEATS = 100, 5


class Call(ctypes.Structure):
    _fields_: ClassVar = [
        *((name, ctypes.c_int) for name in ("algorithm", "rank", "ranks", "blocks", "threads")),
        *((name, ctypes.c_int) for name in ("vectors", "slot_bytes")),
        *((name, ctypes.c_void_p) for name in ("input", "output", "counter", "inputs", "stream")),
        *((name, ctypes.c_void_p * 8) for name in ("slots", "semaphores")),
    ]


def build() -> None:
    sglang, ffi = (
        Path(importlib.util.find_spec(name).submodule_search_locations[0])
        for name in ("sglang", "tvm_ffi")
    )
    PEER.parent.mkdir(exist_ok=True)
    command = ["nvcc", "-std=c++20", "-O3", "--expt-relaxed-constexpr", "-arch=sm_90a", "-shared"]
    command += ["-DSGL_CUDA_ARCH=900", "-Xcompiler=-fPIC", f"-I{ffi}/include"]
    command += [f"-I{sglang}/kernels/jit/{folder}" for folder in ("include", "csrc")]
    command += [HERE / "sglang_kernels.cu", f"-L{ffi}/lib", "-ltvm_ffi", "-o", PEER]
    subprocess.run([*command, f"-Xlinker=-rpath,{ffi}/lib"], check=True)


def addresses(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(x.data_ptr() for x in tensors)


class Contest:
    def __init__(self, size: int) -> None:
        self.ranks, self.sms, self.library = range(size), min(64, 128 // size), ctypes.CDLL(PEER)
        self.comms = symwin.Comm.local(size, device="cuda:0", timeout=15.0, max_sms=self.sms)
        self.streams, self.pool = (
            [torch.cuda.Stream() for _ in self.ranks],
            ThreadPoolExecutor(size),
        )
        most = SIZES[-1] // 2
        windows = self.pool.map(lambda comm: comm.window(most, "bfloat16"), self.comms)
        self.windows = [torch.from_dlpack(window.local) for window in windows]
        self.plain, self.outs, self.slots, self.semaphores, self.counters = (
            [torch.zeros(count, device="cuda", dtype=torch.bfloat16) for _ in self.ranks]
            for count in (most, most, size * SLOT_BYTES, 1 << 15, 4)
        )
        self.inputs = torch.tensor(addresses(self.plain), device="cuda")

    def time(self, reduce: Callable[[int], object], xs: list[Tensor], outs: list[Tensor]) -> float:
        """Checks a rank's call, and gives its microseconds on the slowest rank."""
        for rank, x in enumerate(xs):
            x.fill_(rank + 1)
        torch.cuda.synchronize()
        list(self.pool.map(reduce, self.ranks))
        torch.cuda.synchronize()
        if not all((out == sum(self.ranks) + len(xs)).all() for out in outs):
            raise SystemExit("a sum is wrong")
        graphs = [torch.cuda.CUDAGraph() for _ in self.ranks]
        for rank, graph in enumerate(graphs):
            with torch.cuda.graph(graph, stream=self.streams[rank]):
                for _ in range(CALLS):
                    reduce(rank)
        return statistics.median(self.replay(graphs, xs) for _ in range(REPEATS))

    def replay(self, graphs: list[torch.cuda.CUDAGraph], xs: list[Tensor]) -> float:
        for x in xs:
            x.normal_()
        torch.cuda.synchronize()
        spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in graphs]
        for graph, stream, events in zip(graphs, self.streams, spans, strict=True):
            with torch.cuda.stream(stream):
                for event in events:
                    graph.replay()
                    event.record()
        torch.cuda.synchronize()
        return max(start.elapsed_time(end) for start, end in spans) * 1e3 / CALLS

    def ours(self, memory: list[Tensor], nbytes: int) -> float:
        xs = [x[: nbytes // 2] for x in memory]
        return self.time(lambda r: self.comms[r].all_reduce(xs[r], stream=self.streams[r]), xs, xs)

    def theirs(self, nbytes: int, algorithm: str, threads: int) -> float:
        memories = self.plain, self.plain if algorithm == "two-shot pull" else self.outs
        xs, outs = ([x[: nbytes // 2] for x in memory] for memory in memories)
        vectors = nbytes // 16
        shape = len(xs), min(self.sms, max(2, vectors // threads)), threads, vectors, SLOT_BYTES

        def reduce(rank: int) -> None:
            own = addresses([xs[rank], outs[rank], self.counters[rank], self.inputs])
            peers = addresses(self.slots), addresses(self.semaphores)
            stream = self.streams[rank].cuda_stream
            call = Call(ALGORITHMS.index(algorithm), rank, *shape, *own, stream, *peers)
            self.library.all_reduce(ctypes.byref(call))

        return self.time(reduce, xs, outs)

    def row(self, nbytes: int) -> list[str]:
        fitting = [name for name in ALGORITHMS if "pull" in name or nbytes <= SLOT_BYTES]
        choices, time = itertools.product(fitting, THREADS), functools.partial(self.theirs, nbytes)
        best, algorithm = min((time(*choice), choice[0]) for choice in choices)
        ours = [self.ours(memory, nbytes) for memory in (self.windows, self.plain)]
        cells = [cell for time in ours for cell in (f"{time:.2f}", f"{best / time:.2f}x")]
        return [str(len(self.ranks)), binary(nbytes), algorithm, f"{best:.2f}", *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", choices=["build", "2", "4", "8"])
    ranks = parser.parse_args().ranks
    if ranks == "build":
        return build()
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    rows = list(map(Contest(int(ranks)).row, SIZES))
    print(f"all_reduce of bfloat16 on an {torch.cuda.get_device_name()}; µs, and ratios")
    header = ["ranks", "size", "SGLang's best kernel", "SGLang", "symwin window", "ratio, window"]
    print_table([*header, "symwin plain", "ratio, plain"], rows)


if __name__ == "__main__":
    main()
