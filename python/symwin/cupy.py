"""CuPy arrays in window memory."""

from collections.abc import Sequence

import cupy

import symwin

__all__ = ["empty"]


def empty(comm: symwin.Comm, shape: int | Sequence[int], dtype: object = "float32") -> cupy.ndarray:
    """An array in a new window, which lives as long as the array. Collective.

    Collectives on it skip staging, and `comm.register` gives a window of it with no new mapping.
    """
    if comm.device == "cpu":
        raise symwin.InvalidArgument("a CuPy array needs a GPU, and the communicator is on the CPU")
    return cupy.from_dlpack(comm.window(shape, cupy.dtype(dtype)).local)
