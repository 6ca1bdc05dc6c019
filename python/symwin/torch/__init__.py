"""symwin in torch.distributed. Importing this registers the backend "symwin"."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from symwin.torch import _legacy, _recovery
from symwin.torch._backend import NAME, Backend
from symwin.torch._comm import comm_from_group
from symwin.torch._memory import all_reduce_hook, empty, mem_pool
from symwin.torch._options import Options, comm_options
from symwin.torch._recovery import ranks_at_fault

__all__ = ["Options", "all_reduce_hook", "comm_from_group", "empty", "mem_pool", "ranks_at_fault"]


def _create(group: Any, pg_options: object) -> Any:
    options = comm_options(pg_options)
    if _legacy.IS_NEEDED:
        return _legacy.create(group, options, sys._getframe(1))
    place = group.group_rank, group.group_size
    backend = Backend(group.store, *place, group.timeout, group.global_ranks_in_group, options)
    # torch tells a backend its description only through a call that Python cannot override.
    backend.group.describe(sys._getframe(1).f_locals.get("group_desc"))
    return backend


class _Devices:
    """The types of device that a new group serves. torch puts tensors of its own on a GPU if the
    group serves one. GPUs are counted each time, as a program may choose its own after the import.
    """

    def __iter__(self) -> Iterator[str]:
        return iter(["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"])


def _register() -> None:
    """The entry point that torch 2.14 and newer call when a program names the backend."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    dist.Backend.backend_capability[NAME] = _Devices()  # type: ignore[assignment]


_register()
_recovery.install()
