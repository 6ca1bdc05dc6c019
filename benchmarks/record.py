"""What the record of calls costs an all-reduce: `python benchmarks/record.py [--device cpu]`.

It runs `symwin bench` with and without the record in turn, so that both meet the same noise.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

from tables import binary, print_table

SIZES = [8, 1 << 10, 16 << 10]


def microseconds(options: list[str], is_recorded: bool) -> list[float]:
    sizes = ",".join(map(str, SIZES))
    command = [
        sys.executable,
        "-m",
        "symwin",
        "bench",
        "--json",
        "--memory=plain",
        "--sizes",
        sizes,
    ]
    variables = os.environ | {"SYMWIN_RECORD": str(int(is_recorded))}
    rows = json.loads(subprocess.check_output([*command, *options], env=variables))
    return [row["us"] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the bench.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, options = parser.parse_known_args()
    rounds = [
        [microseconds(options, is_recorded) for is_recorded in (False, True)]
        for _ in range(arguments.rounds)
    ]
    rows = []
    for index, size in enumerate(SIZES):
        off, on = (statistics.median(both[side][index] for both in rounds) for side in (0, 1))
        rows.append([binary(size), f"{off:.3f}", f"{on:.3f}", f"{on / off - 1:+.1%}"])
    print_table(["all-reduce", "without the record, µs", "with it, µs", "cost"], rows)


if __name__ == "__main__":
    main()
