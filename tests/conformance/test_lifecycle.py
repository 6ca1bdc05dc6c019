"""Split, shrink, grow, suspend and poll."""

import contextlib
import os
import signal
import threading
import time

import numpy as np
import pytest

import symwin
from harness import cuda
from harness.rank import Rank, await_fault, die_among, meet_on_host


def members(r, comm):
    """The old numbers of a new communicator's ranks, in its order."""
    out = r.array(np.zeros(comm.size, np.int32))
    return comm.all_gather(r.array(np.array([r.rank], np.int32)), out).read().tolist()


def test_split_by_color_and_key_with_an_opt_out(world):
    @world.ranks(5)
    def groups(r):
        # Loading its kernel later could wait for the rank that opts out, which waits to close.
        members(r, r.comm)
        comm = r.comm.split([7, -1, 7, None, 7][r.rank], key=[2, 0, 1, 0, 1][r.rank])
        if comm is None:
            return None
        with comm:
            assert (comm.device, comm.timeout) == (r.comm.device, r.comm.timeout)
            return members(r, comm)

    assert groups == [[2, 4, 0], [1], [2, 4, 0], None, [2, 4, 0]]


@pytest.mark.only("processes")
@pytest.mark.parametrize("victims", [[0], [1, 3]])
@pytest.mark.kills
def test_survivors_of_a_death_in_mid_collective_shrink_and_go_on(world, victims):
    @world.ranks(4, timeout=600.0)
    def outcomes(r):
        x, done = r.array(np.zeros(300_000, np.float32)), 0
        with pytest.raises(symwin.PeerLost) as caught:
            while True:
                if done == 3 and r.rank in victims:
                    threading.Timer(0.01 * r.rank, os.kill, (os.getpid(), signal.SIGKILL)).start()
                r.comm.all_reduce(x)
                r.sync()
                done += 1
        assert set(caught.value.ranks) <= set(victims)
        time.sleep(5 * (r.rank in victims))
        with r.comm.shrink() as comm:
            return comm.lost, members(r, comm), comm.last_completed, done

    survivors = [rank for rank in range(4) if rank not in victims]
    reports = [outcomes[rank] for rank in survivors]
    completed = reports[0][2]
    assert [report[:3] for report in reports] == [(victims, survivors, completed)] * len(survivors)
    assert 0 <= completed - min(report[3] for report in reports) <= bool(world.device != "cpu")


@pytest.mark.only("processes")
@pytest.mark.only("cpu", "mock")
@pytest.mark.kills
@pytest.mark.quick
def test_a_rank_that_shrinks_after_a_death_is_not_blamed_for_it(world, tmp_path):
    @world.ranks(4)
    def outcomes(r):
        die_among(tmp_path, r, [3])
        await_fault(r)
        meet_on_host(tmp_path, r, count=3)
        if r.rank == 1:
            with pytest.raises(symwin.PeerLost, match="process of rank 3 ended") as caught:
                r.comm.recv(r.array(np.ones(1)), 0)
                r.sync()
            assert caught.value.ranks == [3]
        with r.comm.shrink() as comm:
            return comm.lost

    assert outcomes == [[3], [3], [3], -9]


@pytest.mark.only("processes")
@pytest.mark.only("cpu", "mock")
@pytest.mark.kills
def test_a_stopped_rank_is_named_excluded_and_told_so(world, tmp_path):
    @world.ranks(3)
    def _(r):
        (tmp_path / str(r.rank)).write_text(str(os.getpid()))
        r.barrier()
        r.sync()
        meet_on_host(tmp_path, r)
        if r.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
            with pytest.raises(symwin.Aborted, match="went on without rank 1"):
                r.comm.shrink()
            return
        r.comm.timeout = 1.5
        with pytest.raises(symwin.Timeout) as caught:
            r.barrier()
            r.sync()
        r.comm.timeout = 30
        with r.comm.shrink(exclude=caught.value.ranks) as comm:
            assert (comm.lost, comm.last_completed, members(r, comm)) == ([1], 1, [0, 2])
        os.kill(int((tmp_path / "1").read_text()), signal.SIGCONT)


@pytest.mark.parametrize("p2p", ["1", "0"])
@pytest.mark.also_on("hosts", "processes", p2p="1")
def test_an_excluded_rank_cannot_write_to_the_old_windows(world, p2p, tmp_path):
    if p2p == "0" and world.device == "cpu":
        pytest.skip("only GPUs have that route")

    @world.setting(SYMWIN_P2P=p2p).ranks(3)
    def _(r):
        window = r.comm.window(5000, "int32")
        own, late = r.part(window.local).write(r.rank), r.array(np.full(5000, -1, np.int32))
        r.barrier(), r.sync()
        meet_on_host(tmp_path, r, "ready")
        if r.rank == 1:
            meet_on_host(tmp_path, r, "shrunk")
            r.part(window.peer(0) if 0 in r.comm.mapped_ranks else window.local).write(-1)
            with contextlib.suppress(symwin.PeerLost, symwin.Aborted):
                for peer in (0, 2):
                    window.put(peer, late)
                r.sync()
            meet_on_host(tmp_path, r, "written")
            return r.comm.__exit__(Exception, None, None)
        with r.comm.shrink(exclude=[1]) as comm:
            meet_on_host(tmp_path, r, "shrunk")
            meet_on_host(tmp_path, r, "written")
            assert (own.read() == r.rank).all()
            assert (comm.all_reduce(own).read() == 2).all()


