"""NCCL's functions, on the mock of the driver and on a GPU."""

import ctypes
import functools
import os
import threading
import time

import numpy as np
import pytest

from harness import cuda
from harness.rank import Buffer
from harness.workers import Workers
from harness.world import as_host

from .library import (
    FLOAT32,
    INT32,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    MAX,
    REMOTE_ERROR,
    SUM,
    Failure,
    Id,
    NcclRank,
    as_rank,
    call,
    group,
    make,
    numbers,
    unique_id,
)

pytestmark = pytest.mark.quick


def test_every_collective(ranks):
    @ranks(3)
    def _(r):
        everyones = [numbers(6, 10 * rank) for rank in range(3)]
        x, own, total = (
            r.array(everyones[r.rank]),
            slice(2 * r.rank, 2 * r.rank + 2),
            sum(everyones),
        )

        def result(name, source, count, *rest, root=None):
            out = r.array(numbers(18, -99))
            r.run(name, source, out if root in (None, r.rank) else 0, count, INT32, *rest)
            return [n for n in out.read() if n >= 0]

        on = lambda root, values: list(values) * (r.rank == root)  # noqa: E731
        assert result("AllReduce", x, 6, SUM) == list(total)
        assert result("Reduce", x, 6, SUM, 1, root=1) == on(1, total)
        assert result("ReduceScatter", x, 2, SUM) == list(total[own])
        assert result("Broadcast", x if r.rank == 2 else 0, 6, 2) == list(everyones[2])
        assert result("AllGather", x, 6) == list(np.concatenate(everyones))
        assert result("Gather", x, 6, 0, root=0) == on(0, np.concatenate(everyones))
        assert result("Scatter", x if r.rank == 1 else 0, 2, 1) == list(everyones[1][own])
        assert result("AlltoAll", x, 2) == [n for part in everyones for n in part[own]]
        assert result("AllReduce", 0, 0, MAX) == []
        r.run("AllGather", x[own], x, 2, INT32)
        assert list(x.read()) == [0, 1, 12, 13, 24, 25]
        r.run("Bcast", y := r.array(everyones[r.rank]), 6, INT32, 1)
        assert list(y.read()) == list(everyones[1])


def test_the_properties_offer_no_device_api(ranks):
    @ranks(2)
    def _(r):
        words = (ctypes.c_uint32 * 15)(56, 0, 0xCAFEBEEF, 23007, *[7] * 11)
        call("CommQueryProperties", r.handle, words)
        assert words[4:7] == [r.rank, 2, 0] and words[8:] == [0] * 6 + [7]


def test_scaled_sums(ranks):
    @ranks(3)
    def _(r):
        x, scale = r.array(np.ones(4, np.float32)), r.array(np.zeros(1, np.float32))
        on_host = ctypes.byref(ctypes.c_float(r.rank))
        ops = [
            make("RedOpCreatePreMulSum", ..., s, FLOAT32, i, r.handle)
            for i, s in enumerate([scale, on_host])
        ]
        scale.write(0.5)
        with group():
            for op in ops:
                r.run("AllReduce", x, x, 4, FLOAT32, op)
                call("RedOpDestroy", op, r.handle)
        assert list(x.read()) == [4.5] * 4
        with pytest.raises(Failure, match="not an operator that was made"):
            r.run("AllReduce", x, x, 4, FLOAT32, ops[0])


def test_groups_nest_span_streams_and_hold_any_number_of_messages(ranks):
    @ranks(2)
    def _(r):
        x, inbox, total = r.array(numbers(150, r.rank)), r.array(numbers(150)), r.array(numbers(2))
        peer, other = 1 - r.rank, cuda.Stream()
        with group():
            for i in range(150):
                r.run("Recv", inbox[i:], 1, INT32, peer)
            with group():
                call("AllReduce", total, total, 2, INT32, SUM, r.handle, other)
            for i in range(150):
                r.run("Send", x[i:], 1, INT32, peer)
        r.stream = other
        assert list(inbox.read()) == list(numbers(150, peer)) and list(total.read()) == [0, 2]

        call("GroupStart")
        r.run("AllReduce", total, total, 2, INT32, SUM)
        call("GroupSimulateEnd", simulation := (ctypes.c_float * 6)())
        assert 0 < simulation[4] < 100 and list(total.read()) == [0, 2]


