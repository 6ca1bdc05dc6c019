"""`all_reduce_rms_norm`: the same bits on every device, whichever kernel a batch gets."""

import time

import ml_dtypes
import numpy as np
import pytest

import symwin
from harness import cuda, reference

FP8 = ml_dtypes.float8_e4m3fn
EPS = 1e-3
threads = pytest.mark.only("threads")
threads_and_hosts = pytest.mark.only("threads", "hosts")


def draw(size, tokens, hidden, dtype):
    """Every rank's x, and then a residual and a weight."""
    random = np.random.default_rng([size, tokens, hidden])
    arrays = random.standard_normal((size + 2, tokens, hidden), np.float32).astype(dtype)
    return list(arrays[:size]), arrays[size], arrays[-1, 0]


def reciprocal_rms(wide):
    hidden = wide.shape[1]
    squares = np.pad(wide * wide, [(0, 0), (0, (1 << (hidden - 1).bit_length()) - hidden)])
    while squares.shape[1] > 1:
        squares = squares[:, ::2] + squares[:, 1::2]
    return 1 / np.sqrt(squares / hidden + EPS)


def expect(inputs, residual, weight, out_dtype, scale):
    """The documented arithmetic, which is itself checked against float64."""
    added = (np.float32(reference.reduce(inputs)) + np.float32(residual)).astype(residual.dtype)
    normal = np.float32(added) * reciprocal_rms(np.float32(added)) * np.float32(weight)
    exact = np.float64(added)
    exact *= np.float64(weight) / np.sqrt((exact * exact).mean(1, keepdims=True) + EPS)
    np.testing.assert_allclose(normal, exact, rtol=1e-6)
    normal *= 1 / np.float32(scale)
    return added, (normal.clip(-448, 448) if out_dtype == FP8 else normal).astype(out_dtype)


def check(rank, inputs, residual, weight, expected, scale=1.0, shift=0):
    shape = residual.shape
    guarded = [rank.guarded(a.ravel(), shift=shift) for a in (residual, np.zeros_like(expected[1]))]
    residual, out = (buffer.like(lambda view: view.reshape(shape)) for buffer, _ in guarded)
    x, weight = rank.array(inputs[rank.rank]), rank.array(weight)
    rank.comm.all_reduce_rms_norm(x, residual, weight, eps=EPS, out=out, out_scale=scale)
    rank.sync()
    reference.assert_same_bits(residual.read(), expected[0])
    reference.assert_same_bits(out.read(), expected[1])
    assert all(untouched() for _, untouched in guarded)


@threads
@pytest.mark.parametrize(
    ("size", "dtype"), [(2, np.float16), (3, np.float32), (8, ml_dtypes.bfloat16)]
)
@pytest.mark.also_on("hipmock", size=3)
@pytest.mark.no_sanitizer
def test_every_shape_has_the_documented_bits(world, size, dtype):
    shapes = [(1, 1), (1, 1024), (2, 77), (7, 520)]
    if world.real_gpu:
        shapes += [(1, 8192), (3, 32768), (16, 4096), (33, 7168), (128, 8192), (1500, 2052)]
    elif size == 3:
        shapes += [(11, 2048), (88, 2000), (90, 2000), (1, 8), (12, 2047)]
    cases = []
    for i, shape in enumerate(shapes):
        arrays, (out_dtype, scale) = draw(size, *shape, dtype), [(dtype, 1.0), (FP8, 0.011)][i % 2]
        cases.append((*arrays, expect(*arrays, out_dtype, scale), scale, i % 3 == 2))

    @world.ranks(size)
    def _(rank):
        for *case, unaligned in cases:
            check(rank, *case, shift=int(unaligned and rank.rank != 1))


@pytest.mark.only("cuda")
@pytest.mark.only("processes")
@pytest.mark.parametrize("size", [1, 3])
def test_each_kernel_between_processes(world, size):
    """compute-sanitizer runs one kernel of a process at a time, so this is the test for it."""

    @world.ranks(size)
    def _(rank):
        for shape in [(2, 77), (4, 8192), (70, 4096)]:
            arrays = draw(size, *shape, np.float32)
            for out_dtype, shift in [(np.float32, 0), (FP8, 1)]:
                expected = expect(*arrays, out_dtype, 0.5)
                check(rank, *arrays, expected, 0.5, shift * (rank.rank != 1))


@pytest.mark.only("mock", "cuda")
@pytest.mark.only("threads")
def test_the_kernel_that_only_writes_has_the_same_bits(world):
    arrays = draw(3, 1500 if world.real_gpu else 90, 2000, np.float32)
    expected = expect(*arrays, np.float32, 1.0)
    world.setting(SYMWIN_PCIE="1").run(3, lambda rank: check(rank, *arrays, expected))


