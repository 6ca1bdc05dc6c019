"""`symwin doctor`, on machines with something wrong."""

import re

from test_cli import cli


def examine(**environment):
    """Gives the exit status, and each route's verdict and text."""
    run = cli("doctor", **environment)
    entries = re.findall(r"^(\w+) +(\S.*?)  +(.*(?:\n +.*)*)", run.stdout, re.MULTILINE)
    return run.returncode, {route: f"{verdict}: {text}" for verdict, route, text in entries}


def test_four_amd_gpus_of_which_one_has_no_peer_access(hipmock):
    status, routes = examine(**hipmock)
    working = ["CPU ranks", "HIP runtime", "hiprtc", "kernel cache", "processes on one GPU"]
    working += [f"hip:{ordinal}" for ordinal in range(4)] + ["UCX", "UCX shared memory", "UCX TCP"]
    assert {route: routes[route][:3] for route in working} == dict.fromkeys(working, "ok:")
    assert status == 1
    assert re.match(r"(?s)FAILED: .*no peer access to each other, so.*ACS", routes["between GPUs"])
    assert "with cuda, without rocm" in routes["UCX"] and "tcp/lo" in routes["UCX TCP"]
    assert re.match(r"absent: .*without ROCm.*--with-rocm", routes["UCX rocm buffers"])


def test_missing_libraries_fail_with_their_remedies(double):
    absent = dict.fromkeys(["SYMWIN_NVRTC_LIBRARY", "SYMWIN_UCX_LIBRARY"], "/no/such.so")
    status, routes = examine(**double | absent)
    assert status == 1 and routes["CUDA driver"] == "ok: 13.0, with 4 GPU(s)"
    assert re.match(r"FAILED: .*symwin\[cu13]", routes["NVRTC"]) and "cuda:0" not in routes
    assert re.match(r"FAILED: .*symwin\[ucx]", routes["UCX"])


def test_a_driver_that_crashes_fails_only_its_own_routes(double):
    status, routes = examine(**double, DOUBLE_DIES="1")
    assert status == 1 and re.match(r"FAILED: .*rank 0 failed \(signal: 9", routes["cuda:3"])
    assert routes["UCX TCP"].startswith("ok")


def test_this_machine(gpu):
    status, routes = examine()
    assert status == 0, routes
    assert routes["processes on one GPU"].startswith("ok")
