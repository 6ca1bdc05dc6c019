from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias, TypedDict, final

from symwin._native import _ExportedArray

_Layout: TypeAlias = Literal["expert_major", "grouped", "rank_major", "flat"]
_ScaleFormat: TypeAlias = Literal["rows", "columns", "ue8m0"]
_Allocator: TypeAlias = Callable[[tuple[int, ...], str], object]

class _Settings(TypedDict):
    num_experts: int
    hidden: int
    top_k: int
    max_tokens: int
    dtype: str
    layout: _Layout
    alignment: int
    capacity: int | None
    fp8: bool
    round_scales: bool
    scale_format: _ScaleFormat
    results: bool
    in_flight: int
    masking: bool

@final
class Experts:
    @staticmethod
    def memory_bytes(
        ranks: int,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: object = "bfloat16",
        layout: _Layout = "expert_major",
        capacity: int | None = None,
        alignment: int = 1,
        fp8: bool = False,
        round_scales: bool = False,
        scale_format: _ScaleFormat = "rows",
        results: bool = False,
        in_flight: int = 1,
        masking: bool = False,
        allocator: _Allocator | None = None,
    ) -> int:
        """The bytes that `Comm.experts` takes on each of `ranks` ranks, with the same options."""
    @property
    def settings(self) -> _Settings: ...
    @property
    def local_experts(self) -> range: ...
    def route(self, ids: object, *, counts: object = None, stream: object = None) -> Routing: ...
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
        weights: object = None,
        ids: object = None,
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
class BatchArray(_ExportedArray): ...

@final
class Routing:
    @property
    def batch_shape(self) -> tuple[int, ...]: ...
    @property
    def totals(self) -> list[int] | None: ...
    def update(self, ids: object, *, stream: object = None) -> None: ...
