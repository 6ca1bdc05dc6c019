"""DeepEP's normal calls, for prefill and training, on the `flat` layout."""

from __future__ import annotations

import array
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import from_dlpack

import symwin
from symwin.deep_ep._events import EventOverlap, after, finish
from symwin.deep_ep._ranks import Ranks

Tokens = Tensor | tuple[Tensor, Tensor]
FEWEST_TOKENS = 256


@dataclass(frozen=True)
class _Form:
    """Those settings of an `Experts` that follow from a call's arguments."""

    num_experts: int
    top_k: int
    capacity: int | None
    hidden: int
    dtype: torch.dtype
    fp8: bool


@dataclass
class Handle:
    """Where a dispatch's tokens went. It holds no batch, so any number may live."""

    ids: Tensor
    form: _Form
    most_tokens: int
    routings: dict[_Form, tuple[symwin.Experts, symwin.Routing]] = field(default_factory=dict)


def _rows(x: Tensor, scales: Tensor | None) -> dict[str, Any]:
    dtype = x.dtype if scales is None else torch.bfloat16
    return {"hidden": x.shape[-1], "dtype": dtype, "fp8": scales is not None}


def _tally(ids: Tensor, count: int) -> Tensor:
    """How often each of `count` experts is named. Other numbers name none."""
    index = ids.flatten().long().clamp(-1, count).add_(1)
    ones = ids.new_ones(1, dtype=torch.int32).expand_as(index)
    return ones.new_zeros(count + 2).scatter_add_(0, index, ones)[1:-1]


class Prefill(Ranks):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self._flat: dict[_Form, symwin.Experts] = {}

    def destroy(self) -> None:
        self._flat.clear()
        super().destroy()

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """The tokens for each rank, `None`, those for each expert, their ranks, and an event."""
        after(previous_event)
        owners = topk_idx.unsqueeze(-1) // -(-num_experts // self.group_size)
        is_in_rank = (owners == torch.arange(self.group_size, device=owners.device)).any(1)
        for_ranks = is_in_rank.sum(0, dtype=torch.int32)
        for_experts = _tally(topk_idx, num_experts)
        return for_ranks, None, for_experts, is_in_rank, finish(async_finish)

    def dispatch(
        self,
        x: Tokens,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: object = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tokens, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Collective. The tokens, their ids and weights, the counts, a handle, and an event."""
        after(previous_event)
        x, scales = x if isinstance(x, tuple) else (x, None)
        made = totals = None
        if handle is None:
            if num_tokens_per_expert is None or is_token_in_rank is None:
                raise symwin.InvalidArgument("give a handle, or the results of get_dispatch_layout")
            if topk_idx is None:
                everyone = torch.arange(self.group_size, device=x.device)
                ids, experts = torch.where(is_token_in_rank, everyone, -1), self.group_size
            else:
                ids, experts = topk_idx.clone(), len(num_tokens_per_expert)
            if not num_worst_tokens:
                totals = self._totals(num_tokens_per_expert)
            most = num_worst_tokens or self._most(len(x))
            form = _Form(experts, ids.shape[-1], num_worst_tokens or None, **_rows(x, scales))
            handle = made = Handle(ids, form, most)
        elif topk_idx is not None or topk_weights is not None:
            raise symwin.InvalidArgument("a dispatch with a handle takes no ids and no weights")
        moe, routing = self._route(handle, replace(handle.form, **_rows(x, scales)))
        out = x.new_empty(routing.batch_shape)
        batch = moe.dispatch(x, routing, topk_weights, scales=scales, out=out)
        tokens = out if batch.scales is None else (out, from_dlpack(batch.scales).clone())
        local = None if topk_idx is None else from_dlpack(batch.ids).to(topk_idx.dtype, copy=True)
        weights = None if topk_weights is None else from_dlpack(batch.weights).clone()
        moe.release(batch)
        counts: list[int] | None = None if made is None else []
        if totals is not None:
            counts = [-(-each // expert_alignment) * expert_alignment for each in totals.tolist()]
        return tokens, local, weights, counts, made, finish(async_finish)

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: object = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Collective. Each token's sum without weights, the weights brought home, and an event."""
        after(previous_event)
        form = replace(handle.form, hidden=x.shape[-1], dtype=x.dtype)
        moe, routing = self._route(handle, form)
        out, weights = moe.dispatch_backward(routing, x, topk_weights)
        for term in bias if isinstance(bias, tuple) else (bias,):
            if term is not None:
                out += term
        return out, weights, finish(async_finish)

    def _totals(self, for_experts: Tensor) -> Tensor:
        """Collective. The tokens for each local expert, on the host.

        They arrive while the routing that follows waits for its exact size.
        """
        comm = self._on(for_experts.device)
        totals: Tensor = comm.all_reduce(for_experts, out=torch.empty_like(for_experts))
        share = -(-len(totals) // comm.size)
        return totals[comm.rank * share :][:share].to("cpu", non_blocking=True)

    def _most(self, tokens: int) -> int:
        """Collective. The most tokens that any rank has. It does not wait for the GPU."""
        most = array.array("q", [tokens])
        self._on(torch.device("cpu")).all_reduce(most, op="max")
        return most[0]

    def _route(self, handle: Handle, form: _Form) -> tuple[symwin.Experts, symwin.Routing]:
        """Collective the first time that the handle meets this form."""
        comm = self._on(handle.ids.device)
        if form not in handle.routings:
            moe = self._flat.get(form)
            if moe is None or moe.settings["max_tokens"] < handle.most_tokens:
                room = 1 << (max(handle.most_tokens, FEWEST_TOKENS) - 1).bit_length()
                moe = comm.experts(**vars(form), max_tokens=form.capacity or room, layout="flat")
                self._flat[form] = moe
            handle.routings[form] = moe, moe.route(handle.ids)
        return handle.routings[form]
