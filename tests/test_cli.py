"""`symwin run`, `info`, `bench` and `warm`, the kernel cache, and missing libraries."""

import importlib.metadata
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import symwin
from harness.workers import Workers
from harness.world import World

SYMWIN = [sys.executable, "-m", "symwin"]
OPERATIONS = ["all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather"]
OPERATIONS += ["scatter", "all_to_all", "ring"]


def cli(*arguments, **environment):
    environment = {**os.environ, **environment}
    return subprocess.run([*SYMWIN, *arguments], capture_output=True, text=True, env=environment)


def test_a_report_and_its_newline_are_one_write():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        subprocess.run([*SYMWIN, "info", "--json"], stdout=theirs, check=True)
        first = ours.recv(1 << 16)
    assert first.endswith(b"\n}\n") and json.loads(first)


def test_run_passes_arguments_as_text():
    run = cli(
        "run", "-n", "2", "--", "sh", "-c", 'echo "$SYMWIN_RANK/$SYMWIN_SIZE $1"', "sh", "$(id); *"
    )
    assert (run.returncode, sorted(run.stdout.splitlines())) == (
        0,
        ["0/2 $(id); *", "1/2 $(id); *"],
    )


def test_run_names_the_rank_that_failed_and_ends_the_rest():
    run = cli(
        "run", "-n", "3", "--", "sh", "-c", '[ "$SYMWIN_RANK" = 1 ] && exit 7; sleep 600; true'
    )
    assert run.returncode == 7 and "rank 1 failed" in run.stderr


@pytest.mark.kills
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_ranks_end_with_their_launcher(number):
    command = [*SYMWIN, "run", "-n", "1", "--", "sh", "-c", "echo up; exec sleep 600"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(number)
        assert launcher.stdout.read() == b""


def test_run_survives_a_hangup_under_nohup():
    command = ["nohup", *SYMWIN, "run", "-n", "1", "--", "sh", "-c", "echo up; sleep 0.5"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(signal.SIGHUP)
    assert launcher.returncode == 0


def test_run_starts_and_stops_a_private_mps_daemon(tmp_path):
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f'#!/bin/sh\necho "$1$(cat) $CUDA_MPS_PIPE_DIRECTORY" >> {tmp_path}/log\n')
    control.chmod(0o755)
    run = cli(
        "run",
        "-n",
        "1",
        "--mps",
        "--",
        "printenv",
        "CUDA_MPS_PIPE_DIRECTORY",
        PATH=f"{tmp_path}:{os.environ['PATH']}",
    )
    assert (tmp_path / "log").read_text() == f"-d {run.stdout}quit {run.stdout}"
    assert not os.path.exists(run.stdout.strip())


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("1..=64", "run -n 65 -- true"),
        ("unknown device", "run -n 1 --device tpu -- true"),
        ("starting no-such-program", "run -n 1 -- no-such-program"),
        ("a size is", "bench --sizes 1X"),
        ("whole number of float32", "bench --sizes 6"),
        ("1126.4 bytes", "bench --sizes 1.1K"),
        ("--tokens does not apply to all_reduce", "bench --tokens 4"),
        ("--dtype does not apply to experts", "bench experts --dtype float32"),
        ("--sizes does not apply to barrier", "bench barrier --sizes 1K"),
        ("there are 4 experts", "bench experts --device cpu --num-experts 4"),
        ("not an architecture", "warm --arch hopper"),
    ],
)
def test_bad_arguments(words, arguments):
    run = cli(*arguments.split())
    assert run.returncode != 0 and words in run.stderr and "panic" not in run.stderr


@pytest.mark.parametrize("operation", OPERATIONS)
def test_bench_checks_and_times(operation):
    rows = json.loads(
        cli("bench", operation, "-n", "3", "--device", "cpu", "--sizes", "768K", "--json").stdout
    )
    assert [(r["op"], r["bytes"], r["ranks"], r["device"], r["memory"]) for r in rows] == [
        (operation, 768 << 10, 3, "cpu", memory) for memory in ("plain", "window")
    ]
    factor = {"all_reduce": 4 / 3, "reduce": 1, "broadcast": 1, "ring": 1}.get(operation, 2 / 3)
    for row in rows:
        assert row["algbw"] == pytest.approx(row["bytes"] / row["us"] / 1000)
        assert row["busbw"] == pytest.approx(factor * row["algbw"]) and row["copy_gbps"] > 0


def test_bench_experts_checks_every_layout():
    options = "bench experts -n 3 --device cpu --tokens 1,129 --hidden 200 --num-experts 10 --json"
    rows = json.loads(cli(*options.split(), "--memory", "plain").stdout)
    layouts = ["expert_major", "expert_major", "rank_major", "grouped", "flat"]
    assert [(r["op"], r["layout"]) for r in rows] == [("experts", layout) for layout in layouts]
    assert all(row["us"] > 0 for row in rows)


def test_bench_under_a_launcher_refuses_another_number_of_ranks():
    run = cli("run", "-n", "1", "--", *SYMWIN, "bench", "-n", "8", "--device", "cpu")
    assert run.returncode and "-n is 8, and this is a rank of a job of 1" in run.stderr


