"""symwin's CPU collectives beside Open MPI's and MPICH's, interleaved.

    python benchmarks/cpu.py --openmpi PREFIX --mpich PREFIX

A prefix is an installation, such as `micromamba create -p PREFIX -c conda-forge openmpi`.
The contenders take turns for several rounds, and each keeps its best median.
"""

import argparse
import json
import operator
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from tables import MEMORIES, Ratios, binary, cores, plot_ratios, print_ratios, print_table

SIZES = [8, 1 << 10, 16 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20]
Times = dict[str, list[float]]


def symwin_times(operation: str, ranks: int, sizes: list[int]) -> Times:
    command = [sys.executable, "-m", "symwin", "bench", operation, "--device", "cpu", "--json"]
    command += ["-n", str(ranks), "--sizes", ",".join(map(str, sizes))]
    rows = json.loads(subprocess.check_output(command))
    return {kind: [row["us"] for row in rows if row["memory"] == kind] for kind in MEMORIES}


def compile_mpi(prefix: Path, folder: str) -> str:
    program, libraries = os.path.join(folder, prefix.name), prefix.resolve() / "lib"
    source = Path(__file__).with_name("mpi.c")
    flags = [f"-I{prefix}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lmpi"]
    subprocess.run(
        ["cc", "-O2", source, "-o", program, "-Wl,--allow-shlib-undefined", *flags], check=True
    )
    return program


def build_mpi(name: str, prefix: Path, folder: str) -> Callable[[str, int, list[int]], Times]:
    program = compile_mpi(prefix, folder)

    def times(operation: str, ranks: int, sizes: list[int]) -> Times:
        command = [str(prefix / "bin/mpirun"), "-n", str(ranks)]
        if name == "Open MPI":
            command += ["--allow-run-as-root", "--oversubscribe"]
        output = subprocess.check_output([*command, program, operation, *map(str, sizes)])
        return {name: [float(line) for line in output.split()]}

    return times


def print_times(sizes: list[int], best: Times, ratios: Ratios) -> None:
    columns = {"size": list(map(binary, sizes))}
    for name, times in best.items():
        title = f"symwin {name}" if name in MEMORIES else name
        columns[title] = [f"{us:.{2 if us < 100 else 0}f}" for us in times]
    for kind in MEMORIES:
        columns[f"ratio, {kind}"] = [f"{ratio:.2f}x" for ratio in ratios[kind]]
    print_table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", nargs="*", default=["all_reduce"])
    parser.add_argument("--openmpi", type=Path, required=True)
    parser.add_argument(
        "--mpich", type=Path, help="it only spins, so leave it out with more ranks than cores"
    )
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="gives one table of ratios, and this plot of it")
    options = parser.parse_args()
    peers = {
        name: at for name, at in [("Open MPI", options.openmpi), ("MPICH", options.mpich)] if at
    }
    with tempfile.TemporaryDirectory() as folder:
        contenders = [symwin_times, *(build_mpi(name, at, folder) for name, at in peers.items())]

        def floor(_: str, ranks: int, sizes: list[int]) -> Times:
            return {"floor": contenders[1]("floor", ranks, sizes)["Open MPI"]}

        where = f"{options.ranks} ranks on {cores()}"
        ratios: dict[str, Ratios] = {}
        for operation in options.operations:
            best: Times = {}
            for contender in [*contenders, *[floor] * (operation == "ring")] * options.rounds:
                for name, times in contender(operation, options.ranks, options.sizes).items():
                    best[name] = list(map(min, times, best.get(name, times)))
            theirs = [min(times) for times in zip(*(best[peer] for peer in peers), strict=True)]
            ratios[operation] = {k: list(map(operator.truediv, theirs, best[k])) for k in MEMORIES}
            if not options.plot:
                print(f"{operation}, {where}; µs")
                print_times(options.sizes, best, ratios[operation])
    if options.plot:
        print_ratios(options.sizes, ratios)
        plot_ratios(options.plot, f"Against the faster MPI, {where}", options.sizes, ratios)


if __name__ == "__main__":
    main()
