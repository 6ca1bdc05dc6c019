"""The communicators of one process group, from their creation to their end."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._C._distributed_c10d import Store

import symwin
from symwin.torch._connections import Connections
from symwin.torch._errors import torch_errors
from symwin.torch._gpu import GpuRunner
from symwin.torch._host import HostRunner
from symwin.torch._memory import TensorPool
from symwin.torch._messages import Messenger
from symwin.torch._plan import Plan
from symwin.torch._rendezvous import Rendezvous
from symwin.torch._work import Work, poll


class Group:
    """Making it is collective. `members` are the global ranks, and are empty for the world.

    Collectives on the CPU, messages and collectives on the GPU each have a communicator, so that
    none holds up another, and threads may use them at once.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        timeout: float,
        members: Sequence[int],
        options: Mapping[str, Any],
    ) -> None:
        name = f"the group of global ranks {list(members)}" if members else None
        self._options: dict[str, Any] = {**options, "timeout": timeout, "name": name}
        self._members, self.is_world = list(members), not members
        with _waiting_for(members, rank):
            self._rendezvous = Rendezvous(store, rank, size, timeout, name)
            self.gpus = Connections(self._rendezvous, self._options)
            self.messenger = Messenger(self._join_on_cpu("messages"), self.gpus)
            self.host = HostRunner(self._join_on_cpu("collectives"), self.messenger.rehearse)
        self._barriers = self.host
        self.tensors = TensorPool()
        # Communicators of others, which are aborted with the group.
        self.dependents: weakref.WeakSet[symwin.Comm] = weakref.WeakSet()
        self._is_aborted = False
        _OPEN[self] = os.getpid()

    def _join_on_cpu(self, purpose: str) -> symwin.Comm:
        return self._rendezvous.join(purpose, device="cpu", **self._options)

    def connect(self, device: torch.device) -> GpuRunner:
        """Collective, the first time. Gives the group its GPU.

        From then on a barrier belongs with the GPU's calls, as it does with NCCL, and so must not
        meet another thread's collectives on the CPU, such as those of an async checkpoint.
        """
        with torch_errors():
            if self._barriers is self.host:
                self._barriers = HostRunner(self._join_on_cpu("barriers"), self.messenger.rehearse)
            return self.gpus.connect(device)

    def barrier(self, opts: Any) -> Work:
        """The hosts meet, each once its current stream and the group's earlier calls are done."""
        runners = self.gpus.all()
        ends = [s.record_event() for r in runners for s in (r.stream, r.current_stream())]
        if not runners and torch.cuda.is_initialized():
            ends.append(torch.accelerator.current_stream().record_event())
        queued = None if self._barriers is self.host else self.host.last_queued()

        def have_ended() -> bool:
            ended = all(end.query() for end in ends)
            for runner in runners:
                runner.check()
            return ended or self._is_aborted

        def meet(comm: symwin.Comm) -> None:
            if queued is not None:
                queued.await_end()
            poll(have_ended, float("inf"))
            comm.barrier()

        def make_plan(_: symwin.Comm) -> Plan:
            return [meet]

        return self._barriers.run(make_plan, (), [], opts)

    def _on_cpu(self) -> list[symwin.Comm]:
        return [self.host.comm, self._barriers.comm, self.messenger.comm]

    def comms(self) -> list[symwin.Comm]:
        return [*self._on_cpu(), *(runner.comm for runner in self.gpus.all()), *self.dependents]

    def describe(self, description: str | None) -> None:
        """Names a subgroup as torch does. A device mesh gives the name of its dimension."""
        if self._members and description and not description.startswith("undefined"):
            self._options["name"] = f"the group {description} of global ranks {self._members}"
            for comm in *self._on_cpu(), *(runner.comm for runner in self.gpus.all()):
                comm.name = self._options["name"]

    def set_timeout(self, seconds: float) -> None:
        self._options["timeout"] = self._rendezvous.timeout = seconds
        for comm in *self._on_cpu(), *(runner.comm for runner in self.gpus.all()):
            comm.timeout = seconds

    def abort(self) -> None:
        """Ends every wait, on the other ranks too, and leaves."""
        self._is_aborted = True
        for comm in *self._on_cpu(), *self.dependents:
            comm.abort()
        for runner in self.gpus.all():
            runner.abort()
        self.shutdown()

    def shutdown(self) -> None:
        """Finishes this rank's calls, and leaves without waiting for the other ranks.

        A signal handler may call this in the middle of a call, which cannot finish before the
        handler returns. Then the group is aborted, and another thread leaves it afterwards.
        """
        is_nested = _is_inside_a_call()
        if is_nested and not self._is_aborted:
            return self.abort()
        if _OPEN.pop(self, None) != os.getpid():
            return
        if is_nested:
            threading.Thread(target=self._close, name="symwin-shutdown").start()
        else:
            self._close()

    def _close(self) -> None:
        self.host.close()
        self._barriers.close()
        self.messenger.close(aborted=self._is_aborted)
        with contextlib.ExitStack() as stack:
            stack.callback(self.tensors.close)
            for runner in self.gpus.all():
                stack.callback(runner.close)


def _waiting_for(members: Sequence[int], rank: int) -> contextlib.AbstractContextManager[object]:
    """Tells the world that this rank waits for the other members of a new group."""
    for group in open_groups():
        comm, others = group.messenger.comm, [*members[:rank], *members[rank + 1 :]]
        if others and group.is_world and max(others) < comm.size:
            return comm.waiting_for("the creation of a group", others)
    return contextlib.nullcontext()


def _is_inside_a_call() -> bool:
    """Whether this thread has come into the package twice, with other code in between."""
    ours = (
        frame.f_globals.get("__name__", "").startswith(f"{__package__}.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )
    return sum(is_ours for is_ours, _ in itertools.groupby(ours)) > 1


# The groups that have not been shut down, and the process that made each.
_OPEN: dict[Group, int] = {}


def open_groups() -> list[Group]:
    return [group for group, process in list(_OPEN.items()) if process == os.getpid()]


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
