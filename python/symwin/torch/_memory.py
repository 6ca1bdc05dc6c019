"""Tensors in memory that peers reach, so that large collectives need not stage them."""

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.utils.dlpack import from_dlpack

import symwin
from symwin import _peer
from symwin.torch._plan import DTYPES


def empty(
    comm: symwin.Comm, shape: int | Sequence[int], dtype: torch.dtype | str | None = None
) -> torch.Tensor:
    """A tensor in a new window, which lives as long as the tensor. Collective.

    Collectives on it skip staging. If a window can have its dtype, `comm.register` gives a window
    of it with no new mapping.
    """
    known = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(known, torch.dtype) and dtype is not None:
        raise symwin.InvalidArgument(f"{dtype!r} is not a dtype of torch")
    dtype = known or torch.get_default_dtype()
    lengths = tuple(shape) if isinstance(shape, Iterable) else (shape,)
    if dtype in DTYPES:
        return from_dlpack(comm.window(lengths, dtype).local)
    # A window of bytes serves the dtypes that symwin has no name for.
    elements = from_dlpack(comm.window((*lengths, dtype.itemsize), "uint8").local)
    return elements.flatten().view(dtype).view(lengths)


@functools.cache
def allocator() -> Any:
    """The allocator for a `torch.cuda.MemPool` whose memory is shared with peers."""
    if not torch.cuda.is_available():
        raise symwin.Unsupported("a memory pool needs a GPU, and torch finds none")
    return torch._C._cuda_customAllocator(*_peer.allocator_functions())


def mem_pool() -> torch.cuda.MemPool:
    """A new pool on the current GPU, for `torch.cuda.use_mem_pool`. It is not collective.

    Large collectives of any group skip staging when every rank's tensors come from such pools.
    """
    return torch.cuda.MemPool(allocator())


def register_pool(pool: torch.cuda.MemPool) -> None:
    """Shares the memory that a pool of any allocator has now."""
    for segment in pool.snapshot():
        device = torch.device("cuda", segment["device"])
        start = torch._C._construct_storage_from_data_pointer(segment["address"], device, 1)
        _peer.share(torch.empty(0, dtype=torch.uint8, device=device).set_(start))


class TensorPool:
    """What a process group gives to FSDP2 and DDP for their buffers."""

    def __init__(self) -> None:
        self._pools: dict[int, torch.cuda.MemPool] = {}
        # torch lets only one thread at a time allocate from a pool.
        self._lock = threading.Lock()

    def empty(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if torch.device(device).type != "cuda":
            return torch.empty(count, dtype=dtype, device=device)
        with torch.cuda.device(device), self._lock:
            has_pools = torch.cuda.get_allocator_backend() == "native"
            # A graph's memory must come from its own pool, and needs no sharing.
            if torch.cuda.is_current_stream_capturing() or not has_pools:
                return torch.empty(count, dtype=dtype, device=device)
            if (index := torch.cuda.current_device()) not in self._pools:
                self._pools[index] = mem_pool()
            with torch.cuda.use_mem_pool(self._pools[index]):
                return torch.empty(count, dtype=dtype, device=device)

    def close(self) -> None:
        """The garbage collector might end a pool during a capture, which torch does not survive."""
        with self._lock:
            self._pools.clear()


def all_reduce_hook(group: Any, bucket: GradBucket) -> Future[torch.Tensor]:
    """For DDP's `register_comm_hook`: averages a bucket as DDP does.

    The bucket is not staged. `group` is the model's process group, or None for the world.
    """
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    _peer.share(bucket.buffer())
    return allreduce_hook(group, bucket)
