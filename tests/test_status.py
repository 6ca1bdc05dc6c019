"""`symwin status`, on the programs of its manual page. It is only ever aimed at their jobs."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness.namespaces import NETWORKS, two_hosts
from harness.status import COMMAND, NOBODY, status

MANUAL = (Path(__file__).parents[1] / "docs/status.md").read_text()
PRELUDE = """
import array, os, time, symwin
comm, x = symwin.init(device="cpu"), array.array("f", [0])
os.write(1, f"{comm.rank} {os.getpid()}\\n".encode())
"""


@contextlib.contextmanager
def job(size, program, prefix=(), flags=()):
    """The process ids of the ranks that it starts."""
    command = [*prefix, sys.executable, "-m", "symwin", "run", "-n", str(size), *flags, "--"]
    variables = os.environ | {"SYMWIN_SECRET": "for this test", "SYMWIN_LOG": "error"}
    with subprocess.Popen(
        [*command, sys.executable, "-c", program], stdin=-3, stdout=-1, env=variables
    ) as launcher:

        def pids():
            return dict(map(int, launcher.stdout.readline().split()) for _ in range(size))

        try:
            yield pids
        finally:
            launcher.kill()


def until(ask, holds):
    deadline = time.monotonic() + 60
    while not holds(answer := ask()):
        assert time.monotonic() < deadline, answer
    return answer


def count(state, groups):
    return sum(rank["state"] == state for group in groups for rank in group["ranks"])


def anonymous(text):
    """Without times, process ids and the host's name."""
    text = re.sub(r"\d+\.\d(\ss|%)|(#\d\d+|\(\d+\scalls)|process\s\d+\son\s[\w.-]*\w", "_", text)
    return re.sub(r"(?m)^(  \d+ +\d+) +\S+ +\d+", r"\1", text).split()


@pytest.mark.parametrize("case", range(4))
def test_the_manual_shows_what_is_printed(case):
    program, printed = re.findall(r"```python\n(.*?)```\n\n```\n(.*?)```", MANUAL, re.DOTALL)[case]
    # On a busy machine, all ranks are late by more than 5%.
    with job(4, PRELUDE + program.replace("0.105", "0.2")) as pids:
        pid = pids()[0]
        ask = lambda: subprocess.check_output([*COMMAND, str(pid)], text=True)  # noqa: E731
        until(ask, lambda text: anonymous(text) == anonymous(printed))


def test_a_launchers_process_id_stands_for_its_job():
    with job(2, PRELUDE + "time.sleep(600)") as pids:
        ranks = pids()
        launcher = int(re.search(r"PPid:\s*(\d+)", Path(f"/proc/{ranks[0]}/status").read_text())[1])
        (group,) = status(launcher)
        assert [rank["pid"] for rank in group["ranks"]] == [ranks[0], ranks[1]]


STALLS = """
comm.barrier()
if comm.rank == 2:
    import ctypes
    ctypes.PyDLL(None).sleep(600)  # This holds the GIL.
comm.all_reduce(x)
"""


def test_it_works_while_ranks_hold_the_gil_or_are_stopped():
    with job(64, PRELUDE + STALLS) as ranks:
        pids = ranks()
        (group,) = until(lambda: status(pids[2]), lambda groups: count("waiting", groups) == 63)
        assert (group["name"], group["size"], group["late"]) == ("world", 64, [2])
        assert {rank["rank"]: rank["pid"] for rank in group["ranks"]} == pids
        assert [group["ranks"][2][key] for key in ("state", "call")] == ["running", "barrier #1"]
        os.kill(pids[2], signal.SIGSTOP)
        (group,) = until(lambda: status(pids[0]), lambda groups: count("waiting", groups) == 63)
        assert [group["ranks"][2][key] for key in ("state", "call")] == ["stopped", "barrier #1"]
        assert group["late"] == [2] and "Rank 2 is stopped" in group["verdict"]


def test_it_finds_the_jobs_of_its_host_and_covers_their_other_hosts():
    with two_hosts(NETWORKS["IPv4"]) as (names, address), contextlib.ExitStack() as stack:
        first, second = (["ip", "netns", "exec", name] for name in names)
        assert subprocess.check_output([*first, *COMMAND]) == b"You have no jobs on this host.\n"
        # The last two ranks wait in a communicator that has no rank on the first host.
        program = PRELUDE + "pair = comm.split(comm.rank // 2)\n"
        program += (
            "[comm.barrier, comm.barrier, lambda: time.sleep(600), pair.barrier][comm.rank]()"
        )
        for node, prefix in enumerate([first, second]):
            flags = ["--nodes", "2", "--node-rank", str(node), "--root", f"{address}:7700"]
            stack.enter_context(job(2, program, prefix, flags))
        stack.enter_context(job(1, PRELUDE + "time.sleep(600)", first))
        ask = lambda: json.loads(subprocess.check_output([*first, *COMMAND, "--json"]))  # noqa: E731
        groups = until(ask, lambda groups: len(groups) == 4 and count("elsewhere", groups) == 3)
        assert sorted((it["size"], it["name"], it["late"], it["causes"]) for it in groups) == [
            (1, "world", [], []),
            (2, "global ranks 0, 1", [], []),
            (2, "global ranks 2, 3", [0], [2]),
            (4, "world", [2], [2]),
        ]
        assert len({group["job"] for group in groups}) == 2


def test_it_shows_who_is_missing_from_a_job_that_has_not_formed():
    program = "import os, time, symwin\n"
    program += "os.write(1, b'%d %d\\n' % (int(os.environ['RANK']), os.getpid()))\n"
    program += "time.sleep(600) if os.environ['RANK'] == '1' else symwin.init(device='cpu')"
    with job(2, program) as pids:
        command = [*COMMAND, "--json", str(pids()[0])]
        ask = lambda: json.loads(subprocess.run(command, capture_output=True).stdout or "[]")  # noqa: E731
        (group,) = until(ask, lambda groups: count("waiting", groups))
        assert (group["size"], group["late"]) == (2, [1])


def test_watch_goes_on_until_nobody_reads():
    with job(2, PRELUDE + "while True: comm.barrier(); time.sleep(0.01)") as pids:
        command = [*COMMAND, "--watch", "--json", str(pids()[0])]
        with subprocess.Popen(command, stdout=-1) as watch:
            calls = [json.loads(watch.stdout.readline())[0]["ranks"][0]["call"] for _ in "ab"]
        assert calls[0] != calls[1] and watch.returncode == 0


def test_a_process_with_no_communicator_is_an_error():
    done = subprocess.run([*COMMAND, NOBODY], capture_output=True, text=True)
    assert done.returncode == 1 and f"no process of yours among [{NOBODY}]" in done.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to be another user")
def test_another_user_gets_no_answer():
    stranger = """
import os, socket, sys
os.setuid(65534)
with socket.socket(socket.AF_UNIX) as caller:
    caller.connect("\\0" + sys.argv[1])
    print(caller.recv(100))
"""
    with job(1, PRELUDE + "time.sleep(600)") as pids:
        name = re.search(rf"symwin-status-0-{pids()[0]}-\w+", Path("/proc/net/unix").read_text())
        assert subprocess.check_output([sys.executable, "-c", stranger, name[0]]) == b"b''\n"
