"""The calls of a Triton kernel. Each hands its operands to one block of symwin/_inline.py."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

import symwin
from symwin import _inline
from symwin.triton import _interpreter
from symwin.triton._handles import Handle, Window

WORLD = tl.constexpr(_inline.WORLD)
HOST = tl.constexpr(_inline.HOST)
RAIL = tl.constexpr(_inline.RAIL)
_SIGNAL_BYTES = tl.constexpr(_inline.SIGNAL_BYTES)
# Triton's cache cannot see into a builtin, so the release stands for the blocks' text.
_RELEASE = tl.constexpr(symwin.__version__)
# Which operands of a call are handles, where not just the first.
_HANDLES = {"put": (0, 4, 6, 7), "put_value": (0, 4, 6), "get": (0, 4)}


def _value(operand: Any) -> Any:  # noqa: ANN401
    return operand.value if isinstance(operand, tl.constexpr) else operand


def _flatten(name: str, operands: Any) -> Iterator[Any]:  # noqa: ANN401
    """A call's words. Triton checks no annotation, and a wrong operand would shift the rest."""
    if name in ("ranks", "barrier_arrive", "barrier_wait"):
        _inline.check_ranks(_value(operands[-1]))
    for place, operand in enumerate(map(_value, operands)):
        is_tuple = isinstance(operand, tuple | tl.tuple)
        if place not in _HANDLES.get(name, (0,)):
            if is_tuple or operand is None:
                raise TypeError(f"{name} takes a number where it was given a handle or None")
            yield operand
        elif operand is None and place > 0:
            yield from _inline.NO_HANDLE
        elif is_tuple and len(operand) == len(Handle._fields):
            yield from map(_value, tuple(operand)[:-1])
        else:
            raise TypeError(
                f"{name} takes a signal, a counter or a communicator where it was given something "
                "else; `word` makes a signal of a window's element"
            )


@tl.core.builtin
def _compile(_release: str, name: Any, *operands: Any, _semantic: Any = None) -> tl.tensor:  # noqa: ANN401
    if _semantic.builder.options.num_ctas != 1:
        raise TypeError("symwin's calls need num_ctas=1: each block of a program would make them")
    name = name.value
    words = [_semantic.cast(_semantic.to_tensor(x), tl.int64) for x in _flatten(name, operands)]
    if name in ("put", "put_value"):
        signals, data = isinstance(operands[4], tl.tuple), operands[7]
        bits = data.dtype.primitive_bitwidth if name == "put_value" else None
        name = _inline.put(signals, bits)
    if any(word.shape for word in words):
        raise TypeError("symwin's calls take scalars, and one was given a block of values")
    spans_hosts = _semantic.to_tensor(operands[0][-1]).dtype != tl.int32
    block, constraints = _inline.block("Block", name, spans_hosts), _inline.constraints(len(words))
    return tl.inline_asm_elementwise(
        block, constraints, words, tl.int64, is_pure=False, pack=1, _semantic=_semantic
    )


def _interpret(_release: str, name: str, *operands: Any) -> tl.tensor:  # noqa: ANN401
    flat = _flatten(name, operands)
    words = [x.handle.data.item() if isinstance(x, tl.tensor) else x for x in flat]
    return tl.full((), _interpreter.call(name, words), tl.int64)


_call = _interpret if triton.knobs.runtime.interpret else _compile


@triton.jit
def _field(handle: Handle, index: tl.constexpr) -> tl.tensor:
    return (tl.cast(handle.ranks, tl.int64) >> (16 * index) & 0xFFFF).to(tl.int32)


