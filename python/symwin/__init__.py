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
from symwin._native import (
    Batch,
    Comm,
    Creation,
    Transfer,
    Window,
    WindowPart,
    __version__,
    init,
    unique_id,
)
from symwin._versions import LibraryInfo, VersionInfo, show_versions, version_info

__all__ = [
    "Aborted",
    "Batch",
    "Closed",
    "Comm",
    "Creation",
    "Error",
    "InvalidArgument",
    "LibraryInfo",
    "Mismatch",
    "MissingLibrary",
    "Native",
    "PeerLost",
    "Timeout",
    "Transfer",
    "Truncated",
    "Unsupported",
    "VersionInfo",
    "Window",
    "WindowPart",
    "__version__",
    "init",
    "show_versions",
    "unique_id",
    "version_info",
]
