"""The process group that stands around the backend before torch 2.16. Nothing else depends on it.

Before 2.14 a backend cannot be written in Python, though a process group can. In 2.14 and 2.15 it
can, but torch wraps its work in an object whose `is_completed()` is never true, and which does not
know the source of a message. So this group calls the backend itself, and does what torch's own
would: it chooses a backend by device, shows each call to dispatch modes, and registers the work.

In two places it reads the frame of torch's function that calls it, as no argument tells enough.
These versions of torch are released, so those functions no longer change.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d, _len_torch_dispatch_stack
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import symwin
from symwin.torch._backend import IS_A_C10D_BACKEND, NAME, Backend
from symwin.torch._work import FINISHED, Work

IS_NEEDED = torch.__version__ < "2.16.0.dev0"

c10d: Any = _distributed_c10d
_registers_work = c10d._allow_inflight_collective_as_graph_input
_PLAIN = Tensor, torch.nn.Parameter
_FIELDS = {"root_rank": "rootRank", "root_tensor": "rootTensor", "async_op": "asyncOp"}


def create(group: Any, options: Mapping[str, Any], caller: FrameType) -> ProcessGroup:
    """`caller` is the frame of `_new_process_group_helper`, which drops its own group for this."""
    config, own = caller.f_locals.get("backend_config"), caller.f_locals.get("pg")
    names = config.get_device_backend_map() if config else {"cpu": NAME, "cuda": NAME}
    made = {d.type: own._get_backend(d) for d in own._device_types} if own else {}
    store, place = group.store, (group.group_rank, group.group_size)
    backend = Backend(store, *place, group.timeout, group.global_ranks_in_group, options)
    device_id = caller.f_locals.get("device_id")
    if not IS_A_C10D_BACKEND:
        _serve_all_gather_out()
    return ProcessGroup(store, *place, backend, names, made, device_id)


class ProcessGroup(dist.ProcessGroup):
    """`names` has a backend's name for each device type. Those not in `made` are made here."""

    def __init__(
        self,
        store: c10d.Store,
        rank: int,
        size: int,
        backend: Backend,
        names: Mapping[str, str],
        made: Mapping[str, Any],
        device_id: torch.device | None,
    ) -> None:
        super().__init__(*((store,) if IS_A_C10D_BACKEND else ()), rank, size)  # type: ignore[call-arg]
        self._store, self.backend, self._names = store, backend, names
        self._name = self._description = ""
        self.on_cpu, self.on_cuda = (names.get(device) == NAME for device in ("cpu", "cuda"))
        # Other backends are called through a plain group. This one's inherited methods hold the
        # GIL, for which gloo's threads wait while they hold a lock that those methods need.
        self._others = c10d.ProcessGroup(store, rank, size)
        # Their async collectives on the CPU, for which a barrier waits.
        self._others_work: list[dist.Work] = []
        self.bound_device_id = self._others.bound_device_id = device_id
        for device, name in names.items():
            inner = backend if name == NAME else made.get(device) or self._make(name, device)
            kind = dist.Backend.backend_type_map[name]
            for group in [self] * IS_A_C10D_BACKEND if name == NAME else [self, self._others]:
                group._register_backend(torch.device(device), kind, inner)
                group._set_default_backend(kind)

    def _make(self, name: str, device: str) -> Any:
        if name not in ("gloo", "nccl"):
            raise symwin.Unsupported(f"before torch 2.16, name {name} before {NAME} in the string")
        place = c10d.PrefixStore(f"{device}/", self._store), self.rank(), self.size()
        kind = c10d.ProcessGroupGloo if name == "gloo" else c10d.ProcessGroupNCCL
        return kind(*place, self.backend.options._timeout)

    def _is_of_another(self, device: torch.device) -> bool:
        return self._names.get(device.type, NAME) != NAME

    def call_other(self, name: str, given: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """Makes the call if its tensors are another backend's. Otherwise it is `NotImplemented`."""
        x = _first_tensor([*given, *keywords.values()])
        if x is None or not self._is_of_another(x.device):
            return NotImplemented
        work = getattr(self._others, name)(*given, **keywords)
        if x.is_cpu and given and getattr(given[-1], "asyncOp", False):
            self._others_work = [*(w for w in self._others_work if not w.is_completed()), work]
        return work

    def barrier(self, opts: Any = None, **named: Any) -> Any:  # type: ignore[override]
        """Whoever serves the GPU makes it, so that it cannot meet another thread's gloo calls."""
        given = [] if opts is None else [opts]
        is_plain = type(opts) is c10d.BarrierOptions
        if not self.on_cuda and is_plain and opts.device and self._is_of_another(opts.device):
            return self._others.barrier(opts)
        while self._others_work:
            self._others_work.pop().wait()
        if is_plain and not _len_torch_dispatch_stack():
            return self.backend.barrier(opts)
        with _Kernel(self.backend, Backend.barrier, c10d.BarrierOptions, ()).beneath_modes():
            return super().barrier(*given, **named)

    def start_coalescing(self, device: torch.device) -> None:
        if self._is_of_another(device):
            self._others._start_coalescing(device)
        else:
            self.backend.start_coalescing()

    def end_coalescing(self, device: torch.device) -> Any:
        if self._is_of_another(device):
            return self._others._end_coalescing(device)
        return self.backend.end_coalescing()

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def split_group(  # type: ignore[override]
        self,
        ranks: list[int],
        timeout: timedelta,
        group_name: str,
        group_desc: str | None,
        opts: object = None,
        **_: Any,
    ) -> ProcessGroup | None:
        """What `DeviceMesh` calls when there is a `device_id`."""
        store = c10d.PrefixStore(f"{group_name}/", self._store)
        backend = self.backend.split(
            store, ranks, SimpleNamespace(_timeout=timeout, pg_options=opts)
        )
        if backend is None:
            return None
        place = ranks.index(self.rank()), len(ranks)
        child = ProcessGroup(store, *place, backend, self._names, {}, self.bound_device_id)
        child._name = group_name
        child.setGroupDesc(group_desc or f"{self._description}:split")
        return child

    def get_backend(self, device: torch.device) -> Any:
        if self._names.get(device.type) != NAME:
            return self._others._get_backend(device)
        caller = sys._getframe(1).f_code.co_name
        if caller == "_get_split_source":
            return None  # It would ask NCCL to split a new group from this backend.
        if caller == "_set_pg_timeout":
            return _PassingForGloo(self.backend)
        return self.backend

    _get_backend = get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(device) for device in self._names]

    def set_timeout(self, timeout: timedelta) -> None:
        self.backend.set_timeout(timeout)
        self._others.set_timeout(timeout)

    def abort(self) -> None:
        self.backend.abort()
        self._others.abort()

    def shutdown(self) -> None:
        self._others.shutdown()
        self.backend.shutdown()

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
        self.backend.group.describe(description)

    def get_group_store(self) -> c10d.Store:
        return self._store