@triton.jit
def _bytes(window: Window, elements: tl.tensor) -> tl.tensor:
    # A product that wrapped round could pass for an offset in range.
    held = tl.minimum(tl.maximum(tl.cast(elements, tl.int64), -(1 << 59)), 1 << 59)
    return held * (window.local.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def _narrow(h: Handle, first: tl.tensor, count: tl.tensor, width: tl.tensor) -> Handle:
    offset = tl.cast(h.offset, tl.int64) + tl.cast(first, tl.int64) * width
    tail = _call(_RELEASE, "narrow", h, first, count, width)
    nbytes = tl.cast(count, tl.int64) * width
    return Handle(h.base, h.stride, offset, nbytes, h.watch, h.ranks, tail, h.reach)


@triton.jit
def rank(comm: Handle) -> tl.tensor:
    """This rank's number."""
    return _field(comm, 0)


@triton.jit
def size(comm: Handle) -> tl.tensor:
    """The number of ranks."""
    return _field(comm, 1)


@triton.jit
def is_mapped(comm: Handle, peer: tl.tensor) -> tl.tensor:
    """Whether loads and stores reach `peer`."""
    return (peer >= _field(comm, 2)) & (peer < _field(comm, 2) + _field(comm, 3))


@triton.jit
def ranks(comm: Handle, which: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first rank, the stride and the size of WORLD, HOST or RAIL."""
    packed = _call(_RELEASE, "ranks", comm, which)
    first, stride = (packed & 0xFFFF).to(tl.int32), (packed >> 16 & 0xFFFF).to(tl.int32)
    return first, stride, (packed >> 32).to(tl.int32)


@triton.jit
def context(comm: Handle, index: tl.tensor) -> tl.tensor:
    """An independent stream of puts. Order holds only within one."""
    return _call(_RELEASE, "context", comm, index)


@triton.jit
def counter(comm: Handle, index: tl.tensor) -> Handle:
    """A signal of this rank that counts its puts whose source may be written again."""
    return signal(comm, index)


@triton.jit
def count(window: Window) -> tl.tensor:
    """The number of elements of each rank's part."""
    return tl.cast(window.handle.bytes, tl.int64) // _bytes(window, 1)


@triton.jit
def slice(window: Window, offset: tl.tensor, count: tl.tensor) -> Window:
    """The same range of every rank's part."""
    return Window(_narrow(window.handle, offset, count, _bytes(window, 1)), window.local + offset)


@triton.jit
def local(window: Window) -> tl.tensor:
    """A pointer to this rank's part."""
    return window.local


@triton.jit
def peer(window: Window, rank: tl.tensor) -> tl.tensor:
    """A pointer to the part of `rank`, which is null unless that rank is mapped."""
    return _call(_RELEASE, "pointer", window.handle, rank).to(window.local.dtype)


@triton.jit
def put(
    window: Window,
    peer: tl.tensor,
    offset: tl.tensor,
    source: Window,
    signal: Handle | None = None,
    amount: tl.tensor = 1,
    counter: Handle | None = None,
    context: tl.tensor = 0,
) -> None:
    """Copies this rank's `source`, as the program has written it, to `offset` on the peer.

    Then the peer's `signal` goes up by `amount`, and this rank's `counter` by one.
    """
    tl.static_assert(source.local.dtype == window.local.dtype, "the windows differ in type")
    place = _bytes(window, offset)
    _call(
        _RELEASE, "put", window.handle, peer, context, place, signal, amount, counter, source.handle
    )


@triton.jit
def put_value(
    window: Window,
    peer: tl.tensor,
    offset: tl.tensor,
    value: tl.tensor,
    signal: Handle | None = None,
    amount: tl.tensor = 1,
    counter: Handle | None = None,
    context: tl.tensor = 0,
) -> None:
    """Like `put`, for one scalar."""
    element: tl.constexpr = window.local.dtype.element_ty
    integer: tl.constexpr = tl.core.get_int_dtype(element.primitive_bitwidth, False)
    bits, width = tl.cast(value, element).to(integer, bitcast=True), _bytes(window, 1)
    h, place = window.handle, _bytes(window, offset)
    _call(_RELEASE, "put_value", h, peer, context, place, signal, amount, counter, bits, width)


@triton.jit
def get(
    window: Window, peer: tl.tensor, offset: tl.tensor, target: Window, context: tl.tensor = 0
) -> tl.tensor:
    """Fills this rank's part of `target` from `offset` in the peer's, and waits for that."""
    tl.static_assert(target.local.dtype == window.local.dtype, "the windows differ in type")
    place = _bytes(window, offset)
    return _call(_RELEASE, "get", window.handle, peer, context, place, target.handle) != 0


@triton.jit
def flush(comm: Handle, context: tl.tensor = 0) -> tl.tensor:
    """Waits until the sources of the program's puts may be written again."""
    return _call(_RELEASE, "flush", comm, context) != 0


@triton.jit
def signal(signals: Handle, index: tl.tensor) -> Handle:
    """One of a row of signals. A call that is given the row concerns its first."""
    return _narrow(signals, index, 1, _SIGNAL_BYTES)


@triton.jit
def word(window: Window, offset: tl.tensor) -> Handle:
    """The aligned 8 bytes from element `offset` on, as a signal with no cursor."""
    h, place = window.handle, _bytes(window, offset)
    start, tail = tl.cast(h.offset, tl.int64) + place, _call(_RELEASE, "word", h, place)
    return Handle(
        h.base, h.stride, start, tl.full((), 8, tl.int64), h.watch, h.ranks, tail, h.reach
    )


@triton.jit
def add(signal: Handle, peer: tl.tensor, amount: tl.tensor = 1, context: tl.tensor = 0) -> None:
    """Adds to the count of `peer`, who then also sees what the program wrote and put before."""
    _call(_RELEASE, "add", signal, peer, amount, context)


@triton.jit
def wait(signal: Handle, n: tl.tensor = 1) -> tl.tensor:
    """Waits for `n` more arrivals than earlier waits have consumed."""
    return _call(_RELEASE, "wait", signal, n) != 0


@triton.jit
def wait_until(signal: Handle, value: tl.tensor) -> tl.tensor:
    """Waits until this rank's count has reached `value`, modulo 2^64."""
    return _call(_RELEASE, "wait_until", signal, value) != 0


@triton.jit
def read(signal: Handle) -> tl.tensor:
    """This rank's count. It acquires, as a wait does."""
    return _call(_RELEASE, "read", signal).to(tl.uint64)


@triton.jit
def reset(signal: Handle) -> None:
    """Sets this rank's count and cursor to zero. No add may be under way."""
    _call(_RELEASE, "reset", signal)


@triton.jit
def barrier_arrive(comm: Handle, index: tl.tensor = 0, ranks: tl.constexpr = WORLD) -> None:
    """The first half of `barrier`. It publishes what the program wrote and put."""
    _call(_RELEASE, "barrier_arrive", comm, index, ranks)


@triton.jit
def barrier_wait(comm: Handle, index: tl.tensor = 0, ranks: tl.constexpr = WORLD) -> tl.tensor:
    """The second half. It acquires what the others published."""
    return _call(_RELEASE, "barrier_wait", comm, index, ranks) != 0


@triton.jit
def barrier(comm: Handle, index: tl.tensor = 0, ranks: tl.constexpr = WORLD) -> tl.tensor:
    """Meets a program of each of `ranks`. Programs that do so at once need different indices."""
    barrier_arrive(comm, index, ranks)
    return barrier_wait(comm, index, ranks)
