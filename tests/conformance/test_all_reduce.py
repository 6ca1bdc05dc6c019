"""All-reduce against the reference, bit for bit, on every device."""

import ml_dtypes
import numpy as np
import pytest

from harness.reference import DTYPES, OPS, assert_same_bits, reduce, sample

# With three ranks, a size in bytes for each algorithm of each device.
SIZES = [1000, 100_000, 1_100_000]


def inputs(size, count, dtype="float32", seed=0):
    return [sample((seed, rank), count, dtype) for rank in range(size)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_operator_in_every_algorithm(world, dtype):
    @world.ranks(3)
    def _(r):
        # The pattern repeats, with a period that no slice divides, to keep the reference quick.
        period = inputs(3, 3001, dtype)
        expected = {op: reduce(period, op) for op in OPS}
        for nbytes, kind in [*((nbytes, "plain") for nbytes in SIZES), (SIZES[-1], "window")]:
            count = nbytes // period[0].itemsize + 1
            x = r.array(np.resize(period[r.rank], count), kind)
            out = r.array(np.zeros(count, dtype), kind)
            for op in OPS:
                assert r.comm.all_reduce(x, op=op, out=out) is out
                assert_same_bits(out.read(), np.resize(expected[op], count))
            assert_same_bits(x.read(), np.resize(period[r.rank], count))


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 6, 7, 8, 10])
@pytest.mark.parametrize("kind", ["plain", "window"])
@pytest.mark.also_on("hipmock", size=3)
def test_any_rank_count_and_length(world, size, kind):
    @world.ranks(size)
    def _(r):
        for count in [1, size - 1, 129, 4096, 20_001, 70_003, 400_001]:
            data = inputs(size, count, seed=count)
            x, untouched = r.guarded(data[r.rank], kind)
            assert r.comm.all_reduce(x) is x
            assert_same_bits(x.read(), reduce(data))
            assert untouched()


@pytest.mark.only("threads")
@pytest.mark.only("cpu", "cuda")
@pytest.mark.parametrize("size", [33, 64])
@pytest.mark.slow
def test_many_ranks(world, size):
    if world.real_gpu:
        size = {33: 11, 64: 14}[size]  # a process has 32 queues, and each rank here takes two

    data = inputs(size, 70_003)
    expected = reduce(data)

    @world.ranks(size)
    def _(r):
        for count, kind in [(3, "plain"), (70_003, "plain"), (70_003, "window")]:
            x = r.comm.all_reduce(r.array(data[r.rank][:count], kind))
            assert_same_bits(x.read(), expected[:count])


@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.slow
def test_ten_million_elements_leave_their_neighbours_alone(world, size):
    @world.ranks(size)
    def _(r):
        count, period = 10_556_587, inputs(size, 10_007)
        for kind in ["plain", "window"]:
            x, untouched = r.guarded(np.resize(period[r.rank], count), kind)
            assert_same_bits(r.comm.all_reduce(x).read(), np.resize(reduce(period), count))
            assert untouched()


def test_empty_buffers(world):
    @world.ranks(2)
    def _(r):
        empty = r.array(np.zeros((1, 0, 2), np.float32))
        assert r.comm.all_reduce(empty).read().shape == (1, 0, 2)
        assert r.comm.all_reduce(r.array(np.ones(3, np.float32))).read().tolist() == [2, 2, 2]


@pytest.mark.parametrize("shift", [1, 2, 8, 16])
@pytest.mark.parametrize("kind", ["plain", "window"])
def test_one_rank_alone_is_off_alignment(world, shift, kind):
    @world.ranks(2)
    def _(r):
        for count in [1024, 600_001]:
            data = inputs(2, count, "bfloat16")
            x, untouched = r.guarded(data[r.rank], kind, shift * r.rank)
            assert_same_bits(r.comm.all_reduce(x).read(), reduce(data))
            assert untouched()


