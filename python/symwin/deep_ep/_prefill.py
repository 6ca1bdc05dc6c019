"""DeepEP's normal calls, for prefill and training, on the `flat` layout."""

from __future__ import annotations

import array
import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import symwin
from symwin.deep_ep._events import EventOverlap, after, finish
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


@dataclass(frozen=True)
class Handle:
    """Where a dispatch's tokens went. It holds no batch, so any number may live."""

    family: _Family
    routing: symwin.Routing
    fp8: bool


def _check_handle(handle: object) -> None:
    if not isinstance(handle, Handle):
        raise symwin.InvalidArgument("the handle must be one that dispatch has returned")


@functools.cache
def _tables(num_experts: int, ranks: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each id from -1 to `num_experts`, whether each rank has that expert; and a one."""
    ids = torch.arange(-1, num_experts + 1, device="cpu")[:, None]
    owners = ids // -(-num_experts // ranks) == torch.arange(ranks, device="cpu")
    return (owners & (ids < num_experts)).to(device), ids.new_ones(1).int().to(device)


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
        owners, one = _tables(num_experts, self.group_size, topk_idx.device)
        index = topk_idx.flatten().long().clamp(-1, num_experts).add_(1)
        is_in_rank = owners.index_select(0, index).view(*topk_idx.shape, self.group_size).any(1)
        for_ranks = is_in_rank.sum(0, dtype=torch.int32)
        tallies = one.new_zeros(num_experts + 2).scatter_add_(0, index, one.expand_as(index))
        return for_ranks, None, tallies[1:-1], is_in_rank, finish(async_finish)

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
        made = totals = None
        if handle is None:
            if num_tokens_per_expert is None or is_token_in_rank is None:
                raise symwin.InvalidArgument("give a handle, or the results of get_dispatch_layout")
            if topk_idx is None:
                everyone = torch.arange(self.group_size, device=x.device)
                ids, experts = torch.where(is_token_in_rank, everyone, -1), self.group_size
            else:
                ids, experts = topk_idx, num_tokens_per_expert.shape[0]
            check_rows(x, ids)
            if expert_alignment < 1:
                raise symwin.InvalidArgument(
                    f"expert_alignment is {expert_alignment}, and must be at least 1"
                )
            if num_worst_tokens and num_worst_tokens < len(x):
                raise symwin.InvalidArgument(
                    f"num_worst_tokens is {num_worst_tokens}, and this rank alone has {len(x)}"
                )
            if not num_worst_tokens:
                # They reach the host while the routing waits for its exact size.
                sums = torch.empty_like(num_tokens_per_expert)
                comm.all_reduce(num_tokens_per_expert, out=sums)
                totals = sums.to("cpu", non_blocking=True)
            family = self._family(experts, ids.shape[-1], num_worst_tokens, x.shape[0])
            handle = made = Handle(family, family.member(comm, *rows).route(ids), fp8)
        elif topk_idx is not None or topk_weights is not None:
            raise symwin.InvalidArgument("a dispatch with a handle takes no ids and no weights")
        _check_handle(handle)
        moe, routing = handle.family.member(comm, *rows), handle.routing
        out = x.new_empty(routing.batch_shape[0], x.shape[-1])
        batch = moe.dispatch(x, routing, topk_weights, scales=scales, out=out)
        tokens = out if batch.scales is None else (out, as_tensor(batch.scales).clone())
        local = None if topk_idx is None else as_tensor(batch.ids).to(topk_idx.dtype, copy=True)
        weights = None if topk_weights is None else as_tensor(batch.weights).clone()
        moe.release(batch)
        counts: list[int] | None = None if made is None else []
        if totals is not None:
            share = -(-totals.shape[0] // self.group_size)
            own = totals.tolist()[self.rank * share :][:share]
            counts = [-(-each // expert_alignment) * expert_alignment for each in own]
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
