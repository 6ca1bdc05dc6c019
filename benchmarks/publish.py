"""Runs the benchmarks that the manual quotes, and rewrites their tables and plots there.

    OPENMPI=PREFIX MPICH=PREFIX python benchmarks/publish.py cpu hosts messaging
    python benchmarks/publish.py gpu

A measured block of a page begins with `<!-- measured: GROUP -->` and a code block with its
commands, and ends with `<!-- end -->`. What stands between is replaced by the commands' output.
They run without a shell; `$NAME` stands for a variable, and `NAME=value` in front sets one.
Tables with the same caption and header become one.
"""

import argparse
import itertools
import os
import re
import shlex
import string
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(
    r"(?P<head><!-- measured: (?P<group>[\w-]+) -->\n```sh\n(?P<commands>.*?)```\n).*?<!-- end -->",
    re.DOTALL,
)


def prepare(line: str) -> tuple[list[str], dict[str, str]]:
    try:
        words = [string.Template(word).substitute(os.environ) for word in shlex.split(line)]
    except KeyError as name:
        raise SystemExit(f"set the variable {name} for `{line}`") from None
    settings = list(itertools.takewhile(re.compile(r"\w+=").match, words))
    return words[len(settings) :], dict(setting.split("=", 1) for setting in settings)


def merge(outputs: list[str]) -> str:
    sections: dict[tuple[str, ...], list[str]] = {}
    for output in outputs:
        caption = ""
        for paragraph in re.split(r"\n{2,}", output.strip()):
            lines = paragraph.splitlines()
            if paragraph.startswith("|"):
                sections.setdefault((caption, lines[0]), lines[:2]).extend(lines[2:])
            else:
                caption = paragraph
                sections[caption,] = lines
    return "\n\n".join(map("\n".join, sections.values()))


def measure(block: re.Match[str]) -> str:
    outputs = []
    for command, settings in map(prepare, block["commands"].splitlines()):
        print(shlex.join(command), flush=True)
        environment = os.environ | settings
        outputs.append(subprocess.check_output(command, cwd=ROOT, env=environment, text=True))
    return "{}\n{}\n\n<!-- end -->".format(block["head"], merge(outputs))


def main() -> None:
    pages = sorted((ROOT / "docs").glob("*.md"))
    blocks = [(page, block) for page in pages for block in BLOCK.finditer(page.read_text())]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("groups", nargs="+", choices=sorted({b["group"] for _, b in blocks}))
    groups = parser.parse_args().groups
    chosen = [(page, block) for page, block in blocks if block["group"] in groups]
    for _, block in chosen:  # A missing variable should not end a run that is half done.
        list(map(prepare, block["commands"].splitlines()))
    for page, block in chosen:
        measured = measure(block)
        page.write_text(page.read_text().replace(block[0], measured))


if __name__ == "__main__":
    main()
