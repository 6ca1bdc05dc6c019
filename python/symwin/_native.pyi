from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, Self, TypeAlias, TypedDict, TypeVar, Unpack, final, overload

from symwin._errors import Error

__version__: str

# An array offers DLPack, the CUDA array interface or the buffer protocol.
_Array = TypeVar("_Array")
_Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg"]

class _Options(TypedDict, total=False):
    device: object
    timeout: float | None
    max_sms: int | None
    name: str | None
    reproducible: bool
    order_streams: bool

class _MemoryStats(TypedDict):
    scratch: int
    suspended: int
    persistent: int
    windows: int

def unique_id() -> bytes: ...
def init(**options: Unpack[_Options]) -> Comm: ...
def info(json: bool) -> str: ...
def main(program: Sequence[str], arguments: Sequence[str]) -> int: ...

@final
class Comm:
    def __new__(
        cls, unique_id: bytes, rank: int, size: int, **options: Unpack[_Options]
    ) -> Self: ...
    @staticmethod
    def begin(unique_id: bytes, rank: int, size: int, **options: Unpack[_Options]) -> Creation: ...
    @staticmethod
    def local(size: int, **options: Unpack[_Options]) -> list[Comm]: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def calls(self) -> int: ...
    @property
    def lost(self) -> list[int]: ...
    @property
    def last_completed(self) -> int | None: ...
    timeout: float
    def barrier(self, *, stream: object = None) -> None: ...
    @overload
    def all_reduce_rms_norm(
        self,
        x: _Array,
        residual: object,
        weight: object,
        *,
        eps: float = 1e-6,
        out: None = None,
        scale: float = 1.0,
        stream: object = None,
    ) -> _Array: ...
    @overload
    def all_reduce_rms_norm(
        self,
        x: object,
        residual: object,
        weight: object,
        *,
        eps: float = 1e-6,
        out: _Array,
        scale: float = 1.0,
        stream: object = None,
    ) -> _Array: ...
    @overload
    def all_reduce(
        self,
        x: _Array,
        *,
        op: _Op = "sum",
        out: None = None,
        scale: object = None,
        stream: object = None,
    ) -> _Array: ...
    @overload
    def all_reduce(
        self,
        x: object,
        *,
        op: _Op = "sum",
        out: _Array,
        scale: object = None,
        stream: object = None,
    ) -> _Array: ...
    @overload
    def reduce(
        self,
        x: _Array,
        root: int,
        *,
        op: _Op = "sum",
        out: None = None,
        scale: object = None,
        stream: object = None,
    ) -> _Array: ...
    @overload
    def reduce(
        self,
        x: object,
        root: int,
        *,
        op: _Op = "sum",
        out: _Array,
        scale: object = None,
        stream: object = None,
    ) -> _Array: ...
    def reduce_scatter(
        self,
        x: object,
        out: _Array,
        *,
        op: _Op = "sum",
        scale: object = None,
        stream: object = None,
    ) -> _Array: ...
    def broadcast(self, x: _Array, root: int, *, stream: object = None) -> _Array: ...
    def all_gather(self, x: object, out: _Array, *, stream: object = None) -> _Array: ...
    def gather(self, x: object, out: _Array, root: int, *, stream: object = None) -> _Array: ...
    def scatter(self, x: object, out: _Array, root: int, *, stream: object = None) -> _Array: ...
    def all_to_all(
        self,
        x: object,
        out: _Array,
        *,
        send_counts: Iterable[int] | None = None,
        recv_counts: Iterable[int] | None = None,
        stream: object = None,
    ) -> _Array: ...
    def send(self, x: object, peer: int, *, stream: object = None) -> None: ...
    def recv(self, x: _Array, peer: int, *, stream: object = None) -> _Array: ...
    def isend(self, x: object, peer: int, *, stream: object = None) -> Transfer: ...
    def irecv(self, x: object, peer: int, *, stream: object = None) -> Transfer: ...
    def batch(self) -> Batch: ...
    def estimate(self) -> Batch: ...
    def window(self, shape: int | Sequence[int], dtype: object) -> Window: ...
    def synchronize(self, *, stream: object = None) -> None: ...
    def poll(self) -> Error | None: ...
    def abort(self) -> None: ...
    def split(self, color: int | None, key: int = 0) -> Comm | None: ...
    def shrink(self, exclude: Iterable[int] | None = None) -> Comm: ...
    def grow(self, unique_id: bytes, size: int) -> Comm: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def memory_stats(self) -> _MemoryStats: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...

@final
class Batch:
    @property
    def seconds(self) -> float | None: ...
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        /,
    ) -> None: ...

@final
class Transfer:
    def test(self) -> bool: ...
    def wait(self, *, stream: object = None) -> Any: ...  # noqa: ANN401 - the caller's array

@final
class Creation:
    def done(self) -> bool: ...
    def wait(self) -> Comm: ...

@final
class Kernel:
    def __new__(cls, code: str | bytes, name: str, *, device: object = None) -> Self: ...
    def launch(
        self,
        *arguments: object,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        cluster: int | Sequence[int] | None = None,
        shared_bytes: int = 0,
        stream: object = None,
    ) -> None: ...

@overload
def softmax(x: _Array, *, out: None = None, stream: object = None) -> _Array: ...
@overload
def softmax(x: object, *, out: _Array, stream: object = None) -> _Array: ...
@overload
def rms_norm(
    x: _Array, weight: object, *, eps: float = 1e-6, out: None = None, stream: object = None
) -> _Array: ...
@overload
def rms_norm(
    x: object, weight: object, *, eps: float = 1e-6, out: _Array, stream: object = None
) -> _Array: ...

@final
class Window:
    @property
    def local(self) -> WindowPart: ...
    def peer(self, peer: int) -> WindowPart: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...

@final
class WindowPart:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...  # noqa: ANN401 - a capsule
    def __dlpack_device__(self) -> tuple[int, int]: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...
