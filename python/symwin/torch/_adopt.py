"""A communicator with the ranks of a process group of any backend."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

import torch
import torch.distributed as dist

import symwin
from symwin.torch._meeting import Meeting

if TYPE_CHECKING:
    from symwin._native import _Options


def comm_from_group(
    group: dist.ProcessGroup | None = None, **options: Unpack[_Options]
) -> symwin.Comm:
    """Makes a new `Comm` with the ranks of `group`, by default the world. Collective.

    The options are those of `Comm`. Without `device=` it takes the group's `device_id`, else
    torch's current GPU if CUDA has been used, else the CPU. The id goes through the group's store,
    so the group itself makes no call.
    """
    if not dist.is_initialized():
        raise symwin.InvalidArgument("call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise symwin.InvalidArgument(f"rank {dist.get_rank()} is not a member of the group")
    if options.get("device") is None:
        uses_gpu = torch.cuda.is_initialized()
        current = torch.device("cuda", torch.cuda.current_device()) if uses_gpu else "cpu"
        options["device"] = group.bound_device_id or current
    store = dist.distributed_c10d._get_process_group_store(group)
    return Meeting(store, group.rank(), group.size(), options).join("comm", **options)
