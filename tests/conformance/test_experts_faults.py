"""Bad input to dispatch and combine, ranks that disagree, and ranks that are late or dead."""

import time

import numpy as np
import pytest

import symwin
from harness.experts import Round, small
from harness.faults import fault
from harness.rank import await_fault, die_among, meet_on_host
from harness.reference import assert_same_bits

IDS = [[[0, 3, 4]] * 4, [[1, 2, 5]] * 4]


def wait_for(condition):
    """For news that takes another way than the communicator's calls."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.only("cpu")
@pytest.mark.only("threads")
@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"top_k": 33}, "top_k is 33, and must be from 1 to 32"),
        ({"hidden": 0}, "hidden is 0"),
        ({"max_tokens": -1}, "max_tokens is -1"),
        ({"dtype": "int8"}, "the dtype is int8"),
        ({"layout": "wide"}, "unknown layout"),
        ({"alignment": 8}, "only the grouped layout"),
        ({"capacity": 8}, "follows from max_tokens"),
        ({"layout": "flat", "masking": True}, "masking needs a capacity"),
        ({"fp8": True, "masking": True}, "needs the option results"),
        ({"round_scales": True}, "needs fp8"),
        ({"allocator": 3}, "must be a function"),
        ({"num_experts": 1 << 20, "max_tokens": 1 << 20}, "the limit is 2147483647"),
        ({"num_experts": 1 << 10, "max_tokens": 1 << 20, "hidden": 1 << 20}, "do not fit"),
    ],
)
def test_bad_settings_are_refused(world, options, text):
    @world.ranks(1)
    def _(r):
        with pytest.raises(symwin.InvalidArgument, match=text):
            small(r, **options)
        r.barrier()


def test_bad_arguments_are_refused_and_harm_nothing(world):
    @world.ranks(2)
    def _(r):
        moe, other = small(r, max_tokens=4), small(r, max_tokens=4)
        case = Round(moe.settings, 2, 0, ids=IDS)
        x, ids, weights = (r.array(a[r.rank]) for a in (case.x, case.ids, case.weights))
        y, foreign = r.array(case.results(r.rank)), case.dispatch(r, other)

        def refused(text, call, *arguments, **options):
            with pytest.raises(symwin.InvalidArgument, match=text):
                call(*arguments, **options)

        five = r.array(np.zeros((5, 40), case.dtype)), r.array(np.zeros((5, 3), np.int32))
        refused("5 tokens, and max_tokens is 4", moe.dispatch, *five)
        refused("must be 4 rows of 40 in bfloat16, not 200", moe.dispatch, five[0], ids)
        refused("the ids are float32", moe.dispatch, x, weights)
        refused("weights must be 4 rows of 3 in float32", moe.dispatch, x, ids, ids)
        refused("made with fp8", moe.dispatch, x, ids, scales=weights[:, :1])
        refused("output must be 24 rows", moe.dispatch, x, ids, out=x)
        refused("output must be 24 rows", moe.dispatch, x, ids, out=x, send_only=True)
        refused("overlaps the tokens", moe.dispatch, y[0, :4], ids, out=y)
        for setting in {"max_tokens": 5}, {"num_experts": 7}, {"layout": "rank_major"}:
            unlike = small(r, **{"max_tokens": 4} | setting)
            refused("made by other experts, which differ", moe.dispatch, x, unlike.route(ids))
        with r.comm.split(0) as twin:
            alike = twin.experts(**moe.settings).route(ids, stream=r.stream)
            refused("made by another communicator", moe.dispatch, x, alike)
        refused("dispatched by other experts", moe.combine, foreign, y)

        batch = moe.dispatch(x, ids, weights, send_only=True)
        refused("complete the dispatch of batch 1 first", moe.combine, batch, y)
        moe.complete(batch, stream=r.stream)
        refused("output must be 4 rows", moe.combine, batch, y, out=five[0], send_only=True)
        refused("results must be 24 rows", moe.combine, batch, x)
        turned = r.array(np.zeros((8, 3, 40), case.dtype))
        refused(r"like the batch's tokens, \[3, 8, 40\], .* \[8, 3,", moe.combine, batch, turned)
        refused("output must begin like", moe.dispatch, x, ids, out=turned)
        refused("gradient must begin like", moe.dispatch_backward, moe.route(ids), turned)
        refused("overlaps the memory of a batch", moe.combine, batch, r.part(batch.tokens)[::-1])
        refused(
            "overlaps the memory of a batch", moe.combine, batch, y, out=r.part(batch.tokens)[0, :4]
        )
        assert_same_bits(case.combine(r, moe, batch).read(), case.sums(r.rank))
        refused("batch 1 is stale", moe.combine, batch, y)
        newer = moe.dispatch(x, ids, weights)
        refused("batch 1 is stale", moe.combine, batch, y)
        case.check_batch(r, newer)


def test_a_rank_with_too_many_tokens_leaves_no_rank_waiting(world, tmp_path):
    @world.ranks(2, timeout=600.0)
    def _(r):
        moe, count = small(r, max_tokens=4), 5 - r.rank
        x, ids = r.array(np.zeros((count, 40), "bfloat16")), r.array(np.zeros((count, 3), np.int32))
        kind = symwin.PeerLost if r.rank else symwin.InvalidArgument
        meet_on_host(tmp_path, r)
        error = fault(r, kind, lambda: moe.dispatch(x, ids))
        assert error.ranks == [0] if r.rank else "5 tokens, and max_tokens is 4" in str(error)
        r.comm.__exit__(kind, None, None)


@pytest.mark.parametrize(
    ("layout", "bad"), [("expert_major", 6), ("flat", -2), ("rank_major", 1 << 32)]
)
def test_an_id_out_of_range_is_named_with_its_token(world, layout, bad, tmp_path):
    @world.ranks(2)
    def _(r):
        moe = small(r, layout)
        case = Round(moe.settings, 2, 0, ids=IDS)
        ids = case.ids[r.rank].astype(np.int64)
        if r.rank == 0:
            ids[2:, 1] = bad
        x, ids = r.array(case.x[r.rank]), r.array(ids)
        text = f"token 2 names expert {bad}, and there are 6 experts"
        meet_on_host(tmp_path, r)
        if r.rank == 0 or r.stream:
            own = symwin.InvalidUsage if r.stream else symwin.InvalidArgument
            kind = symwin.PeerLost if r.rank else own
            assert text in str(fault(r, kind, lambda: moe.dispatch(x, ids)))
        if not r.stream:
            case.play(r, moe)


@pytest.mark.parametrize(("in_place", "bad"), [(True, 5), (False, -2), (True, 3 + (1 << 32))])
def test_a_combines_id_that_was_not_dispatched_is_named_with_its_token(world, in_place, bad):
    @world.ranks(2)
    def _(r):
        moe = small(r)
        case = Round(moe.settings, 2, 0, ids=IDS)
        batch, ids = case.dispatch(r, moe), case.ids[r.rank].astype(np.int64)
        if r.rank == 0:
            ids[2, 1] = bad
        own = {"ids": r.array(ids), "weights": r.array(case.weights[r.rank])}
        r.barrier()

        def trip():
            case.combine(r, moe, batch, in_place, **own)
            r.barrier()

        error = fault(r, symwin.PeerLost if r.rank else symwin.InvalidUsage, trip)
        assert "choice 1 of token 2 is an expert that the dispatch did not send" in str(error)


@pytest.mark.parametrize(("layout", "needed"), [("grouped", 16), ("flat", 8)])
def test_a_capacity_that_is_passed_gives_both_numbers_and_overruns_nothing(world, layout, needed):
    @world.ranks(2)
    def _(r):
        moe = small(r, layout, capacity=7)
        case = Round(moe.settings, 2, 0, ids=[[[3, 4, -1]] * 4] * 2)
        out, untouched = r.guarded(np.zeros(7 * 40, case.dtype))

        def trip():
            batch = case.dispatch(r, moe, out=out)
            moe.combine(batch, batch.results, stream=r.stream)

        error = fault(r, symwin.InvalidUsage if r.rank else symwin.PeerLost, trip)
        assert f"{needed} rows, and its capacity is 7" in str(error) and untouched()


@pytest.mark.parametrize("layout", ["grouped", "flat"])
@pytest.mark.also_on("hosts", layout="flat")
def test_exact_routings_from_different_calls_give_no_stale_rows(world, layout):
    @world.ranks(2)
    def _(r):
        moe = small(r, layout)
        x = r.array(np.zeros((4, 40), "bfloat16"))
        choices = [[0, 3, -1]] * 4, [[0, 3, -1]] + [[3, -1, -1]] * 3
        routings = [moe.route(r.array(np.int32(ids))) for ids in choices]

        def trip():
            batch = moe.dispatch(x, routings[r.rank])
            moe.combine(batch, batch.results, stream=r.stream)

        error = fault(r, symwin.PeerLost if r.rank else symwin.InvalidUsage, trip)
        assert "5 rows, and its routing has 8: the ranks use routings from different" in str(error)


def test_ranks_with_different_settings_are_named_with_both_values(world):
    @world.ranks(3)
    def _(r):
        error = fault(r, symwin.Mismatch, lambda: small(r, hidden=48 if r.rank == 1 else 40))
        assert error.ranks == [1] and "hidden: ranks 0, 2: 40; rank 1: 48" in str(error)


@pytest.mark.parametrize("stray", ["barrier", "other experts", "send_only", "no combine"])
def test_ranks_in_different_calls_get_a_mismatch(world, stray):
    @world.ranks(3)
    def _(r):
        moe, other = small(r), small(r)
        case, strays = Round(moe.settings, 3, 0), r.rank == 2

        def trip():
            if strays and stray == "barrier":
                return r.barrier()
            own = other if strays and stray == "other experts" else moe
            batch = case.dispatch(
                r, own, send_only=stray == "no combine" or (strays and stray == "send_only")
            )
            own.complete(batch, stream=r.stream)
            if strays and stray == "no combine":
                own.release(batch)
                batch = case.dispatch(r, own, send_only=True)
            else:
                case.combine(r, own, batch, send_only=True)
            own.complete(batch, stream=r.stream)

        error = fault(r, symwin.Mismatch, trip)
        assert 2 in error.ranks and "dispatch" in str(error)
        assert error.ranks == [2] or stray in ("send_only", "no combine")


@pytest.mark.parametrize("send_only", [False, True])
@pytest.mark.also_on("hipmock")
def test_a_late_rank_is_named_or_awaited(world, send_only, tmp_path):
    @world.ranks(2)
    def _(r):
        moe = small(r)
        case = Round(moe.settings, 2, 0, ids=IDS)
        time.sleep(0.1 * r.rank)
        case.play(r, moe, send_only=send_only)
        x, ids, out, outputs = r.array(case.x[0]), r.array(case.ids[0]), r.array(case.x[0]), []
        meet_on_host(tmp_path, r, "played")

        def trip():
            # A GPU's calls must all be queued before the first of them fails.
            r.comm.timeout = 30.0 if r.stream else 0.2
            batch = moe.dispatch(x, ids, send_only=send_only)
            moe.complete(batch, stream=r.stream)
            outputs.extend([r.part(batch.tokens), r.part(batch.weights)])
            outputs.append(moe.combine(batch, batch.tokens, out=out))
            outputs.append(r.part(batch.counts))
            r.comm.timeout = 0.2

        if r.rank == 0:
            error = fault(r, symwin.Timeout, trip)
            assert error.ranks == [1] and str(error).startswith("dispatch")
        if r.rank == 0 and r.stream:
            assert all((array.read().view(np.uint8) == 0xFF).all() for array in outputs[:3])
            assert not outputs[3].read().any()
        meet_on_host(tmp_path, r)
        await_fault(r)
        fault(r, symwin.Timeout, trip)


@pytest.mark.only("cuda", "mock")
def test_a_failed_combine_in_parts_poisons_every_column_and_no_more(world, tmp_path):
    @world.ranks(2)
    def _(r):
        moe = small(r, fp8=True)
        case = Round(moe.settings, 2, 0, ids=IDS)
        batch, y = case.dispatch(r, moe), r.array(case.results(r.rank))
        out, untouched = r.guarded(np.zeros(4 * 40, case.dtype))
        r.sync()
        meet_on_host(tmp_path, r, "dispatched")
        if r.rank == 0:
            moe.combine(batch, y, out=out)
            r.comm.timeout = 0.1
            assert fault(r, symwin.Timeout, r.sync).ranks == [1]
            assert (out.read().view(np.uint8) == 0xFF).all() and untouched()
        await_fault(r)
        fault(r, symwin.Timeout, r.barrier)


@pytest.mark.only("cuda", "mock")
def test_what_a_graph_cannot_do_is_refused(world):
    @world.ranks(1)
    def _(r):
        exact, moe = small(r, "flat"), small(r)
        case = Round(moe.settings, 1, 0, ids=[[[0, 1, 2]]])
        x, ids = r.array(case.x[0]), r.array(case.ids[0])
        batch = moe.dispatch(x, ids)
        with r.stream.capture() as replay:
            with pytest.raises(symwin.InvalidArgument, match=r"exact size .* cannot be captured"):
                exact.dispatch(x, ids)
            with pytest.raises(symwin.InvalidArgument, match="in_flight"):
                moe.dispatch(x, ids)
            moe.combine(batch, batch.tokens, out=x)
        replay()
        r.sync()
        assert "batch 1 is stale" in str(fault(r, symwin.InvalidUsage, replay))
        assert np.isnan(x.read().astype(np.float32)).all()


@pytest.mark.parametrize("layout", ["expert_major", "flat"])
def test_masking_skips_a_late_rank_which_can_come_back(world, layout, tmp_path):
    # Across hosts, what a rank has sent may still be on its way.
    patience = 2.0 if world.hosts else 0.2

    @world.ranks(3)
    def _(r):
        capacity = {"capacity": 54} if layout == "flat" else {}
        moe = small(r, layout, masking=True, **capacity)
        Round(moe.settings, 3, 0).play(r, moe)
        assert moe.masked() == []
        absent = (0, 2) if r.rank == 1 else (1,)
        cases = [Round(moe.settings, 3, seed, absent=absent) for seed in (1, 2, 3)]
        r.barrier()
        r.sync()
        if r.rank == 1:
            meet_on_host(tmp_path, r)
            wait_for(lambda: moe.masked() == list(absent))
        try:
            # The short timeout only begins when the ranks that are on time have heard each other.
            batch = cases[0].dispatch(r, moe, send_only=True)
            r.sync()
            if r.rank != 1:
                meet_on_host(tmp_path, r, "sent", 2)
            r.comm.timeout = patience
            moe.complete(batch, stream=r.stream)
            r.sync()
            r.comm.timeout = 30.0
            cases[0].check_batch(r, batch)
            assert_same_bits(cases[0].combine(r, moe, batch).read(), cases[0].sums(r.rank))
            cases[1].play(r, moe, send_only=True)
            cases[2].play(r, moe)
            assert moe.masked() == list(absent)
        finally:
            meet_on_host(tmp_path, r)
        moe.unmask()
        Round(moe.settings, 3, 4).play(r, moe)
        assert moe.masked() == []


@pytest.mark.also_on("hosts")
def test_a_rank_that_is_masked_between_dispatch_and_combine_adds_nothing(world):
    @world.ranks(2)
    def _(r):
        moe = small(r, masking=True)
        case = Round(moe.settings, 2, 0, ids=IDS)
        batch = case.dispatch(r, moe)
        r.barrier()
        with pytest.raises(symwin.InvalidArgument, match="cannot mask itself"):
            moe.mask([r.rank])
        if r.rank == 0:
            moe.mask([1])
            out = case.combine(r, moe, batch)
        r.barrier()
        if r.rank == 1:
            out = case.combine(r, moe, batch)
        assert_same_bits(out.read(), case.sums(r.rank, skipped=[1 - r.rank]))
        assert moe.masked() == [1 - r.rank]


@pytest.mark.also_on("hosts")
def test_a_rank_that_is_masked_learns_it_before_the_next_signal(world, tmp_path):
    @world.ranks(2)
    def _(r):
        moe = small(r, masking=True, in_flight=2)
        Round(moe.settings, 2, 0, ids=IDS).play(r, moe)
        r.barrier()
        r.sync()
        case = Round(moe.settings, 2, 1, ids=[[[3, 4, 5]] * 2] * 2, absent=[1 - r.rank])
        if r.rank == 0:
            moe.mask([1])
            batches = [case.dispatch(r, moe, send_only=True) for _ in range(2)]
            r.sync()
        meet_on_host(tmp_path, r)
        if r.rank == 1:
            batches = [case.dispatch(r, moe) for _ in range(2)]
        r.barrier()
        for batch in batches:
            moe.complete(batch, stream=r.stream)
            case.check_batch(r, batch)
        assert moe.masked() == [1 - r.rank]


@pytest.mark.only("processes")
@pytest.mark.parametrize("masking", [False, True])
@pytest.mark.also_on("hosts")
@pytest.mark.kills
def test_a_dead_rank_is_named_or_masked_long_before_the_timeout(world, masking, tmp_path):
    @world.ranks(3, timeout=600.0)
    def outcomes(r):
        moe = small(r, masking=masking)
        Round(moe.settings, 3, 0).play(r, moe)
        r.barrier()
        r.sync()
        die_among(tmp_path, r, [0])
        case = Round(moe.settings, 3, 1, absent=[0])
        if not masking:
            return fault(r, symwin.PeerLost, lambda: case.dispatch(r, moe)).ranks
        case.play(r, moe)
        masked = moe.masked()
        r.comm.shrink().close()
        return masked

    assert outcomes == [-9, [0], [0]]
