"""symwin/device.cuh in CuTe DSL. Each call hands its operands to a block of symwin/_inline.py.

Every member of a team makes a call with the same arguments, and it takes effect once. Offsets and
counts are elements. A call that gives False has found the communicator failed: the host gets the
error, and the kernel should end.
"""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, overload

import cutlass
from cutlass import Boolean, Int32, Int64, Numeric, Uint64, cute

import symwin
from symwin import _inline
from symwin._inline import HOST, RAIL, SIGNAL_BYTES, WORLD, Team
from symwin.cute import _ptx

__all__ = ["HOST", "RAIL", "WORLD"]

Integer: TypeAlias = int | cutlass.Integer

THREAD: Team = "Thread"
WARP: Team = "Warp"
BLOCK: Team = "Block"

_BYTES, _RANKS = 3, 5
_BITS = {8: cutlass.Uint8, 16: cutlass.Uint16, 32: cutlass.Uint32, 64: Uint64}
_DTYPES = {
    "int8": cutlass.Int8,
    "uint8": cutlass.Uint8,
    "int32": Int32,
    "uint32": cutlass.Uint32,
    "int64": Int64,
    "uint64": Uint64,
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": cutlass.Float32,
    "float64": cutlass.Float64,
    "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2,
}


def _bytes(elements: Integer, width: int) -> Int64:
    # A product that wrapped round could pass for an offset in range.
    most = Int64(1 << 59)
    return cutlass.min(cutlass.max(Int64(elements), -most), most) * width


def _call(team: Team, name: str, *operands: "_Handle | Integer | None") -> Int64:
    if team not in (THREAD, WARP, BLOCK):
        raise TypeError(f"the first argument of a call is THREAD, WARP or BLOCK, not {team!r}")
    words = []
    for operand in operands:
        if operand is None:
            words += _inline.NO_HANDLE
        else:
            words += operand.words if isinstance(operand, _Handle) else [operand]
    spans_hosts = any(isinstance(each, _Handle) and each._spans_hosts for each in operands)
    return _ptx.run(_inline.block(team, name, spans_hosts), *map(Int64, words), result=Int64)


class _Handle:
    """The words of a `symwin_handle`, which a kernel gets as seven parameters.

    With no words it is a stand-in, for `cute.compile` without a communicator. A kernel that is
    compiled for real handles of one host has no code for others.
    """

    _spans_hosts = True

    def __init__(self, words: Iterable[Integer] = _inline.NO_HANDLE, owner: object = None) -> None:
        self.words, self._owner = [Int64(word) for word in words], owner

    def _of(self, source: "_Handle") -> Self:
        self._spans_hosts = source._spans_hosts
        return self

    def _with(self, words: Iterable[Any]) -> Self:
        other = copy.copy(self)
        other.words = [Int64(word) for word in words]
        return other

    def _range(self, offset: Int64, nbytes: Integer, tail: Int64) -> list[Integer]:
        base, stride, start, _, watch, ranks, _ = self.words
        return [base, stride, start + offset, nbytes, watch, ranks, tail]

    def _narrow(self, first: Integer, count: Integer, width: int) -> list[Integer]:
        tail = _call(THREAD, "narrow", self, first, count, width)
        return self._range(Int64(first) * width, Int64(count) * width, tail)

    def _field(self, index: int) -> Int32:
        return Int32(self.words[_RANKS] >> 16 * index & 0xFFFF)

    def __c_pointers__(self) -> list[Any]:
        return [pointer for word in self.words for pointer in word.__c_pointers__()]

    def __get_mlir_types__(self) -> list[Any]:
        return [Int64.mlir_type] * len(self.words)

    def __extract_mlir_values__(self) -> list[Any]:
        return [word.ir_value() for word in self.words]

    def __new_from_mlir_values__(self, values: list[Any]) -> Self:
        return self._with(values)


