"""How ranks find each other, and how that fails."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import symwin

PROGRAM = """
import array, contextlib, os, symwin
if os.environ.get("PMI_RANK") == "2":
    with contextlib.suppress(symwin.InvalidArgument):
        symwin.init(timeout=0)  # a refused call takes no place in the order
for _ in range(2):
    with symwin.init(device="cpu", timeout=20) as comm:
        total = comm.all_reduce(array.array("i", [comm.rank + 1]))
print(comm.rank, comm.size, total[0])
"""


def join(job, places):
    """The error of each (rank, size, options)."""

    def one(place):
        with pytest.raises(symwin.Error) as caught:
            symwin.Comm(job, *place[:2], **{"device": "cpu", "timeout": 20, **place[2]})
        return caught.value

    with ThreadPoolExecutor(len(places)) as pool:
        return list(pool.map(one, [(*place, {})[:3] for place in places]))


@pytest.mark.parametrize(
    "variables",
    [
        "RANK={} WORLD_SIZE=3 LOCAL_RANK={} MASTER_ADDR=[::1] MASTER_PORT={job}",
        "OMPI_COMM_WORLD_RANK={} OMPI_COMM_WORLD_SIZE=3 PMIX_NAMESPACE={job}",
        "PMI_RANK={} PMI_SIZE=3 MPI_LOCALNRANKS=3",
        "SLURM_PROCID={} SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID={job} SLURM_STEP_ID=0",
    ],
    ids=["torchrun", "openmpi", "mpich", "slurm"],
)
def test_the_variables_of_each_launcher(variables):
    def start(rank):
        own = dict(
            pair.split("=") for pair in variables.format(rank, rank, job=os.getpid()).split()
        )
        # Rank 1 is started by a wrapper script.
        command = ["sh", "-c", '"$@"; true', "sh"] * (rank == 1) + [sys.executable, "-c", PROGRAM]
        return subprocess.Popen(
            command, env={**os.environ, **own}, stdout=subprocess.PIPE, text=True
        )

    assert [p.communicate()[0] for p in [start(r) for r in range(3)]] == [
        f"{r} 3 6\n" for r in range(3)
    ]


@pytest.mark.parametrize("twice", [0, 1])
def test_a_duplicate_rank(twice):
    for error in join(symwin.unique_id(), [(0, 3), (1, 3), (twice, 3)]):
        assert (type(error), error.ranks) == (symwin.Mismatch, [twice])


@pytest.mark.parametrize(("present", "missing"), [([0, 2], [1, 3]), ([1, 2], [0])])
def test_missing_ranks_are_named(present, missing):
    for error in join(symwin.unique_id(), [(r, 4, {"timeout": 2 - r / 2}) for r in present]):
        assert (type(error), error.ranks) == (symwin.Timeout, missing)


@pytest.mark.parametrize(
    ("odd", "words"), [((2, 4), "rank 2: 4"), ((2, 3, {"reproducible": False}), "rank 2: false")]
)
def test_different_settings(odd, words):
    for error in join(symwin.unique_id(), [(0, 3), (1, 3), odd]):
        assert (type(error), error.ranks) == (symwin.Mismatch, [2]) and words in str(error)


@pytest.mark.parametrize(
    ("words", "arguments", "options"),
    [
        ("no rank 2 among 2", (None, 2, 2), {}),
        ("1 to 64 ranks, not 65", (None, 0, 65), {}),
        ("128 bytes, not 3", (b"abc", 0, 1), {}),
        ("not a unique id", (bytes(128), 0, 1), {}),
        ('unknown device "tpu"', (None, 0, 1), {"device": "tpu"}),
        ("timeout is NaN", (None, 0, 1), {"timeout": float("nan")}),
    ],
)
def test_bad_arguments(words, arguments, options):
    with pytest.raises(symwin.InvalidArgument, match=words):
        symwin.Comm(arguments[0] or symwin.unique_id(), *arguments[1:], **options)


def test_variables_and_the_arguments_that_beat_them(monkeypatch):
    monkeypatch.setenv("SYMWIN_DEVICE", "cpu")
    monkeypatch.setenv("SYMWIN_TIMEOUT", "7.5")
    assert (symwin.init().timeout, symwin.init(timeout=2).timeout) == (7.5, 2)
    monkeypatch.setenv("SYMWIN_TIMEOUT", "soon")
    with pytest.raises(symwin.InvalidArgument, match='SYMWIN_TIMEOUT is "soon"'):
        symwin.init()


def test_an_id_from_another_host(monkeypatch):
    job = symwin.unique_id()
    monkeypatch.setenv("SYMWIN_HOST_ID", "elsewhere")
    with pytest.raises(symwin.Unsupported, match="another host"):
        symwin.Comm(job, 1, 2, device="cpu")


def test_an_id_can_be_used_again_at_once_and_a_dropped_creation_gives_up():
    job = symwin.unique_id()
    for _ in range(20):
        creations = [symwin.Comm.begin(job, rank, 2, device="cpu", timeout=20) for rank in (1, 0)]
        assert [creation.wait().rank for creation in creations] == [1, 0]
    abandoned, waiting = (symwin.Comm.begin(job, r, 3, device="cpu", timeout=20) for r in (1, 0))
    time.sleep(1)
    assert not waiting.done()
    del abandoned
    with pytest.raises(symwin.PeerLost) as caught:
        waiting.wait()
    assert caught.value.ranks == [1]


def test_killed_jobs_leave_nothing_and_their_name_is_free():
    """Ranks die at moments spread over their start; the survivor says so, and never hangs."""
    job = symwin.unique_id()
    name, files = f"symwin-{job[24:40].hex()}", set(os.listdir("/dev/shm"))
    program = """
