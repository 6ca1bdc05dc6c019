"""Each call of the asyncio interface. The Rust tests cover the protocol beneath it."""

import array
import asyncio
import gc
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import symwin
from symwin import msg

from .peers import MIB, pair, pattern, same, serving

pytestmark = pytest.mark.quick


async def test_tags_masks_probes_and_claims():
    async with pair() as (a, b):
        for tag in 0x11, 0x22, 2**64 - 1:
            await a.send(str(tag).encode(), tag)
        assert await b.recv(2**64 - 1) == str(2**64 - 1).encode()
        assert b.probe(0x20, mask=0xF0) == msg.Envelope(0x22, b"", (msg.Frame(2, "host"),))
        message = await msg.default_worker().claim(mask=0)
        assert (message.envelope.tag, message.endpoint) == (0x11, b)
        assert b.probe(0x11) is None
        del message
        assert await b.recv(0x11) == b"17"


async def test_a_short_message_reports_its_length_and_a_long_one_both_sizes():
    async with pair() as (a, b):
        for nbytes in 10, 80, 5:
            await a.send(pattern(nbytes))
        buffer = bytearray(80)
        assert await b.recv_into(buffer) == 10
        assert buffer == bytes(pattern(10)) + bytes(70)
        with pytest.raises(symwin.Truncated, match=r"80 bytes.*10 bytes"):
            await b.recv_into(bytearray(10))
        assert await b.recv() == bytes(pattern(5))


async def test_receives_that_allocate_are_writable_and_buffers_are_released():
    async with pair() as (a, b):
        sent = bytearray(b"abc")
        await a.send(sent)
        sent.extend(b"an export would forbid this")
        received = await b.recv()
        received.extend(b"d")
        assert received == b"abcd"


ARRAYS = {
    "empty": lambda: np.empty((0, 3)),
    "scalar": lambda: np.array(1.5),
    "complex": lambda: np.arange(6).astype(np.complex64),
    "dates": lambda: np.arange(4).astype("datetime64[s]"),
    "records": lambda: np.array([(1, 2.5), (3, 4.5)], "i2,f8"),
    "column": lambda: np.arange(12, dtype=np.int16).reshape(3, 4)[:, 1],
    "transposed": lambda: np.arange(12.0).reshape(3, 4).T,
    "reversed": lambda: np.arange(MIB)[::-1],
}


@pytest.mark.parametrize("kind", ARRAYS)
async def test_any_array_travels_in_logical_order(kind):
    sent, received = ARRAYS[kind](), ARRAYS[kind]()
    received[...] = np.zeros((), received.dtype)
    async with pair() as (a, b):
        _, nbytes = await asyncio.gather(a.send(sent), b.recv_into(received))
        assert nbytes == sent.nbytes and np.array_equal(received, sent)
        _, raw = await asyncio.gather(a.send(sent), b.recv())
        assert raw == sent.tobytes()


async def test_a_strided_receive_writes_nothing_outside_its_view():
    async with pair() as (a, b):
        values = array.array("h", [9] * 6)
        await a.send(array.array("h", [1, 2]))
        await b.recv_into(memoryview(values)[::2])
        assert values.tolist() == [1, 9, 2, 9, 9, 9]


async def test_dlpack_alone_is_enough():
    class Wrapped:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    received = np.zeros(5, np.float32)
    async with pair() as (a, b):
        await a.send(Wrapped(np.arange(5, dtype=np.float32)))
        await b.recv_into(Wrapped(received))
    assert received.tolist() == [0, 1, 2, 3, 4]


async def test_torch_tensors_of_any_dtype_and_layout():
    torch = pytest.importorskip("torch")
    async with pair() as (a, b):
        for dtype in torch.bfloat16, torch.int16, torch.bool:
            sent, received = torch.arange(6).reshape(2, 3).to(dtype), torch.zeros(3, 2, dtype=dtype)
            for source, target in (sent, received.T), (sent.T, received.zero_()):
                await a.send(source)
                await b.recv_into(target)
                assert torch.equal(source, target)


