"""Windows, signals and communicators as arguments of a Triton kernel."""

from typing import Any, NamedTuple, overload

import triton
from torch.utils.dlpack import from_dlpack

import symwin
from symwin import _inline


class Handle(NamedTuple):
    """The words of a `symwin_handle`: signals, a counter, or a communicator. All are private."""

    base: Any
    stride: Any
    offset: Any
    bytes: Any
    watch: Any
    ranks: Any
    tail: Any
    # Only its type counts, which Triton compiles for: 32 bits on one host, and else 64.
    reach: Any


class Window(NamedTuple):
    """A window's handle, and this rank's part, which gives it a type."""

    handle: Handle
    local: Any


class _Owned(Handle):
    """Keeps its memory alive, as a window's part does."""

    # Triton looks for the names in the class itself.
    _fields = Handle._fields
    owner: object


@overload
def handle(owner: symwin.Window) -> Window: ...
@overload
def handle(owner: symwin.Signals | symwin.Signal | symwin.DeviceComm) -> Handle: ...
def handle(owner: Any) -> Window | Handle:
    """The argument that stands for `owner` in a kernel. Make it once: it keeps `owner` alive."""
    plain = _inline.words(owner)
    words = _Owned._make((*plain, 2**33 if _inline.spans_hosts(plain) else 0))
    words.owner = owner
    if (owner.device == "cpu") != triton.knobs.runtime.interpret:
        raise symwin.InvalidArgument(
            f"{owner!r} is on {owner.device}: kernels use a GPU's windows, and with "
            "TRITON_INTERPRET=1 those of the CPU"
        )
    if isinstance(owner, symwin.Window):
        return Window(words, from_dlpack(owner.local))
    return words
