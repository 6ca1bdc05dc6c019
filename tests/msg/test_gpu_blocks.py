"""Lists of blocks between the GPU memory of two processes.

On the mock, a real UCX poses as one that reaches and maps it (tests/host/ucx_gpu.cpp).
"""

import asyncio
import contextlib
import ctypes
import logging.handlers
import os
import signal
import threading
import types

import numpy as np
import pytest

import symwin
from harness import cuda
from harness.mock import build_ucx_wrapper
from harness.rank import Rank
from harness.workers import Workers
from symwin import msg

from .peers import process, serving

BLOCKS, OWN_BLOCKS, BYTES = 700, 600, 8192
HERE = np.random.default_rng(1).permutation(OWN_BLOCKS)[:300]
THERE = np.random.default_rng(2).permutation(BLOCKS)[:300]


def play(environment, body):
    workers = Workers(environment | {"SYMWIN_LOG": "debug"})
    try:
        workers.run([lambda: asyncio.run(body())])
    finally:
        workers.stop()


@pytest.fixture(scope="module")
def mocks(mock):
    return mock | {"SYMWIN_UCX_LIBRARY": str(build_ucx_wrapper("ucx_gpu.cpp"))}


def first_gpu():
    return Rank(types.SimpleNamespace(rank=0, size=1, device=cuda.device(), poll=lambda: None))


def random_blocks(count):
    return np.random.default_rng(count).integers(1, 256, (count, BYTES), np.uint8)


async def own(port, kind):
    """Exposes blocks inside a larger allocation, which it shows whenever it is asked."""
    from harness import cuda
    from harness.rank import Buffer
    from msg.test_gpu_blocks import BLOCKS, first_gpu, random_blocks

    r, whole = first_gpu(), random_blocks(BLOCKS + 2)
    if kind == "pooled":
        address = cuda.make("cuMemAllocAsync", whole.nbytes, r.stream.ptr)
        memory = Buffer(r, address, np.empty_like(whole)).write(whole)
    else:
        memory = whole if kind == "host" else r.array(whole)
    endpoint = await msg.connect("127.0.0.1", port)
    with msg.default_worker().expose(memory[1:-1]) as region:
        await endpoint.send(region.key)
        await endpoint.recv()
    while True:
        await endpoint.send(memory if kind == "host" else memory.read())
        await endpoint.recv()


@contextlib.asynccontextmanager
async def attached(kind="plain"):
    """Gives the owner's process, the endpoint and the region, which its owner has withdrawn."""
    async with serving() as (port, accept), process(own, port, kind) as owner:
        endpoint = await accept()
        with await endpoint.attach(bytes(await endpoint.recv())) as remote:
            assert np.array_equal(await owners_memory(endpoint), random_blocks(BLOCKS + 2))
            yield owner, endpoint, remote


async def owners_memory(endpoint):
    await endpoint.send(b"show")
    await endpoint.recv_into(whole := np.empty((BLOCKS + 2, BYTES), np.uint8))
    return whole