class Word(_Handle):
    """A counter in the memory of every rank: a `Signal`, or a word of a window."""

    def add(self, team: Team, peer: Integer, amount: Integer = 1, context: Integer = 0) -> None:
        """Adds to the count of `peer`, who then also sees what the team wrote and put before."""
        _call(team, "add", self, peer, amount, context)

    def read(self) -> Uint64:
        """One thread's look at this rank's count, which acquires."""
        return Uint64(_call(THREAD, "read", self))

    def wait_until(self, team: Team, value: Integer) -> Boolean:
        """Waits until this rank's count has reached `value`, modulo 2^64."""
        return _call(team, "wait_until", self, value) != 0

    def reset(self, team: Team) -> None:
        """Sets this rank's count, and a signal's cursor, to zero. No add may be under way."""
        _call(team, "reset", self)


class Signal(Word):
    """A row of signals. Its own methods concern the first."""

    def __getitem__(self, index: Integer) -> "Signal":
        return Signal(self._narrow(index, 1, SIGNAL_BYTES))._of(self)

    def wait(self, team: Team, n: Integer = 1) -> Boolean:
        """Waits for `n` more arrivals than earlier waits have consumed."""
        return _call(team, "wait", self, n) != 0


class Window(_Handle):
    """A window of `dtype`, or a range of one."""

    def __init__(
        self,
        dtype: type[Numeric],
        words: Iterable[Integer] = _inline.NO_HANDLE,
        owner: object = None,
    ) -> None:
        super().__init__(words, owner)
        self.dtype, self._width = dtype, dtype.width // 8

    def count(self) -> Int64:
        """The number of elements of each rank's part."""
        return self.words[_BYTES] // self._width

    def slice(self, offset: Integer, count: Integer) -> Self:
        """The same range of every rank's part."""
        return self._with(self._narrow(offset, count, self._width))

    def local(self, *, align: int | None = None) -> cute.Pointer:
        """This rank's part. A whole window from `comm.window` has an `align` of 256 or more."""
        return self.peer(self._field(0), align=align)

    def peer(self, rank: Integer, *, align: int | None = None) -> cute.Pointer:
        """The part of `rank`, which is null unless that rank is mapped."""
        address = _call(THREAD, "pointer", self, rank)
        space = cutlass.AddressSpace.gmem
        return cute.make_ptr(self.dtype, address, space, assumed_align=align or self._width)

    def tensor(
        self,
        layout: cute.Layout | None = None,
        *,
        peer: Integer | None = None,
        align: int | None = None,
    ) -> cute.Tensor:
        """This rank's part, or that of a mapped `peer`, as a tensor. By default it is flat."""
        pointer = self.local(align=align) if peer is None else self.peer(peer, align=align)
        return cute.make_tensor(
            pointer, cute.make_layout(self.count()) if layout is None else layout
        )

    def at(self, peer: Integer, context: Integer = 0) -> "Remote":
        """The part of `peer`, to put to and get from."""
        return Remote(self, peer, context)

    def word(self, offset: Integer) -> Word:
        """The aligned 8 bytes from element `offset` on, as a signal with no cursor."""
        place = _bytes(offset, self._width)
        return Word(self._range(place, 8, _call(THREAD, "word", self, place)))._of(self)


