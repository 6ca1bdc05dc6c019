"""Collectives on the CPU. Those with `async_op` run in order on a thread, or on whoever waits."""

import collections
import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.futures import Future

import symwin
from symwin.torch._errors import blame, for_torch
from symwin.torch._work import NO_LIMIT, Work, unwrapped

FINISHED = Work(())


class _Queued(Work):
    def __init__(
        self, runner: "HostRunner", call: Callable[[], None], results: Sequence[Tensor]
    ) -> None:
        super().__init__(results)
        self._runner, self.call, self.over = runner, call, threading.Event()
        self.future: Future[Any] = Future()

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        if not timeout:
            self._runner.help_with(self)
        if not self.over.wait(timeout.total_seconds() or None):
            raise blame(symwin.Timeout, [], f"the collective has not finished after {timeout}")
        if self.error:
            raise self.error
        return True

    def is_completed(self) -> bool:
        return self.over.is_set()

    def get_future(self) -> Future[Any]:
        return unwrapped(self.future)


class HostRunner:
    """A future's callbacks run before the next collective, and those that they make run at once.
    So ranks keep one order, whether a callback was added before its future completed or after.
    """

    def __init__(self, comm: symwin.Comm) -> None:
        self.comm = comm
        self._queue: collections.deque[_Queued] = collections.deque()
        # Held by the thread that uses the communicator.
        self._turn = threading.RLock()
        self._calling_back: int | None = None
        self._bell: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def run(
        self,
        body: Callable[..., None],
        arguments: tuple[Any, ...],
        results: Sequence[Tensor],
        later: bool,
    ) -> Work:
        nested = self._calling_back is not None and self._calling_back == threading.get_ident()
        if nested or not later:
            with self._turn:
                while self._queue and not nested:
                    self._run_next()
                body(self.comm, *arguments)
            return Work(results) if later else FINISHED
        work = _Queued(self, lambda: body(self.comm, *arguments), results)
        self._queue.append(work)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="symwin-torch", daemon=True)
            self._thread.start()
        self._bell.put(True)
        return work

    def help_with(self, work: _Queued) -> None:
        """Runs the queue as far as `work`, unless another thread is at it."""
        if not work.over.is_set() and self._turn.acquire(blocking=False):
            try:
                while not work.over.is_set():
                    self._run_next()
            finally:
                self._turn.release()

    def _serve(self) -> None:
        while self._bell.get():
            with self._turn:
                while self._queue:
                    self._run_next()

    def _run_next(self) -> None:
        work = self._queue.popleft()
        try:
            work.call()
        except BaseException as error:
            work.error = for_torch(error)
        del work.call
        work.over.set()
        outer, self._calling_back = self._calling_back, threading.get_ident()
        try:
            if work.error is None:
                work.future.set_result(work.result())
            elif isinstance(work.error, Exception):
                work.future.set_exception(work.error)
            else:
                work.future.set_exception(symwin.Aborted("the collective was interrupted"))
                raise work.error
        finally:
            self._calling_back = outer

    def close(self) -> None:
        """Lets what is queued finish, and leaves."""
        if self._thread is not None:
            self._bell.put(False)
            self._thread.join()
        with self._turn:
            leave(self.comm)


def leave(comm: symwin.Comm) -> None:
    """Drops the communicator without waiting for other ranks, as an exception in `with` does."""
    comm.__exit__(symwin.Closed, None, None)
