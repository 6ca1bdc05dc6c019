"""An all-reduce of bfloat16 in a graph, beside the kernels of SGLang, FlashInfer and vLLM.

    python benchmarks/sglang_kernels.py build
    python benchmarks/sglang_kernels.py 2        also 4 or 8 ranks

Each peer that has been built gets its fastest kernel at each size. SGLang is also shown with the
one that it would choose on NVLink. A second table has the fused norm beside FlashInfer's. Building
needs nvcc, and
`pip install --no-deps sglang==1.0.1 apache-tvm-ffi flashinfer-python==0.7.8`. These kernels wait
without a limit, so the ranks are streams of one process, which can be ended safely. Do not use MPS.
"""

import argparse
import ctypes
import functools
import importlib.util
import itertools
import os
import runpy
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

import symwin
from tables import binary, print_table

HERE = Path(__file__).parent
SGLANG, FLASHINFER = (HERE.parent / f".peers/{n}_kernels.so" for n in ("sglang", "flashinfer"))
SIZES = (1 << 10, 16 << 10, 128 << 10, 1 << 20, 4 << 20, 16 << 20)
HIDDEN, TOKENS = (4096, 8192), (1, 16, 64, 256)
# The most that a one-shot push takes.
SLOT_BYTES = 4 << 20
CALLS, REPEATS = 100, 5

# A kernel's name, and its microseconds.
Timings = Iterator[tuple[str, float]]


def package(name: str) -> Path:
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


def compile_peer(library: Path, flags: list[str]) -> None:
    library.parent.mkdir(exist_ok=True)
    command = ["nvcc", "-std=c++20", "-O3", "--expt-relaxed-constexpr", "-arch=sm_90a", "-shared"]
    command += ["-Xcompiler=-fPIC", HERE / f"{library.stem}.cu", *flags, "-o", library]
    subprocess.run(command, check=True)


def build() -> None:
    jit, ffi = package("sglang") / "kernels/jit", package("tvm_ffi")
    flags = ["-DSGL_CUDA_ARCH=900", f"-I{ffi}/include", f"-I{jit}/include", f"-I{jit}/csrc"]
    compile_peer(SGLANG, [*flags, f"-L{ffi}/lib", "-ltvm_ffi", f"-Xlinker=-rpath,{ffi}/lib"])
    data = package("flashinfer") / "data"
    flags = ["-DNDEBUG", "-use_fast_math", f"-I{data}/include", f"-I{data}/spdlog/include"]
    compile_peer(FLASHINFER, flags)


