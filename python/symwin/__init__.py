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
    Kernel,
    Transfer,
    Window,
    WindowPart,
    __version__,
    init,
    rms_norm,
    softmax,
    unique_id,
)
from symwin._versions import LibraryInfo, VersionInfo, show_versions, version_info

# isort: split
from symwin import peer  # after _native, which provides its other half

__all__ = [
    "Aborted",
    "Batch",
    "Closed",
    "Comm",
    "Creation",
    "Error",
    "InvalidArgument",
    "Kernel",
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
    "peer",
    "rms_norm",
    "show_versions",
    "softmax",
    "unique_id",
    "version_info",
]
