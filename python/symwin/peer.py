"""Peer access between the GPUs of one process, and IPC of memory and events between processes.

Communicators and windows need none of this. It is for memory that you allocate yourself.
"""

from dataclasses import dataclass, field

import symwin._peer as _peer
from symwin._peer import Event, Memory, copy, disable_access, enable_access, export, open, share

__all__ = [
    "Event",
    "EventHandle",
    "Link",
    "Memory",
    "MemoryHandle",
    "copy",
    "disable_access",
    "enable_access",
    "export",
    "link",
    "open",
    "share",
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
    exporter: int | None = None


@dataclass(frozen=True)
class EventHandle:
    """An event. `event` is the driver's 64 bytes, from any library."""

    event: bytes = field(repr=False)
    exporter: int | None = None


def link(device: object, peer: object) -> Link:
    """The way from `device` to the memory of `peer`. It may differ from the way back."""
    return Link(*_peer.link(device, peer))
