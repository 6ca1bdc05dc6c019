"""Where a receive that allocates gets its memory."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from symwin._errors import InvalidArgument

Allocators: TypeAlias = dict[str, Callable[[int], Any]]


def _on_device(nbytes: int) -> Any:
    """A CuPy array or a torch tensor of bytes on the current GPU; with neither, host memory."""
    names = ("cupy", "torch")
    in_use = [name for name in names if sys.modules.get(name)]
    for name in in_use or filter(importlib.util.find_spec, names):
        library = importlib.import_module(name)
        if name == "cupy" and library.is_available():
            return library.empty(nbytes, library.uint8)
        if name == "torch" and library.cuda.is_available():
            return library.empty(nbytes, dtype=library.uint8, device="cuda")
    return bytearray(nbytes)


def complete(given: Mapping[str, Callable[[int], Any]], supported: list[str]) -> Allocators:
    """Adds the defaults. Frames of a memory that has no allocator go to a `bytearray`."""
    for memory, allocator in given.items():
        if memory not in ("host", "cuda", "rocm"):
            raise InvalidArgument(f"allocators are for 'host', 'cuda' or 'rocm', not {memory!r}")
        if not callable(allocator):
            raise InvalidArgument(f"the {memory} allocator must be callable, not {allocator!r}")
    fallback = _on_device if supported != ["host"] else given.get("host")
    return {**({"cuda": fallback, "rocm": fallback} if fallback else {}), **given}
