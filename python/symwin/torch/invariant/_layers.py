"""The two halves of tensor parallelism, each made from a whole `nn.Linear`."""

from __future__ import annotations

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

import symwin
from symwin.torch.invariant._linear import linear, pieces_of_rank, size_of


def _parameter(whole: Tensor, comm: symwin.Comm, dim: int | None) -> nn.Parameter:
    """A copy of this rank's share of `whole` along `dim`, or of all of it."""
    part = whole.detach() if dim is None else whole.detach().tensor_split(comm.size, dim)[comm.rank]
    return nn.Parameter(part.clone(memory_format=torch.contiguous_format), whole.requires_grad)


class _ParallelLinear(nn.Module):
    bias: nn.Parameter | None

    def __init__(self, layer: nn.Linear, comm: symwin.Comm, pieces: int, dim: int) -> None:
        super().__init__()
        if not hasattr(layer, "in_features"):
            raise symwin.InvalidArgument(
                f"the layer is a {type(layer).__name__}, and must be an nn.Linear; "
                "for a Conv1D of Transformers, give one its transposed weight"
            )
        ranks = size_of(comm)
        pieces_of_rank(layer.in_features, pieces, ranks if dim == 1 else 1)
        self.comm, self.pieces = comm, pieces
        self.weight = _parameter(layer.weight, comm, dim)
        bias: Tensor | None = layer.bias
        self.bias = None if bias is None else _parameter(bias, comm, 0 if dim == 0 else None)

    def extra_repr(self) -> str:
        return f"weight={list(self.weight.shape)}, ranks={self.comm.size}, pieces={self.pieces}"

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A copy shares the communicator."""
        memo[id(self.comm)] = self.comm
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__dict__, memo))
        return twin


class RowParallelLinear(_ParallelLinear):
    """This rank's share of the input features of `layer`. Its forward pass is collective.

    It takes that share of the input, and gives every rank the whole output.
    """

    def __init__(self, layer: nn.Linear, comm: symwin.Comm, *, pieces: int = 8) -> None:
        super().__init__(layer, comm, pieces, dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, comm=self.comm, pieces=self.pieces)


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: symwin.Comm) -> Tensor:
        ctx.comm = comm
        return x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.comm.all_reduce(gradient, out=gradient.new_empty(gradient.shape)), None


class ColumnParallelLinear(_ParallelLinear):
    """This rank's share of the output features of `layer`. Its backward pass is collective.

    It takes the whole input, which is the same on every rank, and gives that share of the output.
    """

    def __init__(self, layer: nn.Linear, comm: symwin.Comm, *, pieces: int = 8) -> None:
        super().__init__(layer, comm, pieces, dim=0)

    def forward(self, x: Tensor) -> Tensor:
        if self.comm.size > 1 and x.requires_grad:
            x = _SumGradients.apply(x, self.comm)
        return linear(x, self.weight, self.bias, pieces=self.pieces)