def test_shrink_after_a_mismatch_keeps_everyone(world):
    @world.ranks(3, name="trainer")
    def _(r):
        x = r.array(np.ones(4, np.int32))
        with pytest.raises(symwin.Mismatch, match=r"^trainer: ranks disagree on call #1"):
            r.comm.broadcast(x, r.rank // 2)
            r.sync()
        assert isinstance(r.comm.poll(), symwin.Mismatch)
        with pytest.raises(symwin.InvalidArgument, match="excluded rank is 5"):
            r.comm.shrink([5])
        with r.comm.shrink() as comm:
            assert (comm.lost, comm.last_completed, members(r, comm)) == ([], 0, [0, 1, 2])
        with pytest.raises(symwin.Closed):
            r.barrier()


def test_a_rank_that_leaves_is_replaced_by_growing(world):
    job, device = world.unique_id(), world.device

    @world.ranks(3)
    def outcomes(r):
        if r.rank == 0:
            r.comm.__exit__(RuntimeError, None, None)
            comm = symwin.Comm(job, 2, 3, device=device, timeout=30.0)
        else:
            with r.comm.shrink() as smaller:
                comm = smaller.grow(job, 3)
        with comm:
            return members(r, comm)

    assert outcomes == [[1, 2, 0]] * 3


@pytest.mark.also_on("hipmock")
@pytest.mark.needs_p2p
def test_suspend_gives_scratch_back_and_keeps_messages_and_graphs(world):
    apart = world.hosts

    @world.ranks(2)
    def _(r):
        x, note = (
            r.array(np.ones(200_000, np.int32), "window"),
            r.array(np.array([r.rank], np.int32)),
        )
        r.comm.all_reduce(x)
        replay = lambda: r.comm.all_reduce(x)  # noqa: E731
        if r.stream:
            with r.stream.capture() as replay:
                r.comm.all_reduce(x)
        # NCCL holds no message for a peer that has not asked for it.
        is_held = not (apart and r.stream)
        if is_held:
            r.comm.send(note, 1 - r.rank)
        before = r.comm.memory_stats()
        assert before["scratch"] > 0 == before["suspended"] and before["windows"] >= 800_000
        r.comm.suspend()
        assert r.comm.memory_stats() == {**before, "scratch": 0, "suspended": before["scratch"]}
        with pytest.raises(symwin.InvalidArgument, match="suspended"):
            r.barrier()
        r.comm.resume()
        replay()
        assert (x.read() == 4).all()
        assert not is_held or r.comm.recv(note, 1 - r.rank).read() == 1 - r.rank
        assert r.comm.memory_stats() == before
        r.comm.suspend()


@pytest.mark.only("cuda")
@pytest.mark.only("threads")
@pytest.mark.needs_p2p
def test_suspended_memory_really_is_free(world):
    def measure():
        (comm,) = symwin.Comm.local(1, device=cuda.device())
        Rank(comm)
        before = cuda.free_bytes()
        comm.suspend()
        return cuda.free_bytes() - before, comm.memory_stats()["suspended"]

    freed, claimed = world.workers.run([measure])[0]
    assert freed >= claimed > 0


@pytest.mark.only("processes")
@pytest.mark.only("cpu", "mock")
@pytest.mark.parametrize("drops_first", [False, pytest.param(True, marks=pytest.mark.one_host)])
@pytest.mark.kills
def test_poll_finds_a_death_that_no_call_has(world, drops_first, tmp_path):
    @world.ranks(2)
    def outcomes(r):
        assert r.comm.poll() is None
        r.barrier()
        r.sync()
        if r.rank == 1 and drops_first:
            r.comm.__exit__(RuntimeError, None, None)
        die_among(tmp_path, r, [1])
        error = await_fault(r)
        r.comm.__exit__(RuntimeError, None, None)
        return type(error), error.ranks

    assert outcomes == [(symwin.PeerLost, [1]), -9]


@pytest.mark.only("threads")
@pytest.mark.parametrize("call", ["grow", "shrink"])
def test_abort_ends_a_wait_for_a_new_communicator(world, call, tmp_path):
    job = symwin.unique_id()

    @world.ranks(2, timeout=600.0)
    def _(r):
        if r.rank == 0:
            threading.Timer(1.0, r.comm.abort).start()
        if (r.rank, call) == (1, "shrink"):
            await_fault(r)
        with pytest.raises(symwin.PeerLost if r.rank else symwin.Aborted):
            r.comm.grow(job, 3) if call == "grow" else r.barrier() if r.rank else r.comm.shrink()
        # Were rank 1 to leave, the shrink could finish without it.
        meet_on_host(tmp_path, r)
