"""UCX's destructors free what its calls use, so no thread may be inside it when they run."""

import os
import subprocess
import sys

import pytest

from harness.mock import build_ucx_wrapper

START = """import contextlib, symwin, threading, time
from symwin import msg
"""

PROGRAMS = {
    "workers are dropped": "for _ in range(3): msg.Worker()",
    "a thread drops a region": """
worker = msg.Worker()
regions = [worker.expose(bytearray(8))]
threading.Thread(target=regions.clear, daemon=True).start()
del worker
""",
    "a thread makes workers": """
def make():
    with contextlib.suppress(symwin.Closed):
        while True: msg.Worker()
first = msg.Worker()
threading.Thread(target=make, daemon=True).start()
time.sleep(0.02)
""",
}


@pytest.mark.parametrize("case", PROGRAMS)
def test_no_thread_is_inside_ucx_once_the_process_has_exited(case):
    variables = os.environ | {"SYMWIN_UCX_LIBRARY": str(build_ucx_wrapper("ucx_exit.cpp"))}
    command = [sys.executable, "-c", START + PROGRAMS[case]]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, "")
