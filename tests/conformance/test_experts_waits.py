"""Experts that wait for a late rank leave the GPU to other kernels."""

import time

import numpy as np
import pytest

from harness import cuda, other_job
from harness.experts import Round, choose, small
from harness.reference import assert_same_bits

pytestmark = pytest.mark.only("mock", "cuda")

FORMS = {
    "gated": {"hidden": 2048, "max_tokens": 1024},
    "small": {},
    "released": {},
    "split": {},
    "masked": {"masking": True},
}


@pytest.mark.one_host
@pytest.mark.only("processes")
@pytest.mark.parametrize("form", FORMS)
def test_dispatches_in_opposite_orders_do_not_lock_each_other_out(world, form):
    @world.ranks(2)
    def _(r):
        groups = [(r.comm.split(0), cuda.Stream()) for _ in range(4)]
        shape = {"num_experts": 2, "hidden": 1024, "top_k": 1, "max_tokens": 64} | FORMS[form]
        layers = [
            group.experts(**shape, dtype="float32", layout="rank_major") for group, _ in groups
        ]
        ids = [choose(np.random.default_rng(rank), "uniform", 5, 1, 2) for rank in range(2)]
        case = Round(layers[0].settings, 2, 0, ids=ids)
        inputs = [r.array(values[r.rank]) for values in (case.x, case.ids, case.weights)]
        for moe in layers if form == "released" else []:
            moe.release(moe.dispatch(*inputs)), r.sync()
        batches = []
        with cuda.limited_sms():
            for i in range(4)[:: -1 if r.rank else 1]:
                stream = groups[i][1]
                batches.append(
                    layers[i].dispatch(*inputs, send_only=form == "split", stream=stream)
                )
                layers[i].complete(batches[-1], stream=stream)
                time.sleep(0.02)
            for group, stream in groups:
                group.synchronize(stream=stream)
            r.barrier(), r.sync()
        for batch in batches:
            case.check_batch(r, batch)
        for group, _ in groups:
            group.close()


@pytest.mark.one_host
@pytest.mark.only("threads")
@pytest.mark.parametrize("layout", ["expert_major", "grouped", "rank_major", "flat"])
def test_a_deputy_does_all_the_work_of_a_dispatch_and_a_combine(world, layout):
    @world.ranks(3)
    def _(r):
        moe = small(r, layout, hidden=256 if world.real_gpu else 64)
        for turn in range(3):
            case = Round(moe.settings, 3, turn)
            time.sleep(0.05 * (r.rank == turn))
            batch = case.dispatch(r, moe)
            case.check_batch(r, batch)
            time.sleep(0.05 * (r.rank != turn))
            out = case.combine(r, moe, batch, in_place=turn % 2)
            assert_same_bits(out.read(), case.sums(r.rank))


@pytest.mark.only("threads")
@pytest.mark.parametrize("layout", ["grouped", "flat"])
def test_a_push_ends_although_another_job_holds_most_sms(world, layout, tmp_path):
    other_job.skip_without_ptx(world)
    hidden, max_tokens = (4096, 1024) if world.real_gpu else (256, 16)

    @world.ranks(2)
    def _(r):
        moe = small(r, layout, hidden=hidden, max_tokens=max_tokens)

        def play(seed):
            case = Round(moe.settings, 2, seed)
            moe.release(case.dispatch(r, moe))
            case.play(r, moe)

        play(0)
        with other_job.leaving(3, r, world.real_gpu, tmp_path):
            play(1), play(2)
