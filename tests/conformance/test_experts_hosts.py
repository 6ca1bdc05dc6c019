"""What is particular to dispatch and combine across hosts: the bytes that cross, and their way."""

import numpy as np
import pytest

from harness.experts import LAYOUTS, Round, small
from harness.reference import assert_same_bits

pytestmark = pytest.mark.only("hosts")


@pytest.mark.parametrize("hosts", [[0, 0, 1, 1], [0, 1, 1, 1, 2]], ids=["even", "uneven"])
def test_a_token_crosses_once_for_each_host_and_a_result_once(world, hosts):
    size, row_bytes = len(hosts), 8192

    @world.ranks(size, layout=hosts)
    def _(r):
        def rows_sent(call):
            """Routing and signatures come to much less than a row."""
            before = r.comm.network_stats()["sent_bytes"]
            result = call()
            r.sync()
            return result, (r.comm.network_stats()["sent_bytes"] - before) // row_bytes

        rng = np.random.default_rng(0)
        for layout in LAYOUTS:
            capacity = 15 * size if layout in ("grouped", "flat") else None
            moe = small(r, layout, hidden=row_bytes // 2, max_tokens=8, capacity=capacity)
            ids = list(rng.integers(-1, 3 * size, (size, 5, 3)))
            case = Round(moe.settings, size, 0, ids=ids)
            batch, rows = rows_sent(lambda: case.dispatch(r, moe))  # noqa: B023
            reached = [{hosts[e // 3] for e in token if e >= 0} for token in ids[r.rank]]
            assert rows == sum(len(each - {hosts[r.rank]}) for each in reached) > 0
            case.check_batch(r, batch)
            out, rows = rows_sent(lambda: case.combine(r, moe, batch))  # noqa: B023
            assert rows == sum(hosts[s] != hosts[r.rank] for _, s, _ in case.place(r.rank)[0])
            assert_same_bits(out.read(), case.sums(r.rank))


@pytest.mark.parametrize("masking", [False, True])
def test_steps_of_many_parcels(world, masking):
    """Rank 0's tokens go in long runs, and rank 1's in short ones."""
    tokens, hidden = 20, 16384

    @world.ranks(3)
    def _(r):
        moe = small(r, "flat", hidden=hidden, max_tokens=tokens, capacity=60, masking=masking)
        ids = [[[6, 7, -1]] * tokens, [[8, 0, 1], [0, 1, 2]] * (tokens // 2), [[0, 3, 4]] * tokens]
        Round(moe.settings, 3, 0, ids=ids).play(r, moe, in_place=True)


def test_a_masked_rank_is_told_even_if_the_experts_are_dropped_at_once(world):
    @world.ranks(2, timeout=600.0)
    def _(r):
        for _ in range(6):
            moe = small(r, masking=True)
            if r.rank == 0:
                moe.mask([1])
            else:
                Round(moe.settings, 2, 0, absent=[0]).play(r, moe)
            del moe


def test_experts_may_be_dropped_while_their_calls_are_queued(world):
    @world.ranks(3)
    def _(r):
        moe = small(r)
        case = Round(moe.settings, 3, 2)
        inputs = [r.array(values[r.rank]) for values in (case.x, case.ids, case.weights)]
        y, out = r.array(case.results(r.rank)), r.array(case.x[r.rank])
        moe.combine(moe.dispatch(*inputs), y, out=out)
        del moe
        assert_same_bits(out.read(), case.sums(r.rank))
