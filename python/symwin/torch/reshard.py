"""Which slices go from which rank to which, between two layouts of a DTensor."""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

import symwin

__all__ = ["Layout", "Piece", "pieces"]

Slices = tuple[slice, ...]


@dataclass(frozen=True)
class Layout:
    """How a tensor lies on a mesh. It holds no process group, so it can go to another job.

    Its ranks are the places in the mesh, counted in row-major order.
    """

    shape: tuple[int, ...]
    mesh_shape: tuple[int, ...]
    placements: tuple[Placement, ...]

    def __post_init__(self) -> None:
        try:
            for name in "shape", "mesh_shape":
                object.__setattr__(self, name, tuple(map(operator.index, getattr(self, name))))
            object.__setattr__(self, "placements", tuple(self.placements))
        except TypeError:
            raise symwin.InvalidArgument(
                f"{self} must have two sequences of integers, and one of placements"
            ) from None
        if min(self.shape, default=0) < 0 or min(self.mesh_shape, default=1) < 1:
            raise symwin.InvalidArgument(f"{self} has a negative length, or a mesh with no rank")
        if len(self.placements) != len(self.mesh_shape):
            raise symwin.InvalidArgument(
                f"a mesh of shape {self.mesh_shape} does not fit the placements {self.placements}"
            )
        dims = range(-len(self.shape), len(self.shape))
        for placement in self.placements:
            if isinstance(placement, Partial):
                raise symwin.InvalidArgument(
                    "a partial tensor has no slices; redistribute it first"
                )
            if not isinstance(placement, Replicate) and getattr(placement, "dim", None) not in dims:
                raise symwin.InvalidArgument(
                    f"{placement!r} is no placement of a tensor of shape {self.shape}"
                )

    @staticmethod
    def of(tensor: DTensor) -> Layout:
        if not isinstance(tensor, DTensor):
            raise symwin.InvalidArgument(
                f"a {type(tensor).__name__} is no DTensor; a whole tensor on one rank has "
                "Layout(shape, (1,), (Replicate(),))"
            )
        return Layout(tensor.shape, tensor.device_mesh.shape, tensor.placements)


@dataclass(frozen=True)
class Piece:
    """The `source_slices` of one rank's local tensor are the `target_slices` of another's."""

    source: int
    target: int
    source_slices: Slices
    target_slices: Slices


def pieces(source: Layout, target: Layout) -> list[Piece]:
    """Pieces that fill each element of each target rank once. Replicas share the sending."""
    if source.shape != target.shape:
        raise symwin.InvalidArgument(f"the shapes {source.shape} and {target.shape} differ")
    replicas: dict[_Share, list[int]] = {}
    for rank, share in enumerate(_shares(source)):
        replicas.setdefault(share, []).append(rank)
    found = []
    for rank, wanted in enumerate(_shares(target)):
        for held, ranks in replicas.items():
            for box in itertools.product(*map(_overlaps, held, wanted)):
                there, here = (tuple(pair[side] for pair in box) for side in (0, 1))
                found.append(Piece(ranks[rank % len(ranks)], rank, there, here))
    return found


# For each dimension, the runs of the whole tensor's indices that a rank has, in its own order.
_Runs = tuple[range, ...]
_Share = tuple[_Runs, ...]


def _shares(layout: Layout) -> list[_Share]:
    shares = []
    for place in itertools.product(*map(range, layout.mesh_shape)):
        # torch itself cuts each dimension's indices, so uneven and strided shards are its own.
        ones, indices = [1] * len(layout.shape), []
        for dim, length in enumerate(layout.shape):
            indices.append(torch.arange(length).view([*ones[:dim], length, *ones[dim + 1 :]]))
        for placement, size, own in zip(layout.placements, layout.mesh_shape, place, strict=True):
            if not placement.is_replicate():
                dim = placement.dim  # type: ignore[attr-defined]
                cut = placement._split_tensor  # type: ignore[attr-defined]
                indices[dim] = cut(indices[dim], size, with_padding=False)[0][own]
        shares.append(tuple(_runs(each.flatten()) for each in indices))
    return shares


def _runs(indices: torch.Tensor) -> _Runs:
    parts = indices.tensor_split((indices.diff() != 1).nonzero().flatten() + 1)
    return tuple(range(int(part[0]), int(part[-1]) + 1) for part in parts if len(part))


def _overlaps(held: _Runs, wanted: _Runs) -> list[tuple[slice, slice]]:
    """Where the indices that both have lie in each."""

    def placed(runs: _Runs) -> list[tuple[range, int]]:
        offsets = itertools.accumulate(map(len, runs), initial=0)
        return [(run, offset - run.start) for run, offset in zip(runs, offsets, strict=False)]

    overlaps = []
    for (a, shift_a), (b, shift_b) in itertools.product(placed(held), placed(wanted)):
        start, stop = max(a.start, b.start), min(a.stop, b.stop)
        if start < stop:
            overlaps.append(
                (slice(start + shift_a, stop + shift_a), slice(start + shift_b, stop + shift_b))
            )
    return overlaps
