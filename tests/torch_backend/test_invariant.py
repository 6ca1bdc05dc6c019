"""Linear layers with the same bits at any tensor-parallel size and batch size."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import symwin
from symwin.torch import comm_from_group
from symwin.torch.invariant import ColumnParallelLinear, RowParallelLinear, linear
from torch_backend.conftest import on_gpu

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
EXAMPLES = Path(__file__).parents[2] / "examples"


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def groups(device, sizes):
    """For each size, a communicator of that many neighbouring ranks."""
    with comm_from_group(device=device, timeout=150) as world:
        for size in sizes:
            with world.split(world.rank // size) as comm:
                yield comm
                comm.synchronize()


def test_a_layer_has_the_bits_of_one_rank_up_to_eight_in_any_batch(ranks):
    @ranks(8)
    def results(rank, size, device):
        for comm in groups(device, [1, 2, 4, 8]):
            for dtype in DTYPES:
                torch.manual_seed(0)
                layer = nn.Linear(8 * 176, 70).to(device, dtype)
                x = torch.randn(67, 8 * 176).to(device, dtype)
                whole = linear(x, layer.weight, layer.bias)
                row, column = RowParallelLinear(layer, comm), ColumnParallelLinear(layer, comm)
                own = x.chunk(comm.size, 1)[comm.rank]
                columns = whole.tensor_split(comm.size, 1)[comm.rank]
                for batch in slice(None), slice(66, 67), slice(5, 7), slice(1, 33), slice(0):
                    assert same_bits(row(own[batch]), whole[batch]), (comm.size, dtype, batch)
                    assert same_bits(column(x[batch]), columns[batch]), (comm.size, dtype, batch)
        return whole.tolist()

    assert all(result == results[0] for result in results)


def test_three_ranks_share_six_pieces_of_an_odd_width(ranks):
    @ranks(3)
    def _(rank, size, device):
        layer, x = nn.Linear(6 * 13, 5, bias=False).to(device), torch.randn(2, 3, 78).to(device)
        for comm in groups(device, [3]):
            out = RowParallelLinear(layer, comm, pieces=6)(x.chunk(3, -1)[rank])
            assert same_bits(out, linear(x, layer.weight, pieces=6))
            for pieces in 2, 39:
                with pytest.raises(symwin.InvalidArgument, match="each of 3 ranks a power of two"):
                    RowParallelLinear(layer, comm, pieces=pieces)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_product_is_close_to_the_exact_one(device, dtype):
    torch.manual_seed(0)
    for rows, columns, inner, pieces in (
        (1, 1, 8, 8),
        (65, 67, 200, 8),
        (700, 9, 303, 3),
        (2, 3, 0, 1),
    ):
        shapes = (inner, rows), (columns, inner), (columns,)
        x, weight, bias = (torch.randn(shape).to(device, dtype) for shape in shapes)
        exact = nn.functional.linear(x.T.double(), weight.double(), bias.double())
        got = linear(x.T, weight, bias, pieces=pieces)
        assert got.dtype == dtype
        torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(dtype).eps, atol=2e-4)


def test_the_cpus_bits_are_those_of_the_documented_order_with_any_threads():
    # A product of two bfloat16 is exact in float32, so plain arithmetic rounds as a fused one does.
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, 5 * 64).bfloat16().float() for rows in (100, 301))
    terms = (x[:, None] * weight).view(100, 301, 5, 8, 8).numpy()
    lanes = np.add.accumulate(terms.transpose(3, 4, 2, 0, 1))[-1]
    while len(lanes) > 1:
        lanes = lanes[::2] + lanes[1::2]
    a, b, c, d, e = lanes[0]
    expected = ((a + b) + (c + d)) + e
    before = torch.get_num_threads()
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            assert same_bits(linear(x, weight, pieces=5), torch.from_numpy(expected))
    finally:
        torch.set_num_threads(before)


def test_gradients_are_those_of_the_whole_layers(ranks):
    @ranks(2)
    def _(rank, size, device):
        whole = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)).to(device)
        x, twin = (x := torch.randn(3, 2, 16).to(device)).requires_grad_(), x.detach().clone()
        whole(x).square().sum().backward()
        for comm in groups(device, [2]):
            halves = ColumnParallelLinear(whole[0], comm), RowParallelLinear(whole[2], comm)
            model = copy.deepcopy(nn.Sequential(halves[0], nn.Tanh(), halves[1]))
            model(twin.requires_grad_()).square().sum().backward()
        up, bias, down, last = (each.grad for each in whole.parameters())
        expected = [up.chunk(2)[rank], bias.chunk(2)[rank], down.chunk(2, 1)[rank], last, x.grad]
        torch.testing.assert_close([each.grad for each in (*model.parameters(), twin)], expected)
        assert halves[0].weight.grad is None


def test_autocast_narrows_the_inputs_and_bad_ones_are_refused(device):
    x, weight = torch.randn(2, 16, device=device), torch.randn(3, 16, device=device)
    with torch.autocast(x.device.type, torch.bfloat16):
        out = linear(x, weight.requires_grad_())
    out.sum().backward()
    assert same_bits(out, linear(x.bfloat16(), weight.bfloat16()))
    torch.testing.assert_close(weight.grad[0], x.sum(0), atol=0.05, rtol=0.02)
    for arguments, words in [
        ((x[:, :8], weight), r"shape \[2, 8\] does not fit a weight of \[3, 16\]"),
        ((x, weight, x[0]), r"a bias of shape \[16\]"),
        ((x.double(), weight.double()), "float64; use float32"),
        ((x, weight.half()), "the weight is torch.float16"),
        ((x[:, :12], weight[:, :12]), "12 input features cannot be cut into 8"),
    ]:
        with pytest.raises(symwin.InvalidArgument, match=words):
            linear(*arguments)


def test_a_layer_or_a_communicator_of_another_class_is_refused():
    with pytest.raises(symwin.InvalidArgument, match="is a ReLU, and must be"):
        RowParallelLinear(torch.nn.ReLU(), symwin.Comm.local(1, device="cpu")[0])
    with pytest.raises(symwin.InvalidArgument, match="comm_from_group"):
        RowParallelLinear(torch.nn.Linear(8, 8), object())


@on_gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_has_the_same_bits_in_a_batch_that_fills_the_gpu(device, dtype):
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, 24 * 80).to(device, dtype) for rows in (1100, 1000))
    for pieces in 8, 3:
        whole = linear(x, weight, pieces=pieces)
        for rows in 1, 17, 70:
            assert same_bits(linear(x[-rows:], weight, pieces=pieces), whole[-rows:])


@on_gpu
def test_the_logits_of_a_gpt2_with_random_weights(ranks):
    @ranks(4)
    def _(rank, size, device):
        sys.path.insert(0, str(EXAMPLES))
        import gpt2
        from same_bits import logits, shard

        config = {"n_embd": 768, "vocab_size": 999, "n_positions": 32, "n_head": 12, "n_layer": 2}
        whole, tokens = gpt2.GPT2(config).to(device), torch.randint(999, (5, 20)).to(device)
        first = {}
        for comm in groups(device, [1, 2, 4]):
            for dtype in DTYPES[:2]:
                model = shard(copy.deepcopy(whole).to(dtype), comm)
                for batch in tokens[:1], tokens:
                    got = logits(model, batch)[0]
                    assert same_bits(got, first.setdefault(dtype, got)), (comm.size, dtype)


@on_gpu
def test_a_graph_replays_a_layer(ranks):
    @ranks(2)
    def _(rank, size, device):
        layer, x = nn.Linear(256, 64).to(device), torch.randn(3, 256).to(device)
        for comm in groups(device, [2]):
            row, graph = RowParallelLinear(layer, comm), torch.cuda.CUDAGraph()
            row(own := x.chunk(2, 1)[rank])
            with torch.no_grad(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
                out = row(own)
            x.neg_()
            graph.replay()
            assert same_bits(out, linear(x, layer.weight, layer.bias))
