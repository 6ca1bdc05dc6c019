"""Asking `symwin status` about the job of one process."""

import json
import subprocess
import sys

COMMAND = [sys.executable, "-m", "symwin", "status"]
# Linux gives no process this id.
NOBODY = str(1 << 22)


def status(pid):
    return json.loads(subprocess.check_output([*COMMAND, "--json", str(pid)], timeout=60))
