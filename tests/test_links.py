"""The bytes on the busiest link of each large collective, against the least that it could carry.

Eight of the mock's GPUs hang on one switch, so each has one link in and one out.
"""

import functools
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import symwin
from harness import cuda
from harness.collectives import COLLECTIVES, perform, uneven_counts
from harness.experts import Round, small
from harness.mock import build_mock
from harness.rank import Rank
from harness.workers import Workers

pytestmark = pytest.mark.mock

# The mock's GPU 3 has no peer access.
GPUS = [0, 1, 2, 4, 5, 6, 7, 8]
SIZE, ROOT = len(GPUS), 1
# The floats for each pair of ranks, and those of a buffer that is not split. That is large
# enough for the gate, without which a block sends its first chunk again if a rank is late.
PART = 1 << 18
WHOLE = SIZE * PART
CASES = list(itertools.product(COLLECTIVES, ("plain", "window")))
# The mock's GPUs have this many SMs.
BLOCKS = 10


def shape(name, rank):
    """The floats of the input and of the output, and the least that the busiest link carries."""
    others, counts = (SIZE - 1) * PART, uneven_counts(PART, SIZE)
    columns = list(zip(*counts, strict=True))
    remote = max(sum(row) - row[own] for rows in (counts, columns) for own, row in enumerate(rows))
    return {
        "all_reduce": (WHOLE, WHOLE, 2 * others),
        "reduce_scatter": (WHOLE, PART, others),
        "all_gather": (PART, WHOLE, others),
        "gather": (PART, WHOLE, others),
        "scatter": (WHOLE, PART, others),
        "all_to_all": (WHOLE, WHOLE, others),
        "uneven": (sum(counts[rank]), sum(columns[rank]), remote),
    }.get(name, (WHOLE, WHOLE, WHOLE))


class Switch:
    """A rank on each GPU, of which the first `nvlinked` have NVLink."""

    def __init__(self, pool, nvlinked):
        os.environ["MOCK_NVLINKED"] = str(nvlinked)
        self.pool, job = pool, symwin.unique_id()

        def join(rank):
            r = Rank(symwin.Comm(job, rank, SIZE, device=f"cuda:{GPUS[rank]}", timeout=300))
            kinds = ("plain", "window")
            r.buffers = {kind: [r.memory(8 * WHOLE, kind) for _ in range(2)] for kind in kinds}
            return r

        self.ranks = list(pool.map(join, range(SIZE)))

    def count(self, body):
        """The bytes that `body(rank)` moves between each two GPUs, and those that it reads."""

        def play(r):
            r.use_gpu()
            body(r)
            r.sync()

        def take():
            pairs = itertools.product(GPUS, GPUS)
            crossed = {pair: cuda.make("mock_take_link", *pair) for pair in pairs}
            return crossed, cuda.make("mock_take_loaded")

        take()
        list(self.pool.map(play, self.ranks))
        return take()


def on_switch(nvlinked, body):
    with ThreadPoolExecutor(SIZE) as pool:
        switch = Switch(pool, nvlinked)
        found = body(switch)
        list(pool.map(lambda r: r.comm.close(), switch.ranks))
    return found


def floats(r, kind, *counts):
    return [
        buffer.like(lambda raw, count=count: raw.view("float32")[:count])
        for buffer, count in zip(r.buffers[kind], counts, strict=False)
    ]


