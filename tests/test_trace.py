"""`symwin trace`, `symwin run --trace`, and the ranges that a profiler gets."""

import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

from harness.mock import build_mock
from harness.status import NOBODY

SYMWIN = [sys.executable, "-m", "symwin"]
PROGRAM = """
import array, os, signal, symwin
world, x = symwin.init(device="cpu"), array.array("f", [0])
comm = world.split(0, -world.rank)
comm.name = 'a "name"'
for _ in range(5000):
    comm.all_reduce(x)
comm.send(x, 1) if comm.rank == 0 else comm.recv(x, 0)
world.barrier()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_run_is_traced_whole_although_its_ranks_are_killed(tmp_path):
    command = [*SYMWIN, "run", "-n", "2", "--trace", tmp_path / "t.json", "--"]
    assert subprocess.run([*command, sys.executable, "-c", PROGRAM]).returncode == 137
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {it["args"]["name"]: it["tid"] for it in events if it["name"] == "thread_name"}
    tracks = [
        [it for it in events if it.get("tid") == names[f'a "name": rank {rank} of 2, CPU']]
        for rank in (0, 1)
    ]
    calls = [[it for it in track if it["name"] == "all_reduce"] for track in tracks]
    for own, track, message in zip(calls, tracks, ["send", "recv"], strict=True):
        assert [call["args"]["number"] for call in own] == list(range(1, 5001))
        assert own[0]["args"]["call"] == "all_reduce(count=1, dtype=float32, op=sum)"
        assert own[0]["args"]["algorithm"] == "one-shot"
        assert [it["ph"] for it in track if it["name"] == message] == ["b", "e"]
    # On one clock, no rank is dated two calls ahead of the other.
    for own, other in calls, calls[::-1]:
        assert all(a["ts"] <= b["ts"] for a, b in zip(own, other[2:], strict=False))


@pytest.mark.parametrize("flag", ["--trace", "--flight-recorder"])
def test_a_file_that_cannot_be_written_is_refused_before_the_run(flag, tmp_path):
    (tmp_path / "no").touch()
    command = [*SYMWIN, "run", "-n", "1", flag, tmp_path / "no/t.json", "--", "echo", "ran"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "") and "no/t.json" in done.stderr


def test_with_no_job_the_file_stays_as_it_was(tmp_path):
    (file := tmp_path / "t.json").write_text("earlier")
    done = subprocess.run([*SYMWIN, "trace", "-o", file, NOBODY], capture_output=True, text=True)
    assert done.returncode == 1 and f"among [{NOBODY}]" in done.stderr
    assert file.read_text() == "earlier"


TWO_JOBS = """
import os, subprocess, sys, symwin
comm = symwin.Comm.local(1, device="cpu")
sys.exit(subprocess.run([*sys.argv[1:], str(os.getpid())]).returncode)
"""


def test_the_dumps_of_two_jobs_are_not_mixed(tmp_path):
    job, trace = [sys.executable, "-c", TWO_JOBS], ["trace", "--flight-recorder", tmp_path]
    done = subprocess.run([*job, *job, *SYMWIN, *trace], capture_output=True, text=True)
    assert done.returncode == 1 and "both have the global rank 0" in done.stderr
    assert not os.listdir(tmp_path)


PROFILED = """
import array, symwin
(comm,), x = symwin.Comm.local(1, device="cpu"), array.array("f", [0, 0])
comm.all_reduce(x)
comm.broadcast(x, 0)
print("nvtx" in open("/proc/self/maps").read())
"""


def test_a_profiler_gets_a_range_for_each_call_and_without_one_nothing_is_loaded():
    def run(**variables):
        command = [sys.executable, "-c", PROFILED]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
        return done.stdout.decode().splitlines(), done.stderr.decode()

    headers = importlib.metadata.distribution("nvidia-nvtx").locate_file("nvidia/cu13/include")
    listening = {"NVTX_INJECTION64_PATH": str(build_mock("profiler.cpp", flags=[f"-I{headers}"]))}
    assert run(**listening)[0] == [
        "symwin 1 all_reduce(count=2, dtype=float32, op=sum) ended",
        "symwin 2 broadcast(count=2, dtype=float32, root=0) ended",
        "True",
    ]
    assert run() == (["False"], "")
    printed, complaint = run(**listening, SYMWIN_NVTX_LIBRARY="/no/such.so")
    assert printed == ["False"] and complaint.count("pip install nvidia-nvtx") == 1
