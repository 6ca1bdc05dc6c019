"""torch's collectives as calls of a `Comm`, for every dtype and operator.

Each function runs on the current stream, so temporary tensors need no other care. Those that copy
are in inference mode, in which any tensor may be written.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from symwin import Comm, InvalidArgument

DTYPES = (
    *(torch.int8, torch.uint8, torch.int32, torch.uint32, torch.int64, torch.uint64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
)
_NATIVE = frozenset(DTYPES)
_BY_SIZE = {1: torch.uint8, 2: torch.float16}

# A bitwise reduction moves bytes. Each operator gives them another dtype, so that ranks which
# disagree on it get an error.
_BITWISE = {
    "band": (torch.bitwise_and, torch.uint8),
    "bor": (torch.bitwise_or, torch.int8),
    "bxor": (torch.bitwise_xor, torch.float8_e5m2),
}
_ON_BOOLS = {"sum": "max", "bor": "max", "prod": "min", "band": "min"}


class Operator(NamedTuple):
    name: Any
    scale: float | Tensor | None = None


# By the hash of the `ReduceOp`, which is its kind, and the quickest way to read that.
_OPERATORS = {
    hash(ReduceOp(getattr(ReduceOp, name.upper().replace("PROD", "PRODUCT")))): Operator(name)
    for name in ("sum", "prod", "min", "max", "avg", *_BITWISE)
}
_SUM = _OPERATORS[hash(ReduceOp(ReduceOp.SUM))]


def operator(op: Any) -> Operator:
    """Reads a `ReduceOp`."""
    return _OPERATORS.get(hash(op)) or Operator("sum", op.__getstate__()[1])


def bits(x: Tensor) -> Tensor:
    """The same memory, with a dtype that symwin has."""
    if type(x) is not Tensor and hasattr(x, "trigger_wait"):
        x = x.trigger_wait()  # the result of a functional collective
    if x.dtype in _NATIVE:
        return x
    if x.is_complex():
        return torch.view_as_real(x)
    if x.is_quantized or x.itemsize not in _BY_SIZE:
        raise InvalidArgument(f"symwin cannot move tensors of {x.dtype}")
    return x.detach().view(_BY_SIZE[x.itemsize])


def _check_list(comm: Comm, parts: Sequence[Tensor], like: Tensor, *, even: bool = False) -> None:
    if len(parts) != comm.size:
        raise InvalidArgument(f"the list has {len(parts)} tensors, and there are {comm.size} ranks")
    for rank, part in enumerate(parts):
        if part.dtype != like.dtype or (even and part.numel() != like.numel()):
            raise InvalidArgument(
                f"tensor {rank} of the list has {part.numel()} elements of {part.dtype}, "
                f"and must go with {like.numel()} of {like.dtype}"
            )


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def _spread(flat: Tensor, parts: Sequence[Tensor]) -> None:
    for part, piece in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
        part.copy_(piece.view(part.shape))


def _plain(x: Tensor, op: Operator) -> Any:
    """The keywords of the reduction if symwin can make it on `bits(x)`, and else None."""
    name, scale = op
    if x.dtype not in _NATIVE:
        if x.dtype == torch.bool and name != "avg" and scale is None:
            name = _ON_BOOLS.get(name, name)
        elif x.dtype in (torch.int16, torch.uint16):
            return None
        elif not (x.is_complex() and name in ("sum", "avg")):
            raise InvalidArgument(
                f"there is no {'scaled ' * (scale is not None)}{name} of {x.dtype}"
            )
    if name in _BITWISE:
        return None
    if isinstance(scale, Tensor):
        scale = scale.to(bits(x).dtype)
    return {"op": name, "scale": scale}


@torch.inference_mode()
def _reduce_by_copy(
    comm: Comm, x: Tensor, out: Tensor | None, op: Operator, scatters: bool
) -> None:
    """Bitwise operators, and 16-bit integers. Without `out` this rank only takes part."""
    count = x.numel() // comm.size if scatters else x.numel()
    if op.name in _BITWISE:
        if x.is_floating_point():
            raise InvalidArgument(f"there is no {op.name} of {x.dtype}")
        combine, label = _BITWISE[op.name]
        rows = x.new_empty((comm.size, count * x.itemsize), dtype=torch.uint8)
        own = x.new_empty(x.numel()).copy_(x.reshape(-1)).view(label)
        (comm.all_to_all if scatters else comm.all_gather)(own, rows.view(label))
        result = functools.reduce(combine, rows.unbind()).view(x.dtype)
    else:
        result = x.new_empty(count, dtype=torch.int32)
        (reduce_scatter if scatters else _all_reduce_into)(comm, result, x.to(torch.int32), op)
    if out is not None:
        out.copy_(result.view(out.shape))


def _all_reduce_into(comm: Comm, out: Tensor, x: Tensor, op: Operator) -> None:
    comm.all_reduce(x, out=out, **_plain(x, op))


def all_reduce(comm: Comm, x: Tensor, op: Operator) -> None:
    if x.is_sparse:
        _all_reduce_sparse(comm, x, op)
    elif op is _SUM and type(x) is Tensor and x.dtype in _NATIVE:
        comm.all_reduce(x)
    elif how := _plain(x, op):
        comm.all_reduce(bits(x), **how)
    else:
        _reduce_by_copy(comm, x, x, op, scatters=False)


@torch.no_grad()
def _all_reduce_sparse(comm: Comm, x: Tensor, op: Operator) -> None:
    """Every rank gathers all the entries, and adds them in rank order."""
    if op is not _SUM:
        raise InvalidArgument("sparse tensors can only be summed")
    own, counts = x.coalesce(), torch.empty(comm.size, dtype=torch.int64, device=x.device)
    comm.all_gather(counts.new_tensor([own._nnz()]), counts)
    comm.synchronize()

    def everyones(rows: Tensor) -> Tensor:
        parts = [rows.new_empty((count, *rows.shape[1:])) for count in counts.tolist()]
        all_gather_list(comm, parts, rows)
        return torch.cat(parts)

    indices, values = everyones(own.indices().T).T, everyones(own.values())
    x.copy_(torch.sparse_coo_tensor(indices, values, x.shape, check_invariants=True).coalesce())


def reduce(comm: Comm, x: Tensor, root: int, op: Operator) -> None:
    if how := _plain(x, op):
        comm.reduce(bits(x), root, **how)
    else:
        _reduce_by_copy(comm, x, x if comm.rank == root else None, op, scatters=False)


def reduce_scatter(comm: Comm, out: Tensor, x: Tensor, op: Operator) -> None:
    if (x.dtype, x.numel()) != (out.dtype, comm.size * out.numel()):
        raise InvalidArgument(
            f"the input has {x.numel()} elements of {x.dtype} and the output {out.numel()} of "
            f"{out.dtype}; reduce_scatter needs an input {comm.size} times as long as the output"
        )
    if how := _plain(x, op):
        comm.reduce_scatter(bits(x), bits(out), **how)
    else:
        _reduce_by_copy(comm, x, out, op, scatters=True)


@torch.inference_mode()
def reduce_scatter_list(comm: Comm, out: Tensor, parts: Sequence[Tensor], op: Operator) -> None:
    _check_list(comm, parts, out)
    if all(part.numel() == out.numel() for part in parts):
        return reduce_scatter(comm, out, _joined(parts), op)
    _check_list(comm, [parts[comm.rank]] * comm.size, out, even=True)
    for root, part in enumerate(parts):
        own = root == comm.rank
        reduce(comm, out.copy_(part.reshape(out.shape)) if own else part, root, op)


def broadcast(comm: Comm, x: Tensor, root: int) -> None:
    comm.broadcast(bits(x), root)


def all_gather(comm: Comm, out: Tensor, x: Tensor) -> None:
    comm.all_gather(bits(x), bits(out))


@torch.inference_mode()
def all_gather_list(comm: Comm, parts: Sequence[Tensor], x: Tensor) -> None:
    _check_list(comm, parts, x)
    if all(part.numel() == x.numel() for part in parts):
        flat = x.new_empty(comm.size * x.numel())
        all_gather(comm, flat, x)
        return _spread(flat, parts)
    _check_list(comm, [parts[comm.rank]] * comm.size, x, even=True)
    parts[comm.rank].copy_(x.reshape(parts[comm.rank].shape))
    for root, part in enumerate(parts):
        broadcast(comm, part, root)


def gather(comm: Comm, out: Tensor | None, x: Tensor, root: int) -> None:
    comm.gather(bits(x), bits(out) if comm.rank == root and out is not None else None, root)


@torch.inference_mode()
def gather_list(comm: Comm, parts: Sequence[Tensor], x: Tensor, root: int) -> None:
    if comm.rank != root:
        return gather(comm, None, x, root)
    _check_list(comm, parts, x, even=True)
    flat = x.new_empty(comm.size * x.numel())
    gather(comm, flat, x, root)
    _spread(flat, parts)


@torch.inference_mode()
def scatter_list(comm: Comm, out: Tensor, parts: Sequence[Tensor], root: int) -> None:
    if comm.rank == root:
        _check_list(comm, parts, out, even=True)
    comm.scatter(bits(_joined(parts)) if comm.rank == root else None, bits(out), root)


def all_to_all(
    comm: Comm, out: Tensor, x: Tensor, out_rows: Sequence[int], in_rows: Sequence[int]
) -> None:
    """The lists count rows of the first dimension. An empty one divides them equally."""
    x, out = bits(x), bits(out)
    if not in_rows and not out_rows:
        comm.all_to_all(x, out)
        return

    def counts(whole: Tensor, rows: Sequence[int]) -> list[int]:
        row = whole.shape[1:].numel()
        return [row * n for n in rows] or [whole.numel() // comm.size] * comm.size

    comm.all_to_all(x, out, send_counts=counts(x, in_rows), recv_counts=counts(out, out_rows))


@torch.inference_mode()
def all_to_all_list(comm: Comm, outs: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
    _check_list(comm, parts, parts[0])
    _check_list(comm, outs, parts[0])
    out_rows, in_rows = ([x.numel() for x in tensors] for tensors in (outs, parts))
    flat = parts[0].new_empty(sum(out_rows))
    all_to_all(comm, flat, _joined(parts), out_rows, in_rows)
    _spread(flat, outs)


def each(comm: Comm, collective: Any, columns: Sequence[Sequence[Any]], *shared: object) -> None:
    """The coalesced form: a call for each row of `columns`."""
    if len({len(column) for column in columns}) != 1:
        raise InvalidArgument(
            f"the lists have {[len(c) for c in columns]} entries, not as many each"
        )
    for row in zip(*columns, strict=True):
        collective(comm, *row, *shared)