def test_ranks_mix_windows_and_ordinary_memory(world):
    @world.ranks(3)
    def _(r):
        data = inputs(3, 300_000)
        homes = {name: r.array(data[0], "window") for name in "ab"} | {"p": r.array(data[0])}
        for sources, targets in [("aap", "aap"), ("aba", "aba"), ("aaa", "bbb"), ("aaa", "bpb")]:
            x, out = homes[sources[r.rank]].write(data[r.rank]), homes[targets[r.rank]]
            assert_same_bits(r.comm.all_reduce(x, out=out).read(), reduce(data))


@pytest.mark.parametrize(
    ("shape", "pick"),
    [
        ((2, 2), lambda x: x[:, 0]),
        ((5, 7, 9), lambda x: x[::-1, 1::2, 2:7]),
        ((300, 200), lambda x: x.T),
        ((700, 900), lambda x: x[:, 3:500]),
    ],
    ids=["column", "reversed", "transposed", "block"],
)
def test_strided_views_in_logical_order(world, shape, pick):
    @world.ranks(2)
    def _(r):
        data = [x.reshape(shape) for x in inputs(2, np.prod(shape))]
        expected = data[r.rank].copy()
        pick(expected)[...] = reduce([pick(x).copy() for x in data])
        # Rank 1 passes the same values contiguously.
        whole, flat = r.array(data[r.rank]), r.array(pick(data[r.rank]).copy())
        if r.rank == 0:
            r.comm.all_reduce(whole.like(pick))
            assert_same_bits(whole.read(), expected)
        else:
            assert_same_bits(r.comm.all_reduce(flat).read(), pick(expected).copy())


def test_one_column_into_another(world):
    @world.ranks(2)
    def _(r):
        matrix = r.array(np.arange(6, dtype=np.float32).reshape(3, 2))
        r.comm.all_reduce(matrix[:, 0], out=matrix[:, 1])
        assert matrix.read().tolist() == [[0, 0], [2, 4], [4, 8]]


def test_narrow_floats_are_rounded_once(world):
    @world.ranks(4)
    def sums(r):
        x = r.array(np.array([1 if r.rank else 256], ml_dtypes.bfloat16))
        return float(r.comm.all_reduce(x).read()[0])

    assert sums == [260] * 4


@pytest.mark.parametrize("size", [2, 3, 10])
def test_the_average_of_the_largest_values_is_finite(world, size):
    @world.ranks(size)
    def _(r):
        for value in [ml_dtypes.finfo("bfloat16").max, np.float16(60000)]:
            x = r.comm.all_reduce(r.array(np.full(5, value)), op="avg")
            assert_same_bits(x.read(), np.full(5, value))


def test_nan_wins_from_any_rank(world):
    @world.ranks(4)
    def _(r):
        for op in ["min", "max", "sum"]:
            x = r.array(np.roll(np.array([1, np.nan, 3, 4], np.float32), r.rank))
            assert np.isnan(r.comm.all_reduce(x, op=op).read()).all()


def test_a_row_gives_the_same_bits_in_any_batch(world):
    @world.ranks(4)
    def results(r):
        row = np.random.default_rng(r.rank).standard_normal(4096).astype(ml_dtypes.bfloat16)
        seen = set()
        for rows, position in [(1, 0), (8, 5), (64, 0), (64, 37), (2048, 1), (2048, 2047)]:
            batch = np.ones((rows, 4096), ml_dtypes.bfloat16)
            batch[position] = row
            for kind in ["plain", "window"]:
                seen.add(r.comm.all_reduce(r.array(batch, kind))[position].read().tobytes())
        return seen

    assert len(set.union(*results)) == 1


def test_a_long_run_of_mixed_calls_without_waiting(world):
    @world.ranks(3)
    def _(r):
        random, counts = np.random.default_rng(5), [1, 300, 9000, 40_000, 300_000]
        start = [np.arange(count, dtype=np.int32) for count in counts for _ in "pw"]
        buffers = [r.array(x, ["plain", "window"][i % 2]) for i, x in enumerate(start)]
        for i in random.integers(len(start), size=150):
            r.comm.all_reduce(buffers[i])
            start[i] *= 3
        for buffer, expected in zip(buffers, start, strict=True):
            assert_same_bits(buffer.read(), expected)
