"""What prefill and decoding share: the communicators, and a batch's arrays as tensors."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.utils.dlpack import from_dlpack

import symwin
from symwin.torch import comm_from_group


def as_tensor(array: symwin.BatchArray | None) -> torch.Tensor:
    """A batch's array is ready on the current stream, and a capsule spares torch looking for it."""
    assert array is not None
    return from_dlpack(array.__dlpack__())


def check_rows(x: torch.Tensor, ids: torch.Tensor) -> None:
    """The shapes choose the experts, so a wrong one must be refused before any are made."""
    if x.ndim != 2 or ids.ndim != 2 or x.shape[0] != ids.shape[0]:
        raise symwin.InvalidArgument(
            f"x has the shape {list(x.shape)} and its choices have {list(ids.shape)}; "
            "each must be a matrix with a row for each token"
        )


class Ranks:
    """A communicator for each kind of device, made on first use."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise symwin.InvalidArgument(f"a Buffer needs a process group, not {group!r}")
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self._comms: dict[str, symwin.Comm] = {}
        self._is_destroyed = False

    def _on(self, device: torch.device) -> symwin.Comm:
        """The group may be one for the CPU, so only a tensor tells the device."""
        if self._is_destroyed:
            raise symwin.InvalidArgument("the buffer has been destroyed")
        if device.type not in self._comms:
            self._comms[device.type] = comm_from_group(self.group, device=device, name="deep_ep")
        return self._comms[device.type]

    def destroy(self) -> None:
        """Gives back the buffer's memory, once no handle or result needs it. It is local."""
        self._comms, self._is_destroyed = {}, True