def _first_tensor(values: Any) -> Tensor | None:
    return next((leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)), None)


class _PassingForGloo:
    """`_set_pg_timeout` passes over every backend that is not an instance of gloo's or NCCL's."""

    __class__ = c10d.ProcessGroupGloo

    def __init__(self, backend: Backend) -> None:
        self._set_default_timeout = backend.set_timeout


def _define(names: str, options: type, *, operand: int = 0, in_list: bool = True) -> None:
    """Gives the group a method of the backend, under the first of `names` that this torch has.

    Argument number `operand` has a tensor of the call's device, and the last is of `options`.
    Such a call on plain tensors goes straight to the backend, and any other through the dispatcher.
    """
    function = getattr(Backend, names.split()[0])
    count = function.__code__.co_argcount - 1
    name = next((name for name in names.split() if hasattr(dist.ProcessGroup, name)), "")

    def method(self: ProcessGroup, *given: Any, **keywords: Any) -> Any:
        if len(given) == count and type(given[-1]) is options:
            x: Any = given[operand]
            if in_list:
                x = x[0] if type(x) is list and x else None
            if (
                type(x) in _PLAIN
                and (self.on_cuda if x.is_cuda else self.on_cpu and x.is_cpu)
                and not _len_torch_dispatch_stack()
            ):
                work = function(self.backend, *given)
                return _register(work) if _registers_work() else work
        if (other := self.call_other(name, given, keywords)) is not NotImplemented:
            return other
        with _Kernel(self.backend, function, options, [*given, *keywords.values()]).beneath_modes():
            return getattr(dist.ProcessGroup, name)(self, *given, **keywords)

    if name:
        # By this name pybind11 knows an override that calls its base, and does not call it back.
        method.__code__ = method.__code__.replace(co_name=name)
        setattr(ProcessGroup, name, method)


_define("allreduce", c10d.AllreduceOptions)
_define("allreduce_coalesced", c10d.AllreduceCoalescedOptions)
_define("reduce", c10d.ReduceOptions)
_define("reduce_scatter", c10d.ReduceScatterOptions)
_define("reduce_scatter_single _reduce_scatter_base", c10d.ReduceScatterOptions, in_list=False)
_define(
    "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced", c10d.ReduceScatterOptions
)
_define("broadcast", c10d.BroadcastOptions)
_define("allgather", c10d.AllgatherOptions, operand=1)
_define("allgather_coalesced", c10d.AllgatherOptions, operand=1)
_define("all_gather_single _allgather_base", c10d.AllgatherOptions, in_list=False)
_define("all_gather_single_coalesced allgather_into_tensor_coalesced", c10d.AllgatherOptions)
_define("gather", c10d.GatherOptions, operand=1)
_define("gather_single gather_into_tensor", c10d.GatherOptions, operand=1, in_list=False)
_define("scatter", c10d.ScatterOptions)
_define("alltoall", c10d.AllToAllOptions)
_define("all_to_all_single alltoall_base", c10d.AllToAllOptions, in_list=False)
_define("send", int)
_define("recv", int)
_define("recv_anysource", int)


