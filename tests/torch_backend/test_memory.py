"""Tensors that peers reach: those of a pool, of the allocation hook, and of a graph."""

import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import symwin.torch

from .conftest import bound, on_cpu, on_gpu

COUNT = 1 << 20


def backend_of(device):
    return dist.group.WORLD._get_backend(torch.device(device))


def check_sums(x, rank, size, run):
    """Long enough for the peers to map the tensor."""
    pattern = torch.arange(x.numel(), device=x.device) % 251
    for turn in range(8):
        x.copy_(pattern + rank + turn)
        run()
        assert torch.equal(x, (size * (pattern + turn) + sum(range(size))).to(x.dtype))
        time.sleep(0.02)


def gradients(wrap, rank, device):
    """Those of each of a few steps, in a model that `wrap` has made parallel."""
    torch.manual_seed(0)
    width = 16 if device == "cpu" else 1024
    model, found = (
        wrap(nn.Sequential(nn.Linear(width, width), nn.Linear(width, width)).to(device)),
        [],
    )
    for step in range(6):
        model.zero_grad()
        model(torch.full((4, width), rank + step + 1.0, device=device)).square().sum().backward()
        found += [
            getattr(p.grad, "_local_tensor", p.grad).cpu().clone() for p in model.parameters()
        ]
        time.sleep(0.02)
    return found


def test_the_hook_gives_the_gradients_of_plain_ddp(ranks, device):
    def hooked(model):
        model = DistributedDataParallel(model)
        model.register_comm_hook(None, symwin.torch.all_reduce_hook)
        return model

    @ranks(2, **bound(device))
    def _(rank, size, device):
        plain, ours = (gradients(wrap, rank, device) for wrap in (DistributedDataParallel, hooked))
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def test_fsdp_takes_its_buffers_from_the_group(ranks, device):
    def shard(model, from_group):
        mesh = dist.init_device_mesh(torch.device(device).type, (2,))
        for part in *model, model:
            fully_shard(part, mesh=mesh).set_allocate_memory_from_process_group_for_comm(from_group)
        return model

    @ranks(2, **bound(device))
    def _(rank, size, device):
        plain = gradients(lambda model: shard(model, False), rank, device)
        ours = gradients(lambda model: shard(model, True), rank, device)
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)
        assert bool(backend_of(device).group.tensors._pools) == (device != "cpu")


@on_cpu
def test_the_cpu_has_no_pool(ranks):
    @ranks(1)
    def _(rank, size, device):
        supports = backend_of(device).supports_tensor_alloc
        assert not supports(torch.device("cpu")) and not supports(-1)
        assert supports(torch.device("cuda")) and supports(0)
        if not torch.cuda.is_available():
            with pytest.raises(symwin.Unsupported, match="needs a GPU"):
                symwin.torch.mem_pool()


@on_gpu
@pytest.mark.parametrize("source", ["mem_pool", "mem_allocator", "registered", "allocate_tensor"])
def test_tensors_of_a_pool_are_reduced(ranks, device, source):
    @ranks(2, **bound(device))
    def _(rank, size, device):
        backend = backend_of(device)
        allocator = backend.mem_allocator if source == "mem_allocator" else None
        pool = symwin.torch.mem_pool() if source == "mem_pool" else torch.cuda.MemPool(allocator)
        with torch.cuda.use_mem_pool(pool):
            x = torch.empty(COUNT + 128 * rank, device=device)[128 * rank :]
        if source == "registered":
            backend.register_mem_pool(pool)
        if source == "allocate_tensor":
            x = backend.allocate_tensor(COUNT, dtype=torch.float32, device=torch.device(device))
        check_sums(x, rank, size, lambda: dist.all_reduce(x))
        backend.deregister_mem_pool(pool)


@on_gpu
def test_the_memory_of_destroyed_graphs_comes_back(ranks, device):
    nbytes = 2 << 30

    def live_once(rank, size):
        x, graph = torch.empty(COUNT, device=device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            inner = torch.empty(nbytes // 4, device=device)[1024 * rank :][:COUNT].copy_(x)
            dist.all_reduce(inner)
            x.copy_(inner)
        check_sums(x, rank, size, graph.replay)

    @ranks(2, **bound(device))
    def _(rank, size, device):
        dist.all_reduce(torch.zeros(COUNT, device=device))
        comm = symwin.torch.comm_from_group(dist.group.WORLD, device=device)
        dist.barrier()
        before, since = torch.cuda.mem_get_info()[0], time.monotonic()
        for _ in range(3):
            live_once(rank, size)
            torch.cuda.empty_cache()
        is_kept = torch.ones(1)
        while is_kept:
            assert time.monotonic() - since < 30
            time.sleep(0.05)
            comm.window(1, "uint8")  # This is a moment for peers to unmap.
            is_kept[0] = torch.cuda.mem_get_info()[0] < before - nbytes / 2
            dist.all_reduce(is_kept)
        comm.close()