def addresses(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(x.data_ptr() for x in tensors)


def heads(memory: list[Tensor], nbytes: int) -> list[Tensor]:
    return [x[: nbytes // 2] for x in memory]


def launch(function: Callable[..., int], call: ctypes.Structure) -> None:
    if code := function(ctypes.byref(call)):
        raise SystemExit(f"a peer's launch failed with CUDA's error {code}")


class Contest:
    """The ranks, their tensors, and symwin's side."""

    def __init__(self, size: int) -> None:
        self.size, self.ranks, self.sms = size, range(size), min(64, 128 // size)
        self.comms = symwin.Comm.local(size, device="cuda:0", timeout=15.0, max_sms=self.sms)
        self.streams, self.pool = (
            [torch.cuda.Stream() for _ in self.ranks],
            ThreadPoolExecutor(size),
        )
        windows = self.pool.map(lambda comm: comm.window(SIZES[-1] // 2, "bfloat16"), self.comms)
        self.windows = [torch.from_dlpack(window.local) for window in windows]
        self.plain, self.outs, self.residuals = (self.zeros(SIZES[-1]) for _ in range(3))
        self.weight = torch.ones(max(HIDDEN), device="cuda", dtype=torch.bfloat16)
        # Room for eight ranks, which is what vLLM reads.
        self.inputs = torch.tensor(addresses(self.plain) + (0,) * (8 - size), device="cuda")

    def zeros(self, nbytes: int) -> list[Tensor]:
        return [torch.zeros(nbytes // 2, device="cuda", dtype=torch.bfloat16) for _ in self.ranks]

    def time(
        self,
        reduce: Callable[[int], object],
        xs: list[Tensor],
        outs: list[Tensor],
        is_norm: bool = False,
    ) -> float:
        """Checks a rank's call, and gives its microseconds on the slowest rank."""
        for rank in self.ranks:
            outs[rank].zero_(), self.residuals[rank].zero_(), xs[rank].fill_(rank + 1)
        torch.cuda.synchronize()
        list(self.pool.map(reduce, self.ranks))
        torch.cuda.synchronize()
        expected = 1 if is_norm else sum(self.ranks) + self.size
        if not all((out == expected).all() for out in outs):
            raise SystemExit("a result is wrong")
        graphs = [torch.cuda.CUDAGraph() for _ in self.ranks]
        for rank, graph in enumerate(graphs):
            with torch.cuda.graph(graph, stream=self.streams[rank]):
                for _ in range(CALLS):
                    reduce(rank)
        # symwin registers a graph's buffers in the background, where engines wait for that.
        time.sleep(0.06)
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

    def all_reduce(self, memory: list[Tensor], nbytes: int) -> float:
        xs = heads(memory, nbytes)
        return self.time(lambda r: self.comms[r].all_reduce(xs[r], stream=self.streams[r]), xs, xs)

    def norm(self, tokens: int, hidden: int) -> float:
        xs, residuals, outs = (
            [x.view(tokens, hidden) for x in heads(memory, 2 * tokens * hidden)]
            for memory in (self.plain, self.residuals, self.outs)
        )
        weight = self.weight[:hidden]

        def reduce(r: int) -> None:
            comm, stream = self.comms[r], self.streams[r]
            comm.all_reduce_rms_norm(xs[r], residuals[r], weight, out=outs[r], stream=stream)

        return self.time(reduce, xs, outs, is_norm=True)


class SGLangCall(ctypes.Structure):
    _fields_: ClassVar = [
        *((name, ctypes.c_int) for name in ("algorithm", "rank", "ranks", "blocks", "threads")),
        *((name, ctypes.c_int) for name in ("vectors", "slot_bytes")),
        *((name, ctypes.c_void_p) for name in ("input", "output", "counter", "inputs", "stream")),
        *((name, ctypes.c_void_p * 8) for name in ("slots", "semaphores")),
    ]


class SGLang:
    ALGORITHMS = ("one-shot push", "two-shot push", "one-shot pull", "two-shot pull")

    def __init__(self, contest: Contest) -> None:
        self.contest, self.function = contest, ctypes.CDLL(SGLANG).all_reduce
        sizes = 2 * contest.size * SIZES[-1], 1 << 16, 8
        self.slots, self.semaphores, self.counters = map(contest.zeros, sizes)

    def time(self, nbytes: int, algorithm: str, threads: int) -> float:
        c, vectors = self.contest, nbytes // 16
        xs = heads(c.plain, nbytes)
        outs = xs if algorithm == "two-shot pull" else heads(c.outs, nbytes)
        shape = c.size, min(c.sms, max(2, vectors // threads)), threads, vectors, SIZES[-1]

        def reduce(rank: int) -> None:
            own = addresses([xs[rank], outs[rank], self.counters[rank], c.inputs])
            rest = c.streams[rank].cuda_stream, addresses(self.slots), addresses(self.semaphores)
            number = self.ALGORITHMS.index(algorithm)
            launch(self.function, SGLangCall(number, rank, *shape, *own, *rest))

        return c.time(reduce, xs, outs)

    def all_reduce(self, nbytes: int) -> Timings:
        fitting = self.ALGORITHMS[nbytes > SLOT_BYTES :]
        for algorithm, threads in itertools.product(fitting, (128, 512, 1024)):
            yield algorithm, self.time(nbytes, algorithm, threads)

    def choice(self, nbytes: int) -> str:
        """What the engine's own table has for a graph on Hopper's NVLink, without multicast."""
        page = package("sglang") / "srt/distributed/device_communicators/configs"
        tables = runpy.run_path(page / "custom_all_reduce_v2.py")["_sm90_configs"](self.contest.sms)
        row = tables[self.contest.size].graph
        fields = (
            f"{name.replace('-', '_').replace(' ', '_')}_threshold" for name in self.ALGORITHMS
        )
        limits = zip(self.ALGORITHMS, (getattr(row, field) for field in fields), strict=True)
        return next(name for name, limit in limits if nbytes <= limit)


class FlashInferCall(ctypes.Structure):
    _fields_: ClassVar = [
        *((name, ctypes.c_int) for name in ("is_one_shot", "rank", "ranks", "sms", "count")),
        ("hidden", ctypes.c_int),
        *((name, ctypes.c_void_p) for name in ("input", "output", "residual", "weight", "table")),
        ("stream", ctypes.c_void_p),
        ("signals", ctypes.c_void_p * 8),
    ]


def time_in_flashinfer(
    c: Contest, function: Callable[..., int], nbytes: int, **fields: object
) -> float:
    """`tables` among the call's `fields` has one for each rank."""
    xs, outs, tables = heads(c.plain, nbytes), heads(c.outs, nbytes), fields.pop("tables")

    def reduce(rank: int) -> None:
        call = FlashInferCall(rank=rank, ranks=c.size, sms=c.sms, count=nbytes // 2, **fields)
        own = xs[rank], outs[rank], c.residuals[rank], tables[rank]
        call.input, call.output, call.residual, call.table = addresses(own)
        call.stream = c.streams[rank].cuda_stream
        launch(function, call)

    return c.time(reduce, xs, outs, is_norm=bool(fields.get("weight")))


class FlashInfer:
    def __init__(self, contest: Contest) -> None:
        self.contest, self.function = contest, ctypes.CDLL(FLASHINFER).flashinfer_all_reduce
        part = contest.size * SLOT_BYTES
        # The two-shot's data and flags, and the one-shot's three buffers, which begin as -0.0.
        self.memory = [contest.zeros(nbytes) for nbytes in (2 * SIZES[-1], 1 << 16, 3 * part)]
        for buffers in self.memory[-1]:
            buffers.view(torch.int16).fill_(-0x8000)
        self.states = [torch.tensor([0, 0, 0, part, 0]).int().cuda() for _ in contest.ranks]
        shared = [x for each in self.memory for x in each]
        self.tables = [torch.tensor(addresses([*shared, own])).cuda() for own in self.states]

    def kernels(self, nbytes: int, hidden: int, weight: int | None) -> Timings:
        time = functools.partial(time_in_flashinfer, self.contest, self.function, nbytes)
        fields = {"hidden": hidden, "weight": weight, "tables": self.tables}
        if nbytes <= SLOT_BYTES:
            yield "one-shot", time(is_one_shot=True, **fields)
        if nbytes // 2 // hidden > self.contest.size:
            yield "two-shot", time(is_one_shot=False, **fields)

    def all_reduce(self, nbytes: int) -> Timings:
        return self.kernels(nbytes, min(nbytes // 2, HIDDEN[0]), None)

    def norm(self, tokens: int, hidden: int) -> Timings:
        return self.kernels(2 * tokens * hidden, hidden, self.contest.weight.data_ptr())


class vLLM:
    def __init__(self, contest: Contest) -> None:
        self.contest, self.function = contest, ctypes.CDLL(FLASHINFER).vllm_all_reduce
        # A two-shot keeps its sums behind the signals.
        self.signals = contest.zeros(SIZES[-1])

    def all_reduce(self, nbytes: int) -> Timings:
        c = self.contest
        fields = {"tables": [c.inputs] * c.size, "signals": addresses(self.signals)}
        for name, is_one_shot in ("one-shot", True), ("two-shot", False):
            yield (
                name,
                time_in_flashinfer(c, self.function, nbytes, is_one_shot=is_one_shot, **fields),
            )


def fastest(timings: Iterable[tuple[str, float]]) -> tuple[float, str]:
    return min((us, name) for name, us in timings)


def compare_all_reduce(contest: Contest, peers: list[SGLang | FlashInfer | vLLM]) -> None:
    rows = []
    for nbytes in SIZES:
        best, on_nvlink = {}, {}
        for peer in peers:
            name, timings = type(peer).__name__, list(peer.all_reduce(nbytes))
            best[name] = on_nvlink[name] = fastest(timings)[0]
            if isinstance(peer, SGLang):
                choice = peer.choice(nbytes)
                chosen = min(us for kernel, us in timings if kernel == choice)
                best["SGLang's NVLink kernel"] = on_nvlink[name] = chosen
        ours = [contest.all_reduce(memory, nbytes) for memory in (contest.windows, contest.plain)]
        times = [f"{us:.2f}" for us in (*best.values(), *ours)]
        ratios = [
            " / ".join(f"{min(of.values()) / us:.2f}" for us in ours) for of in (best, on_nvlink)
        ]
        rows.append([str(contest.size), binary(nbytes), *times, *ratios])
    card = torch.cuda.get_device_name()
    print(f"all_reduce of bfloat16 on an {card}; µs, and ratios as window / plain")
    header = ["ranks", "size", *best, "symwin window", "symwin plain"]
    print_table([*header, "to the fastest", "to the fastest for NVLink"], rows)


def compare_norm(contest: Contest, peer: FlashInfer) -> None:
    rows = []
    for hidden, tokens in itertools.product(HIDDEN, TOKENS):
        (best, kernel), ours = fastest(peer.norm(tokens, hidden)), contest.norm(tokens, hidden)
        cells = [kernel, f"{best:.2f}", f"{ours:.2f}", f"{best / ours:.2f}x"]
        rows.append([*map(str, (contest.size, hidden, tokens)), *cells])
    print(f"all_reduce_rms_norm of bfloat16 on an {torch.cuda.get_device_name()}; µs, and ratios")
    header = ["ranks", "hidden", "tokens", "FlashInfer's best kernel", "FlashInfer", "symwin"]
    print_table([*header, "ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", choices=["build", "2", "4", "8"])
    ranks = parser.parse_args().ranks
    if ranks == "build":
        return build()
    kinds = [SGLang] * SGLANG.exists() + [FlashInfer, vLLM] * FLASHINFER.exists()
    if not kinds:
        parser.error("no peer has been built; run this with `build` first")
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    contest = Contest(int(ranks))
    peers = {kind: kind(contest) for kind in kinds}
    compare_all_reduce(contest, list(peers.values()))
    if FlashInfer in peers:
        compare_norm(contest, peers[FlashInfer])


if __name__ == "__main__":
    main()