class _Kernel(TorchDispatchMode):
    """Stands beneath all other modes, where torch's kernel would call a backend of C++."""

    def __init__(
        self, backend: Backend, function: Callable[..., Work], options: type, given: Iterable[Any]
    ) -> None:
        super().__init__()
        self._backend, self._function, self._options = backend, function, options
        # The operator's own argument does not show the factor of a pre-multiplied sum.
        ops = (getattr(value, "reduceOp", value) for value in given)
        self._reduce_op = next((op for op in ops if type(op) is dist.ReduceOp), None)
        self._works: list[Work] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_traced = _len_torch_dispatch_stack() > 0
        if op.namespace != "c10d" or is_traced:
            return op(*args, **kwargs or {})
        if types:
            return NotImplemented
        if (x := _first_tensor(args)) is not None and x.is_meta:
            return op(*args, **kwargs or {})
        names = (argument.name for argument in op._schema.arguments)
        given = self._arguments(dict(zip(names, args, strict=False)))
        work = self._function(self._backend, *given)
        self._works.append(work)
        return (args[0], work.boxed()) if len(op._schema.returns) == 2 else work.boxed()

    def _arguments(self, values: dict[str, Any]) -> list[Any]:
        """The backend's arguments, from the operator's."""
        for name in "process_group", "sparse_indices", "device_ids":
            values.pop(name, None)
        if self._options is int:
            return list(values.values())
        opts = self._options()
        if "reduce_op" in values:
            kind = dist.ReduceOp.RedOpType(values.pop("reduce_op").op())
            opts.reduceOp = kind if self._reduce_op is None else self._reduce_op
        if "timeout" in values:
            opts.timeout = timedelta(milliseconds=values.pop("timeout"))
        for name, field in _FIELDS.items():
            if name in values:
                setattr(opts, field, values.pop(name))
        return [opts] if self._options is c10d.BarrierOptions else [*values.values(), opts]

    @contextlib.contextmanager
    def beneath_modes(self) -> Iterator[None]:
        for mode in self, *_pop_modes():
            torch._C._push_on_torch_dispatch_stack(mode)
        try:
            yield
        finally:
            for mode in _pop_modes():
                if mode is not self:
                    torch._C._push_on_torch_dispatch_stack(mode)
        for work in self._works if _registers_work() else ():
            # torch's method has registered the work without keeping it alive. This undoes that.
            dist.Work.synchronize(work)
            _register(work)


def _pop_modes() -> list[Any]:
    count = _len_torch_dispatch_stack()
    return [torch._C._pop_torch_dispatch_stack(None) for _ in range(count)][::-1]


# For each storage, how many works in torch's registry have not been waited for.
_UNWAITED: collections.Counter[int] = collections.Counter()


def _register(work: Work) -> Work:
    """Lets `wait_tensor` find the work. Only it can take the work out of the registry again."""
    if work is FINISHED:
        return work
    outputs = {x.untyped_storage()._cdata: x for x in work.results if x.layout == torch.strided}

    def release() -> None:
        for storage, x in outputs.items():
            _UNWAITED[storage] -= 1
            if not _UNWAITED[storage]:
                del _UNWAITED[storage]
                torch.ops._c10d_functional.wait_tensor(x)

    _UNWAITED.update(outputs.keys())
    for x in outputs.values():
        c10d._register_work(x, work)
    work.after_wait = release
    return work


@functools.cache
def _serve_all_gather_out() -> torch.library.Library:
    """Compiled code has an all-gather whose kernel calls a method that Python cannot override."""
    op = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    def kernel(torchs: Any, keys: Any, x: Tensor, size: int, name: str, *, out: Tensor) -> Any:
        group = c10d._resolve_process_group(name)
        if not isinstance(group, ProcessGroup):
            return torchs.call_boxed(keys, x, size, name, out=out)
        c10d._register_work(out, dist.all_gather_into_tensor(out, x, group, async_op=True))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for key in "CPU", "CUDA":
        torchs = torch.library.get_kernel(op, key)
        library.impl(op, functools.partial(kernel, torchs), key, with_keyset=True)
    return library
