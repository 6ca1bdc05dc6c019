"""The devices that tests run on: `cpu`, `cuda` (a real GPU) and `double` (tests/host/cuda.cpp).

SYMWIN_TEST_GPU=1 turns a test that is skipped for want of a GPU into a failure.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.double import build_double
from harness.workers import Workers
from harness.world import World

ROOT = Path(__file__).parents[1]
WORLDS = [(d, m) for d in ("cpu", "double", "cuda") for m in ("threads", "processes")]


@functools.cache
def has_gpu():
    info = subprocess.check_output([sys.executable, "-m", "symwin", "info", "--json"])
    return bool(json.loads(info)["devices"])


@pytest.fixture(scope="session")
def gpu():
    if not has_gpu():
        (pytest.fail if os.environ.get("SYMWIN_TEST_GPU") == "1" else pytest.skip)("no GPU")


@pytest.fixture(scope="session")
def double():
    """The variables that put the test double in the place of the driver and of NVRTC."""
    library = str(build_double("cuda.cpp", "nvrtc.cpp"))
    return {
        "SYMWIN_CUDA_LIBRARY": library,
        "SYMWIN_NVRTC_LIBRARY": library,
        "SYMWIN_CACHE": str(ROOT / "target/double-kernels"),
    }


@pytest.fixture(scope="session", params=WORLDS, ids="-".join)
def world(request):
    device, mode = request.param
    environment = {"SYMWIN_LOG": "error", "OPENBLAS_NUM_THREADS": "1"}
    if device == "double":
        environment |= request.getfixturevalue("double")
    if device == "cuda":
        request.getfixturevalue("gpu")
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "32" if mode == "threads" else "2"
    workers = Workers(environment)
    yield World(workers, "cpu" if device == "cpu" else "cuda:0", mode, device == "cuda")
    workers.stop()


@pytest.fixture
def workers():
    workers = Workers({})
    yield workers
    workers.stop()


def pytest_collection_modifyitems(config, items):
    """Drops the worlds that a test's `only` marks rule out, such as `only("cuda", "double")`.

    The double is slow, and its kernels are the same in threads and processes. So in processes it
    runs only what is about them, and the tests of windows.
    """

    def applies(item):
        world = getattr(item, "callspec", None) and item.callspec.params.get("world")
        marks = [set(mark.args) for mark in item.iter_markers("only")]
        if world == ("double", "processes") and {"processes"} not in marks:
            return item.path.name == "test_windows.py"
        return all(mark & set(world) for mark in marks)

    items[:] = filter(applies, items)
