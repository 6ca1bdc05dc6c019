from collections.abc import Iterable, Sequence
from datetime import timedelta
from types import TracebackType
from typing import (
    Any,
    Literal,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    final,
    overload,
    type_check_only,
)

from symwin._errors import Error, GlobalRank
from symwin._experts import Experts, _Allocator, _Layout, _ScaleFormat

__version__: str

# An array offers DLPack, the CUDA array interface or the buffer protocol.
_Array = TypeVar("_Array")
_OpName: TypeAlias = Literal["sum", "prod", "min", "max", "avg", "band", "bor", "bxor"]
_Op: TypeAlias = _OpName | _NamedOp | _ReduceOp

@type_check_only
class _NamedOp(Protocol):
    """A member of an enumeration, such as torch's `ReduceOp.SUM`."""

    @property
    def name(self) -> str: ...

@type_check_only
class _ReduceOp(Protocol):
    @property
    def op(self) -> _NamedOp: ...

class _Options(TypedDict, total=False):
    device: object
    timeout: float | timedelta | None
    host_timeout: float | timedelta | None
    fault_timeout: float | timedelta | None
    max_sms: int | None
    name: str | None
    reproducible: bool
    order_streams: bool
    order_messages: bool

class _MemoryStats(TypedDict):
    scratch: int
    suspended: int
    persistent: int
    windows: int
    signals: int

class _Stats(TypedDict):
    calls: int
    seconds: float
    late_seconds: list[float | None]

class _NetworkStats(TypedDict):
    sent_bytes: int
    connections: int

def unique_id(*, interface: str | None = None) -> bytes: ...
def unique_id_for(*, several_hosts: bool, toward: str | None = None) -> bytes: ...
def host_id() -> str: ...
def finished_arrays() -> list[object] | None: ...
def init(
    *,
    device: object = None,
    timeout: float | timedelta | None = None,
    host_timeout: float | timedelta | None = None,
    fault_timeout: float | timedelta | None = None,
    name: str | None = None,
    max_sms: int | None = None,
    reproducible: bool | None = None,
    order_streams: bool = True,
    order_messages: bool = True,
) -> Comm:
    """Joins the job that `symwin run`, torchrun, mpirun or srun started. Collective.

    With no launcher the job has one rank.

    An option that is `None` comes from its variable, such as SYMWIN_DEVICE, or has its default.

    Args:
        device: "cpu", "cuda", "cuda:N", "hip" or "hip:N". The default is the GPU of the local
            rank, or the CPU if there is none.
        timeout: How long any one wait may last, in seconds or as a `timedelta`. The default is 600.
        host_timeout: The seconds for which a rank on another host may be silent, by default 10.
        fault_timeout: The seconds that the program has to learn that a GPU call has failed,
            by default 5. After that its process is ended.
        name: What its errors and warnings begin with.
        max_sms: The most SMs that a call occupies. The least of the ranks' values holds.
        reproducible: `False` lets GPUs use NCCL's own algorithms, whose bits may differ.
        order_streams: With `False`, you must keep calls on different streams from running at once.
        order_messages: With `False`, a GPU's messages do not wait for collectives on other streams.
    """

