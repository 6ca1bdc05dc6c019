"""The pieces between two layouts, against the local tensors that torch itself makes."""

import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import symwin
from symwin.torch.reshard import Layout, pieces
from torch_backend.conftest import on_cpu


@on_cpu
def test_pieces_fill_every_target_once_between_any_layouts(ranks):
    @ranks(4)
    def everyone(rank, size, device):
        whole = torch.arange(24.0).view(8, 3)
        line = dist.init_device_mesh("cpu", (4,))
        square = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        choices = Replicate(), Shard(0), Shard(1)
        tensors = [distribute_tensor(whole, line, [one]) for one in choices]
        tensors += [
            distribute_tensor(whole, square, two) for two in itertools.product(choices, repeat=2)
        ]
        # FSDP2 over a tensor-parallel layer gives a strided shard.
        layer = nn.Linear(3, 8, bias=False)
        layer.weight.data.copy_(whole)
        parallelize_module(layer, square["tensor"], ColwiseParallel())
        tensors.append(fully_shard(layer, mesh=square["data"]).weight.detach())
        return [(pickle.dumps(Layout.of(t)), t.to_local().numpy()) for t in tensors]

    layouts = [pickle.loads(layout) for layout, _ in everyone[0]]
    local = [[torch.tensor(own[i][1]) for own in everyone] for i in range(len(layouts))]
    for a, b in itertools.product(range(len(layouts)), repeat=2):
        filled = [torch.full_like(part, -1) for part in local[b]]
        for piece in pieces(layouts[a], layouts[b]):
            place = filled[piece.target][piece.target_slices]
            assert place.numel() and (place == -1).all()
            place.copy_(local[a][piece.source][piece.source_slices])
        assert all(map(torch.equal, filled, local[b])), (layouts[a], layouts[b])


def test_replicas_share_the_sending_and_bad_layouts_are_refused():
    scalar = Layout((), (2,), (Replicate(),)), Layout((), (3,), (Replicate(),))
    assert [(piece.source, piece.target) for piece in pieces(*scalar)] == [(0, 0), (1, 1), (0, 2)]
    with pytest.raises(symwin.InvalidArgument, match=r"shapes \(\) and \(4,\) differ"):
        pieces(scalar[0], Layout((4,), (2,), (Shard(0),)))
    assert Layout([4, 6], torch.tensor([2]), [Shard(1)]) == Layout((4, 6), (2,), (Shard(1),))
    for cause, *arguments in [
        ("partial", (4,), (2,), (Partial(),)),
        ("does not fit", (4,), (2, 2), (Shard(0),)),
        ("no rank", (4,), (0,), (Shard(0),)),
        ("negative length", (-4,), (2,), (Shard(0),)),
        ("no placement", (4,), (2,), (Shard(1),)),
        ("no placement", (4,), (2,), (0,)),
        ("sequences of integers", (4,), 2, Shard(0)),
    ]:
        with pytest.raises(symwin.InvalidArgument, match=cause):
            Layout(*arguments)
    with pytest.raises(symwin.InvalidArgument, match="a Tensor is no DTensor"):
        Layout.of(torch.ones(4))
