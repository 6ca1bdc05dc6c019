"""The owner of listeners and endpoints."""

import asyncio
import contextlib
import inspect
import ipaddress
import operator
import socket
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Self

from symwin import _msg
from symwin._errors import Closed, Error, InvalidArgument
from symwin.msg import _allocators
from symwin.msg._endpoint import EXACT, Endpoint, Envelope, Message, as_bytes, envelope_of
from symwin.msg._listener import Listener
from symwin.msg._loop import finish, logger, run_slow, spawn
from symwin.msg._region import Region


async def _resolve(host: str, port: int) -> list[str]:
    """The numeric addresses of `host`, IPv4 first."""
    if not isinstance(host, str):
        raise InvalidArgument(f"host must be a string, not {host!r}")
    if not hasattr(port, "__index__") or not 0 <= operator.index(port) <= 65535:
        raise InvalidArgument(f"port must be an integer from 0 to 65535, not {port!r}")
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host.removeprefix("[").removesuffix("]")))]
    try:
        found = await run_slow(lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise InvalidArgument(f"cannot resolve the host {host!r}: {error}") from None
    return list(dict.fromkeys(str(entry[4][0]) for entry in sorted(found)))


class Handler:
    """A callback that `Worker.on_am` has registered."""

    def __init__(self, task: asyncio.Task[None]) -> None:
        self._task = task
        self._closed = False

    @property
    def closed(self) -> bool:
        """Whether it has stopped."""
        return self._closed or self._task.done()

    def close(self) -> None:
        """Stops the calls, and cancels one that is under way. Later messages stay queued."""
        self._closed = True
        self._task.cancel()


class Worker:
    """Owns listeners and endpoints, and one thread that sleeps unless they need it. Any event loop
    on any thread may use it.

    Args:
        peer_timeout: The seconds for which a peer may stay silent, or take to answer a connection,
            before it counts as lost. Peers keep in touch whatever their programs are doing.
        max_message_bytes: The largest message that peers may send here.
        max_frames: The most frames in a message that peers may send here.
        max_unread_bytes: How much each peer may send ahead of the receives here before its sends
            wait. A message counts as its size, up to 256 KiB, plus 128 bytes.
        allocators: For "host", "cuda" or "rocm", a function from a size in bytes to a new buffer,
            for receives that allocate.
        ucx: UCX's own settings without the `UCX_` prefix. They win over its variables.
        allow_fork: Whether a fork of a process that has used messaging may make this worker. It
            then has only TCP and shared memory, for host buffers.
    """

    def __init__(
        self,
        *,
        peer_timeout: float | timedelta = 10.0,
        max_message_bytes: int = 16 << 30,
        max_frames: int = 1 << 20,
        max_unread_bytes: int = 16 << 20,
        allocators: Mapping[str, Callable[[int], Any]] | None = None,
        ucx: Mapping[str, object] | None = None,
        allow_fork: bool = False,
    ) -> None:
        settings = {name: str(value) for name, value in (ucx or {}).items()}
        limits = max_message_bytes, max_frames, max_unread_bytes
        self._native = _msg.Worker(peer_timeout, *limits, settings, allow_fork)
        self._allocators = _allocators.complete(allocators or {}, self._native.memory_types)
        self._handlers: dict[int, Handler] = {}

    @property
    def address(self) -> bytes:
        """What other workers pass to `connect_worker`."""
        return self._native.address()

    @property
    def memory_types(self) -> list[str]:
        """Which of "host", "cuda" and "rocm" its buffers may be in."""
        return self._native.memory_types

    async def listen(
        self, handler: Callable[[Endpoint], object], host: str = "127.0.0.1", port: int = 0
    ) -> Listener:
        """Calls `handler`, plain or async, with the endpoint of each client. Port 0 picks one.

        An exception in the handler is logged, and closes that endpoint alone. Connections are
        neither encrypted nor authenticated: leave loopback only for a network that you trust.
        """
        if not callable(handler):
            raise InvalidArgument(f"the handler must be callable, not {handler!r}")
        *others, last = await _resolve(host, port)
        for address in others:
            with contextlib.suppress(Error):
                return Listener(self._native.listen(address, port), handler, self._allocators)
        return Listener(self._native.listen(last, port), handler, self._allocators)

    async def connect(self, host: str, port: int) -> Endpoint:
        """Connects to a listener. A refusal raises `PeerLost`, and no answer `Timeout`."""
        *others, last = await _resolve(host, port)
        for address in others:
            with contextlib.suppress(Error):
                return Endpoint(await finish(self._native.connect(address, port)), self._allocators)
        return Endpoint(await finish(self._native.connect(last, port)), self._allocators)

    async def connect_worker(self, address: bytes) -> Endpoint:
        """Connects to the worker with this `address`, which needs no listener.

        Two workers have one such connection, whichever of them asks, or both. The other side finds
        it by this same call, or as the `Message.endpoint` of a `claim`. It stays open until it is
        closed, even with no reference to it.
        """
        call = self._native.connect_worker(as_bytes("address", address))
        return Endpoint(await finish(call), self._allocators)

    async def claim(self, tag: int = 0, *, mask: int = EXACT) -> Message:
        """Waits for a tagged message from any endpoint. A lost peer does not end the wait."""
        return Message(await finish(self._native.claim(tag, mask)), self._allocators)

    def probe(self, tag: int = 0, *, mask: int = EXACT) -> Envelope | None:
        """Describes the message that `claim` would take now, and leaves it there."""
        described = self._native.probe(tag, mask)
        return None if described is None else envelope_of(described)

    def on_am(self, id: int, callback: Callable[[Message], object]) -> Handler:
        """Has the running loop call `callback`, plain or async, with each active message that has
        this id, one at a time. A message that it neither reads nor keeps is discarded, and an
        exception is logged. An id can have only one handler."""
        if not isinstance(id, int) or not 0 <= id <= EXACT:
            raise InvalidArgument(f"id must be an integer in 0..2**64, not {id!r}")
        if not callable(callback):
            raise InvalidArgument(f"the callback must be callable, not {callback!r}")
        if id in self._handlers and not self._handlers[id].closed:
            raise InvalidArgument(f"the id {id} has a handler already")
        handler = self._handlers[id] = Handler(spawn(self._handle, id, callback))
        return handler

    async def _handle(self, id: int, callback: Callable[[Message], object]) -> None:
        async def handle(message: Message) -> None:
            try:
                if inspect.isawaitable(outcome := callback(message)):
                    await outcome
            except Exception:
                logger.exception("the handler of active messages with id %d failed", id)

        with contextlib.suppress(Closed):
            while True:
                await handle(Message(await finish(self._native.am_take(id)), self._allocators))

    def expose(self, buffer: object) -> Region:
        """Lets peers put into `buffer` and get from it, once they have its key."""
        return Region(self._native.expose(buffer))

    async def close(self) -> None:
        """Closes every listener and endpoint as their own `close` does, and stops the thread."""
        await finish(self._native.close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


_default: Worker | None = None
_default_lock = threading.Lock()


def default_worker() -> Worker:
    """The worker of `listen` and `connect`. It is made on first use, with the default settings."""
    global _default
    with _default_lock:
        _default = _default or Worker()
        return _default


async def listen(
    handler: Callable[[Endpoint], object], host: str = "127.0.0.1", port: int = 0
) -> Listener:
    """`Worker.listen` on the default worker."""
    return await default_worker().listen(handler, host, port)


async def connect(host: str, port: int) -> Endpoint:
    """`Worker.connect` on the default worker."""
    return await default_worker().connect(host, port)


def ucx_version() -> str:
    """Loads UCX if that has not been done, and returns its version."""
    return _msg.Worker.ucx_version()
