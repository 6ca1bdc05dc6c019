"""`dist.shrink_group`, and finding the ranks at fault."""

import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import symwin.torch
from harness.rank import meet_on_host

from .conftest import bound, on_cpu


def count(device, group=None):
    dist.all_reduce(x := torch.ones(1, device=device), group=group)
    return x.item()


@pytest.mark.kills
def test_ddp_goes_on_after_two_kills_of_which_one_takes_the_store(device):
    example = Path(__file__).parents[2] / "examples/survive_ddp.py"
    command = [sys.executable, "-m", "symwin", "run", "-n", "4", "--keep-going", "--"]
    command += [sys.executable, example, torch.device(device).type]
    lines = sorted(subprocess.check_output(command, text=True).splitlines())
    assert [line.split(" after")[0] for line in lines] == [
        "2 ranks go on",
        "3 ranks go on",
        "rank 0 was 1 and learnt 3.000",
        "rank 1 was 3 and learnt 3.000",
    ]


@pytest.mark.parametrize("backend", ["symwin", "cpu:gloo,cuda:symwin"])
def test_a_shrunk_world_is_a_whole_one(ranks, device, backend):
    if backend != "symwin" and device == "cpu" and torch.__version__ >= "2.16":
        pytest.skip("with no GPU, torch asks gloo to shrink")

    @ranks(3, backend=backend, **bound(device))
    def places(rank, size, device):
        assert count(device, dist.new_group()) == 3 and symwin.torch.ranks_at_fault() == []
        dist.barrier()
        if rank == 0:
            return None
        assert dist.shrink_group([0]) is dist.group.WORLD
        assert count(device) == count("cpu") == count(device, dist.new_group()) == 2
        dist.broadcast(x := torch.tensor([rank], device=device), 0)
        return dist.get_rank(), dist.get_process_group_ranks(dist.group.WORLD), x.item()

    assert places == [None, (0, [0, 1], 1), (1, [0, 1], 1)]


def test_a_world_shrinks_in_torchs_debug_mode(ranks, device, tmp_path):
    @ranks(3)
    def sizes(rank, size, device):
        dist.destroy_process_group()
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        try:
            place = {"store": dist.FileStore(str(tmp_path / "s")), "rank": rank, "world_size": size}
            dist.init_process_group("symwin", timeout=timedelta(seconds=20), **place)
            assert count(device) == 3 and symwin.torch.ranks_at_fault() == []
            dist.barrier()
            return rank and count(device, dist.shrink_group([0]))
        finally:
            dist.set_debug_level(dist.DebugLevel.OFF)

    assert sizes == [0, 2, 2]


def test_a_shrunk_subgroup_keeps_its_global_ranks(ranks, device):
    @ranks(4, **bound(device))
    def _(rank, size, device):
        group = dist.new_group([1, 2, 3])
        if rank in (1, 3):
            group = dist.shrink_group([1], group)
            assert dist.get_process_group_ranks(group) == [1, 3] and count(device, group) == 2
        assert count(device) == 4


@on_cpu
def test_survivors_that_wait_in_different_groups_drop_the_same_hung_rank(ranks, device, tmp_path):
    @ranks(4)
    def sizes(rank, size, device):
        pair, r = dist.new_group([1, 2]), SimpleNamespace(rank=rank, size=size, stream=None)
        meet_on_host(tmp_path, r)
        if rank == 2:
            return meet_on_host(tmp_path, r, "over")
        try:
            with pytest.raises(RuntimeError, match="rank 2"):
                if rank == 1:
                    pair.set_timeout(timedelta(seconds=0.5))
                    count(device, pair)
                dist.recv(torch.ones(1), 1) if rank == 0 else count(device)
            assert symwin.torch.ranks_at_fault() == [2]
            dist.shrink_group([2])
            return count(device)
        finally:
            meet_on_host(tmp_path, r, "over")

    assert sizes == [3, 3, None, 3]
