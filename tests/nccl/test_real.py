"""Where symwin needs NCCL, it finds the real one."""

import json
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import symwin


def test_a_preloaded_stand_in_is_neither_taken_for_nccl_nor_called_by_it():
    stand_in = Path(symwin.__file__).parent / "lib/libsymwin_nccl.so"
    run = subprocess.run(
        [sys.executable, "-m", "symwin", "info", "--json"],
        env={**os.environ, "LD_PRELOAD": str(stand_in), "LD_DEBUG": "bindings"},
        capture_output=True,
        text=True,
        check=True,
    )
    (nccl,) = [row for row in json.loads(run.stdout)["libraries"] if row["name"] == "NCCL"]
    assert nccl["version"] == version("nvidia-nccl-cu13")
    assert nccl["path"].endswith("nvidia/nccl/lib/libnccl.so.2")
    # NCCL calls this function of its own through the loader. The copy that symwin uses is the last.
    bindings = re.findall(r"binding file (\S+) .* to (\S+) .*`ncclCommGetAsyncError'", run.stderr)
    assert any(used == str(stand_in) != user for user, used in bindings)
    assert bindings[-1][0] == bindings[-1][1] != str(stand_in)
    assert all(user == used for user, used in bindings if user == bindings[-1][0])
