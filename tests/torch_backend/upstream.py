"""torch's own distributed tests, from its wheel, on the CPU.

    python tests/torch_backend/upstream.py [--backend gloo] [--ranks 4] [--slice 1/4] [PATTERN]

It prints each test's outcome, and fails if a test does. Ranks are forked from this process, which
has imported torch. Tests that name gloo or MPI as their backend run on symwin too, unless they
need gloo's monitored barrier or its texts, or branch on its name. Those of subgroups need 8 ranks.
"""

import argparse
import collections
import multiprocessing
import os
import re
import sys
import unittest


def suite(backend, ranks):
    """torch reads the backend, and what it can do, as its tests are imported."""
    os.environ.update(
        BACKEND=backend, WORLD_SIZE=ranks, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"
    )
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    from torch.testing._internal.common_distributed import DistTestCases

    import symwin.torch  # noqa: F401

    for feature in "gpu", "cuda", "ddp", "subgroup", "plugin":
        DistTestCases.backend_feature[feature].add("symwin")
    from torch.testing._internal.distributed import distributed_test

    class Forked(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    for name in unittest.TestLoader().getTestCaseNames(Forked) * (backend == "symwin"):
        test = getattr(Forked, name)
        tied = re.search("gloo|mpi", getattr(test, "__unittest_skip_why__", ""), re.IGNORECASE)
        if tied and not re.search("monitored_barrier|barrier_timeout|accumulate_grad", name):
            test.__unittest_skip__ = False
    return Forked


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--backend", default="symwin")
    parser.add_argument("--ranks", default="3")
    parser.add_argument("--slice", default="1/1")
    arguments = parser.parse_args()
    (part, parts), case = (
        map(int, arguments.slice.split("/")),
        suite(arguments.backend, arguments.ranks),
    )
    names = unittest.TestLoader().getTestCaseNames(case)
    totals = collections.Counter()
    for name in [name for name in names if re.search(arguments.pattern, name)][part - 1 :: parts]:
        result = unittest.TestResult()
        unittest.TestSuite([case(name)]).run(result)
        problems = [text for _, text in result.failures + result.errors]
        outcome = "failed" if problems else "skipped" if result.skipped else "passed"
        totals[outcome] += 1
        print(outcome, name, *(why for _, why in result.skipped), *problems, flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(totals.items())))
    return bool(totals["failed"])


if __name__ == "__main__":
    sys.exit(main())
