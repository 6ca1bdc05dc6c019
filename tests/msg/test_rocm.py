"""ROCm buffers, on the mock of HIP and a real UCX that poses as having ROCm (tests/host)."""

import asyncio
import threading

import numpy as np
import pytest

import symwin
from harness import cuda
from harness.mock import build_ucx_wrapper
from harness.rank import Buffer, Rank
from harness.workers import Workers
from symwin import msg

from .peers import MIB, pair, pattern


@pytest.fixture(scope="module")
def play(hipmock):
    """Runs `body(rank)`, a coroutine, in a process with one AMD GPU."""
    workers = Workers(hipmock | {"SYMWIN_UCX_LIBRARY": str(build_ucx_wrapper("ucx_gpu.cpp"))})

    def in_worker(body):
        with symwin.init(device="hip:1", timeout=60) as comm:
            asyncio.run(body(Rank(comm)))

    yield lambda body: workers.run([lambda: in_worker(body)])
    workers.stop()


def test_frames_of_both_memories_arrive_in_their_own(play):
    @play
    async def _(r):
        worker = msg.Worker(allocators={"rocm": r.memory})
        assert worker.memory_types == ["host", "rocm"]
        async with pair(worker) as (a, b):
            for nbytes in 1, 5000, 50_000, MIB + 3:
                values = pattern(nbytes)
                frames = [b"head", r.array(values), values]
                _, got = await asyncio.gather(a.send_frames(frames), b.recv_frames())
                assert got[0] == b"head" and got[2] == bytes(values)
                assert isinstance(got[1], Buffer) and np.array_equal(got[1].read(), values)

                (on_gpu, untouched), on_host = r.guarded(values * 0), bytearray(nbytes)
                await asyncio.gather(a.send(values), b.recv_into(on_gpu))
                await asyncio.gather(a.send(on_gpu), b.recv_into(on_host))
                assert on_host == bytes(values) and untouched()


def test_a_send_waits_for_its_buffers_stream_and_lets_other_threads_run(play):
    @play
    async def _(r):
        x, late = r.array(pattern(99) * 0), r.array(pattern(99))
        comms = symwin.Comm.local(2, device="hip:1", timeout=60)
        async with pair() as (a, b):
            comms[0].barrier(stream=r.stream)
            r.stream.copy(late.address, x.address, 99)
            threading.Timer(0.2, comms[1].barrier, kwargs={"stream": cuda.Stream()}).start()
            await a.send(x)
            assert (await b.recv_into(got := bytearray(99)), got) == (99, bytes(pattern(99)))
        comms[0].synchronize(stream=r.stream)


def test_put_and_get(play):
    @play
    async def _(r):
        memory, got = r.array(np.zeros(MIB + 1, np.uint8)), r.memory(MIB)
        async with pair() as (a, _):
            with msg.default_worker().expose(memory) as region, await a.attach(region.key) as far:
                await far.put(r.array(pattern(MIB)), offset_bytes=1)
                await a.flush()
                await far.get(got, offset_bytes=1)
        assert np.array_equal(got.read(), pattern(MIB))
        assert np.array_equal(memory.read()[1:], pattern(MIB))


def test_dask_keeps_frames_on_the_device(play):
    @play
    async def _(r):
        import dask
        from distributed.comm import connect, listen
        from distributed.protocol import to_serialize
        from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

        Buffer.nbytes = property(lambda buffer: buffer.view.nbytes)
        cuda_serialize.register(Buffer)(lambda buffer: ({}, [buffer]))
        cuda_deserialize.register(Buffer)(lambda _, frames: frames[0])
        dask.config.set({"distributed.comm.symwin.allocators": {"rocm": r.memory}})
        accepted = asyncio.Queue()
        async with listen("symwin://", accepted.put) as listener:
            client = await connect(listener.contact_address)
            server, sent = await accepted.get(), r.array(pattern(MIB))
        assert await client.write({"x": to_serialize(sent)}) > MIB
        got = (await server.read())["x"]
        assert got.address != sent.address and np.array_equal(got.read(), pattern(MIB))
        await asyncio.gather(client.close(), server.close())
