"""Softmax and RMSNorm beside the fastest copy and torch.compile, interleaved, on one GPU.

    python benchmarks/rows.py

A rate counts the bytes of the input and the output. Every result is checked before it is timed.
"""

import argparse
import statistics
from collections.abc import Callable

import torch

import symwin
from tables import print_table

BYTES = 1 << 29
CALLS, REPEATS = 4, 7
Tensor = torch.Tensor


def softmax(x: Tensor, _weight: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)


def seconds(call: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in (start, end):
        for _ in range(CALLS):
            call()
        event.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / CALLS


def row(dtype: str, length: int, compile_too: bool) -> list[str]:
    kind = getattr(torch, dtype)
    x = torch.randn(BYTES // kind.itemsize // length, length, dtype=kind, device="cuda")
    weight, out = torch.randn_like(x[0]), torch.empty_like(x)
    calls = {
        "memcpy": lambda: out.copy_(x),
        "kernel": lambda: torch.neg(x, out=out),
        "softmax": lambda: symwin.softmax(x, out=out),
        "rms_norm": lambda: symwin.rms_norm(x, weight, out=out),
    }
    torch.compiler.reset()
    for norm in (softmax, rms_norm):
        names = [norm.__name__]
        if compile_too:
            names.append(f"torch {norm.__name__}")
            compiled = torch.compile(norm, dynamic=False)
            calls[names[1]] = lambda compiled=compiled: compiled(x, weight)
        expected = norm(x.double(), weight.double())
        for name in names:
            found, rtol = calls[name]().double(), torch.finfo(kind).eps + 1e-5
            torch.testing.assert_close(found, expected, rtol=rtol, atol=1e-7)
    samples = [[seconds(call) for call in calls.values()] for _ in range(REPEATS)]
    medians = map(statistics.median, zip(*samples, strict=True))
    rate = {name: 2 * x.nbytes / time / 1e12 for name, time in zip(calls, medians, strict=True)}
    copy = max(rate["memcpy"], rate["kernel"])
    cells = [dtype, str(length), f"{copy:.2f}"]
    for name in ("softmax", "rms_norm"):
        versus = f"{rate[name] / rate[f'torch {name}']:.2f}x" if compile_too else ""
        cells += [f"{rate[name]:.2f}", f"{rate[name] / copy:.0%}", versus]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    lengths = [1 << power for power in range(13, 19)]
    parser.add_argument("--lengths", type=int, nargs="+", default=[*lengths, 50_257])
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32"])
    parser.add_argument(
        "--compile",
        type=int,
        nargs="*",
        default=[*lengths[-2:], 50_257],
        help="lengths for torch.compile",
    )
    options = parser.parse_args()
    cases = [(dtype, length) for dtype in options.dtypes for length in options.lengths]
    rows = [row(dtype, length, length in options.compile) for dtype, length in cases]
    print(f"{torch.cuda.get_device_name()}, {BYTES >> 20} MiB in and out; TB/s")
    ratios = ["of copy", "to torch.compile"]
    print_table(["dtype", "row", "copy", "softmax", *ratios, "RMSNorm", *ratios], rows)


if __name__ == "__main__":
    main()
