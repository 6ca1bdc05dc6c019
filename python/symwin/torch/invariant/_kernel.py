"""The product on a GPU, in which an element's sum has one order at every shape.

A program adds up the pieces of its tile. If the tiles are too few to fill the GPU, each piece has a
program of its own, and a second kernel adds their sums in the same tree.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 64
# The bytes of a row that one step multiplies.
STEP_BYTES = 128
FEW_TILES = 256


@triton.jit
def _tree(x, is_row, weight, width, steps, COUNT: tl.constexpr, STEP: tl.constexpr):
    """The sum of `COUNT` pieces of `width` terms, from the rows at `x` and `weight`."""
    if COUNT == 1:
        total = tl.zeros((x.shape[0], weight.shape[1]), tl.float32)
        for step in range(steps):
            terms = step * STEP + tl.arange(0, STEP)
            a = tl.load(x + terms[None, :], is_row & (terms[None, :] < width), 0.0)
            b = tl.load(weight + terms[:, None], terms[:, None] < width, 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
    elif 2 * _half(COUNT) == COUNT:
        # As a loop the two halves share their code, which saves registers.
        total = tl.zeros((x.shape[0], weight.shape[1]), tl.float32)
        for half in range(2):
            start = half * _half(COUNT) * width
            part = _tree(x + start, is_row, weight + start, width, steps, _half(COUNT), STEP)
            total = tl.where(half == 0, part, total + part)
    else:
        HALF: tl.constexpr = _half(COUNT)
        total = _tree(x, is_row, weight, width, steps, HALF, STEP)
        start = HALF * width
        total += _tree(x + start, is_row, weight + start, width, steps, COUNT - HALF, STEP)
    return total


@triton.constexpr_function
def _half(count: int) -> int:
    return 1 << (count - 1).bit_length() - 1


# Given a constant number of steps, Triton could fold a piece's product into the sum before it.
@triton.jit(do_not_specialize=["rows", "steps"])
def _product(
    x,
    weight,
    out,
    rows,
    columns,
    width,
    steps,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """The grid's second axis counts the branches, each with `PIECES` pieces and an `out`."""
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(rows, ROWS)
    branch, branches = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    row = (program % down * ROWS + tl.arange(0, ROWS))[:, None]
    column = (program // down * TILE + tl.arange(0, TILE))[None, :]
    x += (row * branches + branch) * PIECES * width
    # A tile that hangs over the edge computes the last column again.
    weight += (tl.minimum(column, columns - 1) * branches + branch) * PIECES * width
    total = _tree(x, row < rows, weight, width, steps, PIECES, STEP)
    out += (branch * rows + row) * columns + column
    tl.store(out, total, (row < rows) & (column < columns))


@triton.jit
def _tree_of_sums(sums, is_element, count, COUNT: tl.constexpr):
    if COUNT == 1:
        total = tl.load(sums, is_element)
    else:
        HALF: tl.constexpr = _half(COUNT)
        total = _tree_of_sums(sums, is_element, count, HALF)
        total += _tree_of_sums(sums + HALF * count, is_element, count, COUNT - HALF)
    return total


@triton.jit(do_not_specialize=["count"])
def _add_pieces(sums, out, count, PIECES: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = _tree_of_sums(sums + at, at < count, count.to(tl.int64), PIECES)
    tl.store(out + at, total, at < count)


def tree_product(x: Tensor, weight: Tensor, out: Tensor, pieces: int) -> None:
    (rows, inner), columns, step = x.shape, weight.shape[0], STEP_BYTES // x.itemsize
    # float32 is a chain of fused multiply-adds in any tile. Other dtypes must keep their tile.
    height = min(max(triton.next_power_of_2(rows), 16), TILE) if x.itemsize == 4 else TILE
    tiles, width = triton.cdiv(rows, height) * triton.cdiv(columns, TILE), inner // pieces
    branches = pieces if tiles < FEW_TILES else 1
    sums = out.new_empty((branches, *out.shape)) if branches > 1 else out
    sizes = rows, columns, width, triton.cdiv(width, step), pieces // branches, height, TILE, step
    with torch.cuda.device_of(x):
        _product[tiles, branches](x, weight, sums, *sizes, num_warps=4, num_stages=4)
        if branches > 1:
            _add_pieces[triton.cdiv(out.numel(), 512),](sums, out, out.numel(), pieces, 512)
