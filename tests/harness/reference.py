"""The plain reference of a reduction, and inputs that make rounding matter."""

import functools
import threading

import ml_dtypes
import numpy as np

INTEGERS = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]
FLOATS = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
DTYPES = INTEGERS + FLOATS
OPS = ["sum", "prod", "min", "max", "avg"]


def bits(x):
    return x.view(f"u{x.itemsize}" if x.itemsize <= 8 else np.uint64)


def assert_same_bits(got, expected, what=""):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    if not np.array_equal(bits(got), bits(expected)):
        np.testing.assert_array_equal(bits(got), bits(expected), what)


def tree(combine, values):
    """Neighbours pair up level by level, and an odd one out moves up."""
    while len(values) > 1:
        pairs = [combine(a, b) for a, b in zip(values[::2], values[1::2], strict=False)]
        values = pairs + values[2 * len(pairs) :]
    return values[0]


def least(a, b):
    return np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))


COMBINE = {"sum": np.add, "prod": np.multiply, "min": least, "max": lambda a, b: -least(-a, -b)}


@np.errstate(all="ignore")
def reduce(inputs, op="sum", scales=None):
    dtype, n = inputs[0].dtype, len(inputs)
    if dtype.kind in "iu":
        if scales is not None:
            inputs = [x * scale for x, scale in zip(inputs, scales, strict=True)]
        if op == "avg":
            total = sum(x.astype(object) for x in inputs)
            return (np.sign(total) * (abs(total) // n)).astype(dtype)
        return tree({**COMBINE, "min": np.minimum, "max": np.maximum}[op], list(inputs))

    wide = [x.astype(np.float64 if dtype == np.float64 else np.float32) for x in inputs]
    if scales is not None:
        wide = [x * scale.astype(x.dtype) for x, scale in zip(wide, scales, strict=True)]
    if op == "avg":
        total, scale = tree(np.add, wide), 1 << (n - 1).bit_length()
        rescued = tree(np.add, [x / scale for x in wide]) / n * scale
        result = np.where(np.isfinite(total), total / n, rescued)
    else:
        result = tree(COMBINE[op], wide)
    if dtype.itemsize == 1:
        largest = float(ml_dtypes.finfo(dtype).max)
        result = np.clip(result, -largest, largest)
    rounded = result.astype(dtype)
    bits(rounded)[np.isnan(result)] = (1 << 8 * dtype.itemsize - 1) - 1
    return rounded


DRAWING = threading.Lock()


def sample(seed, count, dtype):
    """A third each of ordinary values, of any bit pattern, and of the extremes."""
    # Every rank asks for every rank's input, so ranks in one process share the work.
    with DRAWING:
        drawn = draw(tuple(np.ravel(seed).tolist()), int(count), np.dtype(dtype))
    return drawn.copy()


@functools.lru_cache(32)
def draw(seed, count, dtype):
    random, third = np.random.default_rng(seed), (count + 2) // 3
    noise = random.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    if dtype.kind not in "iu" and dtype.name not in FLOATS:
        return noise
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        ordinary = random.integers(max(info.min, -9), 10, third).astype(dtype)
        extremes = np.array([info.min, info.max, 0, 1], dtype)
    else:
        info = ml_dtypes.finfo(dtype)
        ordinary = (3 * random.standard_normal(third)).astype(dtype)
        extremes = [0.0, -0.0, info.max, info.max, -info.max, info.smallest_subnormal, np.inf]
        extremes = np.array([float(x) for x in extremes]).astype(dtype)
    noise[::3] = ordinary
    noise[2::3] = random.choice(extremes, count // 3)
    return noise
