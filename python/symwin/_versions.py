"""The versions of symwin and of the vendor libraries that it loads."""

import json
from dataclasses import dataclass

from symwin import _native


@dataclass(frozen=True)
class LibraryInfo:
    """A library that symwin has found. `cuda_variant` is the CUDA major that it is made for."""

    version: str
    cuda_variant: int | None
    path: str | None


@dataclass(frozen=True)
class VersionInfo:
    """`errors` says why each library that is not in `libraries` cannot be used."""

    symwin: str
    libraries: dict[str, LibraryInfo]
    errors: dict[str, str]


def version_info() -> VersionInfo:
    """Loads the vendor libraries, and describes them."""
    rows = json.loads(_native.info(True))["libraries"]
    found = [row for row in rows if not row["error"]]
    return VersionInfo(
        _native.__version__,
        {r["name"]: LibraryInfo(r["version"], r["cuda_variant"], r["path"]) for r in found},
        {row["name"]: row["error"] for row in rows if row["error"]},
    )


def show_versions() -> None:
    """Prints what `symwin info` does."""
    print(_native.info(False))
