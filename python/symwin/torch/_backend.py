"""The `c10d.Backend`: it turns each of torch's calls into a plan, for the device of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

import symwin
from symwin.torch import _memory as memory
from symwin.torch import _moves as moves
from symwin.torch import _recovery as recovery
from symwin.torch import _reductions as reductions
from symwin.torch._errors import for_torch, torch_errors
from symwin.torch._group import Group
from symwin.torch._options import comm_options
from symwin.torch._plan import NATIVE, Plan
from symwin.torch._profile import annotation
from symwin.torch._reductions import SUM_HASH, operator
from symwin.torch._work import FINISHED, Coalesced, Work

NAME = "symwin"

# Before 2.14, torch's class cannot be the base of one that is written in Python.
IS_A_C10D_BACKEND = torch.__version__ >= "2.14.0.dev0"
_Base: Any = c10d.Backend if IS_A_C10D_BACKEND else object

Tensors = Sequence[Tensor]


def _refuse(message: str) -> BaseException:
    return for_torch(symwin.InvalidArgument(message))


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise _refuse(f"this call takes one tensor, or one list, and not {len(items)}")
    return items[0]


def _first(xs: Tensors) -> Tensor:
    if not xs:
        raise _refuse("the list of tensors is empty")
    return xs[0]


class Backend(_Base):  # type: ignore[misc]
    """Making it is collective. `members` are the global ranks, and are empty for the world."""

    # This is also what makes torch pass on `device_id=`.
    supports_splitting = True
    # Messages progress apart from each other, so `batch_isend_irecv` needs no batch.
    supports_coalescing = False
    supports_time_estimate = False
    supports_shrinking = True

    def __init__(
        self,
        store: c10d.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        members: Sequence[int],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(*((rank, size) if IS_A_C10D_BACKEND else ()))
        self._rank, self._timeout, self.members = rank, timeout, list(members or range(size))
        self._comm_options = options
        self._device: torch.device | None = None
        self._coalesced: list[Work] | None = None
        with torch_errors():
            self.group = Group(store, rank, size, timeout.total_seconds(), members, options)

    def _run(
        self, x: Tensor, results: Tensors, opts: Any, make_plan: Callable[..., Plan], *given: object
    ) -> Work:
        """Runs `make_plan(comm, *given)` on the device of `x`."""
        group = self.group
        try:
            runner = (group.gpus.whole or group.connect(x.device)) if x.is_cuda else group.host
            if profiler._is_profiler_enabled:
                name = (given[0] if make_plan is moves.coalesced else make_plan).__name__  # type: ignore[attr-defined]
                with annotation(name.partition("_list")[0], x, results, self.members):
                    work = runner.run(make_plan, given, results, opts)
            else:
                work = runner.run(make_plan, given, results, opts)
        except symwin.Error as error:
            raise for_torch(error) from None
        return work if self._coalesced is None else self._noted(work)

    def _noted(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def allreduce(self, xs: Tensors, opts: Any) -> Work:
        op = opts.reduceOp
        if len(xs) != 1:
            return self._run(_first(xs), xs, opts, reductions.all_reduce_list, xs, operator(op))
        x = xs[0]
        is_plain_sum = hash(op) == SUM_HASH and type(x) is Tensor and x.dtype in NATIVE
        if is_plain_sum and not (x.is_sparse or profiler._is_profiler_enabled):
            # Models make this call between their layers, so its host time counts. It needs no plan.
            group = self.group
            runner = (group.gpus.whole or group.connect(x.device)) if x.is_cuda else group.host
            work = runner.sum(x, opts)
            return work if self._coalesced is None else self._noted(work)
        return self._run(x, xs, opts, reductions.all_reduce, x, x, operator(op))

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, xs: Tensors, opts: Any) -> Work:
        op = operator(opts.reduceOp)
        return self._run(_first(xs), xs, opts, moves.coalesced, reductions.all_reduce, xs, xs, op)

    def reduce(self, xs: Tensors, opts: Any) -> Work:
        x, op = _only(xs), operator(opts.reduceOp)
        if opts.rootTensor:
            raise _refuse(f"the root tensor is {opts.rootTensor}, and the list has one tensor")
        return self._run(x, xs, opts, reductions.reduce, x, opts.rootRank, op)

    def reduce_scatter(self, outs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        out, op = _only(outs), operator(opts.reduceOp)
        return self._run(out, outs, opts, reductions.reduce_scatter_list, out, _only(lists), op)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        op = operator(opts.reduceOp)
        return self._run(x, [out], opts, reductions.reduce_scatter, out, x, op)

    def reduce_scatter_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any) -> Work:
        each, op = reductions.reduce_scatter, operator(opts.reduceOp)
        return self._run(_first(xs), outs, opts, moves.coalesced, each, outs, xs, op)

    def broadcast(self, xs: Tensors, opts: Any) -> Work:
        return self._run(_first(xs), xs, opts, moves.broadcast, xs, opts.rootRank, opts.rootTensor)

    def allgather(self, lists: Sequence[Tensors], xs: Tensors, opts: Any) -> Work:
        outs = [out for parts in lists for out in parts]
        if len(xs) != 1:
            work = self._run(_first(xs), outs, opts, moves.all_gather_lists, lists, xs)
            if work is not FINISHED:
                work.lists = lists
            return work
        return self._run(xs[0], outs, opts, moves.all_gather_list, _only(lists), xs[0])

    def allgather_coalesced(self, by_rank: Sequence[Tensors], xs: Tensors, opts: Any) -> Work:
        if any(len(outs) != len(xs) for outs in by_rank):
            raise _refuse(f"each rank's list needs {len(xs)} tensors")
        outs, lists = [out for parts in by_rank for out in parts], list(zip(*by_rank, strict=True))
        return self._run(_first(xs), outs, opts, moves.coalesced, moves.all_gather_list, lists, xs)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        return self._run(x, [out], opts, moves.all_gather, out, x)

    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any) -> Work:
        return self._run(_first(xs), outs, opts, moves.coalesced, moves.all_gather, outs, xs)

    def gather(self, lists: Sequence[Tensors], xs: Tensors, opts: Any) -> Work:
        x, outs = _only(xs), _only(lists or [[]])
        return self._run(x, outs, opts, moves.gather_list, outs, x, opts.rootRank)

    def gather_single(self, out: Tensor | None, x: Tensor, opts: Any) -> Work:
        return self._run(x, [] if out is None else [out], opts, moves.gather, out, x, opts.rootRank)

    def scatter(self, outs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        out, parts = _only(outs), _only(lists or [[]])
        return self._run(out, outs, opts, moves.scatter_list, out, parts, opts.rootRank)

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any) -> Work:
        return self._run(_first(xs), outs, opts, moves.all_to_all_list, outs, xs)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: Sequence[int], in_rows: Sequence[int], opts: Any
    ) -> Work:
        return self._run(x, [out], opts, moves.all_to_all, out, x, list(out_rows), list(in_rows))

    def barrier(self, opts: Any) -> Work:
        with torch_errors(), annotation("barrier", None, (), self.members):
            return self._noted(self.group.barrier(opts))

    def monitored_barrier(self, opts: Any, _wait_all_ranks: bool) -> None:
        """Every barrier names all the ranks that did not come."""
        self.barrier(opts).wait()

    def _post(self, xs: Tensors, peer: int | None, tag: int, *, sends: bool) -> Work:
        x = xs[0] if len(xs) == 1 else _only(xs)
        try:
            if profiler._is_profiler_enabled:
                with annotation("send" if sends else "recv", x, xs, self.members):
                    work = self.group.messenger.post(x, peer, tag, sends)
            else:
                work = self.group.messenger.post(x, peer, tag, sends)
        except symwin.Error as error:
            raise for_torch(error) from None
        return work if self._coalesced is None else self._noted(work)

    def send(self, xs: Tensors, peer: int, tag: int) -> Work:
        return self._post(xs, peer, tag, sends=True)

    def recv(self, xs: Tensors, peer: int, tag: int) -> Work:
        return self._post(xs, peer, tag, sends=False)

    def recv_anysource(self, xs: Tensors, tag: int) -> Work:
        return self._post(xs, None, tag, sends=False)

    def start_coalescing(self) -> None:
        """Calls need no batch to progress together, so a block only gathers their work."""
        self._coalesced = []

    def end_coalescing(self) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Coalesced(works)

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Collective. Applies `device_id=`."""
        self._device = device
        if device.type == "cuda":
            self.group.connect(device)

    def split(self, store: c10d.Store, ranks: Sequence[int], options: Any) -> Backend | None:
        """The new group meets through `store`, so ranks outside it have nothing to do."""
        if self._rank not in ranks:
            return None
        rank, members = ranks.index(self._rank), [self.members[rank] for rank in ranks]
        given = comm_options(getattr(options, "pg_options", options))
        child = Backend(
            store, rank, len(ranks), options._timeout, members, {**self._comm_options, **given}
        )
        child.group.describe(getattr(options, "group_desc", None))
        if self._device is not None:
            child.eager_connect_single_device(self._device)
        return child

    def shrink(self, exclude: list[int], flags: int, options: object) -> recovery.Survivors:
        with torch_errors():
            given = {**self._comm_options, **comm_options(options)}
            survivors = recovery.shrink(self.group, exclude, flags)
        return recovery.Survivors(survivors, self._timeout, given)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """What a rank outside a new group does, which is nothing."""

    @property
    def options(self) -> Any:
        if IS_A_C10D_BACKEND:
            return c10d.Backend.Options(NAME, self._timeout)
        return SimpleNamespace(_timeout=self._timeout)

    def set_timeout(self, timeout: timedelta) -> None:
        with torch_errors():
            self.group.set_timeout(timeout.total_seconds())
        self._timeout = timeout

    _set_default_timeout = set_timeout

    def abort(self) -> None:
        self.group.abort()

    def shutdown(self) -> None:
        self.group.shutdown()

    def name(self) -> str:
        return NAME

    getBackendName = name

    @property
    def mem_allocator(self) -> Any:
        return memory.allocator()

    def register_mem_pool(self, pool: torch.cuda.MemPool, symm: bool = False) -> None:
        memory.register_pool(pool)

    def deregister_mem_pool(self, pool: torch.cuda.MemPool) -> None:
        """Peers let go of memory when it is freed."""

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        """DDP gives the index of a device, which is negative for the CPU."""
        return device >= 0 if isinstance(device, int) else device.type == "cuda"

    def allocate_tensor(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.group.tensors.empty(size, dtype, device)

    def _set_sequence_number_for_group(self) -> None:
        """The communicators number their calls themselves."""

    def _get_sequence_number_for_group(self) -> int:
        return 0
