"""Collectives on the CPU. Those with `async_op` run in order on a thread, or on whoever waits."""

import collections
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from threading import Event
from typing import Any

from torch import Tensor
from torch.futures import Future

import symwin
from symwin.torch._errors import blame, for_torch
from symwin.torch._plan import Plan, call
from symwin.torch._work import FINISHED, NO_LIMIT, Work, unwrapped


class _Queued(Work):
    """It makes an `Event` or a `Future` only on demand, as each costs as much as a small call."""

    is_over = False

    def __init__(
        self, runner: "HostRunner", plan: Plan, limit: timedelta, results: Sequence[Tensor]
    ) -> None:
        super().__init__(results)
        self._runner, self.plan, self.limit = runner, plan, limit
        # What its end must set. Under each key, the end and a waiter race for the first entry.
        self._watchers: dict[type, Any] = {}

    def await_end(self, seconds: float | None = None) -> bool:
        event = None if self.is_over else self._watchers.setdefault(Event, Event())
        return event is None or event.wait(seconds)

    def end(self) -> Future[Any] | None:
        """Wakes those that wait. Gives the future, if one has been asked for."""
        self.plan, self.is_over = (), True
        if (event := self._watchers.setdefault(Event, None)) is not None:
            event.set()
        future: Future[Any] | None = self._watchers.setdefault(Future, None)
        return future

    def settle(self, future: Future[Any]) -> None:
        if self.error is None:
            future.set_result(self.value())
        elif isinstance(self.error, Exception):
            future.set_exception(self.error)
        else:
            future.set_exception(symwin.Aborted("the collective was interrupted"))

    def _wait(self, timeout: timedelta) -> None:
        if not timeout:
            self._runner.help_with(self)
        if not (self.is_over or self.await_end(timeout.total_seconds() or None)):
            raise blame(symwin.Timeout, [], f"the collective has not finished after {timeout}")
        if self.error:
            raise self.error

    def is_completed(self) -> bool:
        return self.is_over

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future()
        if (shared := self._watchers.setdefault(Future, future)) is None:
            self.settle(future)
        return unwrapped(future if shared is None else shared)


class HostRunner:
    """A future's callbacks run before the next collective, and those that they make run at once.
    So ranks keep one order, whether a callback was added before its future completed or after.

    `rehearse` refuses a plan's bad arguments before it is queued.
    """

    def __init__(self, comm: symwin.Comm, rehearse: Callable[[Plan], None]) -> None:
        self.comm, self._rehearse = comm, rehearse
        comm.bumps_versions = False  # as with gloo
        self._queue: collections.deque[_Queued] = collections.deque()
        # Held by the thread that uses the communicator.
        self._lock = threading.RLock()
        self._calling_back: int | None = None
        self._doorbell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_closed = False
        # The last work that was queued. Only a weak reference, since it holds its tensors.
        self._last: Callable[[], _Queued | None] = lambda: None

    def run(
        self,
        make_plan: Callable[..., Plan],
        arguments: tuple[Any, ...],
        results: Sequence[Tensor],
        opts: Any,
    ) -> Work:
        plan, later = make_plan(self.comm, *arguments), opts.asyncOp
        nested = self._calling_back is not None and self._calling_back == threading.get_ident()
        if not later or nested or self._is_closed:
            with self._lock:
                while self._queue and not nested:
                    self._run_next()
                self._execute(plan, opts.timeout)
            return Work(results) if later else FINISHED
        self._rehearse(plan)
        work = _Queued(self, plan, opts.timeout, results)
        self._queue.append(work)
        self._last = weakref.ref(work)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="symwin-torch", daemon=True)
            self._thread.start()
        if self._doorbell.empty():
            self._doorbell.put(True)
        return work

    def last_queued(self) -> _Queued | None:
        """All that has been queued so far is over when this is."""
        return self._last()

    def sum(self, x: Tensor, opts: Any) -> Work:
        """What `run` does for a sum in place, with no plan unless it has to wait."""
        try:
            if opts.asyncOp:
                # The commonest async call has nothing to rehearse.
                step = (lambda c: c.all_reduce(x)) if x.is_contiguous() else call("all_reduce", x)
                return self.run(lambda _: [step], (), (x,), opts)
            with self._lock:
                if self._queue or opts.timeout > NO_LIMIT:
                    return self.run(lambda _: [call("all_reduce", x)], (), (), opts)
                self.comm.all_reduce(x)
        except symwin.Error as error:
            raise for_torch(error) from None
        return FINISHED

    def _execute(self, plan: Plan, limit: timedelta) -> None:
        """A call may have a `limit` of its own, which takes the place of the group's timeout."""
        comm = self.comm
        if limit > NO_LIMIT:
            usual, comm.timeout = comm.timeout, limit.total_seconds()
            try:
                return self._execute(plan, NO_LIMIT)
            finally:
                comm.timeout = usual
        for step in plan:
            step(comm)

    def help_with(self, work: _Queued) -> None:
        """Runs the queue as far as `work`, unless another thread is at it."""
        if not work.is_over and self._lock.acquire(blocking=False):
            try:
                while not work.is_over:
                    self._run_next()
            finally:
                self._lock.release()

    def _serve(self) -> None:
        while self._doorbell.get():
            with self._lock:
                while self._queue:
                    self._run_next()

    def _run_next(self) -> None:
        work = self._queue.popleft()
        try:
            self._execute(work.plan, work.limit)
        except BaseException as error:
            work.error = for_torch(error)
        if (future := work.end()) is not None:
            outer, self._calling_back = self._calling_back, threading.get_ident()
            try:
                work.settle(future)
            finally:
                self._calling_back = outer
        if work.error is not None and not isinstance(work.error, Exception):
            raise work.error

    def shrink(self, exclude: Sequence[int]) -> symwin.Comm:
        """Lets what is queued finish or fail first."""
        with self._lock:
            while self._queue:
                self._run_next()
            return self.comm.shrink(exclude)

    def close(self) -> None:
        """Lets what is queued finish, and leaves."""
        self._is_closed = True
        if self._thread is not None:
            self._doorbell.put(False)
            self._thread.join()
        with self._lock:
            leave(self.comm)


def leave(comm: symwin.Comm) -> None:
    """Drops the communicator without waiting for other ranks, as an exception in `with` does."""
    comm.__exit__(symwin.Closed, None, None)
