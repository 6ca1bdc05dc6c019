"""Test files of torch's source, on the CPU: what passes with gloo must pass on symwin.

    python tests/torch_backend/checkout.py SOURCE/test/distributed/test_device_mesh.py ...

Every process group that would be gloo's is symwin's, and the tests that fail run again with gloo.
A test counts only if it has made such a group, which leaves out those that use threads for ranks.
The tests of the class `ProcessGroupGloo` get the world in its place, and take any error for gloo's.
PYTEST_ADDOPTS can select tests.
"""

import gc
import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import pytest

FORK = multiprocessing.get_context("fork")
# While symwin stands in for gloo, this variable names a file that each of its groups creates.
WITNESS = "CHECKOUT_WITNESS"


def replace_gloo():
    from torch.distributed import distributed_c10d

    from symwin.torch._backend import Backend

    # Some tests of DDP first choose gloo's network interface.
    Backend.create_device = lambda *_, **__: None
    make_group, witness = distributed_c10d._new_process_group_helper, Path(os.environ[WITNESS])

    def on_symwin(size, rank, members, backend, *rest, **named):
        if "gloo" in backend or backend == "undefined":
            witness.touch()
            backend = "symwin"
        return make_group(size, rank, members, backend, *rest, **named)

    distributed_c10d._new_process_group_helper = on_symwin


def the_world(_, store, rank, size, options):
    import torch.distributed as dist

    dist.init_process_group("gloo", None, options._timeout, size, rank, store)
    return dist.group.WORLD


class Outcomes(dict):
    """A plug-in of pytest. It has the outcome of each test that counts, by name."""

    def __init__(self, witness):
        self.witness = witness

    def pytest_collection_modifyitems(self, items):
        # Threads as ranks use no backend, and leave torch in a state that crashes later tests.
        items[:] = [item for item in items if not hasattr(item.cls, "_spawn_threads")]
        for item in items:
            if self.witness and hasattr(item.cls, "_create_process_group_gloo"):
                item.cls._create_process_group_gloo = the_world
                item.cls.assertRaisesRegex = lambda case, *_: case.assertRaises(Exception)

    def pytest_runtest_logstart(self):
        gc.freeze()  # A forked rank aborts if it collects the store of an earlier test.
        if self.witness:
            self.witness.unlink(missing_ok=True)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and (not self.witness or self.witness.exists()):
            self[report.nodeid.partition("::")[2]] = report.outcome


def run(tests, backend):
    def run_here(folder):
        outcomes = Outcomes(folder / "witness" if backend == "symwin" else None)
        if outcomes.witness:
            os.environ[WITNESS] = str(outcomes.witness)
            replace_gloo()
        options = ["-q", "--tb=short", "--noconftest", "-p", "no:cacheprovider", "-c", os.devnull]
        pytest.main([*tests, *options], plugins=[outcomes])
        (folder / "outcomes").write_text(json.dumps(outcomes))

    with tempfile.TemporaryDirectory() as folder:
        process = FORK.Process(target=run_here, args=[Path(folder)])
        process.start()
        process.join()
        if process.exitcode:
            sys.exit(f"pytest ended with status {process.exitcode} on {backend}, in {tests}")
        return json.loads(Path(folder, "outcomes").read_text())


def main(files):
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    # Processes that are forked need not import torch again.
    from torch.testing._internal.common_distributed import MultiProcessTestCase

    MultiProcessTestCase._spawn_processes = lambda self: self._start_processes(FORK.Process)
    passed, broken = 0, []
    for file in files:
        ours = run([file], "symwin")
        failed = [f"{file}::{name}" for name, outcome in ours.items() if outcome == "failed"]
        theirs = run(failed, "gloo") if failed else {}
        alone = [name for name, outcome in theirs.items() if outcome == "passed"]
        count = list(ours.values()).count("passed")
        print(f"{file}: {count} pass, {len(failed) - len(alone)} fail with gloo too")
        print(*(f"fails on symwin alone: {file}::{name}\n" for name in alone), sep="", flush=True)
        passed, broken = passed + count, broken + alone
    print(f"{passed} pass on symwin, and {len(broken)} more pass only with gloo")
    return bool(broken) or not passed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
# Ranks that are spawned import this file too.
if WITNESS in os.environ:
    replace_gloo()
