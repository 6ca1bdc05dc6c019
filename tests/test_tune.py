"""`symwin tune`, and what later jobs make of its file."""

import json
import re
import sys
from pathlib import Path

import pytest

from harness.collectives import COLLECTIVES, check
from test_cli import cli

PROGRAM = """
import array, os, symwin
if os.environ["SYMWIN_RANK"] == "1":
    os.environ["SYMWIN_CACHE"] += "/empty"
with symwin.init(device="cpu") as comm:
    for count in (100, 20_000):
        assert set(comm.all_reduce(array.array("f", [1] * count))) == {2}
"""


def algorithms(cache):
    """Those of a short and a longer sum, on two ranks of which only the first has the cache."""
    command = ["run", "-n", "2", "--", sys.executable, "-c", PROGRAM]
    run = cli(*command, SYMWIN_CACHE=str(cache), SYMWIN_LOG="debug")
    assert run.returncode == 0, run.stderr
    chosen = re.findall(r"all_reduce\(count=(\d+).*: (one-shot|staged)", run.stderr)
    assert len(chosen) == 4 and len(set(chosen)) == 2
    return [name for _, name in sorted(set(chosen))], run.stderr


def test_measured_sizes_are_saved_and_hold_for_all_ranks(tmp_path):
    for name in ("all_reduce", "gather"):
        run = cli("tune", name, "--device", "cpu", SYMWIN_CACHE=str(tmp_path))
        assert run.returncode == 0 and re.search(rf"\n{name} +\d+ (B|KiB) ", run.stdout), run
    file = Path(run.stdout.split("saved in ")[1].strip())
    saved = json.loads(file.read_text())["shared_memory"]
    assert list(saved) == ["all_reduce", "gather"]
    assert all(512 <= sizes["one_shot"] <= 128 << 10 for sizes in saved.values())

    for size, expected in [(0, "staged"), (1 << 40, "one-shot")]:
        sizes = {"one_shot": size, "two_shot": size}
        file.write_text(json.dumps({"shared_memory": {"all_reduce": sizes}}))
        assert algorithms(tmp_path)[0] == [expected] * 2
    file.write_text("{")
    chosen, printed = algorithms(tmp_path)
    assert chosen == ["one-shot", "staged"] and printed.count(f"{file} is ignored") == 1


def test_what_cannot_be_tuned_or_saved_is_an_error(tmp_path):
    assert "it takes all_reduce, " in cli("tune", "barrier").stderr
    run = cli("tune", "-n", "1", "--device", "cpu", SYMWIN_CACHE=str(tmp_path))
    assert run.returncode == 1 and "two or more ranks" in run.stderr
    (tmp_path / "tuning").touch()
    run = cli("tune", "gather", "--device", "cpu", SYMWIN_CACHE=str(tmp_path))
    assert run.returncode == 1 and f"writing {tmp_path}/tuning/" in run.stderr


def model(world):
    """The name of the world's device, as that of a file has it."""
    if world.device == "cpu":
        name = re.search(r"(?:model name|CPU part)\s*:(.*)", Path("/proc/cpuinfo").read_text())[1]
    else:
        info = json.loads(cli("info", "--json", **world.workers.environment).stdout)
        name = info["devices"][0]["name"]
    return "-".join(re.findall(r"[a-zA-Z0-9]+", name))


@pytest.mark.only("threads")
@pytest.mark.needs_p2p
def test_no_table_changes_a_bit(world, tmp_path):
    if kernels := world.workers.environment.get("SYMWIN_CACHE"):
        for kernel in Path(kernels).glob("*.cubin"):
            (tmp_path / kernel.name).symlink_to(kernel)
    (tmp_path / "tuning").mkdir()
    # The longer is the most that a one-shot has room for, except on the slow mock.
    counts = [1, 21_845 if world.device == "cpu" else 174_752 if world.real_gpu else 60_001]

    def body(r):
        memory = [r.memory(12 * counts[1] + 1024) for _ in range(2)]
        for count in counts:
            for name in COLLECTIVES[:8]:
                check(r, memory, name, count, root=2)
        with r.comm.estimate() as estimate:
            r.comm.all_reduce(memory[0][:80_000].like(lambda raw: raw.view("float32")))
        return estimate.seconds

    file, estimates = tmp_path / f"tuning/{model(world)}-3-ranks.json", set()
    for one_shot, two_shot in [(0, 0), (0, 1 << 40), (1 << 40, 0)]:
        table = {name: {"one_shot": one_shot, "two_shot": two_shot} for name in COLLECTIVES}
        file.write_text(json.dumps(dict.fromkeys(["shared_memory", "one_gpu"], table)))
        estimates.add(world.setting(SYMWIN_CACHE=str(tmp_path)).run(3, body)[0])
    assert len(estimates) > 1, "the tables have had no effect"
