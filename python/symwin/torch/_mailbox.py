"""Tagged messages between CPU tensors, on a communicator whose own messages only keep their order.

An envelope with the tag, the count and the dtype goes before each. One that no receive wants yet
is kept aside. Nothing here waits, and the caller holds a lock.
"""

import array
import collections
import ctypes
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

import symwin
from symwin.torch._collectives import DTYPES
from symwin.torch._errors import blame


class Letter(Protocol):
    """A send or receive. `peer` is None in a receive from any source, until it is matched."""

    tensor: Tensor
    peer: int | None
    tag: int

    def finish(self) -> None: ...


class Tally:
    """How many messages each rank has sent each other. A receive from any source looks here, since
    asking a rank that has nothing to send, and then leaves, would fail the communicator.
    """

    def __init__(self, comm: symwin.Comm) -> None:
        self._rank, self._window = comm.rank, comm.window(comm.size, "int64")
        parts = {r: self._window.peer(r).__array_interface__["data"][0] for r in comm.mapped_ranks}
        self._sent_to = {r: (ctypes.c_int64 * comm.size).from_address(parts[r]) for r in parts}
        self._sent, self._taken = [0] * comm.size, [0] * comm.size

    def add(self, peer: int) -> None:
        self._sent[peer] += 1
        if peer in self._sent_to:
            self._sent_to[peer][self._rank] = self._sent[peer]
        else:
            self._window.put(peer, array.array("q", [self._sent[peer]]), offset=self._rank)

    def take(self, peer: int) -> None:
        self._taken[peer] += 1

    def waiting(self) -> list[int]:
        """The ranks with a message for this one, the least served first."""
        sent = self._sent_to[self._rank]
        ranks = (rank for rank, taken in enumerate(self._taken) if sent[rank] > taken)
        return sorted(ranks, key=self._taken.__getitem__)


def _until_done(transfer: symwin.Transfer) -> Iterator[None]:
    while not transfer.test():
        yield
    transfer.wait()


class Mailbox:
    """One transfer is under way for each peer and direction, within the communicator's limit."""

    def __init__(self, comm: symwin.Comm) -> None:
        self._comm, self._tally = comm, Tally(comm)
        self._outgoing: dict[int, collections.deque[Letter]] = {}
        self._wanted: list[Letter] = []
        self._early: list[tuple[int, int, Tensor]] = []
        # By peer, and whether it sends.
        self._tasks: dict[tuple[int, bool], Iterator[Any]] = {}

    def send(self, letter: Letter, peer: int) -> None:
        self._tally.add(peer)
        if peer not in self._outgoing:
            self._outgoing[peer] = collections.deque()
            self._tasks[peer, True] = self._sending(peer)
        self._outgoing[peer].append(letter)

    def receive(self, letter: Letter) -> None:
        for index, (peer, tag, data) in enumerate(self._early):
            if tag == letter.tag and letter.peer in (peer, None):
                del self._early[index]
                return self._deliver(data, peer, letter)
        self._wanted.append(letter)

    def has_post(self) -> bool:
        """Whether a message has been sent to this rank that it has not looked at."""
        return bool(self._tally.waiting())

    def step(self) -> None:
        """Moves what can be moved."""
        ended = True
        while ended:
            named = [letter.peer for letter in self._wanted if letter.peer is not None]
            for peer in named + (self._tally.waiting() if len(named) < len(self._wanted) else []):
                if (peer, False) not in self._tasks:
                    self._tasks[peer, False] = self._receiving(peer)
            ended = False
            for key, task in list(self._tasks.items()):
                if next(task, task) is task:
                    del self._tasks[key]
                    ended = True

    def _sending(self, peer: int) -> Iterator[None]:
        while letters := self._outgoing[peer]:
            x = letters[0].tensor
            envelope = array.array("q", [letters[0].tag, x.numel(), DTYPES.index(x.dtype)])
            yield from _until_done(self._comm.isend(envelope, peer))
            yield from _until_done(self._comm.isend(x, peer))
            letters.popleft().finish()
        del self._outgoing[peer]

    def _receiving(self, peer: int) -> Iterator[None]:
        envelope = array.array("q", [0, 0, 0])
        yield from _until_done(self._comm.irecv(envelope, peer))
        self._tally.take(peer)
        tag, count, dtype = envelope
        if letter := self._claim(peer, tag):
            yield from _until_done(self._comm.irecv(letter.tensor, peer))
            return letter.finish()
        data = torch.empty(count, dtype=DTYPES[dtype], device="cpu")
        yield from _until_done(self._comm.irecv(data, peer))
        if letter := self._claim(peer, tag):
            self._deliver(data, peer, letter)
        else:
            self._early.append((peer, tag, data))

    def _claim(self, peer: int, tag: int) -> Letter | None:
        for index, letter in enumerate(self._wanted):
            if letter.tag == tag and letter.peer in (peer, None):
                letter.peer = peer
                return self._wanted.pop(index)
        return None

    @torch.inference_mode()
    def _deliver(self, data: Tensor, peer: int, letter: Letter) -> None:
        x, rank, letter.peer = letter.tensor, self._comm.rank, peer
        if (data.numel(), data.dtype) != (x.numel(), x.dtype):
            raise blame(
                symwin.Mismatch,
                sorted({peer, rank}),
                f"in send/recv, rank {peer} sent {data.numel()} elements of {data.dtype} and "
                f"rank {rank} expected {x.numel()} elements of {x.dtype}",
            )
        x.copy_(data.view(x.shape))
        letter.finish()