def inline_ptx(team: str, call: str, spans_hosts: bool) -> str: ...
def interpret_add(watch: int, address: int, amount: int) -> int: ...
def interpret_wait(watch: int, address: int, target: int) -> bool: ...
def interpret_barrier(watch: int, address: int, index: int, peers: list[int]) -> bool: ...
def interpret_access(
    watch: int,
    call: tuple[int, bool],
    places: tuple[tuple[int, int], tuple[int, int]],
    own: tuple[int, int],
    amount: int,
) -> bool: ...
def interpret_settle(watch: int) -> bool: ...
def interpret_fault(watch: int, fault: int, first: int, second: int) -> None: ...
def tree_product(x: object, weight: object, out: object, pieces: int, threads: int) -> None: ...
def info(json: bool) -> str: ...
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
        timeout: float | timedelta | None = None,
        host_timeout: float | timedelta | None = None,
        fault_timeout: float | timedelta | None = None,
        name: str | None = None,
        max_sms: int | None = None,
        reproducible: bool | None = None,
        order_streams: bool = True,
        order_messages: bool = True,
    ) -> Self:
        """Joins the job of `unique_id`. Collective. The options are those of `init`."""
    @staticmethod
    def begin(
        unique_id: bytes,
        rank: int,
        size: int,
        *,
        device: object = None,
        timeout: float | timedelta | None = None,
        host_timeout: float | timedelta | None = None,
        fault_timeout: float | timedelta | None = None,
        name: str | None = None,
        max_sms: int | None = None,
        reproducible: bool | None = None,
        order_streams: bool = True,
        order_messages: bool = True,
    ) -> Creation:
        """Like `Comm(...)`, but returns at once, with a handle. Collective."""
    @staticmethod
    def local(
        size: int,
        *,
        device: object = None,
        timeout: float | timedelta | None = None,
        host_timeout: float | timedelta | None = None,
        fault_timeout: float | timedelta | None = None,
        name: str | None = None,
        max_sms: int | None = None,
        reproducible: bool | None = None,
        order_streams: bool = True,
        order_messages: bool = True,
    ) -> list[Comm]:
        """Makes all `size` ranks of a job in this process. The options are those of `init`."""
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
    @property
    def timeout(self) -> float: ...
    @timeout.setter
    def timeout(self, value: float | timedelta) -> None: ...
    bumps_versions: bool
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
        out_scale: float = 1.0,
        token_scales: object = None,
        residual_out: object = None,
        unit_offset: bool = False,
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
        out_scale: float = 1.0,
        token_scales: object = None,
        residual_out: object = None,
        unit_offset: bool = False,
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
    def register(self, x: object) -> Window: ...
    def signals(self, count: int) -> Signals: ...
    def device_comm(
        self, *, barriers: int = 1, counters: int = 0, contexts: int = 1
    ) -> DeviceComm: ...
    @property
    def mapped_ranks(self) -> list[int]: ...
    @property
    def has_native_atomics(self) -> bool: ...
    @property
    def interconnect(self) -> str: ...
    def experts(
        self,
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
    ) -> Experts:
        """Makes what dispatch and combine need for a mixture of experts. Collective.

        Args:
            num_experts: The experts of all ranks together.
            hidden: The elements of a token.
            top_k: The experts that each token goes to, from 1 to 32.
            max_tokens: The most tokens of one rank in one dispatch.
            dtype: That of the tokens: bfloat16, float16, float32 or float64.
            layout: "expert_major" or "rank_major" for decoding, and "grouped" or "flat" otherwise.
            capacity: The rows of a grouped or flat batch. Without it, each has its exact size.
            alignment: Each zone of a grouped batch starts at a multiple of this many rows.
            fp8: Whether tokens arrive as float8_e4m3fn, with a scale for each 128 values.
            round_scales: Whether those scales are powers of two.
            scale_format: "rows", or in expert_major also "columns" or "ue8m0".
            results: Whether an fp8 batch by expert also has an array for the experts' results.
            in_flight: The batches, 1 or 2, whose memory is taken at creation.
            masking: Whether a late rank is skipped, instead of failing the communicator.
            allocator: `allocator(shape, dtype_name)` makes each output that a call was not given.
        """
    def synchronize(self, *, stream: object = None) -> None: ...
    def poll(self) -> Error | None: ...
    def abort(self) -> None: ...
    @property
    def name(self) -> str | None: ...
    @name.setter
    def name(self, name: str | None) -> None: ...
    @property
    def members(self) -> list[GlobalRank]: ...
    def waiting_for(
        self, what: str, ranks: Iterable[int], *, timeout: float | timedelta | None = None
    ) -> Waiting: ...
    def split(self, color: int | None, key: int = 0) -> Comm | None: ...
    def shrink(self, exclude: Iterable[int] | None = None) -> Comm: ...
    def grow(self, unique_id: bytes, size: int) -> Comm: ...
    def suspend(self) -> None: ...
    def resume(self) -> None: ...
    def stats(self) -> _Stats: ...
    def network_stats(self) -> _NetworkStats: ...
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
    @property
    def was_pending(self) -> bool: ...
    def test(self) -> bool: ...
    def wait(self, *, stream: object = None) -> Any: ...  # noqa: ANN401 - the caller's array

@final
class Creation:
    def done(self) -> bool: ...
    def wait(self) -> Comm: ...

@final
class Waiting:
    def check(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...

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

@type_check_only
class _KernelArgument:
    @property
    def handle(self) -> bytes: ...
    @property
    def device(self) -> str: ...

@final
class Window(_KernelArgument):
    @property
    def local(self) -> WindowPart: ...
    def peer(self, peer: int) -> WindowPart: ...
    def put(
        self,
        peer: int,
        x: object,
        *,
        offset: int = 0,
        signal: Signal | None = None,
        amount: int = 1,
        stream: object = None,
    ) -> None: ...
    def get(self, peer: int, out: _Array, *, offset: int = 0, stream: object = None) -> _Array: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...

@final
class Signals(_KernelArgument):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Signal: ...

@final
class Signal(_KernelArgument):
    def add(self, peer: int, amount: int = 1, *, stream: object = None) -> None: ...
    def wait(self, n: int = 1, *, stream: object = None) -> None: ...
    def wait_until(self, value: int, *, stream: object = None) -> None: ...
    def read(self, *, stream: object = None) -> int: ...
    def reset(self, *, stream: object = None) -> None: ...

@final
class DeviceComm(_KernelArgument): ...

@type_check_only
class _ExportedArray:
    """Memory of symwin's that any library's `from_dlpack` wraps without a copy."""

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

@final
class WindowPart(_ExportedArray): ...
