"""DeepEP's normal calls, for prefill and training, on the `flat` layout."""

from __future__ import annotations

import array
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import symwin
from symwin.deep_ep._events import EventOverlap, after, finish
from symwin.deep_ep._layout import find_layout
from symwin.deep_ep._ranks import Ranks, as_tensor, check_rows

Tokens = Tensor | tuple[Tensor, Tensor]
FEWEST_TOKENS = 256


class _Family:
    """An `Experts` for each kind of row. They all take the same routings."""

    def __init__(self, max_tokens: int, **settings: Any) -> None:
        self.max_tokens = max_tokens
        self._settings: dict[str, Any] = dict(settings, max_tokens=max_tokens, layout="flat")
        self._members: dict[tuple[int, torch.dtype, bool], symwin.Experts] = {}

    def member(
        self, comm: symwin.Comm, hidden: int, dtype: torch.dtype, fp8: bool
    ) -> symwin.Experts:
        """Collective the first time."""
        if (rows := (hidden, dtype, fp8)) not in self._members:
            moe = comm.experts(**self._settings, hidden=hidden, dtype=dtype, fp8=fp8)
            self._members[rows] = moe
        return self._members[rows]


@dataclass(eq=False, slots=True)
class Handle:
    """Where a dispatch's tokens went. It holds no batch, so any number may live."""

    family: _Family
    routing: symwin.Routing
    fp8: bool


def _check_handle(handle: object) -> None:
    if not isinstance(handle, Handle):
        raise symwin.InvalidArgument("the handle must be one that dispatch has returned")


class Prefill(Ranks):
    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self._flat: dict[tuple[int, int, int], _Family] = {}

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
        for_ranks, for_experts, is_in_rank = find_layout(topk_idx, num_experts, self.group_size)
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
        comm, fp8 = self._on(x.device), scales is not None
        rows = x.shape[-1], torch.bfloat16 if fp8 else x.dtype, fp8
        if handle is None:
            if num_tokens_per_expert is None or is_token_in_rank is None:
                raise symwin.InvalidArgument("give a handle, or the results of get_dispatch_layout")
            ids, experts = topk_idx, num_tokens_per_expert.shape[0]
            if ids is None:
                # Each rank's first expert stands for it.
                ranks = torch.arange(self.group_size, device=x.device)
                ids = torch.where(is_token_in_rank, ranks * -(-experts // self.group_size), -1)
            check_rows(x, ids)
            if expert_alignment < 1:
                raise symwin.InvalidArgument(
                    f"expert_alignment is {expert_alignment}, and must be at least 1"
                )
            if num_worst_tokens and num_worst_tokens < len(x):
                raise symwin.InvalidArgument(
                    f"num_worst_tokens is {num_worst_tokens}, and this rank alone has {len(x)}"
                )
            family = self._family(experts, ids.shape[-1], num_worst_tokens, x.shape[0])
            moe = family.member(comm, *rows)
            routing = moe.route(ids, counts=None if num_worst_tokens else num_tokens_per_expert)
        elif topk_idx is not None or topk_weights is not None:
            raise symwin.InvalidArgument("a dispatch with a handle takes no ids and no weights")
        else:
            _check_handle(handle)
            moe, routing = handle.family.member(comm, *rows), handle.routing
        # A GPU is idle from the routing's wait until this launch, so all else comes after it.
        out = x.new_empty(routing.batch_shape[0], rows[0])
        batch = moe.dispatch(x, routing, topk_weights, scales=scales, out=out)
        # The next dispatch overwrites the batch's arrays, and the caller may keep these.
        tokens = (out, as_tensor(batch.scales).clone()) if fp8 else out
        local = None if topk_idx is None else as_tensor(batch.ids).to(topk_idx.dtype, copy=True)
        weights = None if topk_weights is None else as_tensor(batch.weights).clone()
        moe.release(batch)
        if handle is not None:
            return tokens, None, None, None, None, finish(async_finish)
        counts = routing.totals or []
        if expert_alignment > 1:
            counts = [-(-each // expert_alignment) * expert_alignment for each in counts]
        return tokens, local, weights, counts, Handle(family, routing, fp8), finish(async_finish)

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
        _check_handle(handle)
        if x.shape[:-1] != handle.routing.batch_shape[:1]:
            raise symwin.InvalidArgument(
                f"x has the shape {list(x.shape)}, and the handle's dispatch brought "
                f"{handle.routing.batch_shape[0]} rows"
            )
        moe = handle.family.member(self._on(x.device), x.shape[-1], x.dtype, handle.fp8)
        out, weights = moe.dispatch_backward(handle.routing, x, topk_weights)
        for term in bias if isinstance(bias, tuple) else (bias,):
            if term is not None:
                out += term
        return out, weights, finish(async_finish)

    def _family(self, num_experts: int, top_k: int, capacity: int, tokens: int) -> _Family:
        """Collective. One with room for every rank's tokens. It does not wait for the GPU."""
        most = array.array("q", [capacity or tokens])
        if not capacity:
            self._on(torch.device("cpu")).all_reduce(most, op="max")
        form = num_experts, top_k, capacity
        if form not in self._flat or self._flat[form].max_tokens < most[0]:
            room = capacity or 1 << (max(most[0], FEWEST_TOKENS) - 1).bit_length()
            settings = {"num_experts": num_experts, "top_k": top_k, "capacity": capacity or None}
            self._flat[form] = _Family(room, **settings)
        return self._flat[form]
