"""Jobs under real launchers, under one launcher inside another, and in awkward networks."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import symwin
from harness.namespaces import NETWORKS, two_hosts

VARIABLES = {"SYMWIN_DEVICE": "cpu", "SYMWIN_TIMEOUT": "60", "SYMWIN_LOG": "error"}
SUM = """
import array, os, symwin
with symwin.init() as comm:
    total = comm.all_reduce(array.array("i", [1]))[0]
os.write(1, f"{comm.rank} of {total}\\n".encode())
"""
PYTHON = [sys.executable, "-c"]
NCCL = str(Path(symwin.__file__).parent / "lib/libsymwin_nccl.so")


def symwin_run(count, *flags):
    return [sys.executable, "-m", "symwin", "run", "-n", str(count), *flags, "--"]


def torchrun(count):
    flags = ["--standalone", "--local-addr", "127.0.0.1", "--no-python"]
    return [sys.executable, "-m", "torch.distributed.run", *flags, f"--nproc-per-node={count}"]


def mpirun(count):
    return [shutil.which("mpirun") or pytest.skip("no mpirun"), "-n", str(count)]


@pytest.fixture
def start():
    """Starts a process, which ends with the test."""
    with contextlib.ExitStack() as stack:

        def start(command, **variables):
            environment = os.environ | VARIABLES | variables
            process = subprocess.Popen(command, env=environment, text=True, stdin=-1, stdout=-1)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def lines(*processes):
    return sorted(line for p in processes for line in p.communicate(timeout=100)[0].splitlines())


@pytest.mark.parametrize(
    ("outer", "jobs", "inner"),
    [
        (symwin_run, 1, torchrun),
        (symwin_run, 2, torchrun),
        (symwin_run, 1, mpirun),
        (symwin_run, 2, symwin_run),
        (mpirun, 1, symwin_run),
    ],
)
def test_the_innermost_launcher_makes_the_job(start, outer, jobs, inner):
    job = start([*outer(jobs), *inner(2), *PYTHON, SUM])
    assert lines(job) == ["0 of 2"] * jobs + ["1 of 2"] * jobs


def test_deepspeeds_launcher_makes_one_job_on_two_hosts(start, hosts, tmp_path):
    if not importlib.util.find_spec("deepspeed"):
        pytest.skip("deepspeed is not installed")
    enter, _, address = hosts
    (tmp_path / "hostfile").write_text("first slots=2\nsecond slots=1\n")
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "-H", tmp_path / "hostfile"]
    launcher += ["--master_addr", address, "--no_ssh", "--no_local_rank", "--no_python"]
    commands = [[*enter[n], *launcher, f"--node_rank={n}", *PYTHON, SUM] for n in (0, 1)]
    output = lines(*(start(command, SYMWIN_SECRET="for this test") for command in commands))
    assert [line for line in output if line[:1].isdigit()] == ["0 of 3", "1 of 3", "2 of 3"]


def test_a_size_with_no_rank_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(symwin.InvalidArgument, match="WORLD_SIZE is 2, and RANK is not set"):
        symwin.init(device="cpu")


def test_a_job_that_may_span_hosts_says_where_its_ranks_were_looked_for(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": os.getpid()}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(symwin.Timeout, match=r"on this host alone; .* set SYMWIN_SECRET"):
        symwin.init(device="cpu", timeout=0.1)


def test_ranks_meet_that_share_a_network_but_not_process_ids(start):
    container = ["unshare", "--pid", "--kill-child", "--mount-proc", "--ipc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a PID namespace")
    program = SUM.replace("[1]))", "[1] * 300_000))")
    job = {"WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": str(os.getpid())}
    ranks = [start([*container, *PYTHON, program], RANK=rank, **job) for rank in "01"]
    assert lines(*ranks) == ["0 of 2", "1 of 2"]


NAMES_THE_LOST = """
import os, symwin, time
if os.environ["RANK"] == os.environ["VICTIM"]:
    import signal
    signal.setitimer(signal.ITIMER_REAL, 1)
time.sleep(float(os.environ["DELAYS"].split()[int(os.environ["RANK"])]))
try:
    symwin.init(timeout=600)
except symwin.PeerLost as error:
    os.write(1, f"{error.ranks}\\n".encode())
"""


@pytest.mark.parametrize(("victim", "delays"), [("0", "0 0 3"), ("1", "3 0 0"), ("2", "0 0 9")])
def test_the_launcher_tells_latecomers_of_a_rank_that_has_died(start, victim, delays):
    command = [*symwin_run(3, "--keep-going"), *PYTHON, NAMES_THE_LOST]
    assert lines(start(command, VICTIM=victim, DELAYS=delays)) == [f"[{victim}]"] * 2


@pytest.fixture
def hosts():
    """The commands that enter each of two hosts, their names, and the first one's address."""
    with two_hosts(NETWORKS["IPv4"]) as (names, address):
        yield [["ip", "netns", "exec", name] for name in names], names, address


