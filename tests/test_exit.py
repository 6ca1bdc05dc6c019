"""A library's destructors free what its calls use, so no thread may be inside it when they run."""

import os
import subprocess
import sys

import pytest

from harness.mock import build_ucx_wrapper

IMPORTS = """import contextlib, pathlib, symwin, threading, time
from symwin import msg
def on_a_thread(work):
    def run():
        with contextlib.suppress(symwin.Error): work()
    threading.Thread(target=run, daemon=True).start()
"""

MESSAGING = {
    "workers are dropped": "for _ in range(3): msg.Worker()",
    "a thread drops a region": """
regions = [msg.Worker().expose(bytearray(8))]
on_a_thread(regions.clear)
""",
    "a thread makes workers": """
def make():
    while True: msg.Worker()
first = msg.Worker()
on_a_thread(make)
time.sleep(0.02)
""",
}

COMPILING = """
on_a_thread(lambda: symwin.init(device="cuda:0"))
while "libnvrtc" not in pathlib.Path("/proc/self/maps").read_text(): time.sleep(0.001)
time.sleep({seconds})
"""


def assert_ends_well(program, **variables):
    command, environment = [sys.executable, "-c", IMPORTS + program], os.environ | variables
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90)
    assert (ended.returncode, ended.stderr) == (0, "")


@pytest.mark.parametrize("case", MESSAGING)
def test_no_thread_is_inside_ucx_once_the_process_has_exited(case):
    assert_ends_well(MESSAGING[case], SYMWIN_UCX_LIBRARY=str(build_ucx_wrapper("ucx_exit.cpp")))


@pytest.mark.parametrize("seconds", [0, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15])
def test_an_exit_waits_for_a_thread_that_compiles(mock, tmp_path, seconds):
    """The driver is the mock, and the compiler is the real one."""
    driver = {name: mock[name] for name in ["SYMWIN_CUDA_LIBRARY", "SYMWIN_NVML_LIBRARY"]}
    assert_ends_well(COMPILING.format(seconds=seconds), **driver, SYMWIN_CACHE=str(tmp_path))