def test_bench_prints_a_table_and_a_plot(tmp_path):
    run = cli("bench", "--device", "cpu", "--sizes", "1.5K,1 MiB", "--plot", tmp_path / "plot.svg")
    assert "of copy" in run.stdout and "1 MiB" in run.stdout
    assert "window" in "".join(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())


def test_info(mock):
    info = json.loads(cli("info", "--json", **mock).stdout)
    assert (info["version"], len(info["devices"])) == (symwin.__version__, 4)
    assert info["peer_access"][0] == [True, True, True, False]
    assert [link and link["native_atomics"] for link in info["links"][0]] == [None, 1, 0, 0]
    assert "cuda:1 PN- 0 . P-A 1 --- 1" in " ".join(cli("info", **mock).stdout.split())
    assert (Path(cli("info", "--include", **mock).stdout.strip()) / "symwin/reduce.cuh").is_file()


def test_versions(capsys):
    nvrtc = symwin.version_info().libraries["NVRTC"]
    assert nvrtc.cuda_variant == int(nvrtc.version.split(".")[0]) and os.path.exists(nvrtc.path)
    ucx = symwin.version_info().libraries["UCX"]
    assert importlib.metadata.version(f"libucx-cu{ucx.cuda_variant}").startswith(ucx.version)
    symwin.show_versions()
    assert nvrtc.path in capsys.readouterr().out


def on_gpu(environment, ranks="1"):
    program = "import symwin\nwith symwin.init(device='cuda:0') as comm: comm.barrier()"
    return cli("run", "-n", ranks, "--", sys.executable, "-c", program, **environment)


def test_a_missing_library_is_never_a_quiet_move_to_the_cpu(mock):
    for variable, remedy in [
        ("SYMWIN_CUDA_LIBRARY", "driver"),
        ("SYMWIN_NVRTC_LIBRARY", "pip install"),
    ]:
        errors = on_gpu({**mock, variable: "/no/such.so"}).stderr
        assert "MissingLibrary" in errors and "/no/such.so" in errors and remedy in errors


def test_a_compiler_that_is_too_new_for_the_driver(mock):
    compiler = symwin.version_info().libraries["NVRTC"].path
    errors = on_gpu(
        {**mock, "SYMWIN_NVRTC_LIBRARY": compiler, "MOCK_DRIVER_VERSION": "12040"}
    ).stderr
    assert "supports only CUDA 12" in errors and "symwin[cu12]" in errors


def test_the_cache_is_used_and_may_be_damaged_or_unwritable(mock, tmp_path):
    def compilations(cache):
        run = on_gpu({**mock, "SYMWIN_CACHE": str(cache), "SYMWIN_LOG": "info"})
        assert run.returncode == 0, run.stderr
        return run.stderr.count("compiled"), "cannot write the kernel cache" in run.stderr

    first, (entry, *others) = compilations(tmp_path), tmp_path.iterdir()
    kernels = 1 + len(others)
    assert [first, compilations(tmp_path)] == [(kernels, False), (0, False)]
    entry.write_bytes(entry.read_bytes()[:-100])
    assert compilations(tmp_path) == (1, False)
    assert compilations(entry / "below a file") == (kernels, True)


def test_an_exit_waits_for_what_the_librarys_threads_are_logging(tmp_path):
    program = """
import logging, sys, time
from symwin.__main__ import main

class Slow(logging.Handler):
    def handle(self, record):
        time.sleep(0.3)
        sys.stderr.write(record.getMessage())

logging.getLogger("symwin").addHandler(Slow())
sys.exit(main())"""
    command = [
        sys.executable,
        "-c",
        program,
        "warm",
        "-n",
        "1",
        "--ops",
        "sum",
        "--dtypes",
        "int32",
    ]
    environment = os.environ | {"SYMWIN_CACHE": str(tmp_path), "SYMWIN_LOG": "info"}
    run = subprocess.run([*command, "--arch", "sm_80"], env=environment, capture_output=True)
    assert run.returncode == 0 and run.stderr.count(b"compiled") == len(os.listdir(tmp_path))


def test_after_warm_a_job_neither_compiles_nor_writes(mock, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    def body(r):
        x, residual, weight = (r.array(np.ones(8, np.float16)) for _ in range(3))
        r.comm.all_reduce_rms_norm(r.comm.all_reduce(x), residual, weight)
        r.comm.window(1, "uint8").put(1 - r.rank, r.array(np.ones(1, np.uint8)))
        return residual.read()[0]

    environment = {**mock, "SYMWIN_CACHE": str(tmp_path)}
    options = "warm -n 1,2 --nodes 1,2 --dtypes float16 --ops sum"
    assert cli(*options.split(), **environment).returncode == 0
    warmed = files()
    for mode in "processes", "hosts":
        workers = Workers(environment)
        assert World(workers, "cuda:0", mode, real_gpu=False).run(2, body) == [5, 5]
        workers.stop()
    assert cli("info", "--include", **environment).returncode == 0
    assert files() == warmed


def test_processes_that_share_a_gpu_without_mps_get_one_warning(mock):
    assert on_gpu(mock, "3").stderr.count("without MPS") == 1
