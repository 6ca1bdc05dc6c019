"""Peers in processes of their own, which close, die, stop and exit."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import symwin
from harness.mock import build_mock
from symwin import msg

from .peers import MIB, pair, pattern, process, same, serving


async def echo(port, options):
    endpoint = await msg.Worker(**options).connect("127.0.0.1", port)
    await endpoint.send(b"ready")
    try:
        while True:
            await endpoint.send_frames(await endpoint.recv_frames())
    except symwin.Closed:
        pass


async def test_every_size_comes_back_over_the_transport_asked_for(ucx):
    async with (
        msg.Worker(ucx=ucx) as worker,
        serving(worker) as (port, accept),
        process(echo, port, {"ucx": ucx}) as peer,
    ):
        async with await accept() as endpoint:
            await endpoint.recv()
            for nbytes in 0, 8, 8192, 100_000, MIB, 40 * MIB + 1:
                await endpoint.send(pattern(nbytes))
                assert same(await endpoint.recv(), pattern(nbytes))
            over_tcp = {lane.startswith("tcp/") for lane in endpoint.transports}
            assert over_tcp == {ucx["TLS"] == "tcp"}
        assert await peer.output() == ""


def test_importing_symwin_is_enough():
    program = "import symwin, sys; assert 'asyncio' not in sys.modules; symwin.msg.listen"
    subprocess.run([sys.executable, "-c", program], check=True)


async def test_local_peers_share_memory_by_default():
    async with serving() as (port, accept), process(echo, port, {}):
        transports = (await accept()).transports
        assert "sysv/memory" in transports or "posix/memory" in transports
        assert not any(lane.startswith("tcp/") for lane in transports)


@pytest.mark.parametrize("ending", ["close", "return"])
async def test_what_was_sent_arrives_after_the_sender_has_exited(ucx, ending):
    async def sender(port, ucx, ending):
        endpoint = await msg.Worker(ucx=ucx).connect("127.0.0.1", port)
        for _ in range(2000):
            await endpoint.send(b"8 bytes.", 1)
        send = asyncio.create_task(endpoint.send(pattern(64 * MIB)))
        await asyncio.sleep(0)
        if ending == "close":
            await endpoint.close()
            await send

    async with (
        msg.Worker(ucx=ucx) as worker,
        serving(worker) as (port, accept),
        process(sender, port, ucx, ending) as peer,
    ):
        endpoint = await accept()
        assert await peer.output() == ""
        assert {bytes(await endpoint.recv(1)) for _ in range(2000)} == {b"8 bytes."}
        assert same(await endpoint.recv(), pattern(64 * MIB))
        with pytest.raises(symwin.Closed):
            await endpoint.recv()


@pytest.mark.kills
async def test_an_exit_waits_for_a_slow_peer_within_its_timeout(ucx):
    async def receiver(ucx):
        clients = asyncio.Queue()
        with await msg.Worker(ucx=ucx, peer_timeout=60).listen(clients.put_nowait) as listener:
            print(listener.port, os.getpid())
            endpoint = await clients.get()
            await endpoint.send(b"ready")
            assert await endpoint.recv() == bytes(32 * MIB)

    async def sender(port, pid, ucx):
        endpoint = await msg.Worker(ucx=ucx, peer_timeout=60).connect("127.0.0.1", port)
        await endpoint.recv()
        os.kill(pid, signal.SIGSTOP)
        # asyncio would wait for a task's send, so this one is started with none.
        global send
        send = endpoint.send(bytes(32 * MIB))
        send.send(None)
        print("leaving")

    async with (
        process(receiver, ucx) as slow,
        process(sender, *map(int, (await slow.line()).split()), ucx) as leaver,
    ):
        assert await leaver.line() == "leaving"
        await asyncio.sleep(3)
        slow.signal(signal.SIGCONT)
        assert [await slow.output(), await leaver.output()] == ["", ""]


async def test_a_cancelled_send_never_reads_its_buffer_again(ucx):
    async def receiver(port, ucx):
        endpoint = await msg.Worker(ucx=ucx).connect("127.0.0.1", port)
        await endpoint.recv(1)
        assert same(await endpoint.recv(), pattern(64 * MIB))

    async with (
        msg.Worker(ucx=ucx) as worker,
        serving(worker) as (port, accept),
        process(receiver, port, ucx) as peer,
    ):
        endpoint, buffer = await accept(), bytearray(pattern(64 * MIB))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(endpoint.send(buffer), 0.01)
        np.frombuffer(buffer, np.uint8)[:] = 0
        buffer.clear()
        await endpoint.send(b"go", 1)
        assert await peer.output() == ""


@pytest.mark.parametrize("call", ["send", "write"])
@pytest.mark.parametrize("nbytes", [64 << 10, MIB])
async def test_cancelled_sends_arrive_or_are_refused_and_do_not_pile_up(ucx, call, nbytes):
    async def read(count):
        for _ in range(count):
            room = bytearray(nbytes)
            await (b.recv_into if call == "send" else b.read_into)(room)
            yield room

    async with msg.Worker(ucx=ucx, max_unread_bytes=MIB) as worker, pair(worker) as (a, b):
        for _ in range(2):
            taken = []
            for number in range(150):
                try:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(getattr(a, call)(bytes([number]) * nbytes), 0.002)
                    taken.append(bytes([number]) * nbytes)
                except symwin.InvalidArgument as error:
                    assert "not sent" in str(error)
            assert 3 * MIB <= len(taken) * nbytes <= 5 * MIB + 2 * nbytes
            assert [message async for message in read(len(taken))] == taken
            # This follows the peer's word that it has read them.
            await b.send(b"read")
            await a.recv()
        await a.close()
        with pytest.raises(symwin.Closed):
            await anext(read(1))


@pytest.mark.kills
async def test_a_peer_that_is_killed_in_mid_transfer_leaves_no_buffers_behind():
    async def sink(port):
        endpoint = await msg.connect("127.0.0.1", port)
        while True:
            await endpoint.recv()

    def shared_kib():
        with open("/proc/self/status") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith("RssShmem"))

    async with msg.Worker() as worker, serving(worker) as (port, accept):
        sizes = []
        for _ in range(4):
            async with process(sink, port) as peer, await accept() as endpoint:
                await endpoint.send(bytes(8 * MIB))
                peer.signal(signal.SIGSTOP)
                asyncio.get_running_loop().call_later(0.1, peer.signal, signal.SIGKILL)
                with pytest.raises(symwin.PeerLost):
                    while True:
                        await endpoint.send(bytes(100_000))
            await asyncio.sleep(1)
            sizes.append(shared_kib())
    assert sizes[-1] - sizes[0] < 3 * 200


async def victim(port, options, forks):
    """Offers a large message, and then does nothing."""
    worker = msg.Worker(**options)
    endpoint = await worker.connect("127.0.0.1", port)
    region = worker.expose(bytearray(64 * MIB))
    if forks and os.fork() == 0:
        time.sleep(60)
    await endpoint.send(region.key)
    await endpoint.send(worker.address)
    await endpoint.send(bytes(64 * MIB), 1)


@pytest.mark.parametrize("forks", [False, True], ids=["alone", "outlived by a fork"])
@pytest.mark.kills
async def test_a_killed_peer_fails_every_pending_call_within_a_second(ucx, forks):
    async with (
        msg.Worker(ucx=ucx) as worker,
        serving(worker) as (port, accept),
        process(victim, port, {"ucx": ucx}, forks) as peer,
    ):
        endpoint, reasons = await accept(), []
        endpoint.on_close(reasons.append)
        remote = await endpoint.attach(await endpoint.recv())
        by_address = await worker.connect_worker(await endpoint.recv())
        offered, large = await endpoint.claim(1), bytearray(64 * MIB)
        peer.signal(signal.SIGSTOP)
        await asyncio.sleep(0.05)
        calls = [
            *(endpoint.recv(), endpoint.am_recv(), endpoint.read_into(bytearray(1))),
            *(offered.read(), endpoint.send(large, 2), endpoint.write(large)),
            *(remote.get(bytearray(MIB)), remote.put(large), endpoint.flush(), by_address.recv()),
        ]
        calls = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0.1)
        peer.signal(signal.SIGKILL)
        errors = await asyncio.wait_for(calls, 1)
        assert [type(error) for error in errors] == [symwin.PeerLost] * 10
        assert all("{}:{}".format(*endpoint.peer_address) in str(error) for error in errors[:-1])
        await endpoint.close()
        assert [type(reason) for reason in reasons] == [symwin.PeerLost]


@pytest.mark.kills
async def test_a_peer_that_dies_while_it_is_being_called_is_only_lost():
    def called():
        worker = msg.Worker(ucx={"TLS": "tcp"})
        print(os.getpid(), worker.address.hex())
        time.sleep(60)

    async def caller(pid, address):
        worker, os.environ["DOOMED"] = msg.Worker(ucx={"TLS": "tcp"}), pid
        try:
            await worker.connect_worker(bytes.fromhex(address))
        except symwin.PeerLost:
            print("lost")

    preload = {"LD_PRELOAD": str(build_mock("doom.cpp"))}
    async with (
        process(called) as doomed,
        process(caller, *(await doomed.line()).split(), env=preload) as peer,
    ):
        assert "lost" in (await peer.output()).splitlines()


@pytest.mark.kills
async def test_a_busy_peer_is_not_silent_but_a_stopped_one_is(ucx):
    async def busy(port, ucx):
        endpoint = await msg.Worker(ucx=ucx).connect("127.0.0.1", port)
        until = time.monotonic() + 3
        while time.monotonic() < until:
            pass
        await endpoint.send(b"still here")
        await endpoint.recv()

    async with (
        msg.Worker(ucx=ucx, peer_timeout=2) as worker,
        serving(worker) as (port, accept),
        process(busy, port, ucx) as peer,
    ):
        endpoint = await accept()
        assert await endpoint.recv() == b"still here"
        peer.signal(signal.SIGSTOP)
        with pytest.raises(symwin.PeerLost, match=r"127\.0\.0\.1:\d+: it was silent .* 2s"):
            await asyncio.wait_for(endpoint.recv(), 8)


@pytest.mark.kills
async def test_a_receive_from_a_stopped_peer_ends_though_its_queue_is_full():
    async def stopped(port):
        worker = msg.Worker(ucx={"TLS": "sm"}, peer_timeout=600)
        endpoint = await worker.connect("127.0.0.1", port)
        region = worker.expose(bytearray(b"x" * (1 << 20)))
        await endpoint.send(region.key)
        await asyncio.gather(endpoint.send(b"x" * (1 << 20), 1), return_exceptions=True)
        again = await worker.connect("127.0.0.1", port)
        await again.send(b"back")
        await again.close()

    async with (
        msg.Worker(ucx={"TLS": "sm"}, peer_timeout=3) as worker,
        serving(worker) as (port, accept),
        process(stopped, port) as peer,
    ):
        endpoint, buffers = await accept(), [bytearray(MIB), bytearray(MIB)]
        remote, offered = await endpoint.attach(await endpoint.recv()), await endpoint.claim(1)
        peer.signal(signal.SIGSTOP)
        os.waitid(os.P_PID, peer.pid, os.WSTOPPED | os.WNOWAIT)
        receives = [offered.read_into(buffers[0]), remote.get(buffers[1])]
        sends = [endpoint.send(bytes(100), 2) for _ in range(1000)]
        calls = asyncio.gather(*receives, *sends, return_exceptions=True)
        try:
            errors = (await asyncio.wait_for(asyncio.shield(calls), 30))[:2]
        finally:
            peer.signal(signal.SIGCONT)
        assert [type(error) for error in errors] == [symwin.PeerLost] * 2
        assert await (await accept()).recv() == b"back"
        assert buffers == [bytes(MIB)] * 2


async def test_exit_is_silent_with_everything_left_open(ucx):
    def careless(port, ucx):
        async def main():
            worker = msg.Worker(ucx=ucx)
            listener = await worker.listen(lambda endpoint: endpoint.recv())
            ends = [await worker.connect("127.0.0.1", port) for port in (port, listener.port)]
            ends[0].on_close(id)
            await ends[1].send(bytes(100_000), 1)
            region = worker.expose(bytearray(8))
            return ends, region, await ends[1].attach(region.key)

        loop = asyncio.new_event_loop()
        globals()["kept"] = ends, *_ = loop.run_until_complete(main())
        # This makes a task in the loop's last turn, which therefore never starts.
        loop.call_soon(ends[1].on_close, id)
        loop.stop()
        loop.run_forever()

    async with (
        msg.Worker(ucx=ucx) as worker,
        serving(worker) as (port, accept),
        process(careless, port, ucx) as peer,
    ):
        endpoint = await accept()
        assert await peer.output() == ""
        with pytest.raises(symwin.Closed):
            await endpoint.recv()


async def test_a_frame_past_two_gibibytes_is_intact_while_other_endpoints_move():
    async def sender(port):
        large, small = [await msg.connect("127.0.0.1", port) for _ in range(2)]
        send = asyncio.create_task(large.send(pattern(2**31 + 1)))
        while await small.recv():
            await small.send(b"pong")
        await send

    async with serving() as (port, accept), process(sender, port) as peer:
        large, small = await accept(), await accept()
        received, rounds = np.empty(2**31 + 1, np.uint8), 0
        receive = asyncio.create_task((await large.claim()).read_into(received))
        while not receive.done():
            await small.send(b"ping")
            await small.recv()
            rounds += 1
        await small.send(b"")
        assert await receive == 2**31 + 1 and rounds > 10
        block = pattern(251 << 16)
        for start in range(0, len(received), len(block)):
            piece = received[start : start + len(block)]
            assert np.array_equal(piece, block[: len(piece)])
        assert await peer.output() == ""


async def test_one_listener_holds_256_endpoints_and_gives_their_descriptors_back(ucx):
    async def clients(port, ucx):
        worker = msg.Worker(ucx=ucx)
        ends = await asyncio.gather(*(worker.connect("127.0.0.1", port) for _ in range(256)))
        for number, endpoint in enumerate(ends):
            await endpoint.send(b"%d" % number)
        assert [int(await endpoint.recv()) for endpoint in ends] == list(range(256))

    async with msg.Worker(ucx=ucx) as worker, serving(worker) as (port, accept):
        before = len(os.listdir("/proc/self/fd"))
        async with process(clients, port, ucx) as peer:
            ends = [await accept() for _ in range(256)]
            for endpoint in ends:
                await endpoint.send(await endpoint.recv())
            assert await peer.output() == ""
        async with asyncio.timeout(10):
            while len(os.listdir("/proc/self/fd")) > before + 2:
                await asyncio.sleep(0.05)


async def test_a_flood_of_a_million_messages_leaves_memory_flat():
    async def side(port):
        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        worker, clients = msg.Worker(max_unread_bytes=MIB), asyncio.Queue()
        print((await worker.listen(clients.put_nowait)).port)
        endpoint = await (worker.connect("127.0.0.1", port) if port else clients.get())
        for count in range(1_100_000):
            # The queue of unread messages takes its memory when it first fills, and none after.
            if not port and count in (50_000, 500_000):
                await asyncio.sleep(1)
            if count == 100_000:
                before = resident()
            await (endpoint.send(b"8 bytes.") if port else endpoint.recv())
        print(resident() - before)

    async with process(side, 0) as receiver, process(side, int(await receiver.line())) as sender:
        for peer in sender, receiver:
            assert int((await peer.output()).split()[-1]) < 4 * MIB


async def test_an_idle_endpoint_sleeps():
    async def idler(port):
        import resource

        endpoint = await msg.connect("127.0.0.1", port)
        receive = asyncio.create_task(endpoint.recv())
        await asyncio.sleep(0.1)
        before = resource.getrusage(resource.RUSAGE_SELF)
        await asyncio.sleep(1)
        after = resource.getrusage(resource.RUSAGE_SELF)
        print(after.ru_nvcsw - before.ru_nvcsw, sum(after[:2]) - sum(before[:2]), receive.done())

    async with serving() as (port, _), process(idler, port) as peer:
        wakings, seconds, done = (await peer.output()).split()
        assert int(wakings) < 50 and float(seconds) < 0.2 and done == "False"


@pytest.mark.kills
async def test_a_peer_that_died_with_a_full_queue_does_not_keep_the_worker_awake():
    async def survivor():
        import resource

        clients = asyncio.Queue()
        print((await msg.listen(clients.put_nowait)).port)
        endpoint = await clients.get()
        await endpoint.recv()
        try:
            while True:
                await endpoint.send(b"8 bytes.")
        except symwin.PeerLost:
            await asyncio.sleep(0.5)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        await asyncio.sleep(0.5)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)
        other = await clients.get()
        await other.send(await other.recv())

    async def stops(port):
        endpoint = await msg.connect("127.0.0.1", port)
        await endpoint.send(b"go")
        print("stopping")
        os.kill(os.getpid(), signal.SIGSTOP)

    async with process(survivor) as peer:
        port = int(await peer.line())
        async with process(stops, port) as doomed:
            await doomed.line()
            await asyncio.sleep(0.2)
        assert int(await peer.line()) < 60
        async with await msg.connect("127.0.0.1", port) as endpoint:
            await endpoint.send(b"still there?")
            assert await endpoint.recv() == b"still there?"


async def test_symwin_log_tells_of_connections_apart_from_ucx():
    async def connects(port):
        await (await msg.connect("127.0.0.1", port)).close()

    async with serving() as (port, _), process(connects, port, env={"SYMWIN_LOG": "debug"}) as peer:
        lines = (await peer.output()).splitlines()
        assert f"symwin: the endpoint to 127.0.0.1:{port} is closed" in lines
        assert all(line.startswith("symwin: ") for line in lines)


async def test_a_missing_ucx_says_how_to_install_it_and_a_loaded_one_leaves_sighup_alone():
    def loads():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # It is ignored under nohup.
        real = os.environ.get("SYMWIN_UCX_LIBRARY", "")
        os.environ["SYMWIN_UCX_LIBRARY"] = "/absent/libucp.so.0"
        try:
            msg.Worker()
        except symwin.MissingLibrary as error:
            print("symwin[ucx]" in str(error) and "/absent/libucp.so.0" in str(error))
        os.environ["SYMWIN_UCX_LIBRARY"] = real
        print(msg.ucx_version() >= "1.18")
        os.kill(os.getpid(), signal.SIGHUP)
        time.sleep(5)
        print("survived")

    async with process(loads) as peer:
        assert [await peer.line(), await peer.line()] == ["True", "True"]
        with pytest.raises(AssertionError, match="has ended"):
            await peer.line()