async def test_frames_and_allocators():
    def allocate(nbytes):
        if nbytes in refused:
            refused.clear()
            raise MemoryError
        return np.empty(nbytes, np.uint8)

    frames, refused = [b"", b"head", pattern(MIB), np.ones((2, 2))], [MIB]
    async with msg.Worker(allocators={"host": allocate}) as worker, pair(worker) as (a, b):
        sends = asyncio.gather(a.send_frames(frames), a.send_frames(iter([b"ab", b"c"]), 1))
        with pytest.raises(MemoryError):
            await b.recv_frames()
        received = await b.recv_frames()
        assert [type(frame) for frame in received] == [np.ndarray] * 4
        assert all(same(*both) for both in zip(received, frames, strict=True))
        message = await b.claim(1)
        assert await message.read_frames([bytearray(2), bytearray(2)]) == [b"ab", b"c\0"]
        with pytest.raises(symwin.InvalidArgument, match="has been read"):
            await message.read()
        await sends


async def test_active_messages_and_their_handlers(caplog):
    async def echo(message):
        assert message.envelope.header != b"fail"
        await message.endpoint.am_send(await message.read(), header=message.envelope.header)

    async with msg.Worker() as worker, pair(worker) as (a, b):
        handler = worker.on_am(7, echo)
        with pytest.raises(symwin.InvalidArgument, match="has a handler"):
            worker.on_am(7, echo)
        await a.am_send(b"dropped", id=7, header=b"fail")
        await a.am_send(b"echoed", id=7, header=b"header")
        message = await a.am_claim()
        assert (message.envelope.header, await message.read()) == (b"header", b"echoed")
        assert [record.exc_info[0] for record in caplog.records] == [AssertionError]
        handler.close()
        await a.am_send(b"queued", id=7)
        assert await b.am_recv(id=7) == b"queued"


async def test_streams():
    async with pair() as (a, b):
        for piece in b"ab", b"cde", b"f":
            await a.write(piece)
        await a.close()
        buffer = bytearray(4)
        assert (await b.read_into(buffer), buffer) == (4, b"abcd")
        with pytest.raises(symwin.Closed):
            await b.read_into(buffer)
        assert (await b.read_into(buffer, exact=False), buffer[:2]) == (2, b"ef")


async def test_put_and_get():
    memory, got = np.zeros(8, np.uint8), np.zeros((2, 2), np.uint8)
    async with msg.Worker() as worker, pair(worker) as (a, _):
        with worker.expose(memory) as region, await a.attach(region.key) as remote:
            await remote.put(b"\1\2\3", offset_bytes=4)
            await a.flush()
            assert memory.tolist() == [0, 0, 0, 0, 1, 2, 3, 0]
            await remote.get(got[:, 1], offset_bytes=5)
            assert got.tolist() == [[0, 2], [0, 3]]
            with pytest.raises(symwin.InvalidArgument, match="outside a region of 8"):
                await remote.put(b"xx", offset_bytes=7)
        with pytest.raises(symwin.Closed):
            await remote.put(b"x")
        with pytest.raises(symwin.InvalidArgument, match="contiguous"):
            worker.expose(memory[::2])


async def test_lists_of_blocks_are_moved_whole_or_refused(ucx):
    rng, size = np.random.default_rng(0), 40_001
    memory, (own, got) = np.zeros((300, size), np.uint8), np.zeros((2, 260, size), np.uint8)
    own[:] = rng.integers(1, 256, own.shape, np.uint8)
    here, there, expected = rng.permutation(260)[:256], rng.permutation(300)[:256], memory.copy()
    expected[there] = own[here]
    async with msg.Worker(ucx=ucx) as worker, pair(worker) as (a, _):
        with worker.expose(memory) as region, await a.attach(region.key) as remote:
            for buffer, blocks, remote_blocks, nbytes, cause in [
                (own, [0, 1], [0, 300], size, "no block 300 in the region, which has 300"),
                (own, [0, 2**62], [0, 1], size, f"no block {2**62} in the buffer"),
                (own, [0, -1], [0, 1], size, "an entry of blocks"),
                (own, [False, True], [0, 1], size, "blocks must be a sequence of integers"),
                (own, [0, 1], memoryview(b"\0\1").cast("?"), size, "sequence of integers"),
                (own, [0, 1], [0], size, "2 blocks, and 1 remote"),
                (own, [0], [0], 0, "at least one byte"),
                (own[::2], [0], [0], size, "must be contiguous"),
            ]:
                for call in remote.put_blocks, remote.get_blocks:
                    with pytest.raises(symwin.InvalidArgument, match=cause):
                        await call(buffer, blocks, remote_blocks, block_bytes=nbytes)
            await remote.put_blocks(own, [], [], block_bytes=size)
            await a.flush()
            assert not memory.any()
            await remote.put_blocks(own, here, there, block_bytes=size)
            await a.flush()
            await remote.get_blocks(got, here, there, block_bytes=size)
    assert same(memory, expected) and same(got[here], own[here])
    assert not np.delete(got, here, 0).any()


