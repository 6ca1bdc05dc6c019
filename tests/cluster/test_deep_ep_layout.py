"""The kernel of DeepEP's `get_dispatch_layout`. tests/torch_backend runs it on a real GPU."""

import struct
from pathlib import Path

import numpy as np
import pytest

import symwin
from cluster.test_ptx import compile_ptx

SOURCE = (Path(symwin.__file__).parent / "deep_ep" / "_layout.cu").read_text()
# The mock lacks CUDA's own names, and its kernels have one parameter.
MOCKED = """
#include <symwin/arch.cuh>
struct Index { unsigned x; };
#define threadIdx Index{sw::arch::thread_index()}
#define blockIdx Index{sw::arch::block_index()}
#define blockDim Index{sw::arch::thread_count()}
#define __global__
#define __launch_bounds__(threads)
#define __syncthreads sw::arch::block_sync
#define atomicAdd(at, value) __atomic_fetch_add(at, value, __ATOMIC_RELAXED)
%s
struct All { long long* ids; int *for_ranks, *for_experts; bool* is_in_rank; Sizes sizes; };
SW_KERNEL(mocked, 1024, All, all) {
  dispatch_layout(all.ids, all.for_ranks, all.for_experts, all.is_in_rank, all.sizes);
}
""" % SOURCE.replace(  # noqa: UP031
    "__shared__ int tallies[kBins]",
    "int* tallies = (int*)sw::arch::current->multiprocessor->memory",
)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_the_kernel_compiles(target):
    assert ".entry dispatch_layout" in compile_ptx(SOURCE, target)


@pytest.mark.only("mock")
@pytest.mark.only("threads")
@pytest.mark.parametrize(
    ("tokens", "experts", "ranks"), [(0, 4, 2), (9, 5, 4), (70, 1024, 3), (300, 2050, 64)]
)
def test_the_kernel_gives_the_layout(world, tokens, experts, ranks):
    @world.ranks(1)
    def _(r):
        ids = np.random.default_rng(0).integers(-2, experts + 2, (tokens, 5))
        ids[:1, 0] = 1 << 32
        share, is_valid = -(-experts // ranks), (ids >= 0) & (ids < experts)
        marks = (np.where(is_valid, ids // share, -1)[..., None] == np.arange(ranks)).any(1)
        tallies = np.bincount(ids[is_valid], minlength=experts)
        expected = marks.sum(0, np.int32), tallies.astype(np.int32), marks.astype(np.uint8)
        arrays = [r.array(ids), *(r.array(np.full_like(each, 7)) for each in expected)]
        parameter = struct.pack(
            "4Qq4i", *(array.address for array in arrays), tokens, 5, experts, share, ranks
        )
        kernel = symwin.Kernel(MOCKED, "mocked", device=r.comm.device)
        kernel.launch(parameter, grid=1 + -(-experts // 1024), block=4, stream=r.stream)
        for array, values in zip(arrays[1:], expected, strict=True):
            np.testing.assert_array_equal(array.read(), values)