import os, signal, sys, time, symwin
job = bytes.fromhex(sys.argv[1])
for round in range(20):
    if (victim := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, 0.0002 + 0.00003 * round**2)
        comm = symwin.Comm(job, round % 2, 2, device="cpu")
        time.sleep(9)
    try:
        symwin.Comm(job, 1 - round % 2, 2, device="cpu", timeout=0.3).barrier()
    except (symwin.PeerLost, symwin.Timeout) as error:
        assert error.ranks == [round % 2], error
    else:
        sys.exit("no error")
    assert os.waitpid(victim, 0)[1] == signal.SIGALRM
"""
    subprocess.run([sys.executable, "-c", program, job.hex()], check=True)
    assert name not in Path("/proc/net/unix").read_text()
    assert not any("symwin" in file for file in set(os.listdir("/dev/shm")) - files)


def test_a_window_does_not_depend_on_the_size_of_dev_shm():
    small = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"',
        "sh",
    ]
    if subprocess.run([*small, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a mount namespace")
    program = (
        "import symwin\nwith symwin.init() as c: c.all_reduce(c.window(1 << 26, 'int32').local)"
    )
    launch = [sys.executable, "-m", "symwin", "run", "-n", "4", "--device", "cpu", "--"]
    subprocess.run([*small, *launch, sys.executable, "-c", program], check=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to be another user")
def test_another_user_cannot_join():
    program = """
import os, symwin
job = symwin.unique_id()
if os.fork() == 0:
    os.setuid(65534)
try:
    symwin.Comm(job, min(os.getuid(), 1), 2, device="cpu", timeout=3)
except symwin.Error as error:
    print(type(error).__name__, flush=True)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["InvalidArgument", "Timeout"]


def test_a_long_wait_is_logged_with_the_missing_rank(caplog):
    waiting, _absent = symwin.Comm.local(2, device="cpu", timeout=30.5, name="slow")
    with pytest.raises(symwin.Timeout):
        waiting.barrier()
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("symwin", "WARNING")
    assert (
        "slow: barrier #1 has not finished after 30" in record.message
        and "rank 1" in record.message
    )
