"""Peer access between the GPUs of one process, and IPC of memory and events between processes.

Communicators and windows need none of this. It is for memory that you allocate yourself.
"""

from dataclasses import dataclass, field
from typing import Any

import symwin._peer as _peer
from symwin._errors import InvalidArgument
from symwin._peer import Event, Memory, copy, disable_access, enable_access

__all__ = [
    "Event",
    "Link",
    "Memory",
    "MemoryHandle",
    "copy",
    "disable_access",
    "enable_access",
    "export",
    "link",
    "open",
]


@dataclass(frozen=True)
class Link:
    """What the driver says of one GPU's way to another's memory. A lower rank is faster."""

    performance_rank: int
    access: bool
    native_atomics: bool
    array_access: bool


@dataclass(frozen=True)
class MemoryHandle:
    """An array within an allocation. `allocation` is the driver's 64 bytes, from any library."""

    allocation: bytes = field(repr=False)
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: str


def link(device: object, peer: object) -> Link:
    """The way from `device` to the memory of `peer`. It may differ from the way back."""
    return Link(*_peer.link(device, peer))


def export(x: object) -> MemoryHandle:
    """A handle by which processes on this host can `open` a contiguous GPU array.

    It gives them the whole allocation that `x` is a part of. Keep `x` until they have closed it.
    """
    allocation, offset_bytes, count, dtype = _peer.export(x)
    interface: Any = {} if hasattr(x, "shape") else getattr(x, "__cuda_array_interface__", {})
    shape = getattr(x, "shape", interface.get("shape", [count]))
    return MemoryHandle(allocation, offset_bytes, tuple(shape), dtype)


def open(handle: MemoryHandle, *, device: object = None) -> Memory:
    """Maps exported memory on `device`, by default the first GPU, with peer access if needed.

    In the process that exported it, the result is an alias.
    """
    if not isinstance(handle, MemoryHandle):
        raise InvalidArgument(f"the handle must be a MemoryHandle, not {type(handle).__name__}")
    return _peer.open(handle.allocation, handle.offset_bytes, handle.shape, handle.dtype, device)
