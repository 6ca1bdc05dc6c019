"""What is read from the record of calls: the history in errors, and who is late."""

import functools
import json
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import symwin
from harness import cuda
from harness.rank import await_fault, meet_on_host
from harness.status import status


def waiting(name, call):
    """How many ranks have waited in `call` for a quarter of a second."""
    (group,) = (it for it in status(os.getpid()) if it["name"] == str(name))
    return sum((rank["state"], rank["call"]) == ("waiting", call) for rank in group["ranks"])


def write_trace(file):
    """Has `symwin trace` write the timeline of this process's job."""
    command = [sys.executable, "-m", "symwin", "trace", "-o", file, str(os.getpid())]
    subprocess.run(command, check=True)


def table(error):
    return [line.split() for line in str(error).replace(", ", ",").splitlines()[1:]]


@pytest.mark.also_on("hosts")
def test_a_mismatch_shows_the_last_calls_and_which_was_skipped(world):
    @world.ranks(3)
    def errors(r):
        x, y = (r.array(np.ones(count, np.int32)) for count in (1, 2))
        with pytest.raises(symwin.Mismatch) as caught:
            for step in range(3):
                r.comm.all_reduce(x)
                if (r.rank, step) != (1, 2):
                    r.comm.all_reduce(y)
                r.comm.broadcast(x, 0)
            r.sync()
        return caught.value

    one, two = (f"all_reduce(count={count},dtype=int32,op=sum)" for count in (1, 2))
    broadcast = "broadcast(count=1,dtype=int32,root=0)"
    for error in errors:
        assert "It seems that rank 1 skipped all_reduce(count=2," in str(error)
        assert table(error)[0] == ["call", "ranks", "0,2", "rank", "1"]
        assert table(error)[-2:] == [["#7", one, one], ["#8", two, broadcast]]


@pytest.mark.parametrize("trips", [5, 20])
def test_a_timeout_after_many_messages_shows_each_ranks_last(world, trips, tmp_path):
    @world.ranks(2)
    def errors(r):
        x = r.array(np.ones(99, np.int32))
        for count in range(1, 2 * trips + 1):
            (r.comm.send if (count + r.rank) % 2 else r.comm.recv)(x[:count], 1 - r.rank)
        r.sync()
        meet_on_host(tmp_path, r)
        with pytest.raises(symwin.Timeout) as caught:
            if r.rank == 1:
                r.comm.timeout = 0.3
            else:
                await_fault(r)
            r.comm.recv(x[: 2 * trips + 1], 1 - r.rank), r.sync()
        return caught.value

    counts = [re.findall(r"count=(\d+)", " ".join(row)) for row in table(errors[1])[1:]]
    assert counts == [[str(n + 1), str(n)] for n in range(2 * trips - 5, 2 * trips + 1)]


@pytest.mark.also_on("hosts")
def test_a_timeout_shows_what_the_missing_rank_called_in_its_place(world, tmp_path):
    @world.ranks(2)
    def errors(r):
        x = r.array(np.ones(1, np.int32))
        r.comm.send(x, 1) if r.rank == 0 else r.comm.recv(x, 0)
        r.comm.all_reduce(x)
        r.sync()
        if r.rank == 1:
            r.comm.isend(x, 0)
        meet_on_host(tmp_path, r)
        with pytest.raises(symwin.Timeout):
            if r.rank == 0:
                r.comm.timeout = 0.3
            else:
                await_fault(r)
            r.comm.all_reduce(r.array(np.ones(1, np.int32)))
            r.sync()
        return r.comm.poll()

    call = "all_reduce(count=1,dtype=int32,op=sum)"
    assert table(errors[0]) == [
        ["call", "rank", "0", "rank", "1"],
        ["send(count=1,dtype=int32,peer=1)", "recv(count=1,dtype=int32,peer=0)"],
        ["#1", call, call],
        ["-", "send(count=1,dtype=int32,peer=0)"],
        ["#2", call, "-"],
    ]


@pytest.mark.also_on("hosts")
def test_stats_and_the_timeline_show_the_rank_that_comes_last(world, tmp_path):
    @world.ranks(3, name=str(tmp_path))
    def stats(r):
        x = r.array(np.zeros(4, np.float32))
        r.comm.all_reduce(x)
        r.sync()
        before = r.comm.stats()["late_seconds"]
        for step in range(2):
            # Rank 1 goes on a while after the others have made the call.
            while r.rank == 1 and waiting(tmp_path, f"all_reduce #{step + 2}") < 2:
                pass
            r.comm.all_reduce(x)
            r.sync()
            meet_on_host(tmp_path, r, f"step {step}")
        # A busy GPU may not give its times at the first asking.
        while (after := r.comm.stats())["calls"] < 3:
            pass
        if r.rank == 0:
            write_trace(tmp_path / "trace.json")
        meet_on_host(tmp_path, r, "asked")
        return after["calls"], after["seconds"], after["late_seconds"][1] - (before[1] or 0)

    for calls, seconds, late in stats:
        assert calls == 3 and 0.3 < late < seconds
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {it["tid"]: it["args"]["name"] for it in events if it["name"] == "thread_name"}
    for rank in 0, 2:
        (track,) = (tid for tid, it in names.items() if it.startswith(f"{tmp_path}: rank {rank}"))
        own = [event for event in events if event.get("tid") == track and "args" in event]
        assert [it["args"]["number"] for it in own if it["name"] == "all_reduce"] == [1, 2, 3]
        waits = {(it["args"].get("number"), it["args"].get("peer")) for it in own if "id2" in it}
        assert waits >= {(3, None if world.hosts else 1)}