async def test_a_block_may_be_read_twice_but_has_one_source():
    memory, own = np.zeros((8, 16), np.uint8), np.arange(128, dtype=np.uint8).reshape(8, 16)
    got = np.zeros_like(own)
    async with msg.Worker() as worker, pair(worker) as (a, _):
        with worker.expose(memory) as region, await a.attach(region.key) as remote:
            with pytest.raises(symwin.InvalidArgument, match=r"1 and 3 .* block 5 of the region"):
                await remote.put_blocks(own, [3, 2, 1], [5, 0, 5], block_bytes=16)
            await a.flush()
            assert not memory.any()
            here, there = [2, 1, 3, 3, 7, 7], [5, 4, 6, 7, 0, 0]
            await remote.put_blocks(own, here, there, block_bytes=16)
            await a.flush()
            assert same(memory[there], own[here]) and not memory[1:4].any()
            with pytest.raises(symwin.InvalidArgument, match=r"6 and 7 .* block 3 of the buffer"):
                await remote.get_blocks(got, here, there, block_bytes=16)
            assert not got.any()
            await remote.get_blocks(got, [0, 1, 2, 3], [4, 5, 6, 6], block_bytes=16)
    assert same(got[:4], own[[1, 2, 3, 3]]) and not got[4:].any()


async def test_wait_needs_no_event_loop():
    def client(port):
        endpoint = msg.wait(msg.connect("localhost", port))
        msg.wait(endpoint.send(pattern(MIB)))
        answer = msg.wait(endpoint.recv())
        with pytest.raises(symwin.Closed):
            msg.wait(endpoint.recv())
        with pytest.raises(symwin.InvalidArgument, match="needs asyncio"):
            msg.wait(asyncio.sleep(0))
        return answer

    async with serving() as (port, accept):
        answer = asyncio.create_task(asyncio.to_thread(client, port))
        async with await accept() as server:
            assert same(await server.recv(), pattern(MIB))
            await server.send(b"got it")
        assert await answer == b"got it"


async def test_workers_connect_by_address():
    async with msg.Worker() as worker:
        await (await msg.default_worker().connect_worker(worker.address)).send(b"ping", 3)
        message = await worker.claim(3)
        assert (await message.read(), message.endpoint.peer_address) == (b"ping", None)


async def test_bad_arguments_are_named_and_harm_nothing():
    worker = msg.default_worker()
    async with pair() as (a, b):
        for call, cause in [
            (lambda: a.send("text"), "str is not an array"),
            (lambda: a.send(b"", -1), "tag must be"),
            (lambda: a.send(b"", "name"), "tag must be"),
            (lambda: a.send_frames([b"ok", None]), "NoneType"),
            (lambda: a.am_send(b"", header=bytes(MIB)), "header of 1048576 bytes"),
            (lambda: a.am_send(b"", header=3), "header must be bytes"),
            (lambda: b.recv(mask=2**64), "mask must be"),
            (lambda: b.recv_into(b"frozen"), "read-only"),
            (lambda: a.attach(b"garbage"), "not a whole remote key"),
            (lambda: worker.connect_worker(worker.address[:-1]), "not a whole worker address"),
            (lambda: msg.connect("127.0.0.1", 65536), "port must be"),
            (lambda: msg.listen(None), "callable"),
        ]:
            with pytest.raises(symwin.InvalidArgument, match=cause):
                await call()
        await a.send(b"first")
        assert await b.recv(mask=0) == b"first"
    for options in {"peer_timeout": float("nan")}, {"max_frames": -1}, {"allocators": {"gpu": int}}:
        with pytest.raises(symwin.InvalidArgument, match=next(iter(options))):
            msg.Worker(**options)


