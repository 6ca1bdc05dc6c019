"""What torch's own process group does around a backend: modes, tracing, and work in flight."""

import gc
import time

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _get_work_registry_size

from .conftest import on_cpu


@on_cpu
@pytest.mark.skipif(torch.__version__ < "2.14", reason="a backend cannot be written in Python")
def test_the_backend_is_one_of_torchs(ranks):
    @ranks(2)
    def _(rank, size, device):
        import torch

        world, x = dist.group.WORLD, torch.ones(2)
        backend = world._get_backend(x.device)
        assert isinstance(backend, torch._C._distributed_c10d.Backend)
        assert (backend.name(), backend.rank(), backend.size()) == ("symwin", rank, size)
        assert (type(world) is dist.ProcessGroup) == (torch.__version__ >= "2.16")
        # torch's binding, which reads the store that C++ has.
        assert dist.ProcessGroup.get_group_store(world) is not None
        torch.ops.c10d.broadcast_([x.add_(rank)], world.boxed(), 1, 0)
        dist.barrier()
        assert x.tolist() == [2, 2]


@on_cpu
def test_a_group_gives_back_a_store_that_the_program_has_let_go_of(ranks, tmp_path):
    @ranks(2)
    def _(rank, size, device):
        dist.destroy_process_group()
        store = dist.FileStore(str(tmp_path / "dropped"))
        dist.init_process_group("symwin", store=store, rank=rank, world_size=size)
        del store
        gc.collect()
        for number, group in enumerate([dist.group.WORLD, dist.new_group()]):
            group.get_group_store().set(f"from {rank}", str(number))
            assert int(group.get_group_store().get(f"from {1 - rank}")) == number
        dist.barrier()


@pytest.mark.parametrize("observed", [False, True], ids=["plain", "under a mode"])
def test_wait_tensor_waits_for_work_in_flight(ranks, observed):
    @ranks(2)
    def _(rank, size, device):
        from contextlib import nullcontext

        from torch.distributed._functional_collectives import (
            allow_inflight_collective_as_graph_input_ctx,
            wait_tensor,
        )
        from torch.distributed.tensor.debug import CommDebugMode

        x, out = torch.ones(2, device=device), torch.zeros(4, device=device)
        dist.all_gather_into_tensor(out.clone(), x)
        dist.all_reduce(x.clone())
        with allow_inflight_collective_as_graph_input_ctx():
            for start, result, expected in [
                (lambda: dist.all_reduce(x, async_op=True), x, [2] * 2),
                (lambda: dist.all_gather_into_tensor(out, x, async_op=True), out, [2] * 4),
                (lambda: dist.all_gather(list(out.chunk(2)), x + 1, async_op=True), out, [3] * 4),
                (lambda: dist.isend(x + 3, 0) if rank else dist.irecv(x, 1), x, [5 - 3 * rank] * 2),
            ]:
                time.sleep(0.1 * rank)
                with CommDebugMode() if observed else nullcontext():
                    work = start()
                assert wait_tensor(result).tolist() == expected
                work.wait()
            dist.all_reduce(x, async_op=True).wait()
            dist.all_reduce(x)
        assert _get_work_registry_size() == 0


def test_comm_debug_mode_counts_what_it_counts_with_gloo(ranks):
    @ranks(2)
    def _(rank, size, device):
        from torch.distributed._functional_collectives import all_reduce
        from torch.distributed.tensor.debug import CommDebugMode

        def observed(group, device):
            x, out = torch.ones(2, device=device), torch.zeros(4, device=device)
            with CommDebugMode() as mode:
                dist.all_reduce(x, dist.ReduceOp.MAX, group)
                dist.all_reduce(x, group=group, async_op=True).wait()
                dist.broadcast(x.add_(rank), 1, group)
                dist.all_gather_into_tensor(out, x, group)
                dist.reduce_scatter_tensor(x, out, group=group)
                dist.reduce(out, 1, group=group)
                dist.all_to_all_single(out[:2], x, [1, 1], [1, 1], group)
                dist.scatter(x, [x + 1, x + 2] if rank else None, 1, group)
                dist.barrier(group)
                total = all_reduce(x, "sum", group) + 0
            counts = {str(op): count for op, count in mode.get_comm_counts().items()}
            return counts, total.tolist(), out[:2].tolist()

        counts, *_ = ours = observed(dist.group.WORLD, device)
        assert ours == observed(dist.new_group(backend="gloo"), "cpu")
        assert counts["c10d.allreduce_"] == 2

        with CommDebugMode():
            dist.all_reduce(x := torch.ones(1, device=device), dist._make_nccl_premul_sum(3.0))
        assert x.item() == 6


@on_cpu
def test_fake_and_meta_tensors_make_no_call(ranks):
    @ranks(2)
    def _(rank, size, device):
        from torch._subclasses import FakeTensorMode

        def collectives(x):
            dist.all_reduce(x)
            dist.broadcast(x, 0, async_op=True).wait()
            dist.all_gather_into_tensor(x.new_empty(8), x)
            dist.all_gather([x.clone(), x.clone()], x)

        if rank == 0:
            collectives(torch.ones(4, device="meta"))
            with FakeTensorMode():
                collectives(torch.ones(4))
                dist.barrier()
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == 2


def test_the_profiler_sees_each_call_with_its_sizes_and_group(ranks, tmp_path):
    @ranks(2)
    def _(rank, size, device):
        import json

        x = torch.ones(3, device=device)
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            dist.all_reduce(x)
            dist.all_gather([x.clone(), x.clone()], x, async_op=True).wait()
            dist.recv(x, 0) if rank else dist.send(x, 1)
            dist.barrier()
        assert x.tolist() == [2] * 3
        profile.export_chrome_trace(str(file := tmp_path / f"{rank}.json"))
        events = json.loads(file.read_text())["traceEvents"]
        calls = {it["name"][7:]: it["args"] for it in events if it["name"].startswith("symwin:")}
        assert list(calls) == ["all_reduce", "all_gather", "recv" if rank else "send", "barrier"]
        keys = "Input Dims", "Out msg nelems", "dtype", "Group size", "Process Group Ranks"
        assert [calls["all_gather"][key] for key in keys] == [[[3]], 6, "float32", 2, "[0, 1]"]
