"""Awaiting native operations on any asyncio loop, or on none."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import select
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar, TypeVarTuple, overload

from symwin import _msg
from symwin._errors import InvalidArgument
from symwin._msg import Operation

_T = TypeVar("_T")
_Ts = TypeVarTuple("_Ts")

logger = logging.getLogger("symwin")


class _Waiters:
    """The operations that sleep on one loop. The loop's reader keeps this alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = weakref.ref(loop)
        self.notifier = _msg.Notifier()
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.tasks: set[asyncio.Task[None]] = set()
        loop.add_reader(self.notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.notifier.drain():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


_by_loop: weakref.WeakValueDictionary[int, _Waiters] = weakref.WeakValueDictionary()
_tokens = itertools.count()


def _waiters(loop: asyncio.AbstractEventLoop) -> _Waiters:
    waiters = _by_loop.get(id(loop))
    # A loop's id may be reused while the waiters of the last one wait to be collected.
    if waiters is None or waiters.loop() is not loop:
        waiters = _by_loop[id(loop)] = _Waiters(loop)
    return waiters


class _Blocking(threading.local):
    """Whether this thread is inside `wait`."""

    is_active = False


_blocking = _Blocking()


def wait(call: Coroutine[Any, Any, _T]) -> _T:
    """Blocks until a call of an endpoint, a region or a worker ends, with no event loop."""
    was_active, _blocking.is_active = _blocking.is_active, True
    try:
        call.send(None)
    except StopIteration as end:
        result: _T = end.value
        return result
    finally:
        _blocking.is_active = was_active
    call.close()
    raise InvalidArgument("the coroutine awaits something other than symwin, and needs asyncio")


def _sleep(operation: Operation[Any]) -> None:
    notifier, poller = _msg.Notifier(), select.poll()
    if operation.notify(notifier, 0):
        poller.register(notifier.fileno(), select.POLLIN)
        poller.poll()


async def run_slow(function: Callable[[], _T]) -> _T:
    """Calls a function that blocks, without holding up the event loop if there is one."""
    return function() if _blocking.is_active else await asyncio.to_thread(function)


async def _pause(operation: Operation[Any]) -> None:
    """Lets other tasks run, until the operation is worth another look."""
    if _blocking.is_active:
        return _sleep(operation)
    loop = asyncio.get_running_loop()
    waiters, token = _waiters(loop), next(_tokens)
    if not operation.notify(waiters.notifier, token):
        return await asyncio.sleep(0)
    future = waiters.futures[token] = loop.create_future()
    try:
        await future
    finally:
        del waiters.futures[token]


@overload
async def finish(call: Operation[_T]) -> _T: ...
@overload
async def finish(call: _T | Operation[_T]) -> _T: ...
async def finish(call: _T | Operation[_T]) -> _T:
    """A native call's result. If cancelled, it ends only when UCX has let go of its buffers."""
    while isinstance(call, Operation):
        try:
            await _pause(call)
        except asyncio.CancelledError:
            while not call.cancel():
                with contextlib.suppress(asyncio.CancelledError):
                    await _pause(call)
            raise
        except BaseException:
            call.cancel()
            raise
        call = call.poll()
    return call


def spawn(work: Callable[[*_Ts], Awaitable[None]], *arguments: *_Ts) -> asyncio.Task[None]:
    """Runs `work` for as long as the running loop does. It must deal with its own exceptions."""

    async def run() -> None:
        await asyncio.sleep(0)
        await work(*arguments)

    # The program did not make this task, so a loop that ends before or during it is no mistake.
    # Python warns of a coroutine that has never begun, and asyncio of a task that has not ended.
    loop, begun = asyncio.get_running_loop(), run()
    begun.send(None)
    tasks, task = _waiters(loop).tasks, loop.create_task(begun)
    task._log_destroy_pending = False  # type: ignore[attr-defined]
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task
