"""What the backend's work objects have in common."""

import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

# How torch says "no limit of its own".
NO_LIMIT = timedelta(0)


class Work(dist.Work):
    """Work that has finished. Subclasses are for work that may not have."""

    error: BaseException | None = None
    # Called once, when a wait has succeeded.
    after_wait: Callable[[], None] | None = None
    # The results as its future has them, if that is not one list.
    lists: Sequence[Sequence[Tensor]] | None = None

    def __init__(self, results: Sequence[Tensor]) -> None:
        super().__init__()
        self.results = results

    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        self._wait(timeout)
        if self.after_wait is not None:
            callback, self.after_wait = self.after_wait, None
            callback()
        return True

    def _wait(self, timeout: timedelta) -> None:
        pass

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(self.value())
        return future

    def value(self) -> list[Any]:
        return self.result() if self.lists is None else [list(parts) for parts in self.lists]

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> BaseException | None:
        return self.error

    def result(self) -> list[Tensor]:
        return list(self.results)

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()


class _Finished(Work):
    def wait(self, timeout: timedelta = NO_LIMIT) -> bool:
        return True


# What a call without `async_op` gives.
FINISHED = _Finished(())


class Coalesced(Work):
    """The calls of a coalescing block."""

    def __init__(self, works: Sequence[Work]) -> None:
        super().__init__([x for work in works for x in work.results])
        self._works = works

    def _wait(self, timeout: timedelta) -> None:
        for work in self._works:
            work.wait(timeout)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Future[Any]:
        self.wait()
        return super().get_future()


def unwrapped(future: Future[Any]) -> Future[Any]:
    """`set_exception` only tells Python. In the future that this gives, C++ sees the error too."""
    return future.then(Future.value)


def poll(is_over: Callable[[], bool], seconds: float) -> bool:
    """Asks until the answer is yes or the time is up, with pauses that grow to a millisecond."""
    start = time.monotonic()
    while not is_over():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        os.sched_yield() if waited < 1e-3 else time.sleep(min(waited / 16, 1e-3))
    return True