async def test_arrays_of_python_objects_are_refused():
    async with pair() as (a, b):
        for objects in np.array([None, "a"]), np.zeros(4, "i4,O")[::2]:
            for call in a.send, b.recv_into:
                with pytest.raises(symwin.InvalidArgument, match="Python objects"):
                    await call(objects)


async def test_a_timed_out_receive_loses_no_message_and_leaves_its_buffer_alone():
    async with pair() as (a, b):
        first = bytearray(5)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(b.recv_into(first), 0.01)
        await a.send(b"hello")
        assert (await b.recv(), first) == (b"hello", bytes(5))


async def test_a_receive_cancelled_at_any_point_loses_nothing_and_then_writes_nothing():
    sent, buffer, cancelled = pattern(8 * MIB), np.empty(8 * MIB, np.uint8), 0
    async with pair() as (a, b):
        for turns in range(24):
            send, receive = map(asyncio.create_task, (a.send(sent), b.recv_into(buffer)))
            for _ in range(turns):
                await asyncio.sleep(0)
            receive.cancel()
            await asyncio.wait([receive])
            if receive.cancelled():
                cancelled += 1
                buffer[:] = 0
                assert same(await b.recv(), sent) and not buffer.any()
            else:
                assert same(buffer, sent)
            await send
    assert cancelled


async def test_calls_match_in_the_order_in_which_they_were_made():
    async with pair() as (a, b):
        sent = [b"%d" % number for number in range(5000)]
        await asyncio.gather(*map(a.send, sent))
        assert await asyncio.gather(*(b.recv() for _ in sent)) == sent


async def test_a_busy_connection_does_not_starve_the_loop():
    async with pair() as (a, b):
        other = asyncio.create_task(asyncio.sleep(0.01))
        for _ in range(10_000_000):
            await a.send(b"x")
            await b.recv()
            if other.done():
                break
        assert other.done()


async def test_loops_on_several_threads_share_an_endpoint():
    async def talk(tag):
        together.wait()
        for nbytes in [8, 100_000, MIB] * 30:
            _, echo = await asyncio.gather(a.send(pattern(nbytes), tag), b.recv(tag))
            assert same(echo, pattern(nbytes))

    together = threading.Barrier(4)
    async with pair() as (a, b):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(asyncio.run, map(talk, range(4))))


async def test_a_close_callback_fires_once_on_each_side(caplog):
    async with pair() as (a, b):
        calls, told = [], asyncio.Event()
        a.on_close(lambda _: 1 / 0)
        a.on_close(calls.append)
        b.on_close(lambda reason: (calls.append(reason), told.set()))
        await a.close()
        await told.wait()
    await asyncio.sleep(0.02)
    assert [type(reason) for reason in calls] == [symwin.Closed] * 2
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


async def test_an_exception_in_a_handler_closes_that_endpoint_alone(caplog):
    async def handler(endpoint):
        await endpoint.send(b"%d" % (6 // int(await endpoint.recv())))

    with await msg.listen(handler, "localhost") as listener:
        first, second = [await msg.connect("localhost", listener.port) for _ in range(2)]
        await first.send(b"0")
        with pytest.raises(symwin.Closed):
            await first.recv()
        await second.send(b"2")
        assert await second.recv() == b"3"
    assert [(r.name, r.levelno) for r in caplog.records] == [("symwin", logging.ERROR)]
    with pytest.raises(symwin.PeerLost, match=f"127.0.0.1:{listener.port}"):
        await msg.connect("127.0.0.1", listener.port)


async def test_dropping_an_endpoint_closes_it_even_with_a_callback():
    async with serving() as (port, accept):
        client, told = await msg.connect("127.0.0.1", port), asyncio.Event()
        client.on_close(lambda _: told.set())
        del client
        with pytest.raises(symwin.Closed):
            await (await accept()).recv()
        await told.wait()


def test_a_finished_loop_is_freed_with_its_listener():
    async def main():
        return weakref.ref(asyncio.get_running_loop()), await msg.listen(print)

    loop, listener = asyncio.run(main())
    gc.collect()
    assert loop() is None and listener.closed


def test_the_first_example_of_the_manual():
    manual = (Path(__file__).parents[2] / "docs/messaging.md").read_text()
    exec(manual.split("```python")[1].split("```")[0], {})
