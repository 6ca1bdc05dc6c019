"""Ranks for the backend's tests: forked from a process that has imported torch, and kept."""

import functools
import itertools
import multiprocessing
import os
from datetime import timedelta

import pytest

from harness.workers import Worker, Workers, serve

PRELOADED = [
    "symwin.torch.experts",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.debug",
]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOADED)


def serve_with(environment, pipe):
    os.environ.update(environment)
    serve(pipe)


class Forked(Worker):
    """Its own process object, with the methods that `subprocess` has."""

    def __init__(self, environment):
        self.pipe, far_end = CONTEXT.Pipe()
        self.process, self.child = (
            self,
            CONTEXT.Process(target=serve_with, args=(environment, far_end)),
        )
        self.child.start()
        self.kill = self.child.kill
        far_end.close()

    def poll(self):
        return self.child.exitcode

    def wait(self, timeout=None):
        self.child.join(timeout)
        self.kill()
        return self.poll()


def as_rank(body, store, rank, size, device, options):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    import symwin.torch  # noqa: F401

    # The process is kept, and DTensor's caches would hand out the groups of an earlier test.
    _clear_sharding_prop_cache()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    options = {"backend": "symwin", "timeout": timedelta(seconds=20), **options}
    dist.init_process_group(init_method=f"file://{store}", rank=rank, world_size=size, **options)
    try:
        result = body(rank, size, device)
    except BaseException:
        if dist.is_initialized():
            dist.distributed_c10d._abort_process_group()
        raise
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def bound(device):
    """The options of a group that is given its GPU at once."""
    import torch

    return {} if device == "cpu" else {"device_id": torch.device(device)}


on_cpu = pytest.mark.parametrize("device", ["cpu"], indirect=True)
on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.fixture(scope="package")
def forked():
    workers = Workers({"SYMWIN_LOG": "error", "GLOO_SOCKET_IFNAME": "lo"}, Forked)
    yield workers
    workers.stop()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return "cpu" if request.param == "cpu" else "cuda:0"


@pytest.fixture
def ranks(forked, device, tmp_path):
    """A decorator that calls `body(rank, size, device)` on each rank, and gives the results."""
    stores = (tmp_path / f"store {n}" for n in itertools.count())

    def run(size, options, body):
        rank = functools.partial(as_rank, body, next(stores))
        return forked.run([functools.partial(rank, r, size, device, options) for r in range(size)])

    return lambda size, **options: functools.partial(run, size, options)
