"""The calls of vLLM's device communicator, on any device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.logger import init_logger

from symwin.torch import comm_from_group

logger = init_logger("vllm.symwin")


class Collectives(DeviceCommunicatorBase):
    """It stands before the platform's own class, which keeps the experts' all-to-all managers."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        name = f"vLLM's group {self.unique_name} of workers {self.ranks}"
        # In that mode, SYMWIN_REPRODUCIBLE=0 must not let a sum's order follow its size.
        exact: dict[str, Any] = {"reproducible": True} if envs.VLLM_BATCH_INVARIANT else {}
        self.comm = comm_from_group(self.device_group, device=self.device, name=name, **exact)
        # As with torch.distributed, which these calls stand for.
        self.comm.bumps_versions = False
        logger.info("symwin carries %s", name)

    def all_reduce(self, input_: Tensor) -> Tensor:
        return self.comm.all_reduce(input_, out=torch.empty_like(input_))

    def _parts(self, part: Tensor) -> Tensor:
        return part.new_empty((self.comm.size, *part.shape))

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return _join(self.comm.all_gather(input_, self._parts(input_)), dim)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        parts = self.comm.gather(
            input_, self._parts(input_) if dst == self.comm.rank else None, dst
        )
        return None if parts is None else _join(parts, dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Any:
        if not isinstance(input_, Tensor):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        if sizes is None or len(set(sizes)) == 1:
            return self.all_gather(input_, dim)
        rows = input_.movedim(dim, 0)
        out = rows.new_empty((sum(sizes), *rows.shape[1:]))
        with self.comm.batch():
            for peer, part in enumerate(out.split(sizes)):
                self.comm.send(rows, peer)
                self.comm.recv(part, peer)
        return out.movedim(0, dim).contiguous()

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        parts = input_.unflatten(dim, (self.comm.size, input_.shape[dim] // self.comm.size))
        parts = parts.movedim(dim % input_.dim(), 0)
        return self.comm.reduce_scatter(parts, input_.new_empty(parts.shape[1:]))

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        if sizes is None or len(set(sizes)) == 1:
            return self.reduce_scatter(input_, dim)
        parts = input_.split(sizes, dim)
        out = input_.new_empty(parts[self.comm.rank].shape)
        for root, part in enumerate(parts):
            self.comm.reduce(part, root, out=out if root == self.comm.rank else None)
        return out

    def reduce_scatterv_into_output(
        self, input_: Tensor, output: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        return output.copy_(self.reduce_scatterv(input_, dim, sizes))

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        return self.comm.broadcast(tensor, src)

    def send(self, tensor: Tensor, dst: int | None = None) -> None:
        self.comm.send(tensor, (self.comm.rank + 1) % self.comm.size if dst is None else dst)

    def recv(self, size: torch.Size, dtype: torch.dtype, src: int | None = None) -> Tensor:
        source = (self.comm.rank - 1) % self.comm.size if src is None else src
        return self.comm.recv(torch.empty(size, dtype=dtype, device=self.device), source)

    def destroy(self) -> None:
        # A worker may end while its peers are busy, and dropping waits for none of them.
        self.__dict__.pop("comm", None)
        super().destroy()


def _join(parts: Tensor, dim: int) -> Tensor:
    """The ranks' parts one after another along `dim`."""
    dim %= parts.dim() - 1
    return parts.movedim(0, dim).flatten(dim, dim + 1).contiguous()
