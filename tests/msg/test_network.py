"""Two hosts, made of network namespaces with a cable between them."""

import asyncio
import subprocess
import time

import pytest

import symwin
from harness.namespaces import NETWORKS, ip, two_hosts
from symwin import msg

from .peers import MIB, pattern, process, same

TIMEOUT = 2


@pytest.fixture(params=NETWORKS.values(), ids=list(NETWORKS))
def hosts(request):
    with two_hosts(request.param) as made:
        yield made


async def host(address, port, timeout):
    """Moves a first message whole, and then as many as the cable lets through."""
    worker, clients = msg.Worker(peer_timeout=timeout, ucx={"TLS": "tcp"}), asyncio.Queue()
    if port:
        endpoint, buffer = await worker.connect(address, port), pattern(64 * MIB)
        move = endpoint.send
    else:
        print((await worker.listen(clients.put_nowait, address)).port)
        endpoint, buffer = await clients.get(), bytearray(64 * MIB)
        move = endpoint.recv_into
    await move(buffer)
    print(same(buffer, pattern(64 * MIB)), *endpoint.transports)
    try:
        while True:
            await move(buffer)
    except symwin.PeerLost as error:
        print(time.monotonic(), error)


def inside(name):
    return {"prefix": ("ip", "netns", "exec", name)}


async def test_a_cable_cut_in_mid_transfer_is_noticed_on_both_sides(hosts):
    (first, second), address = hosts
    async with (
        process(host, address, 0, TIMEOUT, **inside(first)) as receiver,
        process(host, address, int(await receiver.line()), TIMEOUT, **inside(second)) as sender,
    ):
        for peer in receiver, sender:
            assert await peer.line() == "True tcp/cable"
        await asyncio.sleep(0.2)
        ip(f"-n {first} link set cable down")
        cut = time.monotonic()
        for peer, other in (receiver, address[:-1] + "2"), (sender, address):
            noticed, error = (await peer.output()).splitlines()[-1].split(" ", 1)
            assert other in error and float(noticed) - cut < TIMEOUT + 1.5, error


@pytest.mark.parametrize("hosts", [NETWORKS["IPv4"]], indirect=True, ids=["IPv4"])
async def test_a_put_or_get_that_outlasts_the_timeout_is_not_silence(hosts):
    async def side(address, port, timeout):
        worker, clients = msg.Worker(peer_timeout=timeout, ucx={"TLS": "tcp"}), asyncio.Queue()
        buffer = bytearray(160 * MIB)
        if not port:
            print((await worker.listen(clients.put_nowait, address)).port)
            endpoint, region = await clients.get(), worker.expose(buffer)
            await endpoint.send(region.key)
            return await endpoint.recv()
        endpoint = await worker.connect(address, port)
        remote = await endpoint.attach(await endpoint.recv())
        for move in remote.put, remote.get:
            start = time.monotonic()
            await move(buffer)
            await endpoint.flush()
            assert time.monotonic() - start > timeout
        await endpoint.send(b"done")

    (first, second), address = hosts
    for name in first, second:
        limit = f"tc -n {name} qdisc add dev cable root tbf rate 500mbit burst 256k latency 20ms"
        if subprocess.run(limit, shell=True, capture_output=True).returncode:
            pytest.skip("cannot limit the cable's rate")
    async with (
        process(side, address, 0, TIMEOUT, **inside(first)) as owner,
        process(side, address, int(await owner.line()), TIMEOUT, **inside(second)) as peer,
    ):
        assert await peer.output() == await owner.output() == ""
