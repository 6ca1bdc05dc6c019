"""Collectives on a GPU: on the current stream, or with `async_op` on a stream of their own."""

import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.futures import Future

import symwin
from symwin.torch._errors import blame, for_torch
from symwin.torch._host import leave
from symwin.torch._plan import Plan
from symwin.torch._work import FINISHED, Work, poll


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, Tensor) and value.is_cuda and not value.is_sparse:
        yield value


class OnStream(Work):
    """Ends at an event of `stream`. It keeps the call's tensors until it is waited for."""

    _kept: object = None

    def __init__(
        self,
        runner: "GpuRunner",
        stream: torch.Stream,
        end: torch.Event,
        results: Sequence[Tensor],
        kept: object = None,
    ) -> None:
        super().__init__(results)
        self._runner, self._stream, self._end, self._kept = runner, stream, end, kept

    def _wait(self, timeout: timedelta) -> None:
        """As with NCCL, only a timeout makes the host wait too."""
        stream = self._runner.current_stream()
        if stream != self._stream:
            self._end.wait(stream)
        self._kept = None
        if timeout and not poll(self.is_completed, timeout.total_seconds()):
            raise blame(symwin.Timeout, [], f"the GPU has not finished the call after {timeout}")
        if timeout:
            self._runner.check()

    def is_completed(self) -> bool:
        return self._runner.has_reached(self._end)

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future(devices=[self._runner.device])
        with self._runner.stream:
            self._end.wait(self._runner.stream)
            future.set_result(self.value())
        return future

    def __del__(self) -> None:
        """Nobody waited, so the allocator must, before it hands the memory out again."""
        if self._kept is not None:
            for x in _tensors_in(self._kept):
                x.record_stream(self._runner.stream)


class GpuRunner:
    def __init__(self, comm: symwin.Comm) -> None:
        self.comm, self.device = comm, torch.device("cuda", int(comm.device.split(":")[1]))
        comm.bumps_versions = False  # as with NCCL
        self.stream = torch.Stream(self.device, priority=-1)
        # `torch.accelerator.current_stream`, without its checks of the argument.
        self.current_stream = functools.partial(torch._C._accelerator_getStream, self.device.index)
        # The stream that has the last kernel of a message.
        self._last_message_on: torch.Stream | None = None
        # Held by the thread that uses the communicator.
        self._lock = threading.RLock()
        # Whether the program has been given the communicator's fault.
        self._reported = False
        # The messages that have been started and not waited for, and the receives among them.
        self.pending_messages = self._pending_receives = 0

    @functools.cached_property
    def message_stream(self) -> torch.Stream:
        """For messages that cannot begin on their caller's stream."""
        return torch.Stream(self.device, priority=-1)

    def use(self, body: Callable[..., Any], *arguments: object) -> Any:
        """Calls `body(comm, *arguments)`, which no other thread does meanwhile."""
        try:
            with self._lock:
                return body(self.comm, *arguments)
        except symwin.Error as error:
            raise self._report(error) from None

    def _report(self, error: symwin.Error) -> BaseException:
        self._reported |= not isinstance(error, symwin.InvalidArgument)
        return for_torch(error)

    def run(
        self,
        make_plan: Callable[..., Plan],
        arguments: tuple[Any, ...],
        results: Sequence[Tensor],
        opts: Any,
    ) -> Work:
        """A plan is made on the stream that runs it, so its temporary tensors need no care."""
        comm = self.comm
        try:
            with self._lock:
                if not opts.asyncOp:
                    for step in make_plan(comm, *arguments):
                        step(comm)
                    return FINISHED
                self.stream.wait_stream(self.current_stream())
                with self.stream:
                    for step in make_plan(comm, *arguments):
                        step(comm)
                return OnStream(self, self.stream, self.stream.record_event(), results, arguments)
        except symwin.Error as error:
            raise self._report(error) from None

    def sum(self, x: Tensor, opts: Any) -> Work:
        """What `run` does for a sum in place, with no plan."""
        try:
            with self._lock:
                if not opts.asyncOp:
                    self.comm.all_reduce(x)
                    return FINISHED
                stream = self.stream
                stream.wait_stream(self.current_stream())
                with stream:
                    self.comm.all_reduce(x)
                return OnStream(self, stream, stream.record_event(), (x,), x)
        except symwin.Error as error:
            raise self._report(error) from None

    def start_message(
        self, x: Tensor, peer: int, sends: bool, ready: torch.Event | None = None
    ) -> symwin.Transfer:
        """Starts it after `ready`, or else after the work on the current stream.

        Its first kernel waits for no peer, so the current stream can take it. That must not wait
        for another stream's messages, however, or in a graph for this one.
        """
        start = self.comm.isend if sends else self.comm.irecv
        if ready is None:
            stream, last = self.current_stream(), self._last_message_on
            if (last is not None and last != stream) or torch.cuda.is_current_stream_capturing():
                ready = stream.record_event()
        try:
            with self._lock:
                if ready is None:
                    transfer = start(x, peer)
                else:
                    stream = self.message_stream
                    with stream:
                        ready.wait(stream)
                        transfer = start(x, peer)
        except symwin.Error as error:
            raise self._report(error) from None
        self._last_message_on = stream
        self.pending_messages += 1
        self._pending_receives += not sends
        return transfer

    def await_message(
        self, transfer: symwin.Transfer, sends: bool
    ) -> tuple[torch.Stream, torch.Event] | None:
        """Makes the current stream wait. If it has to, gives it and an event after the wait."""
        try:
            with self._lock:
                transfer.wait()
        except symwin.Error as error:
            raise self._report(error) from None
        self.pending_messages -= 1
        self._pending_receives -= not sends
        if not transfer.was_pending:
            return None
        stream = self._last_message_on = self.current_stream()
        return stream, stream.record_event()

    def check(self) -> None:
        """Raises the fault that the next call would, with no call. `poll` may learn of it later."""

        def pretend(comm: symwin.Comm) -> None:
            with comm.estimate():
                comm.barrier()

        self.use(pretend)

    def has_reached(self, end: torch.Event | torch.Stream) -> bool:
        """A failed call holds its stream until the fault has been raised, so this raises it."""
        if end.query():
            return True
        self.check()
        return False

    def close(self) -> None:
        """Waits for the calls so far, and leaves. Raises a fault that is news to the program."""
        known = self._reported
        try:
            if self._pending_receives:
                # Nothing may ever come for them.
                for stream in self.stream, self.message_stream, self.current_stream():
                    poll(functools.partial(self.has_reached, stream), math.inf)
                self.check()
            else:
                self.use(symwin.Comm.synchronize)
        except symwin.Error:
            if not known:
                raise
        finally:
            self.use(leave)

    def abort(self) -> None:
        self._reported = True
        self.comm.abort()
