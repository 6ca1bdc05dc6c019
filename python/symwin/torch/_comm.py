"""A communicator with the ranks of a process group of any backend."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Unpack

import torch
import torch.distributed as dist

import symwin
from symwin.torch._rendezvous import Rendezvous

if TYPE_CHECKING:
    from symwin._native import _Options


def comm_from_group(
    group: dist.ProcessGroup | None = None, **options: Unpack[_Options]
) -> symwin.Comm:
    """Makes a new `Comm` with the ranks of `group`, by default the world. Collective.

    The options are those of `Comm`. Without `device=` it takes the group's `device_id`, else
    torch's current GPU if CUDA has been used, else the CPU. Without `timeout=` it takes the
    group's. The id goes through the group's store, so the group itself makes no call.
    """
    group = resolve(group)
    if options.get("device") is None:
        options["device"] = default_device(group)
    if options.get("timeout") is None:
        options["timeout"] = timeout_of(group)
    # A communicator of one rank checks the timeout, and knows the default.
    with symwin.Comm.local(1, device="cpu", timeout=options["timeout"])[0] as alone:
        timeout = alone.timeout
    store = dist.distributed_c10d._get_process_group_store(group)
    rendezvous = Rendezvous(store, group.rank(), group.size(), timeout, options.get("name"))
    return rendezvous.join("comm", **options)


def resolve(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """`group`, by default the world, if this rank is in it."""
    if not dist.is_initialized():
        raise symwin.InvalidArgument("call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise symwin.InvalidArgument(f"rank {dist.get_rank()} is not a member of the group")
    return group


def default_device(group: dist.ProcessGroup) -> torch.device:
    if group.bound_device_id is None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return group.bound_device_id or torch.device("cpu")


def unwrapped(backend: Any) -> Any:
    """With `TORCH_DISTRIBUTED_DEBUG=DETAIL`, torch puts a wrapper around each backend."""
    return getattr(backend, "wrapped_pg", backend)


def backends_of(group: dist.ProcessGroup) -> list[Any]:
    return [unwrapped(group._get_backend(device)) for device in group._device_types]


def timeout_of(group: dist.ProcessGroup) -> float | None:
    """The group's timeout in seconds, unless its backends do not tell it."""
    options = (getattr(backend, "options", None) for backend in backends_of(group))
    return min((each._timeout.total_seconds() for each in options if each), default=None)