def test_one_thread_makes_and_drives_every_rank(processes):
    def drive(devices):
        cuda.use(0)
        call("CommInitAll", all_at_once := (ctypes.c_uint64 * 2)(), 2, (ctypes.c_int * 2)(*devices))
        job, one_by_one = Id.from_buffer_copy(unique_id()), [ctypes.c_uint64() for _ in devices]
        with group():
            for rank, device in enumerate(devices):
                cuda.use(device)
                call(
                    "CommInitRankScalable",
                    ctypes.byref(one_by_one[rank]),
                    2,
                    rank,
                    1,
                    ctypes.byref(job),
                    0,
                )
        for handles in all_at_once, [handle.value for handle in one_by_one]:
            ranks = [NcclRank(handle) for handle in handles]
            assert [r.device for r in ranks] == [f"cuda:{device}" for device in devices]
            xs = [r.use_gpu() and r.array(numbers(3, r.rank)) for r in ranks]
            with group():
                for r, x in zip(ranks, xs, strict=True):
                    r.run("AllReduce", x, x, 3, INT32, SUM)
            for r, x in zip(ranks, xs, strict=True):
                assert r.use_gpu() and list(x.read()) == [1, 3, 5]
                call("CommDestroy", r.handle)

    processes.run([functools.partial(drive, [2, 1] if processes.is_mock else [0, 0])])


def members(r, handle):
    out = r.array(numbers(make("CommCount", handle, ...)))
    call("AllGather", r.array(numbers(1, r.rank)), out, 1, INT32, handle, r.stream)
    call("CommFinalize", handle)
    call("CommDestroy", handle)
    return list(out.read())


def test_split_and_shrink_leave_the_parent_usable(ranks):
    @ranks(3)
    def _(r):
        child = make("CommSplit", r.handle, -1 if r.rank == 1 else 5, -r.rank, ..., 0)
        assert child == 0 if r.rank == 1 else members(r, child) == [2, 0]
        for _ in range(2 * bool(r.rank)):
            assert members(
                r, make("CommShrink", r.handle, (ctypes.c_int * 1)(0), 1, ..., 0, 0)
            ) == [1, 2]
        assert members(r, r.handle) == [0, 1, 2]


@pytest.mark.kills
def test_survivors_learn_who_died_and_shrink(ranks):
    @ranks(3)
    def _(r):
        if r.rank == 1:
            os.kill(os.getpid(), 9)
        r.run("Bcast", r.array(numbers(4)), 4, INT32, 0) if not r.fault() else None
        code, text = r.fault()
        assert code == REMOTE_ERROR and "the process of rank 1 ended" in text
        assert members(r, make("CommShrink", r.handle, (ctypes.c_int * 1)(1), 1, ..., 0, 1)) == [
            0,
            2,
        ]


def test_a_mismatch_in_the_last_call_comes_from_destroy(ranks):
    @ranks(3)
    def _(r):
        r.run("Bcast", r.array(numbers(5)), 4 + (r.rank == 2), INT32, 0)
        with pytest.raises(Failure, match=r"ncclCommDestroy: .*rank 2") as caught:
            call("CommDestroy", r.handle)
        assert caught.value.args[0] == INVALID_USAGE


def test_an_abort_ends_a_wait_and_fails_peers_only_then(ranks, tmp_path):
    @ranks(2)
    def _(r):
        x = r.array(numbers(4, r.rank))
        idle, waiting = (make("CommSplit", r.handle, 0, 0, ..., 0) for _ in range(2))
        call("Bcast", x, 4, INT32, 1, idle, r.stream)
        r.stream.drain()
        if r.rank == 0:
            call("CommAbort", idle)
            call("Bcast", x, 4, INT32, 1, waiting, r.stream)
            (thread := threading.Thread(target=call, args=("CommAbort", waiting))).start()
            thread.join()
            assert list(x.read()) == [-1] * 4
            return
        while not make("CommGetAsyncError", waiting, ...):
            time.sleep(0.01)
        with pytest.raises(Failure, match="rank 0 gave up"):
            call("Bcast", x, 4, INT32, 1, waiting, r.stream)
        call("CommDestroy", waiting)
        call("CommDestroy", idle)


def test_a_fault_that_only_a_watchdog_has_seen_holds_the_stream_until_the_abort(ranks):
    @ranks(2)
    def _(r):
        x, part = r.array(numbers(4, r.rank)), make("CommSplit", r.handle, 0, 0, ..., 0)
        call("Bcast", x, 4, INT32, 1, part, r.stream)
        r.stream.drain()
        if r.rank == 0:
            call("Bcast", x, 4, INT32, 1, part, r.stream)
            after = cuda.Event(r.stream)

            def watch():
                while not make("CommGetAsyncError", part, ...):
                    time.sleep(0.01)

            (watchdog := threading.Thread(target=watch)).start()
            watchdog.join()
            time.sleep(0.5)
            assert not after.is_reached()
        call("CommAbort", part)
        r.stream.drain()


