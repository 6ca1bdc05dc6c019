"""Printing results as the Markdown tables and plots of docs/performance.md."""

import os
import re
from pathlib import Path

MEMORIES = ("window", "plain")
# For each kind of memory, the peer's time over symwin's at each size.
Ratios = dict[str, list[float]]


def binary(nbytes: int) -> str:
    for shift, unit in [(30, "GiB"), (20, "MiB"), (10, "KiB")]:
        if nbytes and nbytes % (1 << shift) == 0:
            return f"{nbytes >> shift} {unit}"
    return f"{nbytes} B"


def cores() -> str:
    """This process's cores, and what they are."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores" + (f" of an {model[1]}" if model else "")


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in [header, ["--:"] * len(header), *rows]:
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def plot_ratios(path: Path, title: str, sizes: list[int], ratios: dict[str, Ratios]) -> None:
    """A panel for each kind of memory with a line for each name, and the Markdown that shows it."""
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False})
    figure, panels = plt.subplots(1, 2, sharey=True, figsize=(10, 3.6), layout="constrained")
    for kind, panel in zip(MEMORIES, panels, strict=True):
        for name, by_kind in ratios.items():
            panel.plot(list(map(binary, sizes)), by_kind[kind], marker=".", label=name)
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set(title=f"{kind} memory", yscale="log")
        panel.set_yticks([1, 2, 4, 8], ["1x", "2x", "4x", "8x"])
        panel.minorticks_off()
    figure.suptitle(title)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
    print(f"![{title}]({path.name})\n")


def print_ratios(sizes: list[int], ratios: dict[str, Ratios]) -> None:
    """Each cell is window / plain."""
    rows = [
        [name, *map("{:.2f} / {:.2f}".format, *(by_kind[kind] for kind in MEMORIES))]
        for name, by_kind in ratios.items()
    ]
    print_table(["", *map(binary, sizes)], rows)
