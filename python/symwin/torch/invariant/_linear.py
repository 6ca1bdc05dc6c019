"""A linear function whose sums have one order, within a rank and between ranks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

import symwin
from symwin import _native

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def size_of(comm: object) -> int:
    if not isinstance(comm, symwin.Comm):
        raise symwin.InvalidArgument(
            f"comm is a {type(comm).__name__}, and must be a symwin.Comm; "
            "symwin.torch.comm_from_group gives one for a process group"
        )
    return comm.size


def pieces_of_rank(inner: int, pieces: int, ranks: int) -> int:
    """How many of the `pieces` each rank has, if they form a whole branch of the tree."""
    if pieces < 1 or inner % pieces:
        raise symwin.InvalidArgument(
            f"{inner} input features cannot be cut into {pieces} equal pieces; change `pieces`"
        )
    own = pieces // ranks
    if ranks > 1 and (pieces % ranks or own.bit_count() != 1):
        raise symwin.InvalidArgument(
            f"{pieces} pieces do not give each of {ranks} ranks a power of two; choose `pieces` "
            "so that they do, and use that number at every size"
        )
    return own


def _product(x: Tensor, weight: Tensor, pieces: int) -> Tensor:
    """`x @ weight.T` in float32."""
    out = x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)
    if x.numel() == 0 or weight.numel() == 0:
        return out.zero_()
    if x.is_cuda:
        from symwin.torch.invariant import _kernel

        _kernel.tree_product(x, weight, out, pieces)
    else:
        _native.tree_product(x, weight, out, pieces, torch.get_num_threads())
    return out


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pieces: int, comm: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        total = _product(x.detach().contiguous(), weight.detach().contiguous(), pieces)
        if comm is not None and comm.size > 1:
            comm.all_reduce(total)
        if bias is None:
            return total.to(x.dtype)
        return torch.add(total, bias, out=x.new_empty(total.shape))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            gradient @ weight if needs[0] else None,
            gradient.T @ x if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
            None,
            None,
        )


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:]:
        raise symwin.InvalidArgument(
            f"an input of shape {list(x.shape)} does not fit a weight of {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise symwin.InvalidArgument(
            f"a bias of shape {list(bias.shape)} does not fit a weight of {list(weight.shape)}"
        )
    if x.dtype not in DTYPES:
        raise symwin.InvalidArgument(f"the input is {x.dtype}; use float32, bfloat16 or float16")
    for name, other in ("weight", weight), ("bias", bias):
        if other is not None and (other.dtype, other.device) != (x.dtype, x.device):
            raise symwin.InvalidArgument(
                f"the {name} is {other.dtype} on {other.device}, "
                f"and the input {x.dtype} on {x.device}"
            )


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    comm: symwin.Comm | None = None,
    pieces: int = 8,
) -> Tensor:
    """torch's `linear`, but an element's bits depend only on its row of `x` and of `weight`.

    With `comm` it is collective: each rank gives its share of the input features, in rank order,
    and the whole bias, and all get what one process would. `pieces` counts those of all ranks.
    """
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    _check(x, weight, bias)
    ranks = 1 if comm is None else size_of(comm)
    own = pieces_of_rank(x.shape[-1] * ranks, pieces, ranks)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    out: Tensor = _Linear.apply(rows, weight, bias, own, comm)
    return out.view(*x.shape[:-1], weight.shape[0])