def test_memory_registration_and_windows(ranks):
    @ranks(2)
    def _(r):
        count, address = 300_000, make("MemAlloc", ..., 1_200_000)
        x = Buffer(r, address, np.empty(count, np.int32)).write(numbers(count, r.rank))
        call("CommDeregister", r.handle, make("CommRegister", r.handle, x, 4 * count, ...))
        for flags in 0, 1:
            window = make("CommWindowRegister", r.handle, x, 4 * count, ..., flags)
            assert make("WinGetUserPtr", r.handle, window, ...) == address and address % 4096 == 0
            r.run("AllReduce", x, x, count, INT32, SUM)
            r.stream.drain()
            call("CommWindowDeregister", r.handle, window)
        assert (x.read() == 4 * numbers(count) + 2).all()
        call("CommDestroy", r.handle)
        call("MemFree", address)


def test_bad_calls_get_a_code_and_a_text_and_change_nothing(ranks):
    @ranks(1)
    def _(r):
        x, stranger = r.array(numbers(4)), Id()
        for code, text, name, *arguments in [
            (INVALID_ARGUMENT, "12 is not an ncclDataType_t", "Bcast", x, 4, 12, 0, r.handle, 0),
            (INVALID_ARGUMENT, "the root is 1", "Bcast", x, 4, INT32, 1, r.handle, 0),
            (INVALID_ARGUMENT, "the peer is -1", "Send", x, 4, INT32, -1, r.handle, 0),
            (INVALID_ARGUMENT, "recvbuff is null", "Recv", 0, 4, INT32, 0, r.handle, 0),
            (INVALID_ARGUMENT, "larger than any memory", "Recv", x, -1, INT32, 0, r.handle, 0),
            (INVALID_ARGUMENT, "0x7 is not a communicator", "CommDestroy", 7),
            (INVALID_ARGUMENT, "result is null", "CommCount", r.handle, 0),
            (INVALID_ARGUMENT, "must preload it", "CommInitRank", x, 1, stranger, 0),
            (
                INVALID_ARGUMENT,
                "INITIALIZER",
                "CommSplit",
                r.handle,
                0,
                0,
                0,
                ctypes.byref(stranger),
            ),
            (INVALID_ARGUMENT, "not from ncclMemAlloc", "MemFree", x),
            (INVALID_ARGUMENT, "is not a window", "CommWindowDeregister", r.handle, 3),
            (INVALID_USAGE, "no open group", "GroupEnd"),
            (INVALID_USAGE, "ncclDevCommCreate: not implemented", "DevCommCreate", r.handle, 0, 0),
        ]:
            with pytest.raises(Failure, match=text) as caught:
                call(name, *arguments)
            assert caught.value.args[0] == code
        with pytest.raises(Failure, match=r"ncclGroupEnd: .*null"), group():
            r.run("Recv", x, 4, INT32, 0)
            with pytest.raises(Failure):
                r.run("Send", 0, 4, INT32, 0)
        assert not r.fault() and members(r, r.handle) == [0]


def test_a_job_on_two_hosts_works(processes, monkeypatch):
    is_mock = processes.is_mock

    def body(r):
        x, out = r.array(numbers(9000, r.rank)), r.array(numbers(9000))
        r.run("AllReduce", x, out, 9000, INT32, SUM)
        assert (out.read() == 3 * numbers(9000) + 3).all()
        with group():
            r.run("Send", x, 9000, INT32, (r.rank + 1) % 3)
            r.run("Recv", out, 9000, INT32, (r.rank - 1) % 3)
        assert not r.fault()
        # A program of NCCL's may exchange with every peer, so it connects eagerly.
        assert not is_mock or ctypes.CDLL(os.environ["SYMWIN_NCCL_LIBRARY"]).mock_made() == 3
        first = out.read()[0]
        call("CommFinalize", r.handle)
        return first

    monkeypatch.setenv("SYMWIN_INTERFACE", "lo")
    job, workers = unique_id(), Workers(processes.environment)
    ranks = [functools.partial(as_host, r // 2, as_rank, body, job, r, 3) for r in range(3)]
    assert workers.run(ranks) == [2, 0, 1]
    workers.stop()
