"""Where a rank's tokens go, as `get_dispatch_layout` gives it. An id out of range names nothing."""

from __future__ import annotations

import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

import symwin

# These are the limits of _layout.cu.
MOST_RANKS, BINS, THREADS = 64, 1024, 1024


def find_layout(ids: Tensor, experts: int, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens for each rank, the choices of each expert, and each token's ranks."""
    if ids.ndim != 2:
        raise symwin.InvalidArgument(
            f"topk_idx has the shape {list(ids.shape)}, and must have a row for each token"
        )
    if experts < 1 or ranks > MOST_RANKS:
        raise symwin.InvalidArgument(
            f"there are {experts} experts on {ranks} ranks, "
            f"and there must be at least one, on at most {MOST_RANKS}"
        )
    return (_on_gpu if ids.is_cuda else _on_cpu)(ids.long().contiguous(), experts, ranks)


@functools.cache
def _kernel(device: torch.device) -> symwin.Kernel:
    source = Path(__file__).with_suffix(".cu").read_text()
    return symwin.Kernel(source, "dispatch_layout", device=str(device))


def _on_gpu(ids: Tensor, experts: int, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    """In torch this takes eight launches, for which the GPU would stand idle."""
    tokens, top_k = ids.shape
    outputs = (
        ids.new_empty(ranks, dtype=torch.int32),
        ids.new_empty(experts, dtype=torch.int32),
        ids.new_empty(tokens, ranks, dtype=torch.bool),
    )
    sizes = struct.pack("q4i", tokens, top_k, experts, -(-experts // ranks), ranks)
    _kernel(ids.device).launch(ids, *outputs, sizes, grid=1 + -(-experts // BINS), block=THREADS)
    return outputs


@functools.cache
def _owners(experts: int, ranks: int) -> Tensor:
    """For each id from -1 to `experts`, whether each rank has that expert."""
    ids = torch.arange(-1, experts + 1, device="cpu")[:, None]
    return (ids // -(-experts // ranks) == torch.arange(ranks, device="cpu")) & (ids < experts)


def _on_cpu(ids: Tensor, experts: int, ranks: int) -> tuple[Tensor, Tensor, Tensor]:
    index = ids.flatten().clamp(-1, experts).add_(1)
    is_in_rank = _owners(experts, ranks).index_select(0, index).view(*ids.shape, ranks).any(1)
    for_experts = index.bincount(minlength=experts + 2)[1:-1].int()
    return is_in_rank.sum(0, dtype=torch.int32), for_experts, is_in_rank
