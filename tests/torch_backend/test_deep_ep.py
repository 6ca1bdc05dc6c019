"""DeepEP's `Buffer`, against dense references that every rank works out from all ranks' inputs."""

import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import symwin
from symwin.deep_ep import Buffer
from torch_backend.conftest import on_gpu

EXPERTS, TOP_K, HIDDEN, MOST = 6, 3, 600, 8
FP8 = torch.float8_e4m3fn


def inputs(seed, lengths, device):
    """For each rank: tokens, ids with gaps, and weights."""
    generator, everyone = torch.Generator().manual_seed(seed), []
    for length in lengths:
        x = torch.randn(length, HIDDEN, generator=generator).bfloat16()
        weights, ids = torch.rand(length, EXPERTS, generator=generator).topk(TOP_K)
        ids[torch.rand(ids.shape, generator=generator) < 0.2] = -1
        everyone.append([each.to(device) for each in (x, ids, weights)])
    return everyone


def same(got, expected):
    assert got.dtype == expected.dtype
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=0)


def dispatch(buffer, x, ids, weights=None, **options):
    ranks, hosts, experts, is_in_rank, event = buffer.get_dispatch_layout(ids, EXPERTS)
    chosen = {} if weights is None else {"topk_idx": ids, "topk_weights": weights}
    options |= {"previous_event": event, "config": Buffer.get_dispatch_config(buffer.group_size)}
    return buffer.dispatch(x, None, ranks, hosts, is_in_rank, experts, **chosen, **options)


