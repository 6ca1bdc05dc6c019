"""A group's communicators between GPUs, which are made when they are first needed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

import symwin
from symwin.torch._gpu import GpuRunner

if TYPE_CHECKING:
    from symwin.torch._rendezvous import Rendezvous

_WHOLE = "the whole group's"


class Connections:
    """Making the group's communicator takes all its ranks. Two that exchange a message before there
    is one get their own, in the background, and keep it.
    """

    def __init__(self, rendezvous: Rendezvous, options: dict[str, Any]) -> None:
        self._rendezvous, self._rank, self.options = rendezvous, rendezvous.rank, options
        self.whole: GpuRunner | None = None
        # None stands for the whole group's.
        self._pairs: dict[int, GpuRunner | symwin.Creation | None] = {}
        # What `to` has given for each peer, which never changes.
        self.ready: dict[int | None, tuple[GpuRunner, int]] = {}
        self.has_pairs = False

    def connect(self, device: torch.device) -> GpuRunner:
        """Collective, the first time."""
        if self.whole is None:
            options = {**self.options, "device": device, "order_messages": False}
            self.whole = GpuRunner(self._rendezvous.join("gpu", **options))
        return self.whole

    def to(self, peer: int, device: torch.device) -> tuple[GpuRunner, int] | None:
        """The communicator for `peer` and the peer's rank in it, or None until it is ready."""
        if peer not in self.ready and (link := self._advance(peer, device)):
            self.ready[peer] = link
        return self.ready.get(peer)

    def _advance(self, peer: int, device: torch.device) -> tuple[GpuRunner, int] | None:
        members = sorted({self._rank, peer})
        if peer not in self._pairs:
            self._rendezvous.settle(f"pair {members}", _WHOLE if self.whole else None)
            choice = self._rendezvous.look_up(f"pair {members}")
            if choice is None:
                return None
            name = f"{self.options.get('name') or 'the world'}, between its ranks {members}"
            options = {**self.options, "device": device, "name": name}
            place = members.index(self._rank), len(members)
            self._pairs[peer] = (
                None
                if choice == _WHOLE
                else symwin.Comm.begin(bytes.fromhex(choice), *place, **options)
            )
        link = self._pairs[peer]
        if link is None:
            return (self.whole, peer) if self.whole else None
        if isinstance(link, symwin.Creation):
            if not link.done():
                return None
            link = self._pairs[peer] = GpuRunner(link.wait())
            self.has_pairs = True
        return link, members.index(peer)

    def all(self) -> list[GpuRunner]:
        return [link for link in (self.whole, *self._pairs.values()) if isinstance(link, GpuRunner)]
