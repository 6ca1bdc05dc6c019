"""Dispatch plus combine beside NCCL EP, and beside the same exchange written in torch.

    symwin run --mps -n 4 -- python benchmarks/experts.py decode prefill
    symwin run -n 2 --device cpu -- python benchmarks/experts.py prefill --tokens 128 1024

`decode` needs nccl4py and nccl-extensions, and on a GPU both need NCCL 2.30 or newer as the NCCL
that the process loads. Tokens are bfloat16, the experts change nothing, and routing is included.
Each figure is the slowest rank's median of interleaved runs, and every result is checked first.
"""

import argparse
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

import symwin
from tables import cores, print_table
from timing import copy_rate, graph_timer, host_us, interleave, job, stream_timer

HIDDEN, TOP_K, DECODE_TOKENS = 7168, 8, 128

Trip = Callable[[], Tensor]


@dataclass
class Inputs:
    experts: int
    x: Tensor
    ids: Tensor
    weights: Tensor

    @classmethod
    def draw(cls, experts: int, tokens: int, device: str) -> "Inputs":
        weights, ids = torch.rand(tokens, experts, device=device).topk(TOP_K)
        return cls(experts, torch.randn(tokens, HIDDEN, device=device).bfloat16(), ids, weights)

    def destinations(self) -> Tensor:
        """Whether each rank, a row, gets each token."""
        size = dist.get_world_size()
        ranks = self.ids.T // (self.experts // size)
        return self.x.new_zeros(size, len(self.x), dtype=torch.bool).scatter_(0, ranks, True)

    def check(self, name: str, out: Tensor, by_expert: bool, tolerance: float = 0.03) -> None:
        factor = self.weights.sum(1) if by_expert else self.destinations().sum(0)
        expected = self.x.float() * factor[:, None]
        if not torch.allclose(out.float(), expected, rtol=tolerance, atol=tolerance):
            raise SystemExit(f"{name} gave a wrong result")


def ours(comm: symwin.Comm, inputs: Inputs, layout: str, **options: object) -> dict[str, Trip]:
    """Two round trips: with the results in the batch's own array, and in another."""
    shape = {"hidden": HIDDEN, "top_k": TOP_K, "max_tokens": max(len(inputs.x), DECODE_TOKENS)}
    moe = comm.experts(num_experts=inputs.experts, layout=layout, **shape, **options)
    batch = moe.dispatch(inputs.x, inputs.ids, inputs.weights)
    results, out = torch.from_dlpack(batch.results), torch.empty_like(inputs.x)
    if batch.scales is not None:
        scales = torch.from_dlpack(batch.scales)[..., None].bfloat16()
        tokens = torch.from_dlpack(batch.tokens).bfloat16().unflatten(-1, (-1, 128))
        results.copy_(tokens.mul_(scales).flatten(-2))
    moe.release(batch)

    def trip(y: Tensor) -> Trip:
        return lambda: moe.combine(moe.dispatch(inputs.x, inputs.ids, inputs.weights), y, out=out)

    trips = {"symwin": trip(results), "own `y`": trip(results.clone())}
    for each in trips.values():
        tolerance = 0.03 if batch.scales is None else 0.1
        inputs.check("symwin", each(), layout in ("expert_major", "grouped"), tolerance)
    return trips


