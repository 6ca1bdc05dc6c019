"""`symwin doctor`, on machines with something wrong."""

import re
import sys

import pytest

from test_cli import cli
from test_hosts import hold_a_port, start


def examine(**environment):
    """Gives the exit status, and each route's verdict and text."""
    run = cli("doctor", **environment)
    return findings(run.returncode, run.stdout)


def findings(status, output):
    entries = re.findall(r"^(\w+) +(\S.*?)  +(.*(?:\n +.*)*)", output, re.MULTILINE)
    return status, {route: f"{verdict}: {text}" for verdict, route, text in entries}


def test_four_amd_gpus_of_which_one_has_no_peer_access(hipmock):
    status, routes = examine(**hipmock)
    working = ["CPU ranks", "HIP runtime", "hiprtc", "kernel cache", "processes on one GPU"]
    working += [f"hip:{ordinal}" for ordinal in range(4)] + ["UCX", "UCX shared memory", "UCX TCP"]
    working += ["CPUs between hosts", "GPUs between hosts"]
    assert {route: routes[route][:3] for route in working} == dict.fromkeys(working, "ok:")
    assert status == 0
    assert routes["between GPUs"].startswith("ok: 4 processes go through host memory")
    assert "with cuda, without rocm" in routes["UCX"] and "tcp/lo" in routes["UCX TCP"]
    assert re.match(r"absent: .*without ROCm.*--with-rocm", routes["UCX rocm buffers"])


def test_missing_libraries_fail_with_their_remedies(mock):
    absent = dict.fromkeys(["SYMWIN_NVRTC_LIBRARY", "SYMWIN_UCX_LIBRARY"], "/no/such.so")
    status, routes = examine(**mock | absent)
    assert status == 1 and routes["CUDA driver"] == "ok: 13.0, with 4 GPU(s)"
    assert re.match(r"FAILED: .*symwin\[cu13]", routes["NVRTC"]) and "cuda:0" not in routes
    assert re.match(r"FAILED: .*symwin\[ucx]", routes["UCX"])


@pytest.mark.kills
def test_a_driver_that_crashes_fails_only_its_own_routes(mock):
    status, routes = examine(**mock, MOCK_DIES="1")
    assert status == 1 and re.match(r"FAILED: .*rank 0 failed \(signal: 9", routes["cuda:3"])
    assert routes["UCX TCP"].startswith("ok")


def examine_fully(page, **environment):
    """Gives the exit status, and the findings under each heading."""
    run = cli("doctor", "--full", "--report", page, **environment)
    _, *parts = re.split(r"^(\w[\w ]*):$", run.stdout, flags=re.MULTILINE)
    sections = zip(parts[::2], parts[1::2], strict=True)
    return run.returncode, {name: findings(0, text)[1] for name, text in sections}


def test_a_full_examination_of_two_gpus_beside_nccl(mock, tmp_path):
    without_ucx = {"SYMWIN_UCX_LIBRARY": "/<b>/192.0.2.7/no.so", "MOCK_GPUS": "2"}
    status, sections = examine_fully(tmp_path / "page.html", **mock | without_ucx)
    routes = ["CPU ranks", "processes on one GPU", "between GPUs", "through host memory"]
    assert list(sections["Conformance"]) == routes
    assert all(re.match(r"ok: 7[24] calls", text) for text in sections["Conformance"].values())
    assert re.match(r"ok: no stale .* 1 pair", sections["Litmus tests"]["memory ordering"])
    sweep = sections["Sweep"]["between GPUs"]
    assert re.search(r"window +NCCL\n +all_reduce +1 KiB( +[\d.]+){3}\n", sweep)
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 5 and "Mock, sm_90" in page
    assert status == 1 and page.count("<td class=FAILED>") == 1
    assert "/&lt;b&gt;/(address)/no.so" in page and "192.0.2.7" not in page


def test_the_litmus_tests_take_in_the_pairs_without_peer_access(mock):
    run = cli("doctor", "--trial", "litmus", **mock, MOCK_GPUS="4")
    assert run.returncode == 0 and re.match(r"no stale .* 6 pair", run.stdout), run
    assert run.stderr.count("through host memory") == 3


def test_a_report_that_cannot_be_written_is_refused_at_once(tmp_path):
    run = cli("doctor", "--full", "--report", tmp_path / "absent/page.html")
    assert (run.returncode, run.stdout) == (1, "") and "absent/page.html" in run.stderr


def test_a_full_examination_of_this_machine(gpu, tmp_path):
    status, sections = examine_fully(tmp_path / "page.html")
    assert status == 0, sections
    assert sections["Litmus tests"]["memory ordering"].startswith("ok")
    assert (tmp_path / "page.html").read_text().count("<svg") == 5


def examine_hosts(*environments):
    """The findings on each host of a job, whose launcher holds the port before that of the root."""
    with hold_a_port("127.0.0.1") as held:
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(held.getsockname()[1])}
        job |= {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        doctors = [
            start([sys.executable, "-m", "symwin", "doctor"], RANK=r, SYMWIN_HOST_ID=r, **job | own)
            for r, own in zip("01", environments, strict=True)
        ]
        outputs = [doctor.communicate(timeout=150)[0] for doctor in doctors]
    return [findings(d.returncode, output) for d, output in zip(doctors, outputs, strict=True)]


def test_as_the_ranks_of_a_job_it_tries_that_jobs_routes():
    for status, routes in examine_hosts({}, {}):
        assert status == 0 and routes["meeting"].startswith("ok: 2 ranks have met, 1 of them")
        assert routes["CPU ranks"].startswith("ok") and routes["GPU ranks"].startswith("absent")


def test_a_host_without_ucx_is_named_on_all():
    for status, routes in examine_hosts({}, {"SYMWIN_UCX_LIBRARY": "/no/such.so"}):
        assert status == 1 and list(routes) == ["meeting"]
        assert re.match(r"(?s)FAILED: .*on rank 1.*symwin\[ucx]", routes["meeting"])


def test_this_machine(gpu):
    status, routes = examine()
    assert status == 0, routes
    assert routes["processes on one GPU"].startswith("ok")
