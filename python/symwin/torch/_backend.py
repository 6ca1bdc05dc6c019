"""What torch asks of the `Backend` inside a process group. Our group makes the calls itself."""

from __future__ import annotations

import weakref
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch._C import _distributed_c10d as c10d

if TYPE_CHECKING:
    from symwin.torch._group import Group

NAME = "symwin"

# From 2.14 on torch's class can be a base, and some of its code needs one that is.
_Base: Any = c10d.Backend if torch.__version__ >= "2.14.0.dev0" else object


class Backend(_Base):  # type: ignore[misc]
    # This is also what makes torch pass on `device_id=`.
    supports_splitting = True
    supports_coalescing = supports_time_estimate = supports_shrinking = False
    options = None

    def __init__(self, group: Group, rank: int, size: int) -> None:
        super().__init__(*(() if _Base is object else (rank, size)))
        self._group = weakref.proxy(group)
        if _Base is not object:
            for device in group._device_types:
                group._register_backend(device, group.BackendType.CUSTOM, self)
            group._set_default_backend(group.BackendType.CUSTOM)

    def name(self) -> str:
        return NAME

    getBackendName = name

    def eager_connect_single_device(self, device: torch.device) -> None:
        self._group.bind(device)

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group meets through the store, so ranks outside it have nothing to do."""

    def _set_sequence_number_for_group(self) -> None:
        """The communicators number their calls themselves."""
