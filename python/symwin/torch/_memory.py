"""Tensors in window memory."""

from collections.abc import Iterable, Sequence

import torch
from torch.utils.dlpack import from_dlpack

import symwin


def empty(
    comm: symwin.Comm, shape: int | Sequence[int], dtype: torch.dtype | None = None
) -> torch.Tensor:
    """A tensor in a new window, which lives as long as the tensor. Collective.

    Collectives on it skip staging. If a window can have its dtype, `comm.register` gives a window
    of it with no new mapping.
    """
    dtype = dtype or torch.get_default_dtype()
    lengths = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    # A window of bytes serves every dtype, those that symwin cannot reduce too.
    elements = from_dlpack(comm.window((*lengths, dtype.itemsize), "uint8").local)
    return elements.flatten().view(dtype).view(lengths)
