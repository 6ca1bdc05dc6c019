"""torch's ways to spread a model give the results of one process."""

import copy
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from .conftest import bound, on_gpu


def model_and_data(size, device):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)).to(device)
    return model, torch.randn(size, 4, 8).to(device)


def train(model, x, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def mesh_of(device, shape, names):
    return dist.device_mesh.init_device_mesh(torch.device(device).type, shape, mesh_dim_names=names)


def test_ddp_with_unused_parameters_and_a_hook(ranks):
    @ranks(2)
    def _(rank, size, device):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        for hooked in False, True:
            model, x = model_and_data(size, device)
            model.unused = nn.Parameter(torch.ones(1, device=device))
            expected = train(copy.deepcopy(model), x)
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            if hooked:
                model.register_comm_hook(None, allreduce_hook)
            torch.testing.assert_close(train(model, x[rank]), expected)


def test_fsdp2_with_tensor_parallelism_on_a_2d_mesh(ranks, device):
    @ranks(4, **bound(device))
    def _(rank, size, device):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import parallel

        mesh = mesh_of(device, (2, 2), ("data", "tensor"))
        for divided in False, True:
            model, x = model_and_data(2, device)
            expected = train(copy.deepcopy(model), x)
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            parallel.parallelize_module(model, mesh["tensor"], plan)
            fully_shard(model, mesh=mesh["data"])
            if divided:
                model.set_gradient_divide_factor(2.0)
            torch.testing.assert_close(train(model, x[rank // 2]), expected)


def test_a_pipeline(ranks):
    @ranks(2)
    def _(rank, size, device):
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        model, x = model_and_data(4, device)
        whole, x = copy.deepcopy(model), x.flatten(0, 1)
        nn.functional.mse_loss(whole(x), x).backward()
        part = slice(2, 3) if rank else slice(0, 2)
        stage = PipelineStage(model[part], rank, size, torch.device(device))
        schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
        schedule.step(target=x) if rank else schedule.step(x)
        torch.testing.assert_close(
            *([p.grad for p in m[part].parameters()] for m in (model, whole))
        )


def test_functional_collectives_under_compile(ranks):
    @ranks(2)
    def _(rank, size, device):
        from torch.distributed import _functional_collectives as functional

        def mix(x):
            world = dist.group.WORLD
            total = functional.all_reduce(x * 2, "sum", world)
            gathered = functional.all_gather_tensor(total + x, 0, world)
            swapped = functional.all_to_all_single(gathered, None, None, world)
            dist.all_reduce(swapped)
            return functional.reduce_scatter_tensor(swapped, "avg", 0, world) + 1

        # Inductor's C++ takes long to compile, and makes the same calls.
        compiled = torch.compile(
            mix, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor"
        )
        x = torch.full((4,), rank + 1.0, device=device)
        assert compiled(x).tolist() == mix(x).tolist() == [16] * 4


@pytest.mark.parametrize("backend", ["symwin", "gloo"])
def test_the_operators_that_only_the_compiler_and_dtensor_call(ranks, backend):
    @ranks(2)
    def _(rank, size, device):
        import torch

        device = device if backend == "symwin" else "cpu"
        ops, name = torch.ops._c10d_functional, dist.new_group(backend=backend).group_name
        x, whole = (torch.full((count,), rank + 1.0, device=device) for count in (2, 4))
        time.sleep(0.2 * rank)
        ops.wait_tensor(ops.all_gather_into_tensor_out(whole.chunk(2)[rank], 2, name, out=whole))
        assert whole.tolist() == [1, 1, 2, 2]
        ops.wait_tensor(ops.reduce_scatter_tensor_out(whole, "sum", 2, name, out=x))
        assert x.tolist() == [2 * rank + 2] * 2
        columns = torch.ops._dtensor.shard_dim_alltoall(x[None], 0, 1, name)
        assert columns.tolist() == [[2], [4]]
        assert torch._C._distributed_c10d._get_work_registry_size() == 0


@on_gpu
def test_graphs_replay_collectives_and_messages(ranks, device):
    @ranks(2, **bound(device))
    def _(rank, size, device):
        x, inbox, out = (torch.zeros(count, device=device) for count in (1000, 1000, 2000))

        def step():
            dist.all_reduce(y := x + rank)
            dist.all_reduce(y, async_op=True).wait()
            works = [dist.irecv(inbox, 1 - rank), dist.isend(y := y + rank, 1 - rank)]
            assert all([work.wait() for work in works])
            dist.all_gather(list(out.chunk(2)), inbox, async_op=True).get_future().wait()

        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        for turn in range(4):
            x.fill_(turn)
            graph.replay() if (turn + rank) % 3 else step()
            assert out[::1000].tolist() == [4 * turn + 3, 4 * turn + 2]


@on_gpu
def test_async_calls_order_streams_and_keep_their_tensors(ranks, device):
    @ranks(2, **bound(device))
    def _(rank, size, device):
        out = torch.zeros(2 << 20, device=device)
        for turn in range(3):
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(20_000_000 * rank)
                x = torch.full((1 << 20,), turn + 1.0, device=device)
                work = dist.all_gather_into_tensor(out, x, async_op=True)
                del x
                torch.zeros(1 << 20, device=device)
            with torch.cuda.stream(torch.cuda.Stream()):
                work.wait() if turn else work.get_future().wait()
                assert (out == turn + 1).all()


def test_a_program_whose_last_call_differs_names_the_rank_and_exits(device):
    program = f"""
import torch, torch.distributed as dist, symwin.torch
dist.init_process_group("symwin")
dist.all_reduce(torch.ones(4 + dist.get_rank(), device="{device}"))
"""
    command = [
        sys.executable,
        "-m",
        "symwin",
        "run",
        "-n",
        "2",
        "--",
        sys.executable,
        "-c",
        program,
    ]
    run = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert run.returncode == 1 and "Mismatch" in run.stderr and "rank 1" in run.stderr
    assert "signal" not in run.stderr
