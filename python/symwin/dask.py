"""The `symwin://` scheme of Dask, which finds this module through its entry point.

Its connections are neither encrypted nor authenticated, so it refuses `require_encryption`, and a
listener with no host binds to loopback.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta
from distributed.comm import core, registry
from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.core import CommClosedError
from distributed.comm.utils import ensure_concrete_host, from_frames, to_frames
from distributed.protocol.utils import host_array
from distributed.utils import ensure_ip, get_ip, get_ipv6, nbytes

import symwin
from symwin import msg
from symwin._msg import Operation
from symwin.msg._loop import finish, spawn

__all__ = ["Backend"]

_worker: msg.Worker | None = None
_worker_lock = threading.Lock()


def _forget_worker() -> None:
    """With the `fork` start method, each of Dask's workers begins with its parent's."""
    global _worker, _worker_lock
    _worker, _worker_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_worker)


def _shared_worker() -> msg.Worker:
    """One for the process. `distributed.comm.symwin` holds keyword arguments of `Worker`."""
    global _worker
    with _worker_lock:
        if _worker is None:
            given = dask.config.get("distributed.comm.symwin", {})
            options = {
                "peer_timeout": dask.config.get("distributed.comm.timeouts.tcp"),
                "max_message_bytes": "1 TiB",
                "allow_fork": True,
                "allocators": {"host": host_array},
                **{name.replace("-", "_"): value for name, value in given.items()},
            }
            for name in options.keys() & {"max_message_bytes", "max_unread_bytes"}:
                options[name] = parse_bytes(options[name])
            options["peer_timeout"] = parse_timedelta(options["peer_timeout"])
            _worker = msg.Worker(**options)
        return _worker


def _address(host_and_port: tuple[str, int] | None) -> str:
    assert host_and_port is not None, "Dask's endpoints all come through listeners"
    return "symwin://" + unparse_host_port(*host_and_port)


def _refuse_encryption(location: str, connection_args: dict[str, Any]) -> None:
    if connection_args.get("require_encryption"):
        raise RuntimeError(
            "encryption is required by Dask's configuration, "
            f"and symwin://{location} has none; use tls://"
        )


def _frame_bytes(frame: Any) -> int:
    return nbytes(frame) if not hasattr(frame, "__cuda_array_interface__") else int(frame.nbytes)


async def _deliver(send: Operation[None]) -> None:
    # A failure has closed the endpoint, which the next read or write reports.
    with contextlib.suppress(symwin.Error):
        await finish(send)


class Comm(core.Comm):
    """A Dask message is one symwin message, with a frame for each of Dask's."""

    def __init__(self, endpoint: msg.Endpoint, peer: str, deserialize: bool) -> None:
        self._endpoint = endpoint
        self._closed = False
        # Dask's core reads these two names.
        self._local_addr, self._peer_addr = _address(endpoint.local_address), peer
        super().__init__(deserialize=deserialize)

    @property
    def local_address(self) -> str:
        return self._local_addr

    @property
    def peer_address(self) -> str:
        return self._peer_addr

    def _lost(self, error: symwin.Error) -> CommClosedError:
        self.abort()
        return CommClosedError(f"in {self!r}: {error}")

    async def read(self, deserializers: Any = None) -> Any:
        try:
            frames = await self._endpoint.recv_frames()
        except symwin.Error as error:
            raise self._lost(error) from error
        except BaseException:
            # As with tcp://. Otherwise the next reader would get the answer to this one's request.
            self.abort()
            raise
        try:
            return await from_frames(frames, self.deserialize, deserializers, self.allow_offload)
        except EOFError as error:
            self.abort()
            raise CommClosedError(f"in {self!r}: the message was cut short") from error

    async def write(self, msg: Any, serializers: Any = None, on_error: str = "message") -> int:
        if self._closed:
            raise CommClosedError(f"in {self!r}: the comm is closed")
        # Only a compressor needs large frames cut up, and the receiver must copy to rejoin them.
        compressed = self.handshake_options.get("compression")
        shard = (
            parse_bytes(dask.config.get("distributed.comm.shard")) if compressed else sys.maxsize
        )
        frames = await to_frames(
            msg,
            allow_offload=self.allow_offload,
            serializers=serializers or ("cuda", "dask", "pickle"),
            on_error=on_error,
            context={
                "sender": self.local_info,
                "recipient": self.remote_info,
                **self.handshake_options,
            },
            frame_split_size=shard,
        )
        try:
            send = self._endpoint._native.send_frames(frames, 0, fair=False)
        except (symwin.Closed, symwin.PeerLost) as error:
            raise CommClosedError(f"in {self!r}: {error}") from error
        # As with tcp://, a write does not wait for the peer to read.
        if send is not None:
            spawn(_deliver, send)
        return sum(map(_frame_bytes, frames))

    async def close(self) -> None:
        self._closed = True
        with contextlib.suppress(symwin.Closed):
            await self._endpoint.close()

    def abort(self) -> None:
        self._closed = True
        self._endpoint.shutdown()

    def closed(self) -> bool:
        if not self._closed and self._endpoint.closed:
            # It counts as open until the peer's last message has been read.
            try:
                self._endpoint.probe()
            except symwin.Error:
                return True
        return self._closed

    @property
    def extra_info(self) -> dict[str, Any]:
        return {"transports": self._endpoint.transports}


