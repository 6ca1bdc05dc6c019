"""One side of a connection, and the messages that come through it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from symwin import _msg
from symwin._errors import Error, InvalidArgument
from symwin._msg import Operation
from symwin.msg._allocators import Allocators
from symwin.msg._loop import finish, logger, spawn
from symwin.msg._region import RemoteRegion

EXACT = 2**64 - 1


def as_bytes(name: str, value: object) -> bytes:
    try:
        return bytes(memoryview(value))  # type: ignore[arg-type]
    except TypeError:
        raise InvalidArgument(f"{name} must be bytes, not {type(value).__name__}") from None


@dataclass(frozen=True, slots=True)
class Frame:
    """One frame of a message."""

    nbytes: int
    memory: str
    """Where the sender had it: "host", "cuda" or "rocm". It may be read into any memory."""


@dataclass(frozen=True, slots=True)
class Envelope:
    """What is known of a message before it is read."""

    tag: int
    """The tag of a tagged message, or the id of an active one."""
    header: bytes
    frames: tuple[Frame, ...]

    @property
    def nbytes(self) -> int:
        """The size of all frames together."""
        return sum(frame.nbytes for frame in self.frames)


def envelope_of(described: tuple[int, bytes, list[tuple[int, str]]]) -> Envelope:
    tag, header, frames = described
    return Envelope(tag, header, tuple(Frame(*frame) for frame in frames))


class Message:
    """A message that no other receive can take. It can be read once.

    If it is dropped unread, or its read is cancelled, it goes back to its place in the queue.
    """

    def __init__(self, native: _msg.Message, allocators: Allocators) -> None:
        self._native = native
        self._allocators = allocators

    @property
    def envelope(self) -> Envelope:
        """Its tag, header and frames."""
        return envelope_of(self._native.envelope())

    @property
    def endpoint(self) -> Endpoint:
        """The endpoint that it came through."""
        return Endpoint(self._native.endpoint(), self._allocators)

    async def read(self) -> Any:
        """Reads it into a new buffer, as `Endpoint.recv` does."""
        return await finish(self._native.read(self._allocators))

    async def read_into(self, buffer: object) -> int:
        """Reads all frames, end to end, into the start of `buffer`, and returns their size."""
        return await finish(self._native.read_into(buffer))

    async def read_frames(self, buffers: Sequence[Any] | None = None) -> list[Any]:
        """Reads each frame into its own buffer: one of `buffers`, or else a new one."""
        if buffers is None:
            return await finish(self._native.read_frames(self._allocators))
        await finish(self._native.read_frames_into(buffers))
        return list(buffers)

    def discard(self) -> None:
        """Throws it away, unless it has been read."""
        self._native.discard()


def _call_back(callbacks: list[Callable[[Error], object]], reason: Error) -> None:
    while callbacks:
        try:
            callbacks.pop(0)(reason)
        except Exception:
            logger.exception("a close callback failed")


async def _call_back_after(ended: Error | Operation[Error], callbacks: list[Any]) -> None:
    _call_back(callbacks, await finish(ended))


class Endpoint:
    """One side of a connection, with three channels that do not mix: tagged messages, active
    messages and a byte stream.

    A buffer is anything that offers the buffer protocol, DLPack or the CUDA array interface. Leave
    it alone until its call has ended; after that, even after a cancellation, it is never touched.
    A cancelled receive loses no message, and a cancelled send is still delivered whole. While
    the peer leaves too many of those unread, new sends raise `InvalidArgument`.

    What has arrived stays readable after the peer closes or is lost; then calls raise `Closed` or
    `PeerLost`. Dropping the last reference closes the endpoint.
    """

    def __init__(self, native: _msg.Endpoint, allocators: Allocators) -> None:
        self._native = native
        self._allocators = allocators
        self._on_close: list[Callable[[Error], object]] = []

    async def send(self, buffer: object, tag: int = 0) -> None:
        """Sends a message. Above 256 KiB, or from a GPU, this may wait for the peer's receive."""
        if (call := self._native.send(buffer, tag)) is not None:
            await finish(call)

    async def send_frames(self, frames: Iterable[object], tag: int = 0) -> None:
        """Sends one message of any number of frames, which may mix host and device memory."""
        await finish(self._native.send_frames(frames, tag, fair=True))

    async def recv(self, tag: int = 0, *, mask: int = EXACT) -> Any:
        """Receives the oldest message whose tag equals `tag` in the bits of `mask`.

        It comes in a new buffer from the worker's allocator for the sender's memory: by default a
        `bytearray` for host memory. Several frames are put end to end on the host.
        """
        call = self._native.recv(tag, mask, self._allocators)
        return await finish(call) if type(call) is Operation else call

    async def recv_into(self, buffer: object, tag: int = 0, *, mask: int = EXACT) -> int:
        """Receives a message into the start of `buffer`, and returns its size.

        A longer message is discarded with `Truncated`, and the endpoint stays usable.
        """
        call = self._native.recv_into(buffer, tag, mask)
        return call if type(call) is int else await finish(call)

    async def recv_frames(self, tag: int = 0, *, mask: int = EXACT) -> list[Any]:
        """Receives a message, with each frame in a new buffer."""
        return await finish(self._native.recv_frames(tag, mask, self._allocators))

    async def claim(self, tag: int = 0, *, mask: int = EXACT) -> Message:
        """Waits for a tagged message, and leaves the choice of buffers for later."""
        return Message(await finish(self._native.claim(tag, mask)), self._allocators)

    def probe(self, tag: int = 0, *, mask: int = EXACT) -> Envelope | None:
        """Describes the message that a receive would take now, and leaves it there."""
        described = self._native.probe(tag, mask)
        return None if described is None else envelope_of(described)

    async def am_send(self, buffer: object, *, id: int = 0, header: bytes = b"") -> None:
        """Sends an active message to whoever handles `id`, with a header of up to 64 KiB."""
        await finish(self._native.am_send(buffer, id, as_bytes("header", header)))

    async def am_recv(self, *, id: int = 0) -> Any:
        """Receives an active message into a new buffer, as `recv` does."""
        return await finish(self._native.am_recv(id, self._allocators))

    async def am_claim(self, *, id: int = 0) -> Message:
        """Waits for an active message, whose header can be seen before it is read."""
        return Message(await finish(self._native.am_claim(id)), self._allocators)

    async def write(self, buffer: object) -> None:
        """Appends `buffer` to the stream."""
        await finish(self._native.write(buffer))

    async def read_into(self, buffer: object, *, exact: bool = True) -> int:
        """Fills `buffer` from the stream, and returns the number of bytes.

        With `exact=False` it takes what is there once there is anything. The stream's end raises
        `Closed`; bytes that were too few for an exact read stay for such a one.
        """
        return await finish(self._native.read_into(buffer, exact))

    async def attach(self, key: bytes) -> RemoteRegion:
        """Gets access to the peer's region with this `Region.key`."""
        return RemoteRegion(await finish(self._native.attach(as_bytes("key", key))))

    async def flush(self) -> None:
        """Waits until every put made so far through this endpoint is in the peer's memory."""
        await finish(self._native.flush())

    def shutdown(self) -> None:
        """Starts to close, as `close` does, and returns at once."""
        self._native.shutdown()

    async def close(self) -> None:
        """Closes, and waits until all that was sent has reached the peer's process or the peer is
        lost. Waiting receives here raise `Closed`, and unread messages are dropped."""
        await finish(self._native.close())
        if self._on_close and (reason := self._native.ending()):
            _call_back(self._on_close, reason)

    def on_close(self, callback: Callable[[Error], object]) -> None:
        """Has the running loop call `callback` once, with a `Closed` or a `PeerLost`, when either
        side closes or the peer is lost."""
        if not callable(callback):
            raise InvalidArgument(f"the callback must be callable, not {callback!r}")
        if not self._on_close:
            spawn(_call_back_after, self._native.ended(), self._on_close)
        self._on_close.append(callback)

    @property
    def closed(self) -> bool:
        """Whether either side has closed or the peer is lost. Messages may still be unread."""
        return self._native.ending() is not None

    @property
    def local_address(self) -> tuple[str, int] | None:
        """Our host and port, if the connection was made through a listener."""
        return self._native.local_address()

    @property
    def peer_address(self) -> tuple[str, int] | None:
        """The peer's host and port, if the connection was made through a listener."""
        return self._native.peer_address()

    @property
    def transports(self) -> list[str]:
        """The transports that UCX has chosen, each with its device, as in "sysv/memory"."""
        return self._native.transports()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Endpoint) and self._native == other._native

    def __hash__(self) -> int:
        return hash(self._native)

    def __repr__(self) -> str:
        return f"<Endpoint to {self.peer_address or 'a worker'}{', closed' * self.closed}>"
