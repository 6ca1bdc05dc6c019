"""Communication between GPUs over symmetric windows, with the same bits on the CPU."""

from symwin._errors import (
    Aborted,
    Closed,
    Error,
    InvalidArgument,
    Mismatch,
    MissingLibrary,
    Native,
    PeerLost,
    Timeout,
    Truncated,
    Unsupported,
)
from symwin._native import Comm, Window, WindowPart, __version__, init, unique_id

__all__ = [
    "Aborted",
    "Closed",
    "Comm",
    "Error",
    "InvalidArgument",
    "Mismatch",
    "MissingLibrary",
    "Native",
    "PeerLost",
    "Timeout",
    "Truncated",
    "Unsupported",
    "Window",
    "WindowPart",
    "__version__",
    "init",
    "unique_id",
]
