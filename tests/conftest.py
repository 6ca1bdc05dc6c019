"""The devices that tests run on: `cpu`, `cuda` (a real GPU, also one of AMD's), `double`
(tests/host/cuda.cpp) and `hipmock` (the double through HIP's table, with 64 lanes).

SYMWIN_TEST_GPU=1 turns a test that is skipped for want of a GPU into a failure.
SYMWIN_TEST_HIPMOCK=all gives `hipmock` every test of the double, and not only a few.
SYMWIN_TEST_HOSTS=all does the same for the double on several hosts.
"""

import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.double import build_double, hip_headers
from harness.workers import Workers
from harness.world import World

ROOT = Path(__file__).parents[1]
WORLDS = [(d, m) for d in ("cpu", "double", "hipmock", "cuda") for m in ("threads", "processes")]
WORLDS += [(device, "hosts") for device in ("cpu", "double", "cuda")]
# Between them, these run every kernel. A file that has none of them gives `hipmock` its first test.
ON_HIPMOCK = re.compile(
    r"""test_any_rank_count_and_length.*-3]
    | test_every_collective_in_every_algorithm.*-3]
    | test_uneven_counts_where | test_different_counts | test_a_late_rank | test_suspend_gives
    | test_many_messages_in_one_batch | test_started_and_blocking | test_a_captured_batch
    | test_a_large_cap.*grouped | test_ranks_without_tokens.*expert_major
    | test_ranks_on_different_gpus | test_a_window_starts_zeroed.*processes
    | test_a_signal_brings_its_put | test_strided_buffers_go
    | test_a_tour | test_signals_work_between
    | test_rule.*barrier\ brings | test_reduce_keeps_the_order | test_a_gpu_without_clusters
    | test_every_shape_has.*-3-float32 | test_any_length_matches.*float32""",
    re.VERBOSE,
)
# The double and Triton's interpreter are slow, so on several hosts they run these,
# and the tests marked `only("hosts")`.
ON_DOUBLE_HOSTS = re.compile(
    r"""test_the_barrier_holds | test_different_windows.*odd0
    | test_a_tour | test_rule.*(c\+\+|triton-a\ (signal\ brings\ its|get))
    | test_every_add_counts.*c\+\+ | test_a_barrier_(brings|ends) | test_a_barrier_names.*c\+\+
    | test_a_waiting_kernel_learns | test_a_signal_brings_its | test_any_length_and_alignment
    | test_a_routing_is_reused.*expert_major | test_two_batches.*-1] | test_batches_that_are
    | test_a_rank_that_is_masked | test_a_dead_rank_is_named_or_masked
    | test_a_graph_replays_with_new_routings.*grouped | test_fp8_takes_no_memory.*grouped
    | test_strided_buffers_go | test_a_put_(and_a_wait|to_a_rank) | test_a_wait_outlasts
    | test_a_rank_that_leaves_is_only | test_exact_routings.*flat | test_close_finishes.*-4]
    | test_ranks_that_have_replayed | test_a_dropped_window | test_a_window_goes_back""",
    re.VERBOSE,
)
# Workers keep the memory that they free: fresh pages cost more than the work done on them.
THRIFTY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


@functools.cache
def info():
    return json.loads(subprocess.check_output([sys.executable, "-m", "symwin", "info", "--json"]))


@pytest.fixture(scope="session")
def gpu():
    """The variables that the harness needs to reach this machine's GPU."""
    if not info()["devices"]:
        (pytest.fail if os.environ.get("SYMWIN_TEST_GPU") == "1" else pytest.skip)("no GPU")
    paths = {library["name"]: library["path"] for library in info()["libraries"]}
    is_amd = info()["devices"][0]["device"].startswith("hip")
    return {"SYMWIN_HIP_LIBRARY": paths["HIP runtime"]} if is_amd else {}


@pytest.fixture(scope="session")
def double():
    """The variables that put the test double in the place of the driver, NVRTC and NCCL."""
    library = str(build_double("cuda.cpp", "nvrtc.cpp"))
    return {
        "SYMWIN_CUDA_LIBRARY": library,
        "SYMWIN_NVRTC_LIBRARY": library,
        "SYMWIN_NCCL_LIBRARY": str(build_double("nccl.cpp")),
        "SYMWIN_CACHE": str(ROOT / "target/double-kernels"),
    }


@pytest.fixture(scope="session")
def hipmock():
    """The variables that put the test double in the place of HIP and of hiprtc."""
    library = str(build_double("hip.cpp", flags=["-D__HIP_PLATFORM_AMD__", f"-I{hip_headers()}"]))
    return {
        "SYMWIN_HIP_LIBRARY": library,
        "SYMWIN_HIPRTC_LIBRARY": library,
        "SYMWIN_RCCL_LIBRARY": str(build_double("nccl.cpp")),
        "SYMWIN_CACHE": str(ROOT / "target/double-kernels"),
    }


@pytest.fixture(scope="session", params=WORLDS, ids="-".join)
def world(request):
    device, mode = request.param
    environment = {"SYMWIN_LOG": "error", "OPENBLAS_NUM_THREADS": "1", **THRIFTY}
    if device in ("double", "hipmock"):
        environment |= request.getfixturevalue(device)
    if device == "cuda":
        environment |= request.getfixturevalue("gpu")
        # A GPU has queues for only some two dozen processes that ask for 32.
        queues = {"threads": "32", "processes": "2", "hosts": "8"}[mode]
        environment |= {"CUDA_DEVICE_MAX_CONNECTIONS": queues, "GPU_MAX_HW_QUEUES": queues}
    workers = Workers(environment)
    first_gpu = "hip:0" if "SYMWIN_HIP_LIBRARY" in environment else "cuda:0"
    yield World(workers, "cpu" if device == "cpu" else first_gpu, mode, device == "cuda")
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

    def world_of(item):
        return getattr(item, "callspec", None) and item.callspec.params.get("world")

    def applies(item):
        world, marks = world_of(item), [set(mark.args) for mark in item.iter_markers("only")]
        if world and world[0] == "hipmock":
            if item.get_closest_marker("clusters"):
                return False
            world = ("double", world[1])
        is_local = item.get_closest_marker("one_host")
        if world and world[1] == "hosts":
            is_chosen = ON_DOUBLE_HOSTS.match(item.name) or any("hosts" in m for m in marks)
            is_slow = world[0] == "double" or (world[0], item.path.parent.name) == ("cpu", "device")
            if is_slow and os.environ.get("SYMWIN_TEST_HOSTS") != "all":
                is_local = is_local or not is_chosen
            return not is_local and all(mark & {*world, "processes"} for mark in marks)
        if world == ("double", "processes") and {"processes"} not in marks:
            return item.path.name == "test_windows.py"
        return all(mark & set(world) for mark in marks)

    items[:] = filter(applies, items)
    if os.environ.get("SYMWIN_TEST_HIPMOCK") != "all":
        mocked = [item for item in items if "hipmock" in (world_of(item) or ())]
        chosen = {item for item in mocked if ON_HIPMOCK.match(item.name)}
        for item in mocked:
            if all(other.path != item.path for other in chosen):
                chosen.add(item)
        dropped = set(mocked) - chosen
        items[:] = [item for item in items if item not in dropped]