def call(name, kind, r, divisor=1):
    x, out = floats(r, kind, *(count // divisor for count in shape(name, r.rank)))
    has_output = r.rank == ROOT or name not in ("reduce", "gather")
    perform(r, name, x, out if has_output else None, ROOT, PART // divisor)


def measure(switch):
    """For each case: the bytes of its busiest link over their bound, and those read from afar."""
    found = {}
    for name, kind in CASES:
        crossed, loaded = switch.count(functools.partial(call, name, kind))
        ends = itertools.product(GPUS, (0, 1))
        busiest = max(sum(n for pair, n in crossed.items() if pair[e] == gpu) for gpu, e in ends)
        found[name, kind] = busiest / (4 * shape(name, 0)[2]), loaded
    return found


@pytest.fixture(scope="module")
def counting():
    library = build_mock("cuda.cpp", "nvrtc.cpp", flags=["-DCOUNT_LINKS"])
    variables = {f"SYMWIN_{name}_LIBRARY": str(library) for name in ("CUDA", "NVRTC", "NVML")}
    workers = Workers(variables | {"SYMWIN_CACHE": f"{library}.cache", "MOCK_GPUS": "9"})
    yield lambda *arguments: workers.run([functools.partial(on_switch, *arguments)])[0]
    workers.stop()


@pytest.fixture(scope="module")
def on_nvlink(counting):
    return counting(9, measure)


@pytest.fixture(scope="module")
def on_pcie(counting):
    return counting(8, measure)


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_the_busiest_link_is_within_a_tenth_of_its_bound(on_nvlink, on_pcie, name, kind):
    assert 0.99 <= on_nvlink[name, kind][0] <= 1.1
    assert 0.99 <= on_pcie[name, kind][0] <= 1.1


def test_with_one_gpu_on_pcie_all_write_where_they_would_read(on_nvlink, on_pcie):
    assert on_nvlink["all_reduce", "plain"][1] and on_nvlink["all_to_all", "window"][1]
    assert not [case for case, (_, loaded) in on_pcie.items() if loaded]


def short_calls(r):
    for name, divisor in itertools.product(COLLECTIVES, (128, 8192)):
        call(name, "window", r, divisor)
    r.barrier()


def norms(r):
    weight = r.array(np.ones(1024, np.float32))
    for tokens in (1, 16, 96):
        x, residual = floats(r, "plain", *[1024 * tokens] * 2)
        x, residual = (a.like(lambda view: view.reshape(-1, 1024)) for a in (x, residual))
        r.comm.all_reduce_rms_norm(x, residual, weight, out=x)


def experts(r):
    for layout, options in [
        ("expert_major", {"fp8": True, "masking": True, "results": True}),
        ("grouped", {"hidden": 1024, "max_tokens": 16}),
        ("rank_major", {}),
    ]:
        moe = small(r, layout, **options)
        Round(moe.settings, SIZE, 1).play(r, moe, in_place=r.rank % 2)


@pytest.mark.parametrize("body", [short_calls, norms, experts])
def test_other_calls_read_nothing_over_pcie(counting, body):
    crossed, loaded = counting(8, lambda switch: switch.count(body))
    assert sum(crossed.values()) and not loaded


@pytest.mark.parametrize("nvlinked", [9, 8], ids=["nvlink", "pcie"])
def test_one_busy_pair_gets_all_the_blocks_and_their_scratch(counting, nvlinked):
    def one_pair(r):
        sends, receives = [0] * SIZE, [0] * SIZE
        sends[1], receives[0] = WHOLE * (r.rank == 0), WHOLE * (r.rank == 1)
        x, out = floats(r, "plain", sum(sends), sum(receives))
        r.comm.all_to_all(x, out, send_counts=sends, recv_counts=receives)

    def all_pairs(r):
        x, out = floats(r, "plain", WHOLE, WHOLE)
        r.comm.all_to_all(x, out, send_counts=[PART] * SIZE, recv_counts=[PART] * SIZE)

    def compare(switch):
        shared = switch.count(all_pairs)[0][4, 5] - 4 * PART
        for block in range(BLOCKS):
            cuda.make("mock_take_block", block)
        alone = switch.count(one_pair)[0][4, 5]
        return shared, alone, [cuda.make("mock_take_block", block) for block in range(BLOCKS)]

    # What crosses a link beside the data is a flag for each block and round.
    flags_of_all, flags_of_one, by_block = counting(nvlinked, compare)
    assert flags_of_one <= 1.1 * flags_of_all
    assert min(by_block) >= 0.95 * 4 * WHOLE / BLOCKS
