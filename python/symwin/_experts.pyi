from collections.abc import Callable, Iterable
from typing import Any, Literal, Required, TypedDict, Unpack, final

class _Settings(TypedDict, total=False):
    num_experts: Required[int]
    hidden: Required[int]
    top_k: Required[int]
    max_tokens: Required[int]
    dtype: object
    layout: Literal["expert_major", "grouped", "rank_major", "flat"]
    alignment: int
    capacity: int | None
    fp8: bool
    round_scales: bool
    results: bool
    in_flight: int
    masking: bool
    allocator: Callable[[tuple[int, ...], str], object] | None

@final
class Experts:
    @staticmethod
    def memory_bytes(ranks: int, **options: Unpack[_Settings]) -> int: ...
    @property
    def settings(self) -> _Settings: ...
    @property
    def local_experts(self) -> range: ...
    def route(self, ids: object, *, stream: object = None) -> Routing: ...
    def dispatch(
        self,
        x: object,
        ids: object,
        weights: object = None,
        *,
        scales: object = None,
        out: object = None,
        send_only: bool = False,
        stream: object = None,
    ) -> ExpertBatch: ...
    def combine(
        self,
        batch: ExpertBatch,
        y: object,
        *,
        out: object = None,
        send_only: bool = False,
        stream: object = None,
    ) -> Any: ...
    def complete(self, batch: ExpertBatch, *, stream: object = None) -> None: ...
    def release(self, batch: ExpertBatch) -> None: ...
    def dispatch_backward(
        self,
        routing: Routing,
        grad_tokens: object,
        grad_weights: object = None,
        *,
        out: object = None,
        weights_out: object = None,
        stream: object = None,
    ) -> tuple[Any, Any]: ...
    def masked(self) -> list[int]: ...
    def mask(self, ranks: Iterable[int]) -> None: ...
    def unmask(self) -> None: ...

@final
class ExpertBatch:
    @property
    def tokens(self) -> Any: ...
    @property
    def results(self) -> BatchArray | None: ...
    @property
    def counts(self) -> BatchArray: ...
    @property
    def expert_counts(self) -> BatchArray: ...
    @property
    def offsets(self) -> BatchArray | None: ...
    @property
    def ids(self) -> BatchArray | None: ...
    @property
    def weights(self) -> BatchArray: ...
    @property
    def scales(self) -> BatchArray | None: ...

@final
class BatchArray:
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
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...

@final
class Routing:
    @property
    def batch_shape(self) -> tuple[int, ...]: ...
    def update(self, ids: object, *, stream: object = None) -> None: ...
