"""Send and receive through torch.distributed."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import symwin
from harness.rank import meet_on_host
from harness.status import status

# More than fits between two ranks, on either device.
LARGE = 5_000_000


@pytest.mark.parametrize("connected", [False, True], ids=["first call", "after a collective"])
def test_a_ring_with_its_receives_first(ranks, connected):
    @ranks(3)
    def _(rank, size, device):
        if connected:
            dist.all_reduce(torch.ones(1, device=device))
        before, after = (rank - 1) % size, (rank + 1) % size
        inboxes = [torch.zeros(count, device=device) for count in (LARGE, 3, 20_000)]
        batch = [dist.P2POp(dist.irecv, x, before) for x in inboxes]
        batch += [dist.P2POp(dist.isend, x + rank, after) for x in inboxes]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        assert all((x == before).all() for x in inboxes)


def test_work_may_be_asked_again_whether_it_ended_before_its_wait_or_after(ranks):
    @ranks(2)
    def _(rank, size, device):
        for late in range(2):
            x = torch.full((5,), float(rank + late), device=device)
            dist.barrier()
            time.sleep(0.1 * (rank == late))
            work = dist.irecv(x, 0) if rank else dist.isend(x, 1)
            time.sleep(0.02)
            assert work.wait() and work.wait(timedelta(seconds=30)) and work.is_completed()
            assert (work.get_future().wait()[0] == late).all()


def test_two_ranks_need_no_others(ranks):
    @ranks(3)
    def _(rank, size, device):
        x = torch.tensor([True, bool(rank)], device=device)
        if rank != 1:
            dist.send(x, 2) if rank == 0 else dist.recv(x, 0)
            assert x.tolist() == [True, False]
            objects = [{"from": rank}]
            dist.recv_object_list(objects, 2) if rank == 0 else dist.send_object_list(objects, 0)
            assert objects == [{"from": 2}]
        dist.barrier()


def test_tags_match_in_any_order(ranks):
    @ranks(2)
    def _(rank, size, device):
        xs = [
            torch.full((1 + 40_000 * (n % 50 == 1),), n * (1 - rank), device=device)
            for n in range(200)
        ]
        if rank == 0:
            works = [dist.isend(x, 1, tag=n % 100) for n, x in enumerate(xs)]
        else:
            order = [n + later for n in reversed(range(100)) for later in (0, 100)]
            works = [dist.irecv(xs[n], 0, tag=n % 100) for n in order[:100]]
            for n in order[100:]:
                dist.recv(xs[n], 0, tag=n % 100)
        assert all(work.wait() for work in works)
        assert all((x == n).all() for n, x in enumerate(xs))


@pytest.mark.parametrize("tag", [0, 7])
def test_receives_from_any_source_while_senders_leave(ranks, tag):
    @ranks(3)
    def _(rank, size, device):
        x = torch.full((2,), rank, device=device)
        dist.all_reduce(x.clone())
        if rank:
            time.sleep(0.1 * rank)
            return dist.send(x, 0, tag=tag)
        assert {dist.recv(x, tag=tag): x.tolist() for _ in range(2)} == {1: [1, 1], 2: [2, 2]}


@pytest.mark.parametrize("started", [dist.isend, dist.irecv], ids=["isend", "irecv"])
def test_a_message_moves_while_its_rank_is_in_a_collective(ranks, started):
    @ranks(2)
    def _(rank, size, device):
        sends = (rank == 0) == (started is dist.isend)
        for count in 30_000, LARGE:
            x, total = (
                torch.full((count,), float(sends), device=device),
                torch.ones(1, device=device),
            )
            work = (dist.isend if sends else dist.irecv)(x, 1 - rank)
            if rank:
                time.sleep(0.05)
                work.wait()
            dist.all_reduce(total)
            assert total.item() == 2 and work.wait() and (x == 1).all()


@pytest.mark.parametrize("count", [3, LARGE])
def test_a_message_is_not_held_behind_an_async_collective(ranks, count):
    @ranks(2)
    def _(rank, size, device):
        x, y = torch.full((count,), rank, device=device), torch.ones(4, device=device)
        dist.all_reduce(y)
        if rank == 0:
            work = dist.all_reduce(y, async_op=True)
            dist.send(x, 1)
            work.wait()
        else:
            dist.recv(x, 0)
            dist.all_reduce(y)
        assert not x.any() and y.tolist() == [4] * 4


def test_faults_name_the_peer(ranks):
    @ranks(2)
    def _(rank, size, device):
        x, groups = torch.ones(3 + rank, device=device), [dist.new_group() for _ in range(2)]
        if rank == 0:
            # The receiver may have found the fault before this returns.
            with contextlib.suppress(symwin.Mismatch):
                dist.send(x, 1, groups[0], tag=1)
        else:
            with pytest.raises(symwin.Mismatch, match=r"rank 0 sent 3 .* rank 1 expected 4"):
                dist.recv(x, 0, groups[0], tag=1)
            with pytest.raises(symwin.Timeout, match=r"recv with tag 2 timed out .* rank 0"):
                dist.irecv(x, 0, groups[1], tag=2).wait(timedelta(seconds=0.1))
        dist.barrier()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.kills
def test_a_rank_that_dies_is_named_in_every_kind_of_wait(ranks):
    @ranks(4)
    def _(rank, size, device):
        x, groups = torch.ones(3), [dist.new_group() for _ in range(3)]
        dist.barrier()
        if rank == 3:
            os.kill(os.getpid(), 9)
        with pytest.raises(symwin.PeerLost, match="rank 3"):
            if rank == 0:
                dist.recv(x, 3, groups[0])
            elif rank == 1:
                dist.recv(x, group=groups[1])
            time.sleep(0.1)  # by now the others have left too
            dist.all_reduce(x, group=groups[2], async_op=True).wait()


def test_a_chain_of_receives_blames_the_rank_at_its_start(ranks):
    @ranks(3)
    def _(rank, size, device):
        x, stages = torch.ones(3, device=device), dist.new_group()
        dist.all_reduce(x, group=stages)
        dist.barrier(stages)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=2), stages)
        if rank:
            with pytest.raises(symwin.Timeout, match="of waiting for rank 0") as caught:
                dist.recv(x, rank - 1, stages)
                dist.barrier(stages)
            assert caught.value.ranks == [0]
        else:
            time.sleep(4)
        dist.distributed_c10d._abort_process_group()


def test_a_device_mesh_names_the_global_rank_and_the_dimension(ranks, tmp_path):
    @ranks(4)
    def _(rank, size, device):
        x, kind = torch.ones(3, device=device), torch.device(device).type
        mesh = init_device_mesh(kind, (2, 2), mesh_dim_names=("dp", "tp"))
        groups = [mesh.get_group(name) for name in ("tp", "dp")]
        for group in groups:
            dist.all_reduce(x, group=group)
        dist.barrier()
        for group in groups:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1.5), group)
        if rank < 3:
            with pytest.raises(symwin.Timeout, match="of waiting for global rank 3") as caught:
                for group in groups:
                    dist.all_reduce(x, group=group)
                    dist.barrier(group)
            assert f"mesh_{'tp' if rank == 2 else 'dp'}" in str(caught.value).partition(":")[0]
            assert [cause.rank for cause in caught.value.causes] == [3]
        meet_on_host(tmp_path, SimpleNamespace(rank=rank, size=size))
        dist.distributed_c10d._abort_process_group()


def test_status_names_the_slow_stage_of_a_pipeline(ranks):
    def await_straggler():
        """On a GPU, each pair of stages has a communicator of its own."""
        deadline, slow = time.monotonic() + 60, set()
        while slow != {1} and time.monotonic() < deadline:
            groups = status(os.getpid())
            slow = {it["ranks"][rank]["global_rank"] for it in groups for rank in it["stragglers"]}
        return slow

    @ranks(3)
    def seen(rank, size, device):
        is_over = torch.zeros(1, device=device)
        with ThreadPoolExecutor(1) as pool:
            watcher = rank == 0 and pool.submit(await_straggler)
            while not is_over.item():
                is_over.fill_(watcher.done()) if watcher else dist.recv(is_over, rank - 1)
                time.sleep(0.015 if is_over.item() == 0 and rank == 1 else 0)
                dist.send(is_over, (rank + 1) % size)
                if rank == 0:
                    dist.recv(is_over, size - 1)
        return watcher and watcher.result()

    assert seen[0] == {1}
