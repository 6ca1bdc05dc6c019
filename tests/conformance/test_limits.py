"""Sizes past 32 bits, and what a communicator costs."""

import os

import numpy as np
import pytest

from harness import cuda

pytestmark = pytest.mark.slow


def host_bytes_free():
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if "MemAvailable" in line)


@pytest.mark.only("cpu", "cuda")
@pytest.mark.parametrize(("kind", "count"), [("plain", 2**31 + 8), ("window", 2**32 + 8)])
def test_past_two_and_four_gibibytes(world, kind, count):
    if not world.real_gpu and (world.mode == "processes" or host_bytes_free() < 3 * count):
        pytest.skip("runs once on the CPU, and only with memory to spare")
    if world.real_gpu and world.mode == "processes" and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ:
        pytest.skip("too slow where processes take turns on the GPU")

    @world.ranks(2)
    def _(r):
        # A block's length is no power of two, so an offset that wraps lands on other values.
        block = (np.arange(251 * 100_003) % 251).astype(np.uint8)
        x, own, seen = r.memory(count, kind), block + np.uint8(r.rank), block.copy()
        spans = [(start, min(block.size, count - start)) for start in range(0, count, block.size)]
        for start, length in spans:
            r.copy(own.ctypes.data, x.address + start, length)
        r.comm.all_reduce(x)
        expected = 2 * block + np.uint8(1)
        for start, length in spans:
            r.copy(x.address + start, seen.ctypes.data, length)
            assert np.array_equal(seen[:length], expected[:length]), start


@pytest.mark.only("cpu", "cuda")
@pytest.mark.only("threads")
def test_a_put_of_exactly_four_gibibytes(world):
    count = 2**32
    if not world.real_gpu and host_bytes_free() < 3 * count:
        pytest.skip("needs memory to spare")

    @world.ranks(2)
    def _(r):
        window, ready = r.comm.window(count, "uint8"), r.comm.signals(1)[0]
        own, mark = r.part(window.local), np.zeros(1, np.uint8)
        places = [0, 2**31 - 1, 2**31, count - 1]
        if r.rank == 0:
            for value, place in enumerate(places, 1):
                mark[0] = value
                r.copy(mark.ctypes.data, own.address + place, 1)
            return window.put(1, own, signal=ready), r.sync()
        ready.wait(stream=r.stream)
        for value, place in enumerate(places, 1):
            r.copy(own.address + place, mark.ctypes.data, 1)
            assert mark[0] == value


@pytest.mark.only("cuda")
@pytest.mark.only("threads")
def test_a_rank_takes_at_most_64_mib_and_one_for_its_record(world):
    def used(r):
        r.barrier()
        r.sync()
        return cuda.free_bytes()

    def unused():
        cuda.use(0)
        return cuda.free_bytes()

    during = min(world.run(8, used))
    assert 0 < world.workers.run([unused])[0] - during <= 8 * (65 << 20)
