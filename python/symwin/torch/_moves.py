"""Plans for torch's collectives that only move data, and for the coalesced form of any."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from symwin import Comm, InvalidArgument
from symwin.torch._plan import (
    Plan,
    Step,
    bits,
    call,
    check_list,
    copy,
    joined,
    share_memory,
    spread,
)


def check_root(comm: Comm, root: int) -> None:
    if not 0 <= root < comm.size:
        raise InvalidArgument(f"the root is {root}, and there are {comm.size} ranks")


def _check_no_list(comm: Comm, parts: Sequence[Tensor], root: int) -> None:
    check_root(comm, root)
    if parts:
        raise InvalidArgument(f"rank {comm.rank} has a list, which only the root {root} may have")


def broadcast(comm: Comm, xs: Sequence[Tensor], root: int, index: int) -> Plan:
    """As with gloo, every tensor of the list gets the root's tensor number `index`."""
    if not 0 <= index < len(xs):
        raise InvalidArgument(f"the root tensor is {index}, and the list has {len(xs)} tensors")
    source = xs[index]
    others = [x for x in xs if x is not source]
    if others:
        check_list(xs, source, len(xs), even=True)
    return [call("broadcast", bits(source), root), *(copy(x, source) for x in others)]


def all_gather(comm: Comm, out: Tensor, x: Tensor) -> Plan:
    return [call("all_gather", bits(x), bits(out))]


def all_gather_list(comm: Comm, parts: Sequence[Tensor], x: Tensor) -> Plan:
    check_list(parts, x, comm.size)
    if all(part.numel() == x.numel() for part in parts):
        flat = x.new_empty(comm.size * x.numel())
        return [*all_gather(comm, flat, x), spread(flat, parts)]
    check_list([parts[comm.rank]], x, 1, even=True)
    broadcasts = (call("broadcast", bits(part), root) for root, part in enumerate(parts))
    return [copy(parts[comm.rank], x), *broadcasts]


def all_gather_lists(comm: Comm, lists: Sequence[Sequence[Tensor]], xs: Sequence[Tensor]) -> Plan:
    """As with gloo, each list gets all inputs of all ranks."""
    if len(lists) != len(xs) or any(len(parts) != comm.size * len(xs) for parts in lists):
        raise InvalidArgument(
            f"{len(xs)} inputs need as many lists of {comm.size * len(xs)} outputs, "
            f"and the lists have {[len(parts) for parts in lists]}"
        )
    for parts in xs, *lists:
        check_list(parts, xs[0], len(parts), even=True)
    own, join = joined(xs)
    flat = own.new_empty(comm.size * own.numel())
    return [join, *all_gather(comm, flat, own), *(spread(flat, parts) for parts in lists)]


def gather(comm: Comm, out: Tensor | None, x: Tensor, root: int) -> Plan:
    target = bits(out) if comm.rank == root and out is not None else None
    return [call("gather", bits(x), target, root)]


def gather_list(comm: Comm, parts: Sequence[Tensor], x: Tensor, root: int) -> Plan:
    if comm.rank != root:
        _check_no_list(comm, parts, root)
        return gather(comm, None, x, root)
    check_list(parts, x, comm.size, even=True)
    flat = x.new_empty(comm.size * x.numel())
    return [*gather(comm, flat, x, root), spread(flat, parts)]


def scatter_list(comm: Comm, out: Tensor, parts: Sequence[Tensor], root: int) -> Plan:
    if comm.rank != root:
        _check_no_list(comm, parts, root)
        return [call("scatter", None, bits(out), root)]
    check_list(parts, out, comm.size, even=True)
    flat, join = joined(parts)
    return [join, call("scatter", bits(flat), bits(out), root)]


def all_to_all(
    comm: Comm, out: Tensor, x: Tensor, out_rows: Sequence[int], in_rows: Sequence[int]
) -> Plan:
    """The lists count rows of the first dimension. An empty one divides them equally."""
    x, out = bits(x), bits(out)
    if not in_rows and not out_rows:
        return [call("all_to_all", x, out)]

    def counts(whole: Tensor, rows: Sequence[int]) -> list[int]:
        row = whole.shape[1:].numel()
        return [row * n for n in rows] or [whole.numel() // comm.size] * comm.size

    sends, receives = counts(x, in_rows), counts(out, out_rows)
    return [call("all_to_all", x, out, send_counts=sends, recv_counts=receives)]


def all_to_all_list(comm: Comm, outs: Sequence[Tensor], parts: Sequence[Tensor]) -> Plan:
    check_list(parts, parts[0], comm.size)
    check_list(outs, parts[0], comm.size)
    out_rows, in_rows = ([x.numel() for x in tensors] for tensors in (outs, parts))
    (own, join), flat = joined(parts), parts[0].new_empty(sum(out_rows))
    return [join, *all_to_all(comm, flat, own, out_rows, in_rows), spread(flat, outs)]


def coalesced(
    comm: Comm,
    collective: Callable[..., Plan],
    outs: Sequence[Tensor | Sequence[Tensor]],
    xs: Sequence[Tensor],
    *shared: object,
) -> Plan:
    """`collective` for each output and input. Each sees its input as it was before the first."""
    if len(outs) != len(xs):
        raise InvalidArgument(f"there are {len(xs)} inputs and {len(outs)} outputs")
    rows = [
        (x, out) if isinstance(out, Tensor) else (x, *out) for out, x in zip(outs, xs, strict=True)
    ]
    steps: list[Step] = []
    if len(rows) > 1 and share_memory(rows):
        originals = xs
        xs = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in xs]
        steps += map(copy, xs, originals)
    for out, x in zip(outs, xs, strict=True):
        steps += collective(comm, out, x, *shared)
    return steps