async def get_and_put(kind="plain"):
    """Checks every byte on both sides, and gives symwin's reasons for going block by block."""
    logging.getLogger("symwin").addHandler(log := logging.handlers.BufferingHandler(1 << 20))
    r, mine, theirs = first_gpu(), random_blocks(OWN_BLOCKS), random_blocks(BLOCKS + 2)
    cache = r.array(mine)
    async with attached(kind) as (_, endpoint, remote):
        for call in remote.get_blocks, remote.put_blocks:
            with pytest.raises(symwin.InvalidArgument, match=f"no block {BLOCKS} in the region"):
                await call(cache, [0, 2], [0, BLOCKS], block_bytes=BYTES)

        await remote.get_blocks(cache, HERE, THERE, block_bytes=BYTES)
        mine[HERE] = theirs[1:-1][THERE]
        assert np.array_equal(cache.read(), mine)

        # The put must wait for this copy on the buffer's stream.
        late = r.array(mine := ~mine)
        r.stream.copy(late.address, cache.address, mine.nbytes)
        await remote.put_blocks(cache, HERE, THERE[::-1], block_bytes=BYTES)
        await endpoint.flush()
        theirs[1:-1][THERE[::-1]] = mine[HERE]
        assert np.array_equal(await owners_memory(endpoint), theirs)

        # Blocks of an odd size: a run of three, and the last that each side has.
        own_blocks, blocks = mine.reshape(-1, 3), theirs[1:-1].ravel()[:-2].reshape(-1, 3)
        here, there = [5, 6, 7, len(own_blocks) - 1], [1, 2, 3, len(blocks) - 1]
        await remote.get_blocks(cache, here, there, block_bytes=3)
        own_blocks[here] = blocks[there]
        assert np.array_equal(cache.read(), mine)
    return [line for record in log.buffer if "one by one" in (line := record.getMessage())]


def ucx_accesses():
    return ctypes.CDLL(os.environ["SYMWIN_UCX_LIBRARY"]).mock_accesses()


def test_scattered_blocks_move_in_batches_on_a_gpu(gpu):
    async def body():
        reasons = await get_and_put()
        can_map = not cuda.HIP and [*map(int, msg.ucx_version().split("."))] >= [1, 21]
        assert not (can_map and reasons), reasons

    play(gpu, body)


@pytest.mark.parametrize(("driver", "batches"), [("13000", 5), ("12040", 0)])
def test_scattered_blocks_go_to_the_driver_and_not_to_ucx(mocks, driver, batches):
    async def body():
        assert not await get_and_put()
        assert (cuda.status("mock_batches"), ucx_accesses()) == (batches, 0)

    play(mocks | {"MOCK_DRIVER_VERSION": driver}, body)


@pytest.mark.parametrize("kind", ["pooled", "host", "refused"])
def test_blocks_that_cannot_be_batched_go_through_ucx(mocks, kind):
    async def body():
        cuda.call("mock_refuse_batches", kind == "refused")
        assert len(await get_and_put(kind)) == 3 and ucx_accesses() > 500

    play(mocks, body)


async def is_pending(*tasks):
    return not (await asyncio.wait(tasks, timeout=0.2))[0]


@pytest.mark.parametrize("later", ["flush", "close"])
def test_a_flush_and_a_close_wait_for_a_batch(mocks, later):
    async def body():
        cache = first_gpu().array(random_blocks(OWN_BLOCKS))
        async with attached() as (_, endpoint, remote):
            with cuda.limited("mock_hold_batches"):
                put = asyncio.create_task(remote.put_blocks(cache, HERE, THERE, block_bytes=BYTES))
                assert await is_pending(put)
                # A cancelled call keeps its buffer for as long as the GPU reads it.
                put.cancel()
                waiting = asyncio.create_task(getattr(endpoint, later)())
                assert await is_pending(put, waiting)
            await asyncio.wait([put])
            await waiting
            if later == "flush":
                arrived = (await owners_memory(endpoint))[1:-1][THERE]
                assert np.array_equal(arrived, cache.read()[HERE])

    play(mocks, body)


@pytest.mark.kills
def test_a_dead_owner_fails_the_batch_under_way_and_later_ones(mocks):
    async def body():
        cache = first_gpu().array(random_blocks(OWN_BLOCKS))
        async with attached() as (owner, _, remote):
            cuda.call("mock_hold_batches", True)
            get = asyncio.create_task(remote.get_blocks(cache, HERE, THERE, block_bytes=BYTES))
            assert await is_pending(get)
            owner.signal(signal.SIGKILL)
            threading.Timer(1.5, cuda.call, ("mock_hold_batches", False)).start()
            for call in get, remote.put_blocks(cache, HERE, THERE, block_bytes=BYTES):
                with pytest.raises(symwin.PeerLost):
                    await call

    play(mocks, body)
