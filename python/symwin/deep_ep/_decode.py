"""DeepEP's low-latency calls, for decoding, on the `expert_major` layout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

import symwin
from symwin.deep_ep._events import EventOverlap, finish
from symwin.deep_ep._ranks import Ranks, as_tensor, check_rows

Hook = Callable[[], None]
IN_FLIGHT = 2


@dataclass(eq=False, slots=True)
class Handle:
    """A batch that awaits its combine."""

    moe: symwin.Experts
    batch: symwin.ExpertBatch


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise symwin.Unsupported(f"symwin's Buffer does not offer {name}; leave it out")


class Decode(Ranks):
    enable_shrink = False

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self._by_expert: dict[tuple[object, ...], symwin.Experts] = {}
        self._in_flight: list[Handle] = []
        self._masked: set[int] = set()

    def destroy(self) -> None:
        self._by_expert.clear()
        self._in_flight.clear()
        super().destroy()

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Tensor | tuple[Tensor, Tensor], Tensor, Handle, EventOverlap, Hook | None]:
        """Collective. Each local expert's tokens, their counts, a handle, an event and a hook."""
        _refuse(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats)
        check_rows(x, topk_idx)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise symwin.InvalidArgument("use_ue8m0 needs round_scale")
        most, rounds = num_max_dispatch_tokens_per_rank, use_fp8 and round_scale
        scales = use_fp8, rounds, use_fp8 and use_ue8m0
        form = num_experts, x.shape[-1], topk_idx.shape[-1], most, x.dtype, scales
        if form not in self._by_expert:
            self._by_expert[form] = self._on(x.device).experts(
                num_experts=num_experts,
                hidden=x.shape[-1],
                top_k=topk_idx.shape[-1],
                max_tokens=most,
                dtype=x.dtype,
                fp8=use_fp8,
                round_scales=rounds,
                scale_format="rows" if not use_fp8 else "ue8m0" if use_ue8m0 else "columns",
                results=use_fp8,
                in_flight=IN_FLIGHT,
                masking=self.enable_shrink,
            )
            if self._masked:
                self._by_expert[form].mask(self._masked)
        if len(self._in_flight) == IN_FLIGHT:
            self._end_oldest()
        moe = self._by_expert[form]
        batch = moe.dispatch(x, topk_idx, send_only=return_recv_hook)
        self._in_flight.append(handle := Handle(moe, batch))
        tokens, counts = as_tensor(batch.tokens), as_tensor(batch.counts)

        def receive() -> None:
            if return_recv_hook:
                moe.complete(batch)
            if cumulative_local_expert_recv_stats is not None:
                cumulative_local_expert_recv_stats.add_(counts)

        if not return_recv_hook:
            receive()
        received = tokens if batch.scales is None else (tokens, as_tensor(batch.scales).mT)
        return received, counts, handle, finish(async_finish), receive if return_recv_hook else None

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Collective. Each token's weighted sum, an event and a hook."""
        _refuse(use_logfmt=use_logfmt, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats)
        if handle not in self._in_flight:
            raise symwin.InvalidArgument(
                "the handle is stale, or not from this buffer's low_latency_dispatch: a batch "
                "ends with its combine, or at the second dispatch after it"
            )
        moe, batch = handle.moe, handle.batch
        y = batch.results if zero_copy else x
        sums: Tensor = moe.combine(
            batch, y, weights=topk_weights, ids=topk_idx, out=out, send_only=return_recv_hook
        )

        def receive() -> None:
            if return_recv_hook:
                moe.complete(batch)
            self._in_flight[:] = [other for other in self._in_flight if other is not handle]

        if not return_recv_hook:
            receive()
        return sums, finish(async_finish), receive if return_recv_hook else None

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """Where the experts write, for a combine with `zero_copy`."""
        return as_tensor(handle.batch.results)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Ends the batches in flight. The normal calls have other memory, so they soil none."""
        while self._in_flight:
            self._end_oldest()

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Writes 1 for each rank that is skipped, and 0 for the others. It waits for the device."""
        self._check_masking()
        if mask_status.shape != (self.group_size,):
            raise symwin.InvalidArgument(
                f"mask_status has the shape {list(mask_status.shape)}, "
                f"and there are {self.group_size} ranks"
            )
        self._mask(self._skipped())
        mask_status.copy_(torch.tensor([rank in self._masked for rank in range(self.group_size)]))

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Skips a rank from now on. That rank learns of it, and skips this one."""
        self._check_masking()
        if not 0 <= rank_to_mask < self.group_size:
            raise symwin.InvalidArgument(
                f"rank_to_mask is {rank_to_mask}, and there are {self.group_size} ranks"
            )
        if mask:
            self._mask({rank_to_mask} - {self.rank})
        elif rank_to_mask in self._skipped():
            raise symwin.Unsupported(
                "one rank alone cannot take another back; "
                "call low_latency_clean_mask_buffer on all ranks"
            )

    def low_latency_clean_mask_buffer(self) -> None:
        """Collective, for masked ranks too. Takes all ranks back, and ends all batches."""
        self._check_masking()
        for moe in self._by_expert.values():
            moe.unmask()
        self._in_flight.clear()
        self._masked.clear()

    def _check_masking(self) -> None:
        if not self.enable_shrink:
            raise symwin.InvalidArgument("masks need a Buffer with enable_shrink=True")

    def _skipped(self) -> set[int]:
        """The ranks that the program has masked, and those that any shape's experts have missed."""
        return self._masked.union(*(moe.masked() for moe in self._by_expert.values()))

    def _mask(self, ranks: set[int]) -> None:
        """Each shape has experts of its own, which need not wait for a rank that one has missed."""
        if not ranks <= self._masked:
            self._masked |= ranks
            for moe in self._by_expert.values():
                moe.mask(self._masked)

    def _end_oldest(self) -> None:
        """A combine whose hook has not been called yet still gets its sums."""
        oldest = self._in_flight.pop(0)
        oldest.moe.complete(oldest.batch)
        oldest.moe.release(oldest.batch)
