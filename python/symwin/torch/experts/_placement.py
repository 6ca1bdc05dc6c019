"""Which rank has which experts, and the communicators between those ranks."""

from __future__ import annotations

import array
import itertools
import weakref
from typing import Any, Self

import torch
import torch.distributed as dist

import symwin
from symwin.torch._backend import Backend
from symwin.torch._comm import backends_of, comm_from_group, resolve, timeout_of
from symwin.torch.experts._server import ShardServer


class Communicators:
    """The same ranks on each device. The first use of a device is collective."""

    def __init__(self, on_cpu: symwin.Comm) -> None:
        self.cpu = on_cpu
        self.by_device = {torch.device("cpu"): on_cpu}

    def on(self, device: torch.device) -> symwin.Comm:
        if device not in self.by_device:
            self.by_device[device] = _sibling(self.cpu, device)
        return self.by_device[device]

    def gather(self, *numbers: int) -> list[tuple[int, ...]]:
        """Collective. Every rank's `numbers`."""
        own = array.array("q", numbers)
        flat = self.cpu.all_gather(own, own * self.cpu.size)
        return [tuple(flat[n : n + len(own)]) for n in range(0, len(flat), len(own))]

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _sibling(comm: symwin.Comm, device: torch.device) -> symwin.Comm:
    """Collective. Another communicator with the ranks of `comm`."""
    several_hosts = len(comm.mapped_ranks) < comm.size
    token = symwin.unique_id_for(several_hosts=several_hosts) if comm.rank == 0 else bytes(128)
    shared = comm.broadcast(torch.tensor(list(token), dtype=torch.uint8, device=comm.device), 0)
    comm.synchronize()
    place = comm.rank, comm.size
    return symwin.Comm(bytes(shared.tolist()), *place, device=device, timeout=comm.timeout)


class Peers:
    """What all layers over one process group, or over one `Comm`, have in common."""

    def __init__(self, on_cpu: symwin.Comm) -> None:
        self.comms, self.server = Communicators(on_cpu), ShardServer(on_cpu)
        self.layer_numbers = itertools.count()
        # By the ranks of a data-parallel group: those in it that have this rank's experts.
        self.replicas: dict[tuple[int, ...], Communicators] = {}
        weakref.finalize(self, self.server.retire)


_PEERS: weakref.WeakKeyDictionary[Any, Peers] = weakref.WeakKeyDictionary()


class Placement:
    """`num_experts` experts, divided as `torch.chunk` would. Making it is collective."""

    def __init__(self, group: dist.ProcessGroup | symwin.Comm | None, num_experts: int) -> None:
        self.num_experts, self.given = num_experts, None
        self._group: weakref.ref[dist.ProcessGroup] | None = None
        if isinstance(group, symwin.Comm):
            self.given = group
        else:
            group = resolve(group)
            self._group = weakref.ref(group)
        if group not in _PEERS:
            _PEERS[group] = Peers(
                _sibling(group, torch.device("cpu"))
                if isinstance(group, symwin.Comm)
                else comm_from_group(group, device="cpu", name="MoE")
            )
        self.peers = _PEERS[group]
        self.rank, self.size = self.peers.comms.cpu.rank, self.peers.comms.cpu.size
        self.share = -(-num_experts // self.size)
        self.local = self.experts_of(self.rank)

    def experts_of(self, rank: int) -> range:
        return range(self.num_experts)[rank * self.share : (rank + 1) * self.share]

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._group() if self._group else None

    def comm(self, device: torch.device) -> symwin.Comm:
        """The communicator for tensors on `device`, which follows the group's timeout and abort."""
        if self.given is not None and torch.device(self.given.device) == device:
            return self.given
        comm = self.peers.comms.on(device)
        if (group := self.group) is not None:
            comm.timeout = timeout_of(group) or comm.timeout
            for backend in backends_of(group):
                if isinstance(backend, Backend):
                    backend.group.dependents.add(comm)
        return comm

    @property
    def timeout(self) -> float:
        return (self.given or self.comm(torch.device("cpu"))).timeout

    def replicas_in(self, data_parallel: dist.ProcessGroup) -> Communicators | None:
        """Collective. The ranks of that group which have this rank's experts, if there are more."""
        ranks, own = tuple(dist.get_process_group_ranks(data_parallel)), dist.get_rank()
        holders = [rank for (rank,) in self.peers.comms.gather(own)]
        if not set(holders) <= set(ranks) or len(ranks) % self.size:
            raise symwin.Unsupported(
                f"the experts of a MoE are on ranks {holders}, and the model is data-parallel over "
                f"{list(ranks)}; make the MoE with that group, or with equal parts of it"
            )
        if len(ranks) > self.size and ranks not in self.peers.replicas:
            with comm_from_group(data_parallel, device="cpu") as everyone:
                replicas = everyone.split(self.rank, min(holders))
            assert replicas is not None
            self.peers.replicas[ranks] = Communicators(replicas)
        return self.peers.replicas.get(ranks)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise symwin.Unsupported("a MoE cannot be pickled, nor its tensors; save its state_dict()")