@dataclass(frozen=True)
class Remote:
    """From `Window.at`. After a put the peer's `signal` goes up, and this rank's `counter`."""

    window: Window
    peer: Integer
    context: Integer

    def put(
        self,
        team: Team,
        offset: Integer,
        source: Window,
        *,
        signal: Word | None = None,
        amount: Integer = 1,
        counter: Signal | None = None,
    ) -> None:
        """Copies this rank's part of `source`, as the team has written it, to `offset`."""
        name = _inline.put(signal is not None)
        self._move(team, name, offset, signal, amount, counter, self._alike(source))

    def put_value(
        self,
        team: Team,
        offset: Integer,
        value: Numeric | float,
        *,
        signal: Word | None = None,
        amount: Integer = 1,
        counter: Signal | None = None,
    ) -> None:
        """Puts one element: the value that the team's first member has."""
        dtype = self.window.dtype
        bits = dtype(value).bitcast(_BITS[dtype.width])
        name = _inline.put(signal is not None, dtype.width)
        self._move(team, name, offset, signal, amount, counter, bits)

    def get(self, team: Team, offset: Integer, target: Window) -> Boolean:
        """Fills this rank's part of `target` from `offset`, and waits for that."""
        return self._move(team, "get", offset, self._alike(target)) != 0

    def _alike(self, other: Window) -> Window:
        if other.dtype is not self.window.dtype:
            raise TypeError(f"the windows are of {self.window.dtype} and of {other.dtype}")
        return other

    def _move(
        self, team: Team, name: str, offset: Integer, *rest: _Handle | Integer | None
    ) -> Int64:
        place = _bytes(offset, self.window.dtype.width // 8)
        return _call(team, name, self.window, self.peer, self.context, place, *rest)


@dataclass(frozen=True)
class Barrier:
    """What any team wrote or put before its `arrive` is visible to all after their `wait`."""

    comm: "Comm"
    index: Integer
    ranks: int

    def arrive(self, team: Team) -> None:
        """The first half."""
        _call(team, "barrier_arrive", self.comm, self.index, self.ranks)

    def wait(self, team: Team) -> Boolean:
        """The second half."""
        return _call(team, "barrier_wait", self.comm, self.index, self.ranks) != 0

    def sync(self, team: Team) -> Boolean:
        """Both halves."""
        self.arrive(team)
        return self.wait(team)


class Comm(_Handle):
    """A communicator with the barriers, counters and contexts that the host asked for."""

    def rank(self) -> Int32:
        """This rank's number."""
        return self._field(0)

    def size(self) -> Int32:
        """The number of ranks."""
        return self._field(1)

    def is_mapped(self, peer: Integer) -> Boolean:
        """Whether loads and stores reach `peer`."""
        return cutlass.Uint32(Int32(peer) - self._field(2)) < cutlass.Uint32(self._field(3))

    def ranks(self, which: int) -> tuple[Int32, Int32, Int32]:
        """The first rank, the stride and the size of WORLD, HOST or RAIL."""
        packed = _call(THREAD, "ranks", self, _inline.check_ranks(which))
        return Int32(packed & 0xFFFF), Int32(packed >> 16 & 0xFFFF), Int32(packed >> 32)

    def context(self, index: Integer) -> Int32:
        """An independent stream of puts. Order holds only within one."""
        return Int32(_call(THREAD, "context", self, index))

    def counter(self, index: Integer) -> Signal:
        """A signal of this rank that counts its puts whose source may be written again."""
        return Signal(self.words)._of(self)[index]

    def flush(self, team: Team, context: Integer = 0) -> Boolean:
        """Waits until the sources of the team's puts may be written again."""
        return _call(team, "flush", self, context) != 0

    def barrier_at(self, index: Integer, ranks: int = WORLD) -> Barrier:
        """Barrier number `index`. Teams of a rank that meet at once need different ones."""
        return Barrier(self, index, _inline.check_ranks(ranks))

    def barrier(self, team: Team, index: Integer = 0) -> Boolean:
        """Meets a team of every rank."""
        return self.barrier_at(index).sync(team)


@overload
def handle(owner: symwin.Window) -> Window: ...
@overload
def handle(owner: symwin.Signals | symwin.Signal) -> Signal: ...
@overload
def handle(owner: symwin.DeviceComm) -> Comm: ...
def handle(owner: Any) -> _Handle:
    """The argument that stands for `owner` in a `@cute.jit` function. It keeps `owner` alive."""
    words = _inline.words(owner)
    if owner.device == "cpu":
        raise symwin.InvalidArgument(f"{owner!r} is on the CPU, and CuTe DSL runs on a GPU")
    kind = Comm if isinstance(owner, symwin.DeviceComm) else Signal
    is_window = isinstance(owner, symwin.Window)
    made = Window(_DTYPES[owner.dtype], words, owner) if is_window else kind(words, owner)
    made._spans_hosts = _inline.spans_hosts(words)
    return made
