from collections.abc import Sequence
from types import TracebackType
from typing import Any, Literal, Self, TypeAlias, TypeVar, final, overload

__all__ = ["Comm", "Window", "WindowPart", "__version__", "init", "main", "unique_id"]

__version__: str

# An array offers DLPack, the CUDA array interface or the buffer protocol.
_Array = TypeVar("_Array")
_Op: TypeAlias = Literal["sum", "prod", "min", "max", "avg"]

def unique_id() -> bytes: ...
def init(
    *, device: object = None, timeout: float | None = None, max_sms: int | None = None
) -> Comm: ...
def main(program: Sequence[str], arguments: Sequence[str]) -> int: ...

@final
class Comm:
    def __new__(
        cls,
        unique_id: bytes,
        rank: int,
        size: int,
        *,
        device: object = None,
        timeout: float | None = None,
        max_sms: int | None = None,
    ) -> Self: ...
    @staticmethod
    def local(
        size: int,
        *,
        device: object = None,
        timeout: float | None = None,
        max_sms: int | None = None,
    ) -> list[Comm]: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def device(self) -> str: ...
    timeout: float
    @overload
    def all_reduce(
        self, x: _Array, *, op: _Op = "sum", out: None = None, stream: object = None
    ) -> _Array: ...
    @overload
    def all_reduce(
        self, x: object, *, op: _Op = "sum", out: _Array, stream: object = None
    ) -> _Array: ...
    def barrier(self, *, stream: object = None) -> None: ...
    def window(self, shape: int | Sequence[int], dtype: object) -> Window: ...
    def synchronize(self, *, stream: object = None) -> None: ...
    def abort(self) -> None: ...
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
