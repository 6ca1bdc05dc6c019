"""Going on without some ranks: who is at fault, and `dist.shrink_group`.

The survivors agree on who is left through one of the group's communicators, since the store may
have gone with rank 0. Then torch makes the new group as it makes any other.
"""

from __future__ import annotations

import ipaddress
import json
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

import symwin
from symwin.torch._comm import backends_of, resolve, unwrapped
from symwin.torch._group import Group, open_groups
from symwin.torch._host import leave

c10d: Any = dist.distributed_c10d


def ranks_at_fault(group: dist.ProcessGroup | None = None) -> list[int]:
    """The ranks of `group`, by default the world, that have caused a fault in any group or died.

    Call it after an error, which DDP or a future may have turned into a plain `RuntimeError`. The
    result is what `dist.shrink_group` takes. It does not wait, and is not collective.
    """
    groups = (getattr(backend, "group", None) for backend in backends_of(resolve(group)))
    own = next((each for each in groups if isinstance(each, Group)), None)
    if own is None:
        raise symwin.InvalidArgument("the group's backend is not symwin")
    causes = {cause for fault in _faults() for cause in getattr(fault, "causes", ())}
    return [rank for rank, member in enumerate(own.host.comm.members) if member in causes]


def _faults() -> list[symwin.Error]:
    faults = (comm.poll() for group in open_groups() for comm in group.comms())
    return [fault for fault in faults if fault is not None]


@dataclass
class Survivors:
    """What the backend's `shrink` gives torch, which passes it on to `_finish`."""

    comm: symwin.Comm
    timeout: timedelta
    options: Mapping[str, Any]


def shrink(group: Group, exclude: list[int], flags: int) -> symwin.Comm:
    """Ends `group`, and gives a communicator of the ranks that go on."""
    aborts, comm = bool(flags & c10d.SHRINK_ABORT or _faults()), group.host.comm
    if aborts:
        # Survivors that still wait for this rank elsewhere must come here too.
        for other in open_groups() if group.is_world else [group]:
            for each in other.comms():
                if each is not comm or flags & c10d.SHRINK_ABORT:
                    each.abort()
    survivors = group.host.shrink(exclude)
    for other in reversed(open_groups()) if group.is_world else [group]:
        other.abort() if aborts else other.shutdown()
    return survivors


def _finish(old: dist.ProcessGroup, survivors: Survivors) -> Any:
    comm, (_, store) = survivors.comm, c10d._world.pg_map[old]
    settings: dict[str, Any] = {
        "backend": dist.get_backend(old),
        "timeout": survivors.timeout,
        "pg_options": dict(survivors.options) or None,
    }
    try:
        if old != dist.group.WORLD:
            members = enumerate(dist.get_process_group_ranks(old))
            ranks = [member for rank, member in members if rank not in comm.lost]
            dist.destroy_process_group(old)
            return dist.new_group(ranks, use_local_synchronization=True, **settings)
        settings |= {"store": _next_store(store, comm), "device_id": old.bound_device_id}
        dist.destroy_process_group()
        dist.init_process_group(rank=comm.rank, world_size=comm.size, **settings)
        return dist.group.WORLD
    finally:
        leave(comm)


def _next_store(store: Store, comm: symwin.Comm) -> Store:
    """A TCP store's server may be among the lost, so the new rank 0 starts another."""
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if not isinstance(store, TCPStore):
        return PrefixStore(_broadcast(comm, symwin.unique_id().hex()), store)
    timeout = store.timeout  # type: ignore[attr-defined]
    if comm.rank == 0:
        host = _own_address(store)
        server = TCPStore(host, 0, is_master=True, timeout=timeout, wait_for_workers=False)
        _broadcast(comm, [host, server.port])
        return server
    host, port = _broadcast(comm, None)
    return TCPStore(host, port, timeout=timeout)


def _own_address(old: TCPStore) -> str:
    """That by which this host reached the old store. Connecting a UDP socket sends nothing."""
    family, kind, _, _, to = socket.getaddrinfo(old.host, old.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(to)
        address: str = probe.getsockname()[0]
    return old.host if ipaddress.ip_address(address).is_loopback else address


def _broadcast(comm: symwin.Comm, value: object) -> Any:
    text = bytearray(json.dumps(value).encode().ljust(1024))
    comm.broadcast(torch.frombuffer(text, dtype=torch.uint8), 0)
    return json.loads(text)


def install() -> None:
    """torch's own last step of a shrink needs the old store, and a backend of C++ for one device.

    So it is replaced for symwin's groups, and stays as it is for all others. The wrapper of torch's
    debug mode can pass on nothing but such a backend either, so the shrink goes around it.
    """
    torchs, torchs_choice = c10d._finalize_shrunk_group, c10d._validate_shrink_backend_requirements

    def choose(info: Mapping[str, Any]) -> Any:
        inner = unwrapped(backend := torchs_choice(info))
        return inner if isinstance(getattr(inner, "group", None), Group) else backend

    def finalize(info: Mapping[str, Any], excluded: object, backend: object, *more: Any) -> Any:
        if isinstance(backend, Survivors):
            return _finish(info["process_group"], backend)
        return torchs(info, excluded, backend, *more)

    c10d._finalize_shrunk_group, c10d._validate_shrink_backend_requirements = finalize, choose
