"""symwin in torch.distributed. Importing this registers the backend "symwin"."""

from typing import Any

import torch.distributed as dist

from symwin.torch._adopt import comm_from_group
from symwin.torch._backend import NAME
from symwin.torch._group import Group
from symwin.torch._memory import empty

__all__ = ["comm_from_group", "empty"]


def _create(group: Any, _options: object) -> Group:
    place = group.group_rank, group.group_size
    return Group(group.store, *place, group.timeout, group.global_ranks_in_group)


def _register() -> None:
    """The entry point that torch 2.14 and newer call when a program names the backend."""
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


_register()