def nccl_ep(experts: int, sms: int) -> Callable[[Inputs], Trip]:
    import nccl.core as nccl
    import nccl.ep as ep

    token, size = [nccl.get_unique_id().as_bytes], dist.get_world_size()
    dist.broadcast_object_list(token)
    comm = nccl.Communicator.init(size, dist.get_rank(), nccl.UniqueId.from_bytes(token[0]))
    config = ep.GroupConfig(
        num_experts=experts,
        max_dispatch_tokens_per_rank=DECODE_TOKENS,
        max_token_bytes=2 * HIDDEN,
        max_num_sms=sms,
        # Without a mask, a timeout would trap.
        enable_mask=True,
        timeout_ns=5 * 10**9,
    )
    group, stream = ep.Group.create(comm, config), torch.cuda.current_stream().cuda_stream

    def prepare(inputs: Inputs) -> Trip:
        received = inputs.x.new_empty(experts // size, size * DECODE_TOKENS, HIDDEN)
        counts = inputs.ids.new_zeros(experts // size, dtype=torch.int32)
        out = torch.empty_like(inputs.x)
        tensors = (inputs.x, inputs.ids, inputs.weights, received, counts, out)
        x, ids, weights, rows, counters, sums = map(ep.Tensor, tensors)
        handle = group.create_handle(ep.Layout.EXPERT_MAJOR, ids, stream=stream)
        there = ep.DispatchInputs(tokens=x), ep.DispatchOutputs(tokens=rows)
        back = ep.CombineInputs(tokens=rows), ep.CombineOutputs(tokens=sums, topk_weights=weights)
        info = ep.LayoutInfo(expert_counters=counters)

        def trip(_alive: object = (comm, tensors, ids)) -> Tensor:
            handle.dispatch(*there, layout_info=info, stream=stream)
            handle.combine(*back, stream=stream)
            return out

        inputs.check("NCCL EP", trip(), by_expert=True)
        return trip

    return prepare


def in_torch(inputs: Inputs, by_expert: bool, group: dist.ProcessGroup) -> tuple[Trip, int]:
    """A round trip, and the rows that this rank receives.

    The sizes of the all-to-all are found beforehand, which spares it a wait for the device.
    """
    size, x, ids, weights = dist.get_world_size(), inputs.x, inputs.ids, inputs.weights
    ranks = ids.flatten() // (inputs.experts // size)
    sizes = (ranks.bincount(minlength=size) if by_expert else inputs.destinations().sum(1)).cpu()
    theirs = torch.empty_like(sizes)
    dist.all_to_all_single(theirs, sizes)
    sends, receives = sizes.tolist(), theirs.tolist()

    def exchange(rows: Tensor, to: list[int] = receives, of: list[int] = sends) -> Tensor:
        received = rows.new_empty(sum(to), *rows.shape[1:])
        dist.all_to_all_single(received, rows, to, of, group=group)
        return received

    def inverse(order: Tensor) -> Tensor:
        return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))

    def grouped() -> Tensor:
        experts, order = ids.flatten().sort(stable=True)
        regroup = exchange(experts).argsort(stable=True)
        y = exchange(x.index_select(0, order // TOP_K)).index_select(0, regroup)
        back = exchange(y.index_select(0, inverse(regroup)), sends, receives)
        terms = back.index_select(0, inverse(order)).view(len(x), TOP_K, HIDDEN)
        return torch.bmm(weights[:, None].to(x.dtype), terms)[:, 0]

    def flat() -> Tensor:
        order = inputs.destinations().flatten().byte().argsort(stable=True, descending=True)
        tokens = order[: sum(sends)] % len(x)
        y, _, _ = (exchange(array.index_select(0, tokens)) for array in (x, ids, weights))
        return torch.zeros_like(x).index_add_(0, tokens, exchange(y, sends, receives))

    trip = grouped if by_expert else flat
    inputs.check("torch", trip(), by_expert)
    return trip, sum(receives)


def decode(comm: symwin.Comm, sms: int) -> list[list[str]]:
    # NCCL EP needs 19 SMs a rank for 256 experts.
    experts = 256 if sms >= 19 else 128
    peer = nccl_ep(experts, sms)
    rows = [["ranks", "tokens", "NCCL EP", "`expert_major`", "ratio", "own `y`", "ratio", "fp8"]]
    rows[0].append("`rank_major`")
    for tokens in (1, DECODE_TOKENS):
        inputs = Inputs.draw(experts, tokens, comm.device)
        trips = {"NCCL EP": peer(inputs), **ours(comm, inputs, "expert_major")}
        trips["fp8"] = ours(comm, inputs, "expert_major", fp8=True, results=True)["symwin"]
        trips["rank_major"] = ours(comm, inputs, "rank_major")["symwin"]
        theirs, *times = interleave({n: graph_timer(t, 20) for n, t in trips.items()}).values()
        ratios = [cell for us in times[:2] for cell in (f"{us:.1f}", f"{theirs / us:.2f}x")]
        rest = [f"{us:.1f}" for us in times[2:]]
        rows.append([str(comm.size), str(tokens), f"{theirs:.1f}", *ratios, *rest])
    return rows


def prefill(comm: symwin.Comm, lengths: list[int]) -> list[list[str]]:
    on_gpu = comm.device != "cpu"
    group = dist.new_group(backend="nccl") if on_gpu else dist.group.WORLD
    rate = copy_rate() if on_gpu else None
    rows = [["ranks", "tokens", "layout", "torch", "symwin", "ratio", "own `y`", "ratio"]]
    rows[0] += ["of copy"] * on_gpu
    for tokens, layout in [
        (tokens, layout) for tokens in lengths for layout in ("grouped", "flat")
    ]:
        inputs = Inputs.draw(256, tokens, comm.device)
        peer, received = in_torch(inputs, layout == "grouped", group)
        everyone = [0] * comm.size
        dist.all_gather_object(everyone, received)
        trips = ours(comm, inputs, layout, capacity=max(everyone))
        if on_gpu:
            timers = {n: graph_timer(trip, 4) for n, trip in trips.items()}
        else:
            timers = {n: functools.partial(host_us, trip, 4) for n, trip in trips.items()}
        in_eager = stream_timer(peer, 2) if on_gpu else functools.partial(host_us, peer, 2)
        theirs, *times = interleave({"torch": in_eager, **timers}).values()
        ratios = [cell for us in times for cell in (f"{us:.0f}", f"{theirs / us:.2f}x")]
        rows.append([str(comm.size), str(tokens), f"`{layout}`", f"{theirs:.0f}", *ratios])
        if rate:
            # Each token is read and its sum written, and each row is written and read.
            least = 4 * HIDDEN * (comm.size * tokens + sum(everyone))
            sharing = -(-comm.size // torch.cuda.device_count()) / comm.size
            rows[-1].append(f"{least * sharing / rate / times[0]:.0%}")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["decode", "prefill"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096], help="in prefill")
    options = parser.parse_args()
    with job(device=None) as (comm, sms):
        torch.manual_seed(comm.rank)
        where = cores() if comm.device == "cpu" else f"an {torch.cuda.get_device_name()}"
        for part in options.parts:
            header, *rows = decode(comm, sms) if part == "decode" else prefill(comm, options.tokens)
            if comm.rank == 0:
                print(f"{part} on {where}; µs")
                print_table(header, rows)


if __name__ == "__main__":
    main()
