"""What only the way to other hosts can get wrong: its rings, its threads and its faults."""

import ctypes
import os
import signal
import struct
import time

import numpy as np
import pytest

import symwin
from harness import cuda
from harness.probes import THREAD, Probes
from harness.rank import await_fault, die_among, meet_on_host
from harness.threads import threads_named

pytestmark = [pytest.mark.only("hosts"), pytest.mark.only("cuda", "mock")]
RING_BYTES = 4 << 20


@pytest.mark.parametrize("choice", [0, 4], ids=["put", "get"])
def test_a_kernel_moves_more_than_the_rings_hold(world, choice):
    @world.ranks(2)
    def _(r):
        # The second block's range is off alignment.
        probes = Probes(r, "c++", "hammer", units=2, count=RING_BYTES // 4 + 1)
        assert probes.run(choice=choice, rounds=2, grid=2)[:4].tolist() == [2, 0] * 2


def test_more_threads_than_slots_put_at_once(world):
    block = 32 if world.real_gpu else 4

    @world.ranks(2)
    def _(r):
        probes = Probes(r, "c++", "hammer", units=160, count=3)
        seen = probes.run(choice=1, rounds=2, team=THREAD, grid=160 // block, block=block)
        assert seen[:320].tolist() == [2, 0] * 160


def test_a_rank_that_runs_no_kernel_is_served(world, tmp_path):
    values = np.random.default_rng(0).integers(0, 250, 2 * RING_BYTES + 5, np.uint8)

    @world.ranks(2)
    def _(r):
        window = r.comm.window(values.size, "uint8")
        if r.rank == 0:
            window.put(1, r.array(values))
            assert (window.get(1, r.array(np.zeros_like(values))).read() == values).all()
            assert r.comm.network_stats()["sent_bytes"] >= values.size
        meet_on_host(tmp_path, r)


@pytest.mark.parametrize("wait", ["signal", "barrier", "collective"])
def test_a_waiting_rank_is_served_while_the_driver_holds_up_launches(world, wait):
    """Freeing does that, as does the first launch of any kernel of torch."""

    @world.ranks(2)
    def _(r):
        window, ready = r.comm.window(50_000, "int32"), r.comm.signals(1)[0]
        x, spare = r.array(np.arange(50_000, dtype=np.int32)), cuda.make("cuMemAlloc_v2", 1)
        out = r.array(np.zeros(50_000, np.int32))
        y = r.comm.all_reduce(r.array(np.zeros(4, np.int32)))
        r.sync()
        if r.rank == 0:
            time.sleep(0.2)
            window.put(1, x)
            assert (window.get(1, out).read() == x.read()).all()
        if wait == "barrier":
            r.barrier()
        elif wait == "collective":
            r.comm.all_reduce(y)
        elif r.rank == 0:
            ready.add(1, stream=r.stream)
        else:
            ready.wait(stream=r.stream)
        cuda.call("cuMemFree_v2", spare)
        r.sync()


@pytest.mark.kills
def test_a_full_ring_waits_until_the_timeout_and_names_the_peer(world, tmp_path):
    @world.ranks(2, host_timeout=60)
    def _(r):
        window, x = r.comm.window(RING_BYTES, "uint8"), r.memory(RING_BYTES)
        (tmp_path / f"pid{r.rank}").write_text(str(os.getpid()))
        r.barrier(), r.sync()
        meet_on_host(tmp_path, r)
        if r.rank == 1:
            await_fault(r)
            return r.comm.__exit__(Exception, None, None)
        peer, r.comm.timeout = int((tmp_path / "pid1").read_text()), 0.5
        os.kill(peer, signal.SIGSTOP)
        try:
            with pytest.raises(symwin.Timeout, match="a put, get or signal timed out") as caught:
                for _ in range(16):
                    window.put(1, x)
                r.sync()
        finally:
            os.kill(peer, signal.SIGCONT)
        assert caught.value.ranks == [1] and r.comm.network_stats()["sent_bytes"] < 12 * RING_BYTES


@pytest.mark.kills
def test_a_get_from_a_dead_peer_fails_and_is_poisoned(world, tmp_path):
    @world.ranks(2)
    def outcomes(r):
        window, out = r.comm.window(9, "float32"), r.array(np.zeros(9, np.float32))
        die_among(tmp_path, r, [1])
        await_fault(r)
        with pytest.raises(symwin.PeerLost) as caught:
            window.get(1, out)
            r.sync()
        assert np.isnan(out.read()).all()
        return caught.value.ranks

    assert outcomes == [[1], -9]


def test_an_idle_proxy_sleeps(world):
    def seconds_of_work():
        ticks = [fields[11:13] for fields in threads_named("symwin-proxy")]
        assert ticks
        return sum(map(int, np.ravel(ticks))) / os.sysconf("SC_CLK_TCK")

    @world.ranks(2)
    def _(r):
        Probes(r, "c++", "hammer").run(grid=2)
        before = seconds_of_work()
        time.sleep(0.6)
        assert seconds_of_work() - before < 0.15


def test_rails_join_the_ranks_with_one_place_on_their_hosts(world):
    @world.ranks(4)
    def _(r):
        seen = Probes(r, "c++", "tour").run()
        assert seen[4:8].tolist() == [r.rank // 2 * 2, 2, r.rank % 2, 2] and seen[14:17].all()

    @world.ranks(3)
    def _(r):
        with pytest.raises(symwin.Error, match="the hosts differ in their number of ranks"):
            Probes(r, "c++", "tour").run()


@pytest.mark.only("mock")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ((1, 0, 1, 1 << 20, 1, 0, 0), "written over the commands"),
        ((1, 0, 2, 8, 1, 0, 0), "written over the commands"),
        ((1, 0, 1, 8, 1, 0, 60), "a kernel of rank 0 used a range that no window has"),
    ],
    ids=["too long", "no such peer", "past the window"],
)
def test_a_stray_store_in_the_ring_touches_no_memory(world, command, message):
    @world.ranks(2)
    def _(r):
        window = r.comm.window(64, "uint8")
        if r.rank == 0:
            watch = struct.unpack("7Q", window.handle)[4]
            rings = ctypes.c_uint64.from_address(watch + 96).value
            ctypes.memset(rings + 384 + 2 * 128 * 64, 0xFF, 8)
            ctypes.memmove(rings + 384, struct.pack("BBH3IQ", *command), 24)
            ctypes.c_uint64.from_address(rings + 384 + 48).value = 1
        error = await_fault(r)
        assert message in str(error) and not r.part(window.local).read().any()
        r.comm.__exit__(Exception, None, None)