class Connector(core.Connector):
    async def connect(self, address: str, deserialize: bool = True, **connection_args: Any) -> Comm:
        _refuse_encryption(address, connection_args)
        worker, (host, port) = _shared_worker(), parse_host_port(address)
        try:
            endpoint = await worker.connect(host, port)
        except symwin.Error as error:
            raise CommClosedError(str(error)) from error
        return Comm(endpoint, "symwin://" + address, deserialize)


class Listener(core.BaseListener):
    prefix = "symwin://"

    def __init__(
        self,
        address: str,
        handle_comm: Callable[[Comm], Awaitable[None]],
        deserialize: bool,
        allow_offload: bool = True,
        default_host: str | None = None,
        default_port: int = 0,
        **connection_args: Any,
    ) -> None:
        super().__init__()
        _refuse_encryption(address, connection_args)
        host, port = parse_host_port(address, default_port)
        self.bound_address: tuple[str, int] = host or "127.0.0.1", port
        self._handle_comm = handle_comm
        self._deserialize = deserialize
        self._allow_offload = allow_offload
        self._default_host = default_host
        self._listener: msg.Listener | None = None

    async def start(self) -> None:
        try:
            self._listener = await _shared_worker().listen(self._serve, *self.bound_address)
        except symwin.Native as error:
            # Dask tries the next port of a range on this errno.
            code = errno.EADDRINUSE if "AddrInUse" in str(error) else errno.EADDRNOTAVAIL
            raise OSError(code, str(error)) from error
        self.bound_address = self._listener.host, self._listener.port

    def stop(self) -> None:
        if self._listener is not None:
            self._listener.close()

    async def _serve(self, endpoint: msg.Endpoint) -> None:
        comm = Comm(endpoint, _address(endpoint.peer_address), self._deserialize)
        comm.allow_offload = self._allow_offload
        if self._listener is not None and self._listener.closed:
            return comm.abort()
        try:
            await self.on_connection(comm)
        except CommClosedError:
            return
        await self._handle_comm(comm)

    def get_host_port(self) -> tuple[str, int]:
        return self.bound_address

    @property
    def listen_address(self) -> str:
        return _address(self.bound_address)

    @property
    def contact_address(self) -> str:
        host, port = self.bound_address
        return _address((ensure_concrete_host(host, default_host=self._default_host), port))


class Backend(registry.Backend):
    """What Dask's registry holds for `symwin://`."""

    def get_connector(self) -> Connector:
        return Connector()

    def get_listener(
        self,
        loc: str,
        handle_comm: Callable[[Comm], Awaitable[None]],
        deserialize: bool,
        **connection_args: Any,
    ) -> Listener:
        return Listener(loc, handle_comm, deserialize, **connection_args)

    def get_address_host(self, loc: str) -> str:
        return parse_host_port(loc)[0]

    def get_address_host_port(self, loc: str) -> tuple[str, int]:
        return parse_host_port(loc)

    def resolve_address(self, loc: str) -> str:
        host, port = parse_host_port(loc)
        return unparse_host_port(ensure_ip(host), port)

    def get_local_address_for(self, loc: str) -> str:
        host = ensure_ip(parse_host_port(loc)[0])
        return unparse_host_port(get_ipv6(host) if ":" in host else get_ip(host), None)