def tracks(file, name):
    """The events of each rank of a communicator, with the calls' arguments among their fields."""
    events = json.loads(file.read_text())["traceEvents"]
    names = {it["args"]["name"]: it["tid"] for it in events if it["name"] == "thread_name"}
    own = [tid for title, tid in sorted(names.items()) if title.startswith(f"{name}: rank")]
    return [[it | it.get("args", {}) for it in events if it.get("tid") == tid] for tid in own]


@pytest.mark.only("mock", "cuda")
@pytest.mark.also_on("hosts", "hipmock", count=4)
@pytest.mark.parametrize("count", [4, 100_000, 2 << 20], ids=["packets", "bulk", "gated"])
def test_kernels_time_each_replay_and_their_wait_for_a_peer(world, tmp_path, count):
    file = tmp_path / "trace.json"

    @world.ranks(2, name=str(tmp_path))
    def stats(r):
        x = r.comm.all_reduce(r.array(np.zeros(count, np.float32)))
        r.sync()
        with r.stream.capture() as replay:
            r.comm.all_reduce(x)
        replay()
        r.sync()
        meet_on_host(tmp_path, r, "ready")
        while r.rank == 1 and not waiting(tmp_path, "all_reduce #3"):
            pass
        replay()
        r.comm.all_reduce(x)
        r.sync()
        meet_on_host(tmp_path, r, "done")
        while (stats := r.comm.stats())["calls"] != 4:
            pass
        if r.rank == 0:
            write_trace(file)
        meet_on_host(tmp_path, r, "asked")
        return stats

    assert all(it["late_seconds"][1] > 0.15 for it in stats)
    events = tracks(file, tmp_path)
    early, late = ([it for it in own if it["name"] == "all_reduce"] for own in events)
    for calls in early, late:
        assert [(it["number"], "replay" in it) for it in calls] == [
            (number, number in (2, 3)) for number in (1, 2, 3, 4)
        ]
        assert all(it["dur"] > 0 and it["algorithm"] == calls[0]["algorithm"] for it in calls)
        assert all(it["moving_us"] > 0 for it in calls) or count == 4
    lead = early[2]["waiting_us"] - late[2]["waiting_us"]
    assert lead > 150_000 and late[2]["ts"] - early[2]["ts"] > 150_000
    assert any(it["name"] == "waiting for rank 1" and it["dur"] >= lead for it in events[0])


@pytest.mark.only("mock", "cuda")
@pytest.mark.also_on("hosts", count=4)
@pytest.mark.parametrize("count", [4, 100_000])
def test_kernels_time_messages_and_show_the_call_that_they_are_in(world, tmp_path, count):
    file = tmp_path / "trace.json"

    def calls():
        own = (it for it in tracks(file, tmp_path)[1] if "call" in it)
        return [it for it in own if it["name"] in ("recv", "all_reduce")]

    @world.ranks(2, name=str(tmp_path))
    def _(r):
        x = r.comm.all_reduce(r.array(np.zeros(count, np.float32)))
        r.comm.send(x, 1) if r.rank == 0 else r.comm.irecv(x, 0).wait()
        r.sync()
        while r.rank == 0 and not waiting(tmp_path, "send/recv"):
            pass
        r.comm.send(x, 1) if r.rank == 0 else r.comm.recv(x, 0)
        r.sync()
        if r.rank == 1:
            r.comm.all_reduce(x)
            r.sync()
            return
        while not file.exists() or "unfinished" not in calls()[-1] or calls()[-1]["name"] == "recv":
            write_trace(file)
        r.comm.all_reduce(x)
        r.sync()

    *_, received, last = calls()
    assert received["call"] == f"recv(count={count}, dtype=float32, peer=0)"
    assert received["waiting_us"] > 150_000
    assert (last["number"], last["unfinished"]) == (2, True)


