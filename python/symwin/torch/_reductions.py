"""Plans for torch's reductions, with every dtype and operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from symwin import Comm, InvalidArgument
from symwin.torch import _moves as moves
from symwin.torch._plan import NATIVE, Plan, bits, call, check_list, copy, joined, local

_ELEMENTWISE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


class Operator(NamedTuple):
    name: Any
    scale: float | Tensor | None = None


# By the hash of the `ReduceOp`, which is its kind, and the quickest way to read that.
_OPERATORS = {
    hash(ReduceOp(getattr(ReduceOp, name.upper().replace("PROD", "PRODUCT")))): Operator(name)
    for name in _ELEMENTWISE
}
SUM_HASH = hash(ReduceOp(ReduceOp.SUM))
_SUM = _OPERATORS[SUM_HASH]


def operator(op: Any) -> Operator:
    """Reads a `ReduceOp`."""
    return _OPERATORS.get(hash(op)) or Operator("sum", op.__getstate__()[1])


def _keywords(x: Tensor, op: Operator) -> dict[str, Any]:
    """Those of the `Comm`'s reduction of `x`."""
    name, scale = op
    if x.dtype not in NATIVE:
        raise InvalidArgument(f"there is no {name} of {x.dtype}")
    if isinstance(scale, Tensor):
        scale = scale.to(x.dtype.to_real())
    return {"op": name, "scale": scale}


def all_reduce(comm: Comm, out: Tensor, x: Tensor, op: Operator) -> Plan:
    if x.is_sparse:
        if op is not _SUM:
            raise InvalidArgument("sparse tensors can only be summed")
        return [functools.partial(_sum_sparse, out, x)]
    return [call("all_reduce", bits(x), out=None if out is x else bits(out), **_keywords(x, op))]


def all_reduce_list(comm: Comm, xs: Sequence[Tensor], op: Operator) -> Plan:
    """As with gloo, each tensor gets the reduction of all tensors of all ranks."""
    check_list(xs, xs[0], len(xs), even=True)
    own = torch.empty_like(xs[0])

    def fold() -> None:
        parts = (x.to(own.device) if x.is_sparse else x.to(own.device).reshape_as(own) for x in xs)
        own.copy_(functools.reduce(_ELEMENTWISE[op.name], parts))

    return [local(fold), *all_reduce(comm, own, own, op), *(copy(x, own) for x in xs)]


@torch.no_grad()
def _sum_sparse(out: Tensor, x: Tensor, comm: Comm) -> None:
    """Every rank gathers all the entries, and adds them in rank order."""
    own, counts = x.coalesce(), torch.empty(comm.size, dtype=torch.int64, device=x.device)
    comm.all_gather(counts.new_tensor([own._nnz()]), counts)
    comm.synchronize()

    def everyones(rows: Tensor) -> Tensor:
        parts = [rows.new_empty((count, *rows.shape[1:])) for count in counts.tolist()]
        for step in moves.all_gather_list(comm, parts, rows):
            step(comm)
        return torch.cat(parts)

    indices, values = everyones(own.indices().T).T, everyones(own.values())
    out.copy_(torch.sparse_coo_tensor(indices, values, x.shape, check_invariants=True).coalesce())


def reduce(comm: Comm, x: Tensor, root: int, op: Operator) -> Plan:
    moves.check_root(comm, root)
    return [call("reduce", bits(x), root, **_keywords(x, op))]


def reduce_scatter(comm: Comm, out: Tensor, x: Tensor, op: Operator) -> Plan:
    if (x.dtype, x.numel()) != (out.dtype, comm.size * out.numel()):
        raise InvalidArgument(
            f"the input has {x.numel()} elements of {x.dtype} and the output {out.numel()} of "
            f"{out.dtype}; reduce_scatter needs an input {comm.size} times as long as the output"
        )
    return [call("reduce_scatter", bits(x), bits(out), **_keywords(x, op))]


def reduce_scatter_list(comm: Comm, out: Tensor, parts: Sequence[Tensor], op: Operator) -> Plan:
    check_list(parts, out, comm.size)
    check_list([parts[comm.rank]], out, 1, even=True)
    flat, join = joined(parts)
    if all(part.numel() == out.numel() for part in parts):
        return [join, *reduce_scatter(comm, out, flat, op)]
    pieces = flat.split([part.numel() for part in parts])
    steps = [step for root, piece in enumerate(pieces) for step in reduce(comm, piece, root, op)]
    return [join, *steps, copy(out, pieces[comm.rank])]
