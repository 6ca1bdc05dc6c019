"""Send and receive. They progress apart from each other, from collectives and from the caller.

CPU tensors go through a `Mailbox`. So do CUDA tensors with a tag, by way of the host, since a GPU's
messages only keep their order. Other CUDA tensors go from GPU to GPU, as soon as the peer is known
and there is a communicator with it.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.futures import Future

import symwin
from symwin.torch._errors import for_torch
from symwin.torch._gpu import GpuRunner, OnStream
from symwin.torch._host import leave
from symwin.torch._mailbox import Mailbox, SendCounts
from symwin.torch._plan import Plan, bits, call
from symwin.torch._work import NO_LIMIT, Work, poll

if TYPE_CHECKING:
    from symwin.torch._connections import Connections

# How often the thread looks at messages that nobody is waiting for, in seconds.
_BACKGROUND_PAUSE = 5e-4
# How often a wait looks at its time limit.
_CHECK_PERIOD = 0.02
# A shorter wait is not declared, and so does not count towards its peer's lateness.
_BRIEF_WAIT = 2e-4


class Message(Work):
    """It is `finished` once the host has nothing left to do for it."""

    def __init__(
        self, messenger: Messenger, x: Tensor, peer: int | None, tag: int, sends: bool
    ) -> None:
        super().__init__([x])
        self.messenger, self.peer, self.tag, self.sends = messenger, peer, tag, sends
        self.tensor, self.finished = bits(x), False

    def finish(self) -> None:
        self.finished = True
        self.messenger.unfinished.discard(self)

    def _wait(self, timeout: timedelta) -> None:
        self.messenger.wait(self, timeout)

    def is_completed(self) -> bool:
        return self.messenger.advance(self)

    def get_future(self) -> Future[Any]:
        self.wait()
        return super().get_future()

    def source_rank(self) -> int:
        if self.peer is None:
            raise symwin.InvalidArgument("the source is not known until the message has come")
        return self.peer

    _source_rank = source_rank


class _Staged(Message):
    def __init__(
        self, messenger: Messenger, x: Tensor, peer: int | None, tag: int, sends: bool
    ) -> None:
        super().__init__(messenger, x, peer, tag, sends)
        self._target, own = None if sends else self.tensor, self.tensor.detach()
        self.tensor = own.cpu() if sends else torch.empty_like(own, device="cpu")

    def _wait(self, timeout: timedelta) -> None:
        super()._wait(timeout)
        target, self._target = self._target, None
        if target is not None:
            with torch.inference_mode():
                target.copy_(self.tensor)

    def is_completed(self) -> bool:
        return super().is_completed() and (self.error is not None or self.wait())


class _GpuFabric(Message):
    """It is finished when it has been handed to a communicator."""

    counted = False
    # Where its caller's stream was, if it could not start at once.
    ready: torch.Event | None = None
    _is_awaited = False
    # The stream that has had to wait for it, and the event after that wait.
    _end: tuple[torch.Stream, torch.Event] | None = None

    def start(self, runner: GpuRunner, peer: int) -> None:
        self._transfer = runner.start_message(self.tensor, peer, self.sends, self.ready)
        self._runner, self.finished = runner, True

    def _wait(self, timeout: timedelta) -> None:
        if not self.finished or self.error:
            self.messenger.wait(self, timeout)
        is_first = not self._is_awaited
        if is_first:
            if self.messenger.is_busy_beside(self._runner):
                self.messenger.await_peer(self, self.is_completed, timeout)
            self._end = self._runner.await_message(self._transfer, self.sends)
            self._is_awaited = True
        if timeout or not is_first:
            self._ended().wait(timeout)

    def _ended(self) -> OnStream:
        # An event that was never recorded counts as reached.
        end = self._end or (self._runner.stream, torch.Event(self._runner.device))
        return OnStream(self._runner, *end, self.results)

    def is_completed(self) -> bool:
        if self._is_awaited:
            return self._ended().is_completed()
        if not super().is_completed() or self.error is not None:
            return self.finished
        return bool(self._runner.use(lambda _: self._transfer.test()))

    def get_future(self) -> Future[Any]:
        if not self._is_awaited:
            self._wait(NO_LIMIT)
        return self._ended().get_future()


class Messenger:
    """A group's messages. `comm` is a CPU communicator for them alone."""

    def __init__(self, comm: symwin.Comm, gpus: Connections) -> None:
        self.comm, self._gpus = comm, gpus
        comm.bumps_versions = False  # as with gloo
        self._mailbox, self._gpu_counts = Mailbox(comm), SendCounts(comm)
        # Tells a rank that has left in good order from one that has died. Between hosts the
        # communicator does so itself.
        self._departures = SendCounts(comm)
        self.unfinished: set[Message] = set()
        self._unstarted: list[_GpuFabric] = []
        self._fault: BaseException | None = None
        self._lock = threading.Lock()
        self._needed = threading.Event()
        self._thread: threading.Thread | None = None

    def post(self, x: Tensor, peer: int | None, tag: int, sends: bool) -> Message:
        link = self._gpus.ready.get(peer)
        if link and x.is_cuda and not tag and x.layout is torch.strided:
            # The usual case, whose host time counts: a known peer, and no message held before it.
            with self._lock:
                if not (self._fault or self._unstarted):
                    direct = _GpuFabric(self, x, peer, tag, sends)
                    try:
                        self._count(direct)
                        direct.start(*link)
                    except BaseException as error:
                        raise self._fail(for_torch(error)) from None
                    return direct
        if peer is not None and not 0 <= peer < self.comm.size:
            raise symwin.InvalidArgument(
                f"the peer is {peer}, and there are {self.comm.size} ranks"
            )
        if x.layout != torch.strided or not (x.is_cpu or x.is_cuda):
            raise symwin.InvalidArgument(f"a {x.layout} tensor on {x.device} cannot be a message")
        kind = Message if x.is_cpu else _Staged if tag else _GpuFabric
        message = kind(self, x, peer, tag, sends)
        with self._lock:
            if self._fault:
                raise self._fault
            with self._failing():
                self.unfinished.add(message)
                if isinstance(message, _GpuFabric):
                    self._unstarted.append(message)
                elif sends and peer is not None:
                    self._mailbox.send(message, peer)
                else:
                    self._mailbox.receive(message)
                self._step()
                if isinstance(message, _GpuFabric) and not message.finished:
                    message.ready = torch.accelerator.current_stream(x.device).record_event()
            if self.unfinished:
                self._wake()
        return message

    def advance(self, message: Message | None = None) -> bool:
        """Makes what progress it can, and tells whether `message`, or else all, have finished."""
        if message is None or not message.finished:
            with self._lock, contextlib.suppress(Exception), self._failing():
                if not self._fault:
                    self._step()
        return message.finished if message else not self.unfinished

    def wait(self, message: Message, timeout: timedelta) -> None:
        if not message.finished:
            self.await_peer(message, lambda: self.advance(message), timeout)
        if message.error:
            raise message.error

    def await_peer(self, message: Message, is_over: Callable[[], bool], timeout: timedelta) -> None:
        """Polls, as a wait that the other ranks can see. At the timeout all messages fail."""
        if poll(is_over, _BRIEF_WAIT):
            return
        what = f"{'send' if message.sends else 'recv'} with tag {message.tag}"
        peers, seconds = [] if message.peer is None else [message.peer], timeout.total_seconds()
        try:
            with self.comm.waiting_for(what, peers, timeout=seconds or None) as waiting:
                while not poll(is_over, _CHECK_PERIOD):
                    waiting.check()
        except symwin.Error as error:
            with self._lock:
                self._fail(for_torch(error))
                raise self._fault or error from None

    def rehearse(self, plan: Plan) -> None:
        """Refuses a plan's bad arguments, with no call. Nothing ever waits in this communicator."""
        try:
            for step in plan:
                if isinstance(step, call):
                    with self._lock, self.comm.estimate():
                        step(self.comm)
        except symwin.InvalidArgument:
            raise
        except symwin.Error:
            pass  # The messages have failed, which is no concern of a collective.

    def is_busy_beside(self, runner: GpuRunner) -> bool:
        """Whether a wait on `runner` must be the host's. A kernel that waits moves only its own
        communicator's messages, and could keep those of another from the GPU.
        """
        others = self._gpus.has_pairs and any(
            other is not runner and other.pending_messages for other in self._gpus.all()
        )
        return (others or bool(self._unstarted)) and not torch.cuda.is_current_stream_capturing()

    def _step(self) -> None:
        self._mailbox.step()
        if self._unstarted:
            self._start_on_gpus()
        if any(message.peer is None for message in self.unfinished):
            self._check_senders()

    def _start_on_gpus(self) -> None:
        """Order holds for each peer and direction, and for receives after one from any source."""
        held, unmatched = set(), False
        for message in list(self._unstarted):
            if not message.counted and not (unmatched and not message.sends):
                self._count(message)
            if message.peer is None or not message.counted:
                unmatched = True
                continue
            line = message.peer, message.sends
            link = self._gpus.to(message.peer, message.tensor.device)
            if link is None or line in held:
                held.add(line)
            else:
                self._unstarted.remove(message)
                message.start(*link)
                self.unfinished.discard(message)

    def _count(self, message: _GpuFabric) -> None:
        if message.peer is None:
            message.peer = next(iter(self._gpu_counts.waiting()), None)
        if message.peer is not None:
            (self._gpu_counts.add if message.sends else self._gpu_counts.take)(message.peer)
            message.counted = True

    def _check_senders(self) -> None:
        """A receive from any source needs no one rank, so only this notices that one has died."""
        fault = self.comm.poll()
        if fault is None or self._gpu_counts.waiting() or self._mailbox.has_unread():
            return
        gone = set(getattr(fault, "ranks", [self.comm.rank]))
        if (
            not gone
            or not gone <= set(self._departures.waiting())
            or len(gone) == self.comm.size - 1
        ):
            raise fault

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            raise self._fail(for_torch(error)) from None

    def _fail(self, error: BaseException) -> BaseException:
        """A message that is lost would shift all after it, so none goes any more."""
        if not self._fault:
            self.comm.abort()
            self._end_all(error)
        return error

    def _end_all(self, error: BaseException) -> None:
        self._fault = error
        for message in list(self.unfinished):
            message.error = error
            message.finish()
        self._needed.set()

    def _wake(self) -> None:
        self._needed.set()
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="symwin-messages", daemon=True)
            self._thread.start()

    def _serve(self) -> None:
        while self._needed.wait() and not self._fault:
            time.sleep(_BACKGROUND_PAUSE)
            self.advance()
            with self._lock:
                if not self.unfinished and not self._fault:
                    self._needed.clear()

    def close(self, *, aborted: bool) -> None:
        """Lets the sends finish, unless the group was aborted, and leaves."""
        if aborted:
            with self._lock:
                self._fail(for_torch(symwin.Aborted("the process group was aborted")))

        def all_sent() -> bool:
            return self.advance() or not any(message.sends for message in list(self.unfinished))

        poll(all_sent, self.comm.timeout)
        with self._lock:
            if not self._fault:
                self._end_all(for_torch(symwin.Closed("the process group is destroyed")))
                for rank in self.comm.mapped_ranks:
                    self._departures.add(rank)
            leave(self.comm)
        if self._thread is not None:
            self._thread.join()