@pytest.mark.only("mock", "cuda")
@pytest.mark.also_on("hosts")
@pytest.mark.parametrize("error", [symwin.Timeout, symwin.Mismatch])
def test_status_and_errors_count_the_calls_of_replays(world, tmp_path, error):
    @world.ranks(2, name=str(tmp_path))
    def told(r):
        x, y = (r.array(np.zeros(count, np.int32)) for count in (1, 2))
        r.comm.all_reduce(x)
        with r.stream.capture() as replay:
            r.comm.all_reduce(y)
        for _ in range(3):
            replay()
        r.sync()
        seen = None
        while seen != ("all_reduce #4", True):
            (group,) = (it for it in status(os.getpid()) if it["name"] == str(tmp_path))
            seen = group["ranks"][r.rank]["call"], group["ranks"][r.rank]["finished"]
        meet_on_host(tmp_path, r)
        with pytest.raises(error):
            if error is symwin.Timeout and r.rank == 0:
                r.comm.timeout = 0.3
            elif error is symwin.Timeout:
                await_fault(r)
            replay() if r.rank == 0 else r.comm.all_reduce(x)
            r.sync()
        meet_on_host(tmp_path, r, "failed")
        return r.comm.poll()

    one, two = (f"all_reduce(count={count},dtype=int32,op=sum)" for count in (1, 2))
    last = "-" if error is symwin.Timeout else one
    assert table(told[0])[-2:] == [["#4", two, two], ["#5", two, last]]
    assert error is symwin.Mismatch or "its last call was all_reduce #4" in str(told[0])


TRACED = """
import sys, numpy, symwin
sys.path.insert(0, sys.argv[1])
from harness.rank import Rank
r = Rank(symwin.init(device=sys.argv[2]))
r.use_gpu()
r.comm.name, x = "traced", r.array(numpy.zeros(4, "float32"))
r.comm.all_reduce(x)
with r.stream.capture() as replay:
    r.comm.all_reduce(x)
for _ in range(20):
    replay()
r.sync()
"""


@pytest.mark.only("mock", "cuda")
@pytest.mark.only("threads")
def test_a_traced_run_has_its_kernels_times(world, tmp_path):
    tests, file = os.path.dirname(os.path.dirname(__file__)), tmp_path / "trace.json"
    command = [sys.executable, "-m", "symwin", "run", "-n", "2", "--trace", file, "--"]
    program = [sys.executable, "-c", TRACED, tests, world.device]
    world.start([lambda: subprocess.run([*command, *program], check=True).returncode])
    for own in tracks(file, "traced"):
        calls = [it for it in own if it["name"] == "all_reduce" and it["dur"] > 0]
        assert [it["number"] for it in calls] == list(range(1, 22))
    assert len(tracks(file, "traced")) == 2


@pytest.mark.only("mock", "cuda")
@pytest.mark.also_on("hosts")
def test_the_kernels_of_experts_and_of_the_fused_norm_are_timed(world, tmp_path):
    file = tmp_path / "trace.json"

    def timed():
        own = (it for it in tracks(file, tmp_path)[0] if "moving_us" in it)
        return {(it["name"], "replay" in it) for it in own}

    @world.ranks(2, name=str(tmp_path))
    def _(r):
        moe = r.comm.experts(num_experts=2, hidden=8, top_k=1, max_tokens=1, dtype="float32")
        x, residual, weights = (r.array(np.ones((1, n), np.float32)) for n in (8, 8, 1))
        batch = moe.dispatch(x, r.array(np.zeros((1, 1), np.int32)), weights)
        moe.combine(batch, batch.tokens, out=x)
        r.comm.all_reduce_rms_norm(x, residual, r.array(np.ones(8, np.float32)))
        r.sync()
        while r.rank == 0 and not (file.exists() and ("all_reduce_rms_norm", False) in timed()):
            write_trace(file)
        meet_on_host(tmp_path, r)

    assert timed() >= {(name, False) for name in ("dispatch", "combine", "all_reduce_rms_norm")}
    assert not any(is_replay for _, is_replay in timed())


@pytest.mark.only("mock", "cuda")
@pytest.mark.only("processes")
@pytest.mark.one_host
@pytest.mark.parametrize("replays", [False, True])
def test_the_dumps_do_not_blame_a_rank_whose_gpu_gives_no_times(world, tmp_path, replays):
    folder = tmp_path / "dumps"

    @world.ranks(3, name=str(tmp_path))
    def _(r):
        x, spare = r.array(np.zeros(4, np.float32)), cuda.make("cuMemAlloc_v2", 1 << 22)
        call = functools.partial(r.comm.all_reduce, x)
        call()
        if replays:
            with r.stream.capture() as call:
                r.comm.all_reduce(x)
        call(), call(), r.sync()
        if r.rank != 2:
            call()
        if r.rank == 1:
            # This waits for the call, and holds up the driver meanwhile.
            cuda.call("cuMemFree_v2", spare)
        if r.rank == 2:
            while waiting(tmp_path, "all_reduce #4") < 2:
                pass
            trace = [sys.executable, "-m", "symwin", "trace", "--flight-recorder", folder]
            subprocess.run([*trace, str(os.getpid())], check=True)
            call()
        r.sync()

    dumps = {file.name: pickle.loads(file.read_bytes()) for file in folder.iterdir()}
    states = {name: [it["state"] for it in dump["entries"]] for name, dump in dumps.items()}
    done = ["completed"] * 3
    expected = {"rank_0": [*done, "started"], "rank_1": [*done, "started"], "rank_2": done}
    # Only its GPU knows how often a rank has replayed, and a real one may still tell.
    if replays and not (world.real_gpu and "rank_1" in states):
        del expected["rank_1"]
    assert states == expected