def between_hosts(address, size=2):
    job = {"MASTER_ADDR": address, "MASTER_PORT": "7700", "SYMWIN_SECRET": "for this test"}
    return {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": "1", **job}


def test_the_root_is_named_when_it_dies_as_the_hosts_meet(start, hosts):
    enter, _, address = hosts
    job = between_hosts(address, 3) | {"VICTIM": "none", "DELAYS": "0 0"}
    root, other = (start([*enter[r], *PYTHON, NAMES_THE_LOST], RANK=str(r), **job) for r in (0, 1))
    while " 01 " not in Path(f"/proc/{root.pid}/net/tcp").read_text():
        time.sleep(0.02)
    time.sleep(1)
    root.kill()
    assert lines(other) == ["[0]"]


def test_the_root_may_resolve_late(start, hosts, tmp_path):
    enter, _, address = hosts
    (tmp_path / "hosts").touch()
    mount = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', tmp_path / "hosts"]
    program, job = "print('started', flush=True)" + SUM, between_hosts("first")
    ranks = [start([*enter[r], *mount, *PYTHON, program], RANK=str(r), **job) for r in (0, 1)]
    assert [rank.stdout.readline() for rank in ranks] == ["started\n"] * 2
    time.sleep(2)
    (tmp_path / "hosts").write_text(f"{address} first\n")
    assert lines(*ranks) == ["0 of 2", "1 of 2"]


def test_the_root_may_be_a_service_whose_address_no_interface_has(start, hosts):
    enter, _, address = hosts
    balancer = f"""
import asyncio
async def pipe(source, sink):
    while data := await source.read(65536):
        sink.write(data)
    sink.close()
async def serve(source, sink):
    try: behind = await asyncio.open_connection("{address}", 7701)
    except OSError: return sink.close()
    await asyncio.gather(pipe(source, behind[1]), pipe(behind[0], sink), return_exceptions=True)
async def main():
    await (await asyncio.start_server(serve, "", 7701)).serve_forever()
asyncio.run(main())
"""
    start([*enter[1], *PYTHON, balancer])
    job = between_hosts(NETWORKS["IPv4"].format(2).split("/")[0])
    ranks = [start([*enter[r], *PYTHON, SUM], RANK=str(r), **job) for r in (0, 1)]
    assert lines(*ranks) == ["0 of 2", "1 of 2"]


def test_the_ports_after_torchs_may_be_taken(start, hosts):
    enter, _, address = hosts
    others = """
import socket
silent, talks = (socket.create_server(("", port)) for port in (7701, 7702))
print("listening", flush=True)
with talks.accept()[0] as caller:
    caller.sendall(b"220 some other service is ready\\r\\n")
    try: print(len(caller.recv(100)), flush=True)
    except ConnectionResetError: print(0, flush=True)
input()
"""
    other = start([*enter[0], *PYTHON, others])
    assert other.stdout.readline() == "listening\n"
    ranks = [
        start([*enter[r], *PYTHON, SUM], RANK=str(r), **between_hosts(address)) for r in (0, 1)
    ]
    assert lines(*ranks) == ["0 of 2", "1 of 2"]
    assert other.stdout.readline() == "0\n", "another program was sent something"


WITH_AN_ID = """
import array, ctypes, sys, symwin
rank, job = int(sys.argv[1]), ctypes.create_string_buffer(128)
if rank == 0:
    assert ctypes.CDLL(sys.argv[2]).ncclGetUniqueId(job) == 0
    print(job.raw.hex(), flush=True)
with symwin.Comm(bytes.fromhex(input()), rank, 2) as comm:
    print(comm.all_reduce(array.array("i", [1]))[0], comm.mapped_ranks)
"""


@pytest.mark.parametrize(
    ("host", "variables"),
    [
        (0, ""),
        (1, ""),
        (1, "RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1"),
        (1, "RANK=0 WORLD_SIZE=2 LOCAL_SIZE=1 CROSS_SIZE=2"),
        (1, "PMI_RANK=0 PMI_SIZE=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2"),
    ],
    ids=["one host", "no launcher", "another job", "DeepSpeed", "srun with PMI-2"],
)
def test_an_id_of_the_nccl_abi_works_wherever_it_is_taken(start, hosts, host, variables):
    enter, variables = hosts[0], dict(pair.split("=") for pair in variables.split())
    maker = start([*enter[0], *PYTHON, WITH_AN_ID, "0", NCCL], **variables)
    job = maker.stdout.readline()
    print(job, end="", file=maker.stdin, flush=True)
    if host == 0:
        time.sleep(1)
        assert " 0A " not in Path(f"/proc/{maker.pid}/net/tcp").read_text(), "a port is open"
    taker = start([*enter[host], *PYTHON, WITH_AN_ID, "1"])
    print(job, end="", file=taker.stdin, flush=True)
    assert lines(maker, taker) == (["2 [0]", "2 [1]"] if host else ["2 [0, 1]"] * 2)


SURVIVES = """
import array, os, symwin, time
comm = symwin.init()
if comm.rank == 0:
    os.kill(os.getpid(), 9)
try:
    comm.barrier()
except symwin.PeerLost:
    time.sleep(3.5)
    with comm.shrink() as rest:
        os.write(1, f"{rest.lost} {rest.all_reduce(array.array('i', [1]))[0]}\\n".encode())
"""


def test_survivors_may_keep_going(start):
    job = start([*symwin_run(3, "--keep-going"), *PYTHON, SURVIVES])
    assert (lines(job), job.returncode) == (["[0] 2"] * 2, 0)
    hopeless = start(
        [*symwin_run(2, "--keep-going"), "sh", "-c", "sleep $RANK; exit $((5 + RANK))"]
    )
    assert hopeless.wait(60) == 5


def test_a_failure_that_no_rank_outlives_fails_a_job_that_keeps_going(start):
    last_fails = "sleep $RANK; exit $((7 * RANK))"
    assert start([*symwin_run(2, "--keep-going"), "sh", "-c", last_fails]).wait(60) == 7
