"""Accepting connections."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Self

from symwin import _msg
from symwin._errors import Closed, PeerLost
from symwin.msg._allocators import Allocators
from symwin.msg._endpoint import Endpoint
from symwin.msg._loop import finish, logger, spawn


async def _serve(handler: Callable[[Endpoint], object], endpoint: Endpoint) -> None:
    try:
        if inspect.isawaitable(outcome := handler(endpoint)):
            await outcome
    except Exception as error:
        # A handler that reads until its client leaves ends this way.
        if not (isinstance(error, Closed | PeerLost) and endpoint.closed):
            logger.exception("the handler of %s failed", endpoint)
        endpoint.shutdown()


class Listener:
    """Gives each client to a handler, in a task of its own, until it or its loop is closed."""

    host: str
    """The address that it is bound to."""
    port: int
    """The port that it is bound to, never 0."""

    def __init__(
        self, native: _msg.Listener, handler: Callable[[Endpoint], object], allocators: Allocators
    ) -> None:
        self._native = native
        self.host, self.port = native.address()
        self._closed = False
        spawn(self._accept, handler, allocators).add_done_callback(lambda _: self.close())

    async def _accept(self, handler: Callable[[Endpoint], object], allocators: Allocators) -> None:
        with contextlib.suppress(Closed):
            while True:
                spawn(_serve, handler, Endpoint(await finish(self._native.accept()), allocators))

    @property
    def closed(self) -> bool:
        """Whether it has stopped listening."""
        return self._closed

    def close(self) -> None:
        """Frees the port. Endpoints that have been accepted stay open."""
        self._closed = True
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Listener on {(self.host, self.port)}{', closed' * self.closed}>"
