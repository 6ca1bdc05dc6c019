"""The process group: torch's methods, under the names of each of its versions."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

import symwin
from symwin.torch import _collectives as calls
from symwin.torch._backend import NAME, Backend
from symwin.torch._collectives import each, operator
from symwin.torch._errors import for_torch
from symwin.torch._host import HostRunner
from symwin.torch._links import Links
from symwin.torch._meeting import Meeting
from symwin.torch._messages import Office
from symwin.torch._work import Several, Work

if TYPE_CHECKING:
    from symwin._native import _Options

Tensors = Sequence[Tensor]
Method = Callable[..., Work]


def _taking(options: type) -> Callable[[Method], Method]:
    """For a method whose last argument is of `options`, which a caller may leave out or name.

    torch's shorthands, such as `group.broadcast(x, root)`, go to its own binding, which calls back.
    """

    def decorate(method: Method) -> Method:
        name, count = method.__name__, method.__code__.co_argcount - 2

        @functools.wraps(method)
        def complete(self: Group, *given: Any, **named: Any) -> Any:
            if given and type(given[-1]) is options:
                return method(self, *given)
            wants_list = name in _ON_LISTS and not (given and isinstance(given[0], list))
            if len(given) == count and named.keys() <= {"opts"} and not wants_list:
                return method(self, *given, named.get("opts") or options())
            return getattr(dist.ProcessGroup, name)(self, *given, **named)

        return complete

    return decorate


_ON_LISTS = {"allreduce", "broadcast", "reduce", "allgather", "gather", "scatter", "reduce_scatter"}


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise for_torch(symwin.InvalidArgument(f"a call takes one tensor, not {len(items)}"))
    return items[0]


class Group(dist.ProcessGroup):
    """`members` are the global ranks, and are empty for the world."""

    def __init__(
        self, store: c10d.Store, rank: int, size: int, timeout: timedelta, members: Sequence[int]
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store, self._members = store, list(members or range(size))
        self._name = self._description = ""
        self._coalesced: list[Work] | None = None
        name = f"in the group of global ranks {self._members}" if members else None
        options: _Options = {"timeout": timeout.total_seconds(), "name": name}
        on_cpu: _Options = {**options, "device": "cpu"}
        try:
            meeting = Meeting(store, rank, size, options)
            self._links = Links(meeting, options)
            self._host = HostRunner(meeting.join("cpu", **on_cpu))
            comm = meeting.join("messages", **on_cpu)
            self._office = Office(comm, self._links, f"{name}: " if name else "")
        except symwin.Error as error:
            raise for_torch(error) from None
        self._backend = Backend(self, rank, size)
        _OPEN[self] = os.getpid()

    def _run(self, x: Tensor, results: Tensors, opts: Any, body: Any, *arguments: object) -> Work:
        """Runs `body(comm, *arguments)` on the device of `x`."""
        try:
            runner = (
                (self._links.whole or self._links.connect(x.device)) if x.is_cuda else self._host
            )
            work = runner.run(body, arguments, results, opts.asyncOp)
        except symwin.Error as error:
            raise for_torch(error) from None
        return work if self._coalesced is None else self._noted(work)

    def _noted(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    @_taking(c10d.AllreduceOptions)
    def allreduce(self, xs: Tensors, opts: Any) -> Work:
        x = _only(xs)
        return self._run(x, xs, opts, calls.all_reduce, x, operator(opts.reduceOp))

    @_taking(c10d.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, xs: Tensors, opts: Any) -> Work:
        return self._run(xs[0], xs, opts, each, calls.all_reduce, [xs], operator(opts.reduceOp))

    @_taking(c10d.ReduceOptions)
    def reduce(self, xs: Tensors, opts: Any) -> Work:
        x = _only(xs)
        return self._run(x, xs, opts, calls.reduce, x, opts.rootRank, operator(opts.reduceOp))

    @_taking(c10d.ReduceScatterOptions)
    def reduce_scatter(self, outs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        out, op = _only(outs), operator(opts.reduceOp)
        return self._run(out, outs, opts, calls.reduce_scatter_list, out, _only(lists), op)

    @_taking(c10d.ReduceScatterOptions)
    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        return self._run(x, [out], opts, calls.reduce_scatter, out, x, operator(opts.reduceOp))

    @_taking(c10d.ReduceScatterOptions)
    def reduce_scatter_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any) -> Work:
        op = operator(opts.reduceOp)
        return self._run(xs[0], outs, opts, each, calls.reduce_scatter, [outs, xs], op)

    @_taking(c10d.BroadcastOptions)
    def broadcast(self, xs: Tensors, opts: Any) -> Work:
        x = _only(xs)
        return self._run(x, xs, opts, calls.broadcast, x, opts.rootRank)

    @_taking(c10d.AllgatherOptions)
    def allgather(self, lists: Sequence[Tensors], xs: Tensors, opts: Any) -> Work:
        x, outs = _only(xs), _only(lists)
        return self._run(x, outs, opts, calls.all_gather_list, outs, x)

    @_taking(c10d.AllgatherOptions)
    def allgather_coalesced(self, by_rank: Sequence[Tensors], xs: Tensors, opts: Any) -> Work:
        if any(len(outs) != len(xs) for outs in by_rank):
            raise for_torch(symwin.InvalidArgument(f"each rank's list needs {len(xs)} tensors"))
        results, by_input = [x for outs in by_rank for x in outs], list(zip(*by_rank, strict=True))
        return self._run(xs[0], results, opts, each, calls.all_gather_list, [by_input, xs])

    @_taking(c10d.AllgatherOptions)
    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Work:
        return self._run(x, [out], opts, calls.all_gather, out, x)

    @_taking(c10d.AllgatherOptions)
    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any) -> Work:
        return self._run(xs[0], outs, opts, each, calls.all_gather, [outs, xs])

    @_taking(c10d.GatherOptions)
    def gather(self, lists: Sequence[Tensors], xs: Tensors, opts: Any) -> Work:
        x, outs = _only(xs), _only(lists or [[]])
        return self._run(x, outs, opts, calls.gather_list, outs, x, opts.rootRank)

    @_taking(c10d.GatherOptions)
    def gather_single(self, out: Tensor | None, x: Tensor, opts: Any) -> Work:
        return self._run(x, [] if out is None else [out], opts, calls.gather, out, x, opts.rootRank)

    @_taking(c10d.ScatterOptions)
    def scatter(self, outs: Tensors, lists: Sequence[Tensors], opts: Any) -> Work:
        out, parts = _only(outs), _only(lists or [[]])
        return self._run(out, outs, opts, calls.scatter_list, out, parts, opts.rootRank)

    @_taking(c10d.AllToAllOptions)
    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any) -> Work:
        return self._run(xs[0], outs, opts, calls.all_to_all_list, outs, xs)

    @_taking(c10d.AllToAllOptions)
    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: Sequence[int], in_rows: Sequence[int], opts: Any
    ) -> Work:
        return self._run(x, [out], opts, calls.all_to_all, out, x, list(out_rows), list(in_rows))

    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @_taking(c10d.BarrierOptions)
    def barrier(self, opts: Any) -> Work:
        """The hosts meet, each once its current stream and the group's GPU calls are done."""
        runners = self._links.all()
        ends = [s.record_event() for r in runners for s in (r.stream, r.current_stream())]
        if not runners and torch.cuda.is_initialized():
            ends.append(torch.accelerator.current_stream().record_event())

        def meet(comm: symwin.Comm) -> None:
            for end in ends:
                end.synchronize()
            for runner in runners:
                runner.check()
            comm.barrier()

        return self._run(torch.empty(0, device="cpu"), [], opts, meet)

    def _post(self, xs: Tensors, peer: int | None, tag: int, *, sends: bool) -> Work:
        try:
            return self._noted(self._office.post(_only(xs), peer, tag, sends))
        except symwin.Error as error:
            raise for_torch(error) from None

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Work:
        return self._post(tensors, dstRank, tag, sends=True)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Work:
        return self._post(tensors, srcRank, tag, sends=False)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._post(tensors, None, tag, sends=False)

    recvAnysource = recv_anysource

    def start_coalescing(self, device: torch.device) -> None:
        """Calls need no batch to progress together, so a block only gathers their work."""
        self._coalesced = []

    def end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced or [], None
        return Several(works)

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def bind(self, device: torch.device) -> None:
        """Collective. Applies `device_id=`."""
        self.bound_device_id = device
        if device.type == "cuda":
            try:
                self._links.connect(device)
            except symwin.Error as error:
                raise for_torch(error) from None

    def split_group(  # type: ignore[override]
        self,
        ranks: list[int],
        timeout: timedelta,
        group_name: str,
        group_desc: str | None,
        **_: Any,
    ) -> Group | None:
        """What `DeviceMesh` calls when there is a `device_id`."""
        if self.rank() not in ranks:
            return None
        store = c10d.PrefixStore(f"{group_name}/", self._store)
        members = [self._members[rank] for rank in ranks]
        child = Group(store, ranks.index(self.rank()), len(ranks), timeout, members)
        child._name, child._description = group_name, group_desc or f"{self._description}:split"
        if self.bound_device_id is not None:
            child.bind(self.bound_device_id)
        return child

    def set_timeout(self, timeout: timedelta) -> None:
        self._links.options["timeout"] = timeout.total_seconds()
        for comm in self._host.comm, self._office.comm, *(r.comm for r in self._links.all()):
            comm.timeout = timeout.total_seconds()

    def abort(self) -> None:
        self._host.comm.abort()
        self._office.abort()
        for runner in self._links.all():
            runner.abort()
        self.shutdown()

    def shutdown(self) -> None:
        """Finishes this rank's calls, and leaves without waiting for the other ranks."""
        if _OPEN.pop(self, None) != os.getpid():
            return
        self._host.close()
        self._office.close()
        with contextlib.ExitStack() as stack:
            for runner in self._links.all():
                stack.callback(runner.close)

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> c10d.Store:
        return self._store

    def get_backend(self, device: torch.device) -> Any:
        return self._backend

    _get_backend = get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]


# The groups that have not been shut down, and the process that made each.
_OPEN: dict[Group, int] = {}


@atexit.register
def _shut_down_the_rest() -> None:
    """A GPU's fault may come after a program's last call, and that is no success."""
    crashed, failed = hasattr(sys, "last_value"), False
    for group, process in reversed(list(_OPEN.items())):
        if process == os.getpid():
            try:
                group.abort() if crashed else group.shutdown()
            except symwin.Error:
                traceback.print_exc()
                failed = True
    if failed:
        sys.stdout.flush()
        os._exit(1)
