"""The Triton kernel of symwin.torch.invariant with no GPU: interpreted, and compiled for sm_90."""

import itertools

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from symwin.torch.invariant import _kernel

WIDTH = 37


def product(x, weight, pieces):
    out = torch.empty(len(x), len(weight))
    # With a recent NumPy, the interpreter can loop only to a constant.
    sizes = len(x), len(weight), WIDTH, triton.language.constexpr(2)
    _kernel._product[4, 1](x.contiguous(), weight.contiguous(), out, *sizes, pieces, 64, 64, 32)
    sums, apart = torch.empty(pieces, *out.shape), torch.empty_like(out)
    _kernel._product[4, pieces](x.contiguous(), weight.contiguous(), sums, *sizes, 1, 64, 64, 32)
    _kernel._add_pieces[5,](sums, apart, out.numel(), pieces, 1024)
    assert torch.equal(out, apart)
    return out


def interpret():
    torch.manual_seed(0)
    x, weight = torch.randn(65, 6 * WIDTH), torch.randn(70, 6 * WIDTH)
    whole = product(x, weight, 6)
    torch.testing.assert_close(whole, x @ weight.T, rtol=0, atol=1e-4)
    a, b, c = map(product, x.chunk(3, 1), weight.chunk(3, 1), itertools.repeat(2))
    assert torch.equal(whole, (a + b) + c)


def compile_for_hopper():
    sizes = dict.fromkeys(["rows", "columns", "width", "steps"], "i32")
    constants = {"PIECES": 2, "ROWS": 64, "TILE": _kernel.TILE, "STEP": _kernel.STEP_BYTES // 2}
    signature = {"x": "*bf16", "weight": "*bf16", "out": "*fp32"} | sizes
    source = ASTSource(
        _kernel._product, signature | dict.fromkeys(constants, "constexpr"), constants
    )
    assert "wgmma" in triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]


if __name__ == "__main__":
    interpret() if triton.knobs.runtime.interpret else compile_for_hopper()