@pytest.mark.only("mock", "cuda")
@pytest.mark.only("threads")
def test_the_clusters_that_give_way_to_a_late_rank_leave_no_work_undone(world):
    shapes = [(1, 1024), (7, 520), (11, 2048), (88, 2000)]
    shapes += [(4, 8192), (16, 4096), (200, 4096)] if world.real_gpu else []
    cases = [draw(3, *shape, np.float32) for shape in shapes]

    @world.ranks(3)
    def _(rank):
        for turn, arrays in enumerate(2 * cases):
            expected = expect(*arrays, np.float32, 1.0)
            time.sleep(0.05 * (rank.rank == turn % 3))
            check(rank, *arrays, expected, shift=turn // len(cases))


@pytest.mark.only("mock", "cuda")
@pytest.mark.only("processes")
@pytest.mark.one_host  # NCCL connects in a communicator's first call, for which the host waits.
@pytest.mark.parametrize("tokens", [2, 16, 200])
def test_groups_in_opposite_orders_do_not_lock_each_other_out(world, tokens):
    inputs, residual, weight = draw(2, tokens, 4096 if world.real_gpu else 256, np.float16)
    expected = expect(inputs, residual, weight, np.float16, 1.0)

    @world.ranks(2)
    def _(rank):
        groups = [(rank.comm.split(0), cuda.Stream()) for _ in range(6)]
        work = [[rank.array(a) for a in (inputs[rank.rank], residual, weight)] for _ in groups]
        check(rank, inputs, residual, weight, expected)
        with cuda.limited_sms():
            for (group, stream), arrays in [*zip(groups, work, strict=True)][:: 1 - 2 * rank.rank]:
                group.all_reduce_rms_norm(*arrays, eps=EPS, stream=stream)
                time.sleep(0.02)
            for group, stream in groups:
                group.synchronize(stream=stream)
            rank.barrier(), rank.sync()
        for (group, _), (x, added, _) in zip(groups, work, strict=True):
            reference.assert_same_bits(added.read(), expected[0])
            reference.assert_same_bits(x.read(), expected[1])
            group.close()


@pytest.mark.only("hosts")
def test_several_hosts_have_the_same_bits(world):
    cases = []
    for shape, out_dtype in [((2, 77), np.float16), ((7, 1024), FP8)]:
        arrays = draw(3, *shape, np.float16)
        cases.append((*arrays, expect(*arrays, out_dtype, 0.5), 0.5))

    @world.ranks(3, timeout=120.0)
    def _(rank):
        for case in cases:
            check(rank, *case, shift=rank.rank % 2)


@threads_and_hosts
@pytest.mark.no_sanitizer
@pytest.mark.parametrize("shape", [(1, 1024), (3, 77), (23, 2048)])
def test_a_unit_offset_and_a_residual_that_is_kept(world, shape):
    inputs, residual, weight = draw(2, *shape, np.float16)
    added, normal = expect(inputs, residual, np.float32(weight) + 1, np.float16, 1.0)

    @world.ranks(2)
    def _(rank):
        x, kept, weights = (rank.array(a) for a in (inputs[rank.rank], residual, weight))
        new = rank.array(np.zeros_like(residual))
        rank.comm.all_reduce_rms_norm(x, kept, weights, eps=EPS, residual_out=new, unit_offset=True)
        rank.sync()
        for array, expected in (kept, residual), (new, added), (x, normal):
            reference.assert_same_bits(array.read(), expected)


@threads_and_hosts
@pytest.mark.no_sanitizer
@pytest.mark.parametrize("shape", [(3, 1024), (3, 77), (23, 2048)])
def test_each_token_gets_the_scale_that_fills_fp8(world, shape):
    inputs, residual, weight = draw(2, *shape, np.float16)
    for array in (*inputs, residual):
        array[0] = 0
    added, _ = expect(inputs, residual, weight, np.float16, 1.0)
    peaks = np.abs(np.float32(added) * np.float32(weight)).max(1, keepdims=True)
    scales = np.maximum(peaks * reciprocal_rms(np.float32(added)), np.float32(1e-4)) / 448
    _, quantized = expect(inputs, residual, weight, FP8, scales)
    assert (np.abs(np.float32(quantized[1:])).max(1) == 448).all()

    @world.ranks(2)
    def _(rank):
        arrays = [rank.array(a) for a in (inputs[rank.rank], residual, weight)]
        out = rank.array(np.zeros(shape, FP8))
        found = rank.array(np.zeros((shape[0], 2), np.float32))[:, 1]
        rank.comm.all_reduce_rms_norm(*arrays, eps=EPS, out=out, token_scales=found)
        rank.sync()
        reference.assert_same_bits(found.read(), scales.ravel())
        reference.assert_same_bits(out.read(), quantized)


@threads_and_hosts
@pytest.mark.no_sanitizer
def test_in_place_strided_and_replayed(world):
    inputs, residual, weight = draw(2, 3, 200, np.float16)
    added, first = expect(inputs, residual, weight, np.float16, 1.0)
    added, second = expect([first, first], added, weight, np.float16, 1.0)

    @world.ranks(2)
    def _(rank):
        x = rank.array(np.zeros((3, 400), np.float16))[:, ::2].write(inputs[rank.rank])
        kept, weights = rank.array(residual), rank.array(weight)

        def call():
            assert rank.comm.all_reduce_rms_norm(x, kept, weights, eps=EPS) is x

        call()
        rank.comm.all_reduce_rms_norm(x[:0], kept[:0], weights)
        if rank.stream:
            with rank.stream.capture() as replay:
                call()
        (replay if rank.stream else call)()
        rank.sync()
        reference.assert_same_bits(x.read(), second)
        reference.assert_same_bits(kept.read(), added)


@threads_and_hosts
@pytest.mark.no_sanitizer
@pytest.mark.parametrize(
    ("words", "odd"),
    [
        (r"eps=1e-6\).*eps=1.0000001e-6\)", {"eps": 1.0000001e-6}),
        (r"out_scale=1.0\).*out_scale=0.5\)", {"out_scale": 0.5}),
        (r"out=float16\).*out=float16, unit_offset\)", {"unit_offset": True}),
        (r"out=float16\).*out=float8_e4m3fn\)", {"out": FP8}),
    ],
)
def test_ranks_that_differ_in_an_option_get_an_error(world, words, odd):
    @world.ranks(3)
    def _(rank):
        x, residual, weight = (rank.array(np.ones(64, np.float16)) for _ in range(3))
        options = {"out": np.float16} | (odd if rank.rank == 2 else {})
        options["out"] = out = rank.array(np.zeros(64, options["out"]))
        with pytest.raises(symwin.Mismatch, match=words) as caught:
            rank.comm.all_reduce_rms_norm(x, residual, weight, **options)
            rank.sync()
        assert 2 in caught.value.ranks and (not rank.stream or np.isnan(out.read()).all())


@threads_and_hosts
@pytest.mark.no_sanitizer
def test_ranks_that_cut_rows_differently_get_an_error(world):
    @world.ranks(2)
    def _(rank):
        shape = [(2, 64), (4, 32)][rank.rank]
        x, residual, weight = (rank.array(np.ones(s, np.float16)) for s in (shape, shape, shape[1]))
        with pytest.raises(symwin.Mismatch, match=r"tokens=2, hidden=64(.|\n)*tokens=4, hidden=32"):
            rank.comm.all_reduce_rms_norm(x, residual, weight)
            rank.sync()
        if rank.stream:
            assert np.isnan(x.read()).all() and np.isnan(residual.read()).all()


@threads
@pytest.mark.no_sanitizer
def test_bad_arguments_are_named_and_harmless(world):
    @world.ranks(1)
    def _(rank):
        x, residual = (rank.array(np.ones((2, 32769), np.float16)) for _ in range(2))
        weight = rank.array(np.ones(32769, np.float16))
        small = x[:, :8], residual[:, :8], weight[:8]
        scales, fp8 = rank.array(np.ones(2, np.float32)), rank.array(np.ones(16, FP8))
        for arrays, options, message in [
            ((x, residual, weight), {}, "2 rows of 32769, and the limit is 16777216 of 32768"),
            ((x[:, :8], x[:, :8], weight[:8]), {}, "residual .* overlaps the input"),
            ((x[:, :8], residual[:1, :8], weight[:8]), {}, "and the residual 8 of float16"),
            (small, {"out": small[1]}, "output .* overlaps the residual"),
            (small, {"out": rank.array(np.ones(16, np.float32))}, "output 16 of float32"),
            (small, {"out_scale": 0.0}, "out_scale is 0"),
            (small, {"residual_out": residual[:, 4:12]}, "output .* overlaps the residual"),
            (small, {"residual_out": small[0]}, "residual's output .* overlaps the input"),
            (small, {"token_scales": scales}, "needs 2 of float32 and an output of float8"),
            (small, {"token_scales": scales[:1], "out": fp8}, "there are 1 of float32"),
            (small, {"token_scales": scales, "out": fp8, "out_scale": 2}, "its own scale"),
        ]:
            with pytest.raises(symwin.InvalidArgument, match=message):
                rank.comm.all_reduce_rms_norm(*arrays, **options)
        rank.comm.all_reduce_rms_norm(*small, eps=0.0)
        rank.sync()
        assert (small[0].read() == 1).all() and (small[1].read() == 2).all()


@threads_and_hosts
def test_it_is_one_call_on_every_device(world):
    @world.ranks(2)
    def _(r):
        x, residual, weight = (r.array(np.ones(8, np.float32)) for _ in range(3))
        before = r.comm.calls
        r.comm.all_reduce_rms_norm(x, residual, weight, eps=EPS)
        r.sync()
        assert r.comm.calls == before + 1