def test_prefill_with_handles_that_live_until_a_backward_pass(ranks):
    @ranks(3, backend="gloo")
    def _(rank, size, device):
        buffer, layers = Buffer(dist.group.WORLD), []
        # The third batch needs more memory, on every rank.
        for seed, lengths in enumerate([(5, 0, 7), (0, 0, 0), (1, 300, 2), (4, 4, 4)]):
            everyone = inputs(seed, lengths, device)
            x, ids, weights = (torch.cat(each) for each in zip(*everyone, strict=True))
            is_here = ids // 2 == rank
            rows, own = is_here.any(1), everyone[rank]
            *got, counts, handle, event = dispatch(
                buffer, *own, expert_alignment=4, async_finish=True
            )
            event.current_stream_wait()
            expected = x, torch.where(is_here, ids % 2, -1), weights * is_here
            tallies = [int((ids == expert).sum()) for expert in (2 * rank, 2 * rank + 1)]
            assert counts == [-(-tally // 4) * 4 for tally in tallies]
            layers.append((own, handle, got, [each[rows] for each in expected]))
        for (x, ids, weights), handle, got, expected in reversed(layers):
            for pair in zip(got, expected, strict=True):
                same(*pair)
            is_in_rank = torch.stack([(ids // 2 == r).any(1) for r in range(size)], 1)
            for_ranks, _, for_experts, marks, _ = buffer.get_dispatch_layout(ids, EXPERTS)
            same(marks, is_in_rank), same(for_ranks, is_in_rank.sum(0).int())
            assert for_experts.tolist() == [(ids == expert).sum() for expert in range(EXPERTS)]
            out, home, _ = buffer.combine(got[0] * 2**rank, handle, got[2], bias=x)
            factors = (is_in_rank * 2 ** torch.arange(size, device=device)).sum(1, keepdim=True)
            same(out, (x.float() * factors).bfloat16() + x), same(home, weights * (ids >= 0))
            ids.fill_(0)
            for narrow in lambda x: -x, lambda x: x[:, :9].float():
                same(buffer.dispatch(narrow(x), handle)[0], narrow(expected[0]))


def test_counts_have_each_repeat_of_an_id_and_no_expert_past_the_last(ranks):
    @ranks(2, backend="gloo")
    def _(rank, size, device):
        buffer, x = Buffer(dist.group.WORLD), torch.ones(2, 8, device=device)
        ids = torch.tensor([[0, 0, 4], [5, -1, -7]], device=device)
        for_ranks, _, for_experts, is_in_rank, _ = buffer.get_dispatch_layout(ids, 5)
        assert (for_ranks.tolist(), for_experts.tolist()) == ([1, 1], [2, 0, 0, 0, 1])
        assert is_in_rank.tolist() == [[True, True], [False, False]]
        ids[1] = -1
        counts = dispatch(buffer, x, ids, torch.ones(2, 3, device=device))[3]
        assert counts == [[4, 0, 0], [0, 2, 0]][rank]


def test_the_layout_of_many_tokens_and_experts(ranks):
    @ranks(3, backend="gloo")
    def _(rank, size, device):
        buffer = Buffer(dist.group.WORLD)
        for tokens, experts in (0, 6), (4099, 256), (1500, 2050):
            ids = torch.randint(-2, experts + 2, (8, tokens), device=device).T
            for_ranks, _, for_experts, is_in_rank, _ = buffer.get_dispatch_layout(ids, experts)
            is_named = ids[..., None] == torch.arange(experts, device=device)
            shares = is_named.any(1).split(-(-experts // size), 1)
            marks = [share.any(1) for share in shares]
            same(is_in_rank, torch.stack(marks, 1))
            same(for_ranks, is_in_rank.sum(0).int()), same(for_experts, is_named.sum((0, 1)).int())


def test_prefill_in_fp8_without_ids_and_at_a_fixed_size(ranks):
    @ranks(2, backend="gloo")
    def _(rank, size, device):
        buffer, everyone = Buffer(dist.group.WORLD), inputs(0, (6, 5), device)
        all_x, all_ids, _ = (torch.cat(each) for each in zip(*everyone, strict=True))
        (x, ids, weights), arrived = everyone[rank], all_x[(all_ids // 3 == rank).any(1)]
        copies = sum((ids // 3 == r).any(1, keepdim=True) for r in range(size))

        pair = x.to(FP8), x[:, :5].float().T.contiguous().T
        (tokens, scales), local, _, counts, handle, _ = dispatch(buffer, pair, ids)
        same(tokens, arrived.to(FP8)), same(scales, arrived[:, :5].float())
        assert local is None and counts == [(all_ids == 3 * rank + e).sum() for e in range(3)]
        same(buffer.combine(arrived, handle)[0], x * copies)

        tokens, local, _, counts, handle, _ = dispatch(buffer, x, ids, weights, num_worst_tokens=12)
        assert (len(tokens), counts) == (12, []) and (local[len(arrived) :] == -1).all()
        same(tokens[: len(arrived)], arrived), same(buffer.combine(tokens, handle)[0], x * copies)


def check_decoded(everyone, rank, received, counts, rounds=False):
    """Gives the received tokens in bfloat16, as they were before any quantization."""
    x, ids, _ = (torch.cat(each) for each in zip(*everyone, strict=True))
    tokens, scales = received if isinstance(received, tuple) else (received, None)
    assert tokens.shape == (3, 2 * MOST, HIDDEN) and counts.dtype == torch.int32
    exact = torch.full_like(tokens, torch.nan, dtype=torch.bfloat16)
    if scales is not None:
        assert scales.mT.is_contiguous()
        if scales.dtype == torch.int32:
            scales = 2.0 ** (scales.contiguous().view(torch.uint8)[..., :5].float() - 127)
        tokens = tokens.float() * scales.repeat_interleave(128, -1)[..., :HIDDEN]
    for local, count in enumerate(counts.tolist()):
        exact[local, :count] = expected = x[(ids == 3 * rank + local).any(1)]
        error = {"rtol": 0, "atol": 0} if scales is None else {"rtol": 2**-4, "atol": 1e-4}
        torch.testing.assert_close(tokens[local, :count].float(), expected.float(), **error)
        assert not rounds or (scales[local, :count].frexp().mantissa == 0.5).all()
    return exact


def run_experts(tokens, rank):
    """Expert `e` multiplies by 2 ** e."""
    return tokens * 2 ** torch.arange(3 * rank, 3 * rank + 3, device=tokens.device).view(3, 1, 1)


def weighted_sums(x, ids, weights):
    terms = (weights * 2.0**ids * (ids >= 0))[..., None] * x.float()[:, None]
    return sum(terms.unbind(1)).bfloat16()


def test_decoding_in_every_format_with_two_batches_in_flight(ranks):
    @ranks(2, backend="gloo")
    def _(rank, size, device):
        buffer = Buffer(dist.group.WORLD, low_latency_mode=True)
        for level in range(4):
            flags = {"use_fp8": level > 0, "round_scale": level > 1, "use_ue8m0": level > 2}
            for hooks in False, True:
                cases = [inputs(level, lengths, device) for lengths in [(MOST, 3), (0, 5)]]
                total = torch.zeros(3, dtype=torch.int32, device=device)
                flags["return_recv_hook"] = hooks
                sent = [
                    buffer.low_latency_dispatch(*case[rank][:2], MOST, EXPERTS, total, **flags)
                    for case in cases
                ]
                sums = []
                for case, (received, counts, handle, _, hook) in zip(cases, sent, strict=True):
                    hook and hook()
                    y = run_experts(check_decoded(case, rank, received, counts, level > 1), rank)
                    total -= counts
                    if zero_copy := case is cases[0]:
                        buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
                        y = torch.zeros_like(y)
                    options = {"zero_copy": zero_copy, "return_recv_hook": hooks}
                    sums.append(buffer.low_latency_combine(y, *case[rank][1:], handle, **options))
                for case, (out, _, hook) in zip(cases, sums, strict=True):
                    hook and hook()
                    same(out, weighted_sums(*case[rank]))
                assert not total.any()


def test_a_third_dispatch_ends_the_first_and_misuse_is_refused(ranks):
    @ranks(2, backend="gloo")
    def _(rank, size, device):
        buffer, (x, ids, weights) = Buffer(dist.group.WORLD), inputs(0, (4, 4), device)[rank]
        sent = [buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, use_fp8=False) for _ in range(3)]
        (_, _, stale, *_), (_, _, second, *_), (tokens, _, handle, *_) = sent
        y, out = run_experts(tokens, rank), torch.empty_like(x)
        with pytest.raises(symwin.InvalidArgument, match="stale"):
            buffer.low_latency_combine(y, ids, weights, stale)
        with pytest.raises(symwin.Unsupported, match="use_logfmt"):
            buffer.low_latency_combine(y, ids, weights, handle, use_logfmt=True)
        buffer.low_latency_combine(y, ids, weights, handle, out=out, return_recv_hook=True)
        buffer.clean_low_latency_buffer(MOST, HIDDEN, EXPERTS)
        same(out, weighted_sums(x, ids, weights))
        with pytest.raises(symwin.InvalidArgument, match="stale"):
            buffer.low_latency_combine(y, ids, weights, second)
        with pytest.raises(symwin.InvalidArgument, match="get_dispatch_layout"):
            buffer.dispatch(x)
        dist.barrier()
        buffer.destroy()
        with pytest.raises(symwin.InvalidArgument, match="destroyed"):
            buffer.low_latency_dispatch(x, ids, MOST, EXPERTS)


def test_a_combine_follows_its_own_ids(ranks):
    @ranks(2, backend="gloo")
    def _(rank, size, device):
        buffer, (x, ids, weights) = Buffer(dist.group.WORLD), inputs(0, (MOST, 5), device)[rank]
        # Such sums are exact in any order.
        x, weights = x.round(), (8 * weights).round()
        ids[0] = torch.tensor([4, 1, 4])
        fewer = ids.index_fill(1, torch.tensor([1], device=device), -1)

        def send(ids):
            tokens, _, handle, *_ = buffer.low_latency_dispatch(x, ids, MOST, 6, use_fp8=False)
            return run_experts(tokens, rank), handle

        # In inference mode, torch keeps no count of a tensor's changes.
        with torch.inference_mode():
            for other in ids.int(), ids.roll(1, 1), fewer, fewer.flip(1), ids[:, [0, 0, 2]]:
                for is_in_place in False, True:
                    y, handle = send(sent := ids.clone())
                    sent.copy_(other if is_in_place else -torch.ones_like(ids))
                    out, *_ = buffer.low_latency_combine(
                        y, sent if is_in_place else other, weights, handle
                    )
                    same(out, weighted_sums(x, other, weights))
        y, handle = send(ids)
        with pytest.raises(symwin.InvalidArgument, match=f"ids must be {len(ids)} rows of 3"):
            buffer.low_latency_combine(y, ids[:2], weights, handle)
        out, *_ = buffer.low_latency_combine(y, ids, weights, handle)
        same(out, weighted_sums(x, ids, weights))


def test_errors_name_the_callers_own_arguments(ranks):
    @ranks(2, backend="gloo")
    def _(rank, size, device):
        buffer, (x, ids, weights) = Buffer(dist.group.WORLD), inputs(0, (5, 5), device)[rank]
        tokens, *_, prefill, _ = dispatch(buffer, x, ids, weights)
        y, _, decoding, *_ = buffer.low_latency_dispatch(x, ids, MOST, EXPERTS, use_fp8=False)
        for cause, call in [
            ("needs a process group", lambda: Buffer(None)),
            ("expert_alignment is 0", lambda: dispatch(buffer, x, ids, expert_alignment=0)),
            ("num_worst_tokens is 2", lambda: dispatch(buffer, x, ids, num_worst_tokens=2)),
            ("a row for each token", lambda: dispatch(buffer, x.T, ids, weights)),
            ("a row for each token", lambda: buffer.low_latency_dispatch(x, ids[:, 0], MOST, 6)),
            ("a row for each token", lambda: buffer.get_dispatch_layout(ids[0], EXPERTS)),
            ("there are 0 experts", lambda: buffer.get_dispatch_layout(ids, 0)),
            (f"brought {len(tokens)} rows", lambda: buffer.combine(tokens[1:], prefill)),
            ("dispatch has returned", lambda: buffer.combine(tokens, None)),
            ("dispatch has returned", lambda: buffer.dispatch(x, decoding)),
            ("not from this", lambda: buffer.low_latency_combine(y, ids, weights, prefill)),
        ]:
            with pytest.raises(symwin.InvalidArgument, match=cause):
                call()
        out, *_ = buffer.low_latency_combine(run_experts(y, rank), ids, weights, decoding)
        same(out, weighted_sums(x, ids, weights))


def decode(buffer, x, ids, weights, most=MOST):
    tokens, _, handle, *_ = buffer.low_latency_dispatch(x, ids, most, 9, use_fp8=False)
    return buffer.low_latency_combine(run_experts(tokens, buffer.rank), ids, weights, handle)[0]


def masks_of(buffer, device):
    buffer.low_latency_query_mask_buffer(status := torch.full([3], 7, device=device).int())
    return status.tolist()


def test_a_masked_rank_is_skipped_in_every_shape_until_all_take_it_back(ranks):
    @ranks(3, backend="gloo")
    def _(rank, size, device):
        buffer = Buffer(dist.group.WORLD, low_latency_mode=True, enable_shrink=True)
        x, ids, weights = own = inputs(0, (4, 4, 4), device)[rank]
        same(decode(buffer, *own), weighted_sums(*own))
        assert masks_of(buffer, device) == [0, 0, 0]
        dist.barrier()
        buffer.low_latency_update_mask_buffer(1, True)
        dist.barrier()
        assert masks_of(buffer, device) == [[0, 1, 0], [1, 0, 1], [0, 1, 0]][rank]
        reached = ids.where((ids >= 3) == (rank == 1), -1)
        for most in MOST, 4:
            same(decode(buffer, *own, most), weighted_sums(x, reached, weights))
        with pytest.raises(symwin.Unsupported, match="on all ranks"):
            buffer.low_latency_update_mask_buffer(0 if rank == 1 else 1, False)
        with pytest.raises(symwin.InvalidArgument, match="rank_to_mask is 3"):
            buffer.low_latency_update_mask_buffer(3, True)
        with pytest.raises(symwin.InvalidArgument, match="enable_shrink"):
            masks_of(Buffer(dist.group.WORLD), device)
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        assert masks_of(buffer, device) == [0, 0, 0]
        same(decode(buffer, *own), weighted_sums(*own))
        dist.barrier()


@pytest.mark.kills
def test_decoding_goes_on_without_a_rank_that_has_died(ranks):
    @ranks(3, backend="gloo")
    def masks(rank, size, device):
        buffer = Buffer(dist.group.WORLD, low_latency_mode=True, enable_shrink=True)
        x, ids, weights = own = inputs(0, (4, 4, 4), device)[rank]
        same(decode(buffer, *own), weighted_sums(*own))
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        same(decode(buffer, *own), weighted_sums(x, ids.where(ids < 3, -1), weights))
        return masks_of(buffer, device)

    assert masks == [[0, 1, 0], -signal.SIGKILL, [0, 1, 0]]


@on_gpu
def test_a_graph_replays_decoding(ranks):
    @ranks(2, backend="gloo")
    def _(rank, size, device):
        buffer, own = Buffer(dist.group.WORLD), inputs(0, (MOST, MOST), device)[rank]

        def step(x, ids, weights):
            options = {"use_fp8": False, "return_recv_hook": True}
            tokens, _, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, MOST, EXPERTS, **options
            )
            hook()
            return buffer.low_latency_combine(run_experts(tokens, rank), ids, weights, handle)[0]

        step(*own)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            out = step(*own)
        for seed in 1, 2:
            torch._foreach_copy_(own, inputs(seed, (MOST, MOST), device)[rank])
            graph.replay()
            same(out, weighted_sums(*own))
        dist.barrier()


def test_import_deep_ep_finds_it_only_when_asked():
    def python(*arguments, **variables):
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, text=True, env=os.environ | variables).strip()

    assert python("-c", "import importlib.util as u; print(u.find_spec('deep_ep'))") == "None"
    path = os.pathsep.join([python("-m", "symwin.deep_ep"), os.environ.get("PYTHONPATH", "")])
    program = "import deep_ep.utils; print(deep_ep.Buffer.__module__)"
    assert python("-c", program, PYTHONPATH=path) == "symwin.deep_ep._buffer"
