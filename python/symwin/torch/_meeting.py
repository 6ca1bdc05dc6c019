"""How the ranks of a group find each other through its store, on one host or on several."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Unpack

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

import symwin
from symwin import _native
from symwin.torch._errors import blame

if TYPE_CHECKING:
    from symwin._native import _Options

_MOST_ON_ONE_HOST = 64
_WARN_AFTER = 30.0


class Meeting:
    """Making it is collective: the ranks learn whether they share a host. Only if they do not is a
    port opened. Nobody blocks in the store, whose timeouts name no rank.
    """

    def __init__(self, store: Store, rank: int, size: int, options: _Options) -> None:
        with symwin.Comm.local(1, device="cpu", timeout=options.get("timeout"))[0] as alone:
            self._timeout = alone.timeout
        number = store.add(f"symwin/meetings of rank {rank}", 1)
        self._store, self.rank, self.size = PrefixStore(f"symwin/{number}", store), rank, size
        self._label = f"{options['name']}: " if options.get("name") else ""
        while isinstance(store, PrefixStore):
            store = store.underlying_store
        self._server = store.host if isinstance(store, TCPStore) else None

        host = _native.this_host()
        is_apart = self._store.compare_set("host", "", host).decode() != host
        self._store.set(f"rank {rank}", "")
        # One counter has the ranks that have come, and above them those that are apart.
        self._store.add("count", 1 + (is_apart << 32))
        self._wait(lambda: self._store.add("count", 0) % (1 << 32) >= size, self._absent)
        self._is_apart = self._store.add("count", 0) >> 32 > 0 or size > _MOST_ON_ONE_HOST

    def _absent(self) -> list[int]:
        return [rank for rank in range(self.size) if not self._store.check([f"rank {rank}"])]

    def _wait(self, is_over: Callable[[], bool], missing: Callable[[], list[int]]) -> None:
        start, warned = time.monotonic(), False
        while not is_over():
            waited = time.monotonic() - start
            is_late = waited >= self._timeout
            if (is_late or (waited >= _WARN_AFTER and not warned)) and (ranks := missing()):
                whom = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
                text = f"{self._label}the creation of a communicator"
                stalled = f"after {waited:.1f} s of waiting for {whom}"
                if is_late:
                    raise blame(symwin.Timeout, ranks, f"{text} timed out {stalled}")
                logging.getLogger("symwin").warning("%s has not finished %s", text, stalled)
                warned = True
            if waited >= 2 * self._timeout:
                raise blame(symwin.Timeout, [], f"{self._label}a rank was lost as the group met")
            time.sleep(min(2e-4 + waited / 8, 0.1))

    def settle(self, key: str, choice: str | None = None) -> None:
        """The first rank to ask decides what `key` is: its `choice`, or a new id."""
        if self._store.add(f"{key}, askers", 1) == 1:
            self._store.set(f"{key}, by", str(self.rank))
            try:
                choice = choice or _native.id_toward(self._server, self._is_apart).hex()
            except symwin.Error as error:
                choice = f"!on rank {self.rank}: {error}"
            self._store.set(key, choice)

    def look_up(self, key: str) -> str | None:
        """What `key` has been settled as, or None until it has."""
        value = self._store.get(key).decode() if self._store.check([key]) else None
        if value and value.startswith("!"):
            raise symwin.InvalidArgument(value[1:])
        return value

    def join(self, purpose: str, **options: Unpack[_Options]) -> symwin.Comm:
        """Collective. Makes the ranks' one communicator for `purpose`."""

        def maker() -> list[int]:
            key = f"{purpose}, by"
            return [int(self._store.get(key))] if self._store.check([key]) else []

        self.settle(purpose)
        self._wait(lambda: self._store.check([purpose]), maker)
        unique_id = bytes.fromhex(self.look_up(purpose) or "")
        return symwin.Comm(unique_id, self.rank, self.size, **options)
