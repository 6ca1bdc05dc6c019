"""The dtypes and operators that NCCL lacks: booleans, 16-bit integers, complex numbers, bitwise
operators, and whatever else can be moved."""

import functools

import numpy as np
import pytest

import symwin
from harness.collectives import check
from harness.reference import assert_same_bits, reduce, sample

BITWISE = {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
RECORD = np.dtype([("id", "u1"), ("weight", "f8"), ("name", "S4")])
MOVED = ["bool", "int16", "uint16", "complex64", "complex128", "float8_e4m3fnuz", "int4"]
MOVED += ["datetime64[s]", "U3", ">f4", "longdouble", RECORD]


def check_reductions(r, inputs, expected, **how):
    """With three ranks, each algorithm of each device gets one of these sizes."""
    for nbytes in [1000, 100_000, 1_100_000]:
        count = nbytes // expected.itemsize // r.size * r.size + r.size
        x, whole = r.array(np.resize(inputs[r.rank], count)), np.resize(expected, count)
        out = r.comm.reduce_scatter(x, r.array(whole[: count // r.size][::-1].copy()), **how)
        assert_same_bits(out.read(), np.split(whole, r.size)[r.rank])
        assert_same_bits(r.comm.all_reduce(x, **how).read(), whole)


@pytest.mark.parametrize(
    ("dtype", "op"),
    [
        *(("int16", op) for op in ["prod", "min", "avg", "band"]),
        *(("uint16", op) for op in ["sum", "prod", "max", "avg"]),
        ("int64", "bor"),
        ("uint8", "bxor"),
    ],
)
@pytest.mark.also_on("hosts", dtype="int16", op="avg")
@pytest.mark.also_on("hosts", op="bor")
def test_integers(world, dtype, op):
    inputs = [sample(rank, 1001, dtype) for rank in range(4 if world.hosts else 3)]
    expected = functools.reduce(BITWISE[op], inputs) if op in BITWISE else reduce(inputs, op)
    world.run(len(inputs), lambda r: check_reductions(r, inputs, expected, op=op))


def test_booleans_stay_zero_or_one(world):
    inputs = np.random.default_rng(0).random((3, 1001)) < 0.5
    results = dict.fromkeys(["sum", "max", "bor"], inputs.any(0))
    results |= dict.fromkeys(["prod", "min", "band"], inputs.all(0))
    results["bxor"] = inputs.sum(0) % 2 == 1

    @world.ranks(3)
    def _(r):
        for op, expected in results.items():
            check_reductions(r, inputs, expected, op=op)


@pytest.mark.parametrize(("dtype", "real"), [("complex64", "float32"), ("complex128", "float64")])
@pytest.mark.also_on("hosts", real="float64")
def test_complex_numbers_have_the_bits_of_their_parts(world, dtype, real):
    @world.ranks(4 if world.hosts else 3)
    def _(r):
        parts = [sample(rank, 2002, real) for rank in range(r.size)]
        inputs, scales = [x.view(dtype) for x in parts], np.array([0.3, -2.5, 1.7, 3], real)
        check_reductions(r, inputs, reduce(parts, "avg").view(dtype), op="avg")
        scaled = reduce(parts, scales=scales[: r.size]).view(dtype)
        check_reductions(r, inputs, scaled, scale=r.array(scales[r.rank : r.rank + 1]))


@pytest.mark.quick
@pytest.mark.also_on("hosts")
def test_moves_take_any_dtype(world):
    @world.ranks(2)
    def _(r):
        memory = [r.memory(1 << 16) for _ in range(2)]
        for dtype in MOVED:
            for name in ["broadcast", "all_gather", "scatter", "all_to_all", "uneven", "ring"]:
                check(r, memory, name, 333, dtype, steps=(1 + r.rank,) * 2)


@pytest.mark.parametrize(
    ("words", "dtypes", "ops"),
    [
        ("op=band.*op=bor", ["int32"] * 2, ["band", "bor"]),
        ("op=sum.*op=max", ["bool"] * 2, ["sum", "max"]),
        ("dtype=bool.*dtype=uint8", ["bool", "uint8"], ["max"] * 2),
        ("dtype=int16.*dtype=float16", ["int16", "float16"], None),
        ("dtype=complex64.*dtype=float64", ["complex64", "float64"], None),
        ("dtype=opaque.*dtype=opaque", ["datetime64[s]", "datetime64[ms]"], None),
    ],
)
@pytest.mark.only("threads")
def test_a_mismatch_names_the_real_dtypes_and_operators(world, words, dtypes, ops):
    @world.ranks(2)
    def _(r):
        x = r.array(np.zeros(4, dtypes[r.rank]))
        with pytest.raises(symwin.Mismatch, match=words):
            r.comm.all_reduce(x, op=ops[r.rank]) if ops else r.comm.broadcast(x, 0)
            r.sync()


@pytest.mark.parametrize("call", ["broadcast", "send", "isend"])
@pytest.mark.parametrize("other", [[("BB", "i4")], "int32"], ids=["record", "int32"])
@pytest.mark.only("threads")
@pytest.mark.also_on("hosts")
def test_a_record_is_told_from_one_with_other_names(world, call, other):
    """A checksum of one byte that multiplies by 31 takes "Aa" for "BB"."""

    @world.ranks(2)
    def _(r):
        x = r.array(np.zeros(4, [[("Aa", "i4")], other][r.rank]))
        with pytest.raises(symwin.Mismatch, match=r"dtype=opaque#[0-9a-f]{8}"):
            if call == "broadcast":
                r.comm.broadcast(x, 0)
            elif call == "send":
                r.comm.recv(x, 0) if r.rank else r.comm.send(x, 1)
            else:
                (r.comm.irecv(x, 0) if r.rank else r.comm.isend(x, 1)).wait()
            r.comm.barrier()
            r.sync()


@pytest.mark.only("cpu")
@pytest.mark.only("threads")
def test_what_has_no_meaning_is_refused(world):
    @world.ranks(2)
    def _(r):
        for words, dtype, how in [
            ("no band of float32, whose operators are sum,", "float32", {"op": "band"}),
            ("no max of complex64, whose operators are sum, avg$", "complex64", {"op": "max"}),
            ("no avg of bool", "bool", {"op": "avg"}),
            ("no scaled sum of bool", "bool", {"scale": 1}),
            ("no sum of float8_e8m0fnu, which can only be moved", "float8_e8m0fnu", {}),
            (r"datetime64\[s\]. can be moved", "datetime64[s]", {}),
        ]:
            with pytest.raises(symwin.InvalidArgument, match=words):
                r.comm.all_reduce(np.zeros(4, dtype), **how)
        with pytest.raises(symwin.InvalidArgument, match="3 elements, which 2 ranks do not divide"):
            r.comm.all_to_all(np.zeros(3, "U1"), np.zeros(3, "U1"))
        for words, x in [
            ("Python objects", np.zeros(2, [("a", "i4"), ("b", "O")])),
            ("Python objects", np.array(["a"], np.dtypes.StringDType())),
            ("some fields of a record", np.zeros(2, RECORD)[["id", "name"]]),
        ]:
            with pytest.raises(symwin.InvalidArgument, match=words):
                r.comm.broadcast(x, 0)
        assert r.comm.calls == 0
