"""A rank's rows of a tensor, and the version by which a peer asks for them."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class Overwritten(Exception):
    """The version that a peer has asked for is gone."""


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    """The program's own streams may already be waiting for the very rank that asks."""
    return torch.Stream(device, priority=-1)


@dataclass
class _Export:
    """What a state dict has taken. `rows` are this rank's within it, and `seen` their version."""

    version: int
    snapshot: Tensor
    rows: Tensor | None
    seen: int

    @property
    def changes(self) -> int:
        return 0 if self.rows is None else self.rows._version - self.seen


class Shard:
    """All ranks make the same writes, so the same `version` means the same point in the program.

    The version rises before a write and again after it. So it is odd during one, and the thread
    that serves the peers can read without holding up the program.
    """

    def __init__(self, local: Tensor) -> None:
        self._local, self.version = local, 0
        # Its name among the ranks, once it has one, and the mesh of its state dicts under FSDP2.
        self.key: str | None = None
        self.mesh: Any = None
        self._export: _Export | None = None
        self._lock = threading.Lock()
        self._written: torch.Event | None = None

    @property
    def local(self) -> Tensor:
        """The rows. They first take what has been written, in place, to the last state dict."""
        export = self._export
        if export is not None and export.rows is not None and export.changes:
            with self._lock, torch.no_grad():
                self._local.copy_(export.rows)
                self.mark_ready()
                self.version += 2 * export.changes
                export.seen = export.rows._version
        return self._local

    @contextlib.contextmanager
    def writing(self) -> Iterator[Tensor]:
        local = self.local
        if self._export is not None:
            with self._lock:
                self._export.rows = None
        self.version += 1
        try:
            yield local
        finally:
            self.mark_ready()
            self.version += 1

    def count_write(self) -> None:
        with self.writing():
            pass

    def successor(self, local: Tensor) -> Shard:
        """The same tensor in other memory. A move to another device alone is no write."""
        earlier, successor = self.local, Shard(local)
        is_moved = local.device != earlier.device and local.dtype == earlier.dtype
        successor.key, successor.mesh, successor._export = self.key, self.mesh, self._export
        successor.version = self.version
        successor.mark_ready() if is_moved else successor.count_write()
        return successor

    def mark_ready(self) -> None:
        """Notes that the rows are complete where the current stream now ends."""
        local = self._local
        if self.key and local.is_cuda and not torch.cuda.is_current_stream_capturing():
            self._written = torch.accelerator.current_stream(local.device.index).record_event()

    def export_to(self, rows: Tensor) -> None:
        """Copies the rows into a state dict. A slower peer can have them, whatever comes next."""
        rows.copy_(self.local)
        with self._lock:
            self._export = _Export(self.version, rows.clone(), rows, rows._version)

    def forget_export(self) -> None:
        _ = self.local
        self._export = None

    def latest_version(self) -> int:
        """For the serving thread. It includes the writes that are still in the last state dict."""
        with self._lock:
            return self.version + 2 * (self._export.changes if self._export is not None else 0)

    @property
    def is_asked_for(self) -> bool:
        """Whether state dicts have all ranks' rows of it."""
        return self.mesh is None and not self._local.is_meta

    def read(self, version: int) -> Tensor | None:
        """For the serving thread: a copy on the CPU, or None until the program has got that far."""
        with self._lock:
            export = self._export
            if export is not None and export.version == version:
                return export.snapshot
            changes = export.changes if export is not None else 0
            reached = self.version + 2 * changes
            if export is not None and export.rows is not None and changes and reached == version:
                return export.rows.clone()
        if reached < version:
            return None
        if reached == version:
            rows = self._copy_to_cpu()
            if self.version == version:
                return rows
        raise Overwritten

    def _copy_to_cpu(self) -> Tensor:
        local = self._local
        if not local.is_cuda:
            return local.clone()
        stream = _side_stream(local.device)
        with stream:
            if self._written is not None:
                self._written.wait(stream)
            return local.cpu()
