"""Lets one rank read the others' shards with no call of theirs.

Programs save a checkpoint on rank 0 alone, so `state_dict()` cannot be a collective. Each rank has
a thread that takes requests, each for a key and a version. It answers once its own program has
reached that version, with a status and then the rows.

A rank that has finished may still be asked. So it says that it is done, and serves until all the
others are too. It cannot wait long at the end of its program, since that may have failed, and the
others may need to see it exit. So when nobody has asked for a while, it hands its shards over to
the first rank that still runs.

Each pair of ranks ends with a goodbye in both directions, so that no message is left for a rank
that has gone.
"""

from __future__ import annotations

import array
import hashlib
import logging
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

import symwin
from symwin.torch._errors import blame
from symwin.torch._host import leave
from symwin.torch._work import poll
from symwin.torch.experts._shard import Overwritten, Shard

# A note has one of these, a key's digest, a version, and the bytes of the rows that follow it.
_ASK, _DONE, _HAND_OVER, _GOODBYE = range(4)
_FOUND, _OVERWRITTEN = 0, 1
_SHORTEST_PAUSE, _LONGEST_PAUSE, _LINGER, _WARN_AFTER = 1e-5, 0.02, 10.0, 30.0


def digest(text: str) -> int:
    """An int64 that is the same in every process."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def as_bytes(x: Tensor) -> Tensor:
    return x.reshape(-1).view(torch.uint8) if x.numel() else x.new_empty(0, dtype=torch.uint8)


def _note(kind: int, number: int = 0, version: int = 0, nbytes: int = 0) -> array.array[int]:
    return array.array("q", [kind, number, version, nbytes])


class ShardServer:
    """Making it is collective. `comm` is on the CPU, and is only split."""

    def __init__(self, comm: symwin.Comm) -> None:
        self._peers = [rank for rank in range(comm.size) if rank != comm.rank]
        self._shards: dict[int, tuple[Shard, weakref.ref[Any]]] = {}
        self._last_versions: dict[int, int] = {}
        self._unowned: list[int] = []
        self._exported: set[Shard] = set()
        # The peers that may no longer be asked, and their rows by rank, digest and version.
        self._parted: set[int] = set()
        self._handed_over: dict[tuple[int, int, int], Tensor] = {}
        # These are the serving thread's alone.
        self._running = set(self._peers)
        self._handing_over: set[int] = set()
        self._asked: dict[int, tuple[int, int]] = {}
        self._sending: list[symwin.Transfer] = []
        self._is_retired, self._timeout = False, comm.timeout
        self._fault: symwin.Error | None = None
        # Both threads use both communicators, and neither waits in one.
        self._lock, self._fetching = threading.Lock(), threading.Lock()
        if self._peers:
            requests, replies = comm.split(0, comm.rank), comm.split(0, comm.rank)
            assert requests is not None and replies is not None
            self._requests, self._replies = requests, replies
            threading.Thread(target=self._run, name="symwin-experts", daemon=False).start()

    def publish(self, key: str, shard: Shard, owner: object) -> None:
        """Names `shard`, which outlives `owner` until no peer can be asking for it any more."""
        number, unowned = digest(key), self._unowned
        earlier = self._shards.get(number)
        if earlier is None or earlier[0] is not shard:
            # No version is used twice, so a peer that is behind cannot answer with the earlier one.
            last = earlier[0].version if earlier else self._last_versions.get(number, 0)
            shard.key, shard.version = key, shard.version + last + 2
            shard.mark_ready()
            self._shards[number] = shard, weakref.ref(owner, lambda _: unowned.append(number))

    def replace(self, earlier: Shard, successor: Shard) -> None:
        entry = self._shards.get(number := digest(earlier.key or ""))
        if entry is not None and entry[0] is earlier:
            self._shards[number] = successor, entry[1]
        if earlier in self._exported:
            self._exported ^= {earlier, successor}

    def release(self) -> None:
        """To be called after a collective, by which time all earlier requests have been served."""
        while self._exported:
            self._exported.pop().forget_export()
        while self._unowned:
            number = self._unowned.pop()
            if number in self._shards and self._shards[number][1]() is None:
                self._last_versions[number] = self._shards.pop(number)[0].version

    def retire(self) -> None:
        """This rank will ask no more."""
        self._is_retired = True

    def fetch(self, shard: Shard, parts: list[Tensor], timeout: float) -> None:
        """Fills each rank's tensor of `parts` with its rows of `shard`."""
        _ = shard.local
        with self._fetching:
            for peer in self._peers:
                self._fetch_from(peer, shard, parts[peer], timeout)
        (own,) = (part for rank, part in enumerate(parts) if rank not in self._peers)
        shard.export_to(own)
        self._exported.add(shard)

    def _fetch_from(self, peer: int, shard: Shard, rows: Tensor, timeout: float) -> None:
        assert shard.key is not None
        what = f"rank {peer} for its experts in {shard.key.partition(':')[2]!r}"

        def wait(started: symwin.Transfer) -> None:
            def is_over() -> bool:
                with self._lock:
                    return _has_finished(started)

            if poll(is_over, min(timeout, _WARN_AFTER)):
                return
            text = "state_dict() has waited %.1f s on %s. Every rank must make the same changes"
            if timeout > _WARN_AFTER:
                logging.getLogger("symwin").warning(text, _WARN_AFTER, what)
            if not poll(is_over, timeout - _WARN_AFTER):
                raise blame(symwin.Timeout, [peer], text % (timeout, what))

        def receive(buffer: object) -> None:
            with self._lock:
                started = self._replies.irecv(buffer, peer)
            wait(started)

        wanted, status = (digest(shard.key), shard.version), array.array("q", [0])
        try:
            with self._lock:
                has_parted = peer in self._parted
                request = None if has_parted else self._requests.isend(_note(_ASK, *wanted), peer)
            if request is not None:
                wait(request)
                receive(status)
                if status[0] == _FOUND:
                    return receive(as_bytes(rows))
        except BaseException as error:
            # An answer that came now would be taken for that of the next request.
            self._replies.abort()
            if isinstance(error, symwin.Closed | symwin.PeerLost):
                cause = self._fault or error
                text = f"state_dict() cannot ask {what}, as a rank has ended: {cause}"
                raise blame(symwin.PeerLost, list(getattr(cause, "ranks", [])), text) from None
            raise
        if not has_parted:
            text = f"state_dict() has asked {what}, but that rank has changed them since"
            raise blame(symwin.Mismatch, [peer], f"{text}; put a barrier before the change")
        if (handed_over := self._handed_over.get((peer, *wanted))) is None:
            text = f"state_dict() cannot ask {what}, which has ended and has not left them here"
            raise blame(symwin.PeerLost, [peer], f"{text}; end every rank with a barrier")
        as_bytes(rows).copy_(handed_over)

    def _run(self) -> None:
        try:
            self._serve()
        except symwin.Error as error:
            self._fault = error
        finally:
            with self._lock:
                leave(self._requests)
                leave(self._replies)

    def _serve(self) -> None:
        listeners = [self._listen(peer) for peer in self._peers]
        leaving: Iterator[None] | None = None
        has_said_done = False
        last_active = last_running = time.monotonic()
        while listeners or self._sending:
            is_ending, before = not threading.main_thread().is_alive(), list(self._sending)
            with self._lock:
                if (is_ending or self._is_retired) and not has_said_done:
                    has_said_done = True
                    self._tell(self._peers, _note(_DONE))
                listeners = [listener for listener in listeners if next(listener, False)]
                self._sending = [it for it in self._sending if not _has_finished(it)]
            for peer, request in list(self._asked.items()):
                if reply := self._answer(*request):
                    del self._asked[peer]
                    with self._lock:
                        self._sending += (self._replies.isend(part, peer) for part in reply)
            now = time.monotonic()
            if self._sending != before:
                last_active = now
            if not is_ending:
                last_running = now
            unasked = now - max(last_active, last_running)
            if (is_ending and hasattr(sys, "last_value")) or unasked > _LINGER + self._timeout:
                return
            if unasked > _LINGER or (has_said_done and not self._running):
                leaving = leaving or self._leave()
            if leaving and not self._sending:
                next(leaving, None)
            # Rows only move while both ends look at their transfers.
            is_moving = self._sending or self._handing_over
            time.sleep(
                _SHORTEST_PAUSE if is_moving else min((now - last_active) / 8, _LONGEST_PAUSE)
            )

    def _tell(self, peers: Iterable[int], *parts: object) -> None:
        """With the lock held."""
        for peer in set(peers) - self._parted:
            self._sending += (self._requests.isend(part, peer) for part in parts)

    def _part_from(self, *peers: int) -> None:
        """With the lock held."""
        self._tell(peers, _note(_GOODBYE))
        self._parted.update(peers)

    def _listen(self, peer: int) -> Iterator[bool]:
        """Takes a peer's notes until its goodbye, and yields whenever it would wait."""

        def receive(buffer: object) -> Iterator[bool]:
            transfer = self._requests.irecv(buffer, peer)
            while not _has_finished(transfer):
                yield True

        while True:
            yield from receive(note := _note(_ASK))
            kind, number, version, nbytes = note
            if kind == _ASK:
                self._asked[peer] = number, version
            elif kind == _DONE:
                self._running.remove(peer)
            elif kind == _HAND_OVER:
                self._handing_over.add(peer)
                yield from receive(rows := torch.empty(nbytes, dtype=torch.uint8, device="cpu"))
                self._handed_over[peer, number, version] = rows
            else:
                self._handing_over.discard(peer)
                return self._part_from(peer)

    def _leave(self) -> Iterator[None]:
        """Hands over one shard at each turn, to hold one copy at a time, and says goodbye."""
        for number, (shard, _) in list(self._shards.items()):
            version = shard.latest_version()
            if self._running and shard.is_asked_for and (rows := shard.read(version)) is not None:
                note = _note(_HAND_OVER, number, version, rows.nbytes)
                with self._lock:
                    self._tell([min(self._running)], note, as_bytes(rows))
                yield
        with self._lock:
            self._part_from(*self._peers)

    def _answer(self, number: int, version: int) -> list[object] | None:
        try:
            entry = self._shards.get(number)
            rows = entry[0].read(version) if entry else None
        except Overwritten:
            return [array.array("q", [_OVERWRITTEN])]
        return None if rows is None else [array.array("q", [_FOUND]), as_bytes(rows)]


def _has_finished(transfer: symwin.Transfer) -> bool:
    if finished := transfer.test():
        transfer.wait()
    return finished
