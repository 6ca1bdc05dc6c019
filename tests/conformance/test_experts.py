"""Dispatch and combine against the plain reference, bit for bit.

SYMWIN_TEST_SEEDS sets how many random shapes each rank count gets.
"""

import os
import time

import numpy as np
import pytest

import symwin
from harness.experts import FP8, LAYOUTS, Round, small
from harness.rank import meet_on_host
from harness.reference import assert_same_bits

SEEDS = int(os.environ.get("SYMWIN_TEST_SEEDS", "4"))


def random_settings(rng, layout, size, large, dtypes):
    dtype, most = rng.choice(dtypes), int(rng.choice([1, 7, 300 if large else 40]))
    fp8, top_k = bool(dtype != "float64" and rng.random() < 0.4), int(rng.choice([1, 2, 8, 32]))
    settings = {
        "num_experts": int(rng.choice([1, size + 1, 4 * size, 37, 300])),
        "hidden": int(rng.choice([1, 16, 136, 259, 2064 if large else 272])),
        "top_k": top_k,
        "max_tokens": min(most, (2400 if large else 320) // top_k),
        "dtype": dtype,
        "fp8": fp8,
        "round_scales": bool(fp8 and rng.integers(2)),
        "results": bool(rng.integers(2)),
        "alignment": int(rng.choice([1, 3, 8])) if layout == "grouped" else 1,
    }
    if layout == "expert_major":
        settings["num_experts"] = min(settings["num_experts"], 37)
    if layout in ("grouped", "flat") and rng.integers(2):
        settings["capacity"] = size * settings["max_tokens"] * top_k + 8 * settings["num_experts"]
    return settings


@pytest.mark.parametrize("scale_format", ["columns", "ue8m0"])
def test_scales_arrive_by_column(world, scale_format):
    @world.ranks(3)
    def _(r):
        options = {"fp8": True, "round_scales": True, "scale_format": scale_format}
        for experts, hidden in (2, 16), (8, 640):
            moe = small(r, "expert_major", num_experts=experts, hidden=hidden, **options)
            case = Round(moe.settings, 3, hidden)
            case.check_batch(r, batch := case.dispatch(r, moe))
            moe.release(batch)
        with pytest.raises(symwin.InvalidArgument, match="needs fp8 and the layout expert_major"):
            small(r, "flat", **options)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_random_shapes_and_routings(world, size):
    # Each dtype is a compilation, which is slow for the mock.
    dtypes = ["bfloat16", "float32", "float16", "float64"]
    if world.device != "cpu" and not world.real_gpu and SEEDS <= 4:
        dtypes = dtypes[: 1 if world.hosts else 2]
    large = world.real_gpu

    @world.ranks(size)
    def _(r):
        for seed in range(SEEDS):
            rng, layout = np.random.default_rng([size, seed]), LAYOUTS[seed % 4]
            moe = small(r, layout, **random_settings(rng, layout, size, large, dtypes))
            for pattern in ("uniform", "skewed", "one"):
                case = Round(moe.settings, size, rng.integers(1 << 30), pattern)
                assert moe.local_experts == case.local(r.rank)
                case.play(r, moe, in_place=(seed + r.rank) % 2, send_only=rng.random() < 0.3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.also_on("hipmock", layout="expert_major")
def test_ranks_without_tokens_gaps_and_repeats(world, layout):
    routings = [
        [[[0, 3], [2, 2]], []],
        [[], []],
        [[[0, -1], [-1, -1]], [[-1, 3]]],
        [[[0, 0]] * 6] * 2,
        [[[3, 3]], [[-1, 1]]],
        [[[3, 2]], [[2, 1]]],
    ]

    @world.ranks(2)
    def _(r):
        moe = small(r, layout, num_experts=4, top_k=2)
        for seed, ids in enumerate(routings):
            Round(moe.settings, 2, seed, ids=ids).play(r, moe, in_place=seed % 2)
        moe = small(r, layout, top_k=8)
        Round(moe.settings, 2, 0, ids=[np.zeros((6, 8))] * 2).play(r, moe)


def test_empty_arrays_may_have_no_address(world):
    class Nothing:
        def __init__(self, r, dtype, length):
            name = "__cuda_array_interface__" if r.stream else "__array_interface__"
            interface = {"shape": (0, length), "typestr": dtype, "data": (0, False), "version": 3}
            setattr(self, name, interface)

    @world.ranks(2)
    def _(r):
        moe = small(r, dtype="float32")
        batch = moe.dispatch(Nothing(r, "<f4", 40), Nothing(r, "<i8", 3), stream=r.stream)
        assert moe.combine(batch, batch.tokens, stream=r.stream).shape == (0, 40)
        r.sync()


@pytest.mark.parametrize("hidden", [8, 2880, 8192, 16384])
def test_any_hidden_size(world, hidden):
    dtypes = ["bfloat16"] + ["float16"] * (world.device == "cpu" or world.real_gpu)

    @world.ranks(2)
    def _(r):
        for dtype, fp8 in [(dtype, fp8) for dtype in dtypes for fp8 in (False, True)]:
            moe = small(r, "grouped", hidden=hidden, max_tokens=2, dtype=dtype, fp8=fp8)
            Round(moe.settings, 2, 1, ids=[[[0, 5, 4]] * 2, [[1, 2, 3]]]).play(r, moe)


def test_more_experts_and_tokens_than_the_router_holds_at_once(world):
    experts, tokens = (5000, 1500) if world.real_gpu else (300, 100)

    @world.ranks(2)
    def _(r):
        for layout in ("grouped", "flat"):
            moe = small(r, layout, num_experts=experts, hidden=8, max_tokens=tokens)
            ids = list(np.random.default_rng(0).integers(-1, experts, (2, tokens, 3)))
            Round(moe.settings, 2, 1, ids=ids).play(r, moe)


@pytest.mark.parametrize("layout", ["grouped", "flat"])
@pytest.mark.also_on("hipmock", layout="grouped")
def test_a_large_cap_with_outputs_in_the_batch_on_some_ranks(world, layout):
    """The tokens are then pushed to those ranks, and fetched by the others."""
    hidden, most = (4096, 1100) if world.real_gpu else (4096 if world.device == "cpu" else 256, 16)

    @world.ranks(3)
    def _(r):
        moe, rng = small(r, layout, hidden=hidden, max_tokens=most), np.random.default_rng(0)
        for outside in ([], [1], [0, 1, 2]):
            ids = [rng.integers(-1, 9, (tokens, 3)) for tokens in (16, 0, 5)]
            case = Round(moe.settings, 3, 0, ids=ids)
            routing = moe.route(r.array(case.ids[r.rank]))
            out = r.array(np.zeros(routing.batch_shape, case.dtype)) if r.rank in outside else None
            x, weights = r.array(case.x[r.rank]), r.array(case.weights[r.rank])
            moe.release(moe.dispatch(x, routing))
            batch = moe.dispatch(x, routing, weights, out=out)
            case.check_batch(r, batch, out)
            assert_same_bits(case.combine(r, moe, batch).read(), case.sums(r.rank))


def test_fp8_of_the_caller_passes_through_and_odd_values_quantize_alike(world):
    @world.ranks(2)
    def _(r):
        moe = small(r, "flat", hidden=384, fp8=True)
        case, rng = Round(moe.settings, 2, 2), np.random.default_rng(0)
        case.wire = [
            (rng.integers(0, 256, x.shape, np.uint8).view(FP8), rng.random((len(x), 3), np.float32))
            for x in case.x
        ]
        x, scales = map(r.array, case.wire[r.rank])
        batch = moe.dispatch(
            x, r.array(case.ids[r.rank]), r.array(case.weights[r.rank]), scales=scales
        )
        case.check_batch(r, batch)
        assert_same_bits(case.combine(r, moe, batch).read(), case.sums(r.rank))

        odd = np.zeros((1, 384), case.dtype)
        odd[0, [0, 1, 128, 129]] = np.nan, 7, -np.inf, -1
        batch = moe.dispatch(r.array(odd), r.array(np.array([[3 * r.rank, -1, -1]])))
        assert r.part(batch.tokens).read().view(np.uint8)[0, [0, 1, 128, 129, 256]].tolist() == [
            127,
            126,
            127,
            128,
            0,
        ]
        assert r.part(batch.scales).read().tolist() == [[7 / 448, np.inf, np.float32(1e-4) / 448]]


@pytest.mark.parametrize("layout", ["expert_major", "grouped"])
@pytest.mark.also_on("hosts", layout="grouped")
def test_fp8_takes_no_memory_for_results_unless_asked_and_combines_alike(world, layout):
    dtype = "bfloat16" if world.hosts else "float32"

    @world.ranks(3)
    def _(r):
        for results, hidden in [(False, 1), (False, 37), (False, 128), (True, 128)]:
            moe = small(r, layout, hidden=hidden, dtype=dtype, fp8=True, results=results)
            case = Round(moe.settings, 3, hidden)
            routing = moe.route(r.array(case.ids[r.rank]))
            batch = case.dispatch(r, moe)
            case.check_batch(r, batch)
            assert (batch.results is not None) == results
            if not results:
                with pytest.raises(symwin.InvalidArgument, match="needs the option results"):
                    case.combine(r, moe, batch, send_only=True)
            assert_same_bits(case.combine(r, moe, batch, True).read(), case.sums(r.rank))
            x, _ = moe.dispatch_backward(routing, r.array(case.results(r.rank)))
            assert_same_bits(r.part(x).read(), case.sums(r.rank, weighted=False))


@pytest.mark.parametrize("layout", ["grouped", "rank_major"])
def test_strided_and_unaligned_arrays(world, layout):
    def awkward(r, values, kind):
        if kind == "unaligned":
            flat, untouched = r.guarded(values.ravel(), shift=1)
            return flat.like(lambda x: x.reshape(values.shape)), untouched
        if kind == "transposed":
            return r.array(np.ascontiguousarray(values.T)).like(lambda x: x.T), lambda: True
        wider = r.array(np.concatenate([values, values], -1))
        other = wider[..., values.shape[-1] :]
        return wider[..., : values.shape[-1]], lambda: other.read().tobytes() == values.tobytes()

    @world.ranks(2)
    def _(r):
        for fp8, kind in [
            (f, k) for f in (False, True) for k in ("unaligned", "transposed", "pitched")
        ]:
            moe = small(r, layout, hidden=48, fp8=fp8)
            case = Round(moe.settings, 2, 3, ids=[[[0, 4, 5]] * 5, [[1, 1, 3]] * 4])
            x, ids, weights = (
                awkward(r, a[r.rank], kind)[0] for a in (case.x, case.ids, case.weights)
            )
            routing = moe.route(ids)
            tokens, kept = awkward(
                r, np.ones(routing.batch_shape, FP8 if fp8 else case.dtype), kind
            )
            batch = moe.dispatch(x, routing, weights, out=tokens)
            assert batch.tokens is tokens
            case.check_batch(r, batch, tokens)
            out, untouched = awkward(r, np.ones_like(case.x[r.rank]), kind)
            assert moe.combine(batch, awkward(r, case.results(r.rank), kind)[0], out=out) is out
            assert_same_bits(out.read(), case.sums(r.rank))
            assert kept() and untouched()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_routing_serves_experts_with_other_rows(world, layout):
    @world.ranks(2)
    def _(r):
        maker = small(r, layout, hidden=8, dtype="float32")
        moe = small(r, layout, fp8=True, allocator=lambda *form: r.array(np.zeros(*form)))
        case = Round(moe.settings, 2, seed=0)
        routing = maker.route(r.array(case.ids[r.rank]))
        del maker
        batch = moe.dispatch(r.array(case.x[r.rank]), routing, r.array(case.weights[r.rank]))
        case.check_batch(r, batch)
        assert_same_bits(case.combine(r, moe, batch).read(), case.sums(r.rank))


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("layout", ["grouped", "flat"])
@pytest.mark.also_on("hosts", size=3)
def test_a_backward_pass_sends_no_routing_that_a_released_batch_has_left(world, layout, size):
    @world.ranks(size)
    def _(r):
        moe = small(r, layout, in_flight=2)
        first, second = (Round(moe.settings, size, seed) for seed in (3, 4))
        routing, other = (moe.route(r.array(case.ids[r.rank])) for case in (first, second))

        def dispatch(case, routing, **options):
            weights = r.array(case.weights[r.rank])
            return moe.dispatch(r.array(case.x[r.rank]), routing, weights, **options)

        def is_one_call(case):
            """Checks a backward pass."""
            rows, before = case.results(r.rank), r.comm.calls
            ones = np.ones((len(rows), *[3][case.by_expert :]), np.float32)
            x, weights = moe.dispatch_backward(routing, r.array(rows), r.array(ones))
            assert_same_bits(r.part(x).read(), case.sums(r.rank, weighted=False))
            np.testing.assert_array_equal(r.part(weights).read(), case.ids[r.rank] >= 0)
            return r.comm.calls == before + 1

        moe.release(dispatch(first, routing))
        assert is_one_call(first) and not is_one_call(first)

        held = dispatch(first, routing)
        assert not is_one_call(first)
        first.check_batch(r, held)
        moe.release(held)
        moe.release(dispatch(second, other))
        assert not is_one_call(first)

        moe.release(dispatch(first, routing, send_only=True))
        assert not is_one_call(first)

        moe.release(dispatch(first, routing))
        routing.update(r.array(second.ids[r.rank]))
        assert not is_one_call(second)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.also_on("hosts", layout="expert_major")
def test_a_routing_is_reused_and_updated_and_serves_the_backward_pass(world, layout):
    @world.ranks(3)
    def _(r):
        moe, routing = small(r, layout), None
        for seed in range(2):
            case = Round(moe.settings, 3, seed)
            ids = r.array(case.ids[r.rank])
            routing = routing or moe.route(ids)
            routing.update(ids)
            ids.write(99)
            for _ in range(2):
                batch = moe.dispatch(
                    r.array(case.x[r.rank]), routing, r.array(case.weights[r.rank])
                )
                case.check_batch(r, batch)
                assert_same_bits(case.combine(r, moe, batch).read(), case.sums(r.rank))

            # Each weight's gradient says which rank, row and choice it came from.
            shape, each = batch.weights.shape, 1 if case.by_expert else 3
            marks = (np.arange(np.prod(shape), dtype=np.float32) + 1000 * r.rank + 1).reshape(shape)
            x, weights = moe.dispatch_backward(
                routing, r.array(case.results(r.rank)), r.array(marks)
            )
            assert_same_bits(r.part(x).read(), case.sums(r.rank, weighted=False))
            weights = r.part(weights).read()
            for (token, k), expert in np.ndenumerate(case.ids[r.rank]):
                home = expert // case.share
                row = expert >= 0 and case.place(home)[0][case.bin_of(expert), r.rank, token]
                assert weights[token, k] == (expert >= 0) * (
                    row * each + k % each + 1000 * home + 1
                )


@pytest.mark.parametrize(("layout", "fp8"), [("expert_major", False), ("grouped", True)])
@pytest.mark.also_on("hosts", layout="expert_major")
def test_a_combines_own_weights_take_the_place_of_the_dispatchs(world, layout, fp8):
    @world.ranks(2)
    def _(r):
        moe = small(r, layout, fp8=fp8)
        for seed, (in_place, halves) in enumerate([(True, False), (False, False), (False, True)]):
            ids = list(np.random.default_rng(seed).integers(-1, 6, (2, 6, 3)))
            case = Round(moe.settings, 2, seed, ids=ids)
            batch = case.dispatch(r, moe)
            case.check_batch(r, batch)
            case.weights = [weights * 3 + 1 for weights in case.weights]
            weights = r.array(case.weights[r.rank])
            if not in_place:
                weights = r.array(case.weights[r.rank].T.copy()).like(np.transpose)
            with pytest.raises(symwin.InvalidArgument, match="weights must be 6 rows of 3"):
                case.combine(r, moe, batch, weights=weights[:5])
            out = case.combine(
                r, moe, batch, in_place, weights=weights, send_only=halves and not fp8
            )
            moe.complete(batch, stream=r.stream)
            assert_same_bits(out.read(), case.sums(r.rank))
        case = Round((moe := small(r, "rank_major")).settings, 2, 0, ids=ids)
        with pytest.raises(symwin.InvalidArgument, match="rank_major applies no weights"):
            case.combine(r, moe, case.dispatch(r, moe), weights=weights)


@pytest.mark.parametrize(("layout", "fp8"), [("expert_major", False), ("grouped", True)])
@pytest.mark.also_on("hosts", layout="expert_major")
def test_a_combines_own_ids_reorder_repeat_and_drop_choices(world, layout, fp8):
    @world.ranks(2)
    def _(r):
        moe = small(r, layout, fp8=fp8)
        for seed, (in_place, halves) in enumerate([(True, False), (False, False), (False, True)]):
            rng = np.random.default_rng(seed)
            sent = rng.integers(-1, 6, (2, 6, 3))
            own = np.take_along_axis(sent, rng.integers(0, 3, sent.shape), 2)
            own[rng.random(own.shape) < 0.2] = -1
            case, after = (Round(moe.settings, 2, seed, ids=list(ids)) for ids in (sent, own))
            batch = case.dispatch(r, moe)
            ids, weights = r.array(after.ids[r.rank]), r.array(after.weights[r.rank])
            if not in_place:
                ids = r.array(after.ids[r.rank].T.copy()).like(np.transpose)
            for text, options in [
                ("needs their weights", {"ids": ids}),
                ("ids must be 6 rows of 3", {"ids": ids[:5], "weights": weights}),
                ("the ids are float32", {"ids": weights, "weights": weights}),
            ]:
                with pytest.raises(symwin.InvalidArgument, match=text):
                    case.combine(r, moe, batch, **options)
            options = {"ids": ids, "weights": weights, "send_only": halves and not fp8}
            out = case.combine(r, moe, batch, in_place, **options)
            moe.complete(batch, stream=r.stream)
            assert_same_bits(out.read(), after.sums(r.rank))


@pytest.mark.parametrize("layout", ["grouped", "flat"])
@pytest.mark.also_on("hosts", layout="flat")
def test_an_exact_routing_adds_up_the_ranks_counts(world, layout):
    @world.ranks(3)
    def _(r):
        moe = small(r, layout, num_experts=7, max_tokens=40)
        for seed, step in enumerate([1, 2]):
            case = Round(moe.settings, 3, seed)
            counts = np.random.default_rng(seed).integers(-9, 1 << 31, (3, 7 * step), np.int32)
            ids, own = r.array(case.ids[r.rank]), r.array(counts[r.rank])[::step]
            routing = moe.route(ids, counts=own)
            assert routing.totals == counts[:, ::step].sum(0)[moe.local_experts].tolist()
            batch = moe.dispatch(r.array(case.x[r.rank]), routing, r.array(case.weights[r.rank]))
            case.check_batch(r, batch)
            moe.release(batch)
        routing.update(ids)
        assert routing.totals is None
        with pytest.raises(symwin.InvalidArgument, match="counts must be 1 rows of 7 in int32"):
            moe.route(ids, counts=own[:6])
        with pytest.raises(symwin.InvalidArgument, match="only a routing of exact size"):
            small(r, layout, max_tokens=40, capacity=8).route(ids, counts=own)


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.also_on("hosts", in_flight=1)
@pytest.mark.quick
def test_two_batches_in_flight(world, in_flight):
    @world.ranks(3)
    def _(r):
        moe = small(r, in_flight=in_flight)
        assert r.comm.memory_stats()["windows"] == symwin.Experts.memory_bytes(3, **moe.settings)
        for turn in range(3):
            cases = [Round(moe.settings, 3, [turn, i]) for i in range(2)]
            batches = [case.dispatch(r, moe, send_only=True) for case in cases]
            with pytest.raises(symwin.InvalidArgument, match="2 batches are in flight"):
                cases[0].dispatch(r, moe)
            r.barrier()
            pairs, outs = list(zip(cases, batches, strict=True))[:: 1 - turn % 2 * 2], []
            for case, batch in pairs:
                moe.complete(batch, stream=r.stream)
                case.check_batch(r, batch)
                outs.append(case.combine(r, moe, batch, send_only=True))
            for (case, batch), out in zip(pairs, outs, strict=True):
                moe.complete(batch, stream=r.stream)
                assert_same_bits(out.read(), case.sums(r.rank))


def test_a_send_ends_without_its_peer(world, tmp_path):
    @world.ranks(2)
    def _(r):
        moe = small(r)
        case = Round(moe.settings, 2, 0)
        if r.rank == 1:
            meet_on_host(tmp_path, r)
        batch = case.dispatch(r, moe, send_only=True)
        r.sync()
        if r.rank == 0:
            meet_on_host(tmp_path, r)
        moe.complete(batch, stream=r.stream)
        case.check_batch(r, batch)


@pytest.mark.also_on("hosts")
def test_batches_that_are_released_or_dropped_need_no_combine(world):
    @world.ranks(3)
    def _(r):
        moe = small(r, "flat", capacity=18)
        for seed in range(8):
            case = Round(moe.settings, 3, seed)
            batch = case.dispatch(r, moe, send_only=seed == 2)
            if seed == 3:
                case.combine(r, moe, batch, send_only=True)
            if seed in (1, 4, 7):
                case.check_batch(r, batch)
            if seed < 5:
                moe.release(batch)
            del batch
            r.kept.clear()
        case.play(r, moe)


@pytest.mark.parametrize("masking", [False, True])
@pytest.mark.also_on("hosts")
def test_a_release_without_complete_does_not_overtake_a_slow_ranks_combine(world, masking):
    @world.ranks(2)
    def _(r):
        moe = small(r, masking=masking)
        case = Round(moe.settings, 2, seed=0)
        inputs = [r.array(values[r.rank]) for values in (case.x, case.ids, case.weights)]
        batch = moe.dispatch(*inputs)
        out = case.combine(r, moe, batch, send_only=True)
        time.sleep(0.3 * r.rank)
        moe.complete(batch, stream=r.stream)
        for _ in range(3):
            moe.release(moe.dispatch(*inputs, send_only=True))
        assert_same_bits(out.read(), case.sums(r.rank))
        case.play(r, moe)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.also_on("hosts", layout="flat")
def test_any_order_of_halves_and_releases_with_a_rank_that_lags(world, layout):
    def life(r, moe, case, rng):
        """One batch's calls. The other batch may make some of its own wherever this yields."""
        routing, halves = moe.route(r.array(case.ids[r.rank])), rng.random(2) < 0.6
        x, weights = r.array(case.x[r.rank]), r.array(case.weights[r.rank])
        batch = moe.dispatch(x, routing, weights, send_only=bool(halves[0]))
        yield
        if (stages := rng.integers(4)) > 0:
            moe.complete(batch, stream=r.stream)
            case.check_batch(r, batch)
            yield
        if stages > 1:
            out = case.combine(r, moe, batch, send_only=bool(halves[1]))
            yield
        if stages > 2:
            moe.complete(batch, stream=r.stream)
            assert_same_bits(out.read(), case.sums(r.rank))
        moe.release(batch)
        if rng.random() < 0.3:
            sums, _ = moe.dispatch_backward(routing, r.array(case.results(r.rank)))
            assert_same_bits(r.part(sums).read(), case.sums(r.rank, weighted=False))

    @world.ranks(3)
    def _(r):
        moe = small(r, layout, in_flight=2)
        for seed in range(SEEDS):
            rng, lives = np.random.default_rng(seed), {}
            for turn in range(30):
                time.sleep(0.005 * (rng.integers(6) == r.rank))
                which, case = rng.integers(2), Round(moe.settings, 3, turn)
                if next(lives.setdefault(which, life(r, moe, case, rng)), "ended"):
                    del lives[which]
            for rest in lives.values():
                list(rest)


def test_an_allocator_makes_the_outputs_at_their_exact_size(world):
    @world.ranks(2)
    def _(r):
        asked = []

        def allocator(shape, dtype):
            asked.append(shape)
            return r.array(np.zeros(shape, dtype))

        moe = small(r, "grouped", alignment=4, allocator=allocator)
        case = Round(moe.settings, 2, 5)
        batch = case.dispatch(r, moe)
        case.check_batch(r, batch, batch.tokens)
        out = moe.combine(batch, r.array(case.results(r.rank)))
        assert_same_bits(out.read(), case.sums(r.rank))
        assert asked == [(case.place(r.rank)[2][-1], 40), case.x[r.rank].shape]


@pytest.mark.only("cuda", "mock")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.also_on("hosts", layout="grouped")
def test_a_graph_replays_with_new_routings_and_eager_calls_between(world, layout):
    @world.ranks(2)
    def _(r):
        capacity = {"capacity": 36} if layout in ("grouped", "flat") else {}
        moe, rng = small(r, layout, **capacity), np.random.default_rng(0)
        cases = [
            Round(moe.settings, 2, i, ids=list(rng.integers(-1, 6, (2, 6, 3)))) for i in range(12)
        ]
        x, weights = r.array(cases[0].x[0]), r.array(cases[0].weights[0])
        ids, y = r.array(np.zeros((6, 3), np.int64)), r.array(cases[0].results(r.rank))
        halves = layout in ("grouped", "rank_major")
        # Making the output must not free this window, which would wait for the GPU.
        r.comm.window(1, "int32"), r.barrier(), r.sync()
        with r.stream.capture() as replay:
            batch = moe.dispatch(x, ids, weights, send_only=halves)
            moe.complete(batch, stream=r.stream)
            out = r.part(moe.combine(batch, y, send_only=halves))
            moe.complete(batch, stream=r.stream)
        for turn, case in enumerate(cases):
            for buffer, values in [(x, case.x), (ids, case.ids), (weights, case.weights)]:
                buffer.write(values[r.rank])
            y.write(case.results(r.rank))
            replay()
            assert_same_bits(out.read(), case.sums(r.rank))
            if turn % 3 == 0:
                cases[turn - 1].play(r, moe)
                r.barrier()


@pytest.mark.only("cpu", "cuda")
@pytest.mark.only("threads")
def test_a_batch_of_several_gib(world):
    if not world.real_gpu and not os.environ.get("SYMWIN_TEST_HUGE"):
        pytest.skip("it takes 8 GB; set SYMWIN_TEST_HUGE=1")

    @world.ranks(2, timeout=120.0)
    def _(r):
        moe = small(r, num_experts=256, hidden=7168, top_k=1, max_tokens=1024)
        x = (
            np.random.default_rng(r.rank)
            .standard_normal((1024, 7168), np.float32)
            .astype("bfloat16")
        )
        batch = moe.dispatch(r.array(x), r.array(np.full((1024, 1), 255)))
        assert batch.tokens.shape == (128, 2048, 7168)
        assert r.part(batch.counts).read()[-1] == 2048 * r.rank
        assert_same_bits(r.part(moe.combine(batch, batch.tokens, stream=r.stream)).read(), x)
