"""Dispatch plus combine through DeepEP's `Buffer`, beside the same exchange through `Experts`.

    symwin run --mps -n 2 -- python benchmarks/deep_ep_calls.py
    symwin run -n 2 --device cpu -- python benchmarks/deep_ep_calls.py --experts 16 --tokens 512

The tokens are those of experts.py. On a GPU, decoding is timed in CUDA graphs. A prefill waits for
its sizes, so it is timed on the host.
"""

import argparse
import functools
import os

import torch
import torch.distributed as dist

import symwin
from experts import DECODE_TOKENS, HIDDEN, TOP_K, Inputs, Trip
from symwin.deep_ep import Buffer
from tables import cores, print_table
from timing import graph_timer, host_us, interleave, job

FORMATS = {
    "bfloat16": {"use_fp8": False},
    "fp8": {"use_fp8": True},
    "UE8M0": {"use_fp8": True, "round_scale": True, "use_ue8m0": True},
}


def decode(comm: symwin.Comm, inputs: Inputs, form: str) -> dict[str, Trip]:
    """The experts' results are in the batch's own array, and are the tokens themselves."""
    buffer, fp8 = Buffer(dist.group.WORLD, low_latency_mode=True), FORMATS[form]["use_fp8"]
    x, ids, weights, out = inputs.x, inputs.ids, inputs.weights, torch.empty_like(inputs.x)
    shape = {"hidden": HIDDEN, "top_k": TOP_K, "max_tokens": DECODE_TOKENS}
    moe = comm.experts(num_experts=inputs.experts, fp8=fp8, results=fp8, **shape)

    def direct() -> torch.Tensor:
        batch = moe.dispatch(x, ids, weights)
        return moe.combine(batch, batch.results, out=out)

    def through_buffer() -> torch.Tensor:
        sizes = DECODE_TOKENS, inputs.experts
        _, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, *sizes, **FORMATS[form])
        return buffer.low_latency_combine(x, ids, weights, handle, zero_copy=True, out=out)[0]

    for trip in direct, through_buffer:
        sums = trip()
        # With fp8 the results have memory of their own, which no expert has written.
        if not fp8:
            inputs.check(trip.__name__, sums, by_expert=True)
    return {"Experts": direct, "Buffer": through_buffer}


def prefill(comm: symwin.Comm, inputs: Inputs, finds_layout: bool) -> dict[str, Trip]:
    """Both give the tokens to the caller, and keep a routing that can be used again."""
    buffer, x, ids, weights = Buffer(dist.group.WORLD), inputs.x, inputs.ids, inputs.weights
    shape = {"hidden": HIDDEN, "top_k": TOP_K, "max_tokens": len(x)}
    moe = comm.experts(num_experts=inputs.experts, layout="flat", **shape)

    def direct() -> torch.Tensor:
        routing = moe.route(ids)
        batch = moe.dispatch(x, routing, weights, out=x.new_empty(routing.batch_shape))
        return moe.combine(batch, batch.tokens)

    find_layout = functools.partial(buffer.get_dispatch_layout, ids, inputs.experts)
    known = find_layout()

    def through_buffer() -> torch.Tensor:
        ranks, _, experts, is_in_rank, _ = find_layout() if finds_layout else known
        layout = ranks, None, is_in_rank, experts
        tokens, _, _, _, handle, _ = buffer.dispatch(x, None, *layout, ids, weights)
        return buffer.combine(tokens, handle)[0]

    for trip in direct, through_buffer:
        inputs.check(trip.__name__, trip(), by_expert=False)
    return {"Experts": direct, "Buffer": through_buffer}


def finished_us(comm: symwin.Comm, trip: Trip, calls: int = 8) -> float:
    """The host's time for one trip, until the device has finished it too."""
    return host_us(lambda: (host_us(trip, calls), comm.synchronize()), 1) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=4096, help="in prefill")
    options = parser.parse_args()
    cases = [(f"decode, {f}", n, decode, f) for f in FORMATS for n in (1, DECODE_TOKENS)]
    cases.append(("prefill", options.tokens, prefill, False))
    cases.append(("prefill, with `get_dispatch_layout`", options.tokens, prefill, True))
    with job(device=None) as (comm, sms):
        os.environ["SYMWIN_MAX_SMS"] = str(sms)
        torch.manual_seed(comm.rank)
        rows = []
        for label, tokens, prepare, variant in cases:
            trips = prepare(comm, Inputs.draw(options.experts, tokens, comm.device), variant)
            if prepare is decode and comm.device != "cpu":
                timers = {name: graph_timer(trip, 20) for name, trip in trips.items()}
            else:
                timers = {n: functools.partial(finished_us, comm, t) for n, t in trips.items()}
            own, ours = interleave(timers).values()
            times = [f"{own:.1f}", f"{ours:.1f}", f"{ours / own:.2f}x"]
            rows.append([label, str(tokens), *times])
        if comm.rank == 0:
            where = cores() if comm.device == "cpu" else f"an {torch.cuda.get_device_name()}"
            print(f"{comm.size} ranks and {options.experts} experts on {where}; µs")
            print_table(["calls", "tokens", "`Experts`", "`Buffer`", "cost"], rows)


if __name__ == "__main__":
    main()
