"""A group completes where NCCL's does, whatever its calls share and however peers make theirs."""

import contextlib
import ctypes
import functools

import pytest

from harness import cuda
from harness.workers import Workers
from harness.world import as_host

from .library import INT32, SUM, Failure, NcclRank, as_rank, call, group, make, numbers, unique_id

pytestmark = pytest.mark.quick

# Too large for any buffer between two ranks, so a send must wait for its receive.
LARGE = 3_000_000


def load_kernels(r):
    """As NCCL's first call connects, symwin's loads a kernel, which may wait for the GPU."""
    x, y = r.array(numbers(4)), r.array(numbers(4))
    r.run("AllReduce", x, x, 4, INT32, SUM)
    with group():
        r.run("Send", x, 4, INT32, r.rank)
        r.run("Recv", y, 4, INT32, r.rank)
    assert not r.fault()


@contextlib.contextmanager
def replayed(r):
    with r.stream.capture() as replay:
        yield
    replay()


@pytest.mark.parametrize("is_captured", [False, True], ids=["eager", "captured"])
def test_receives_in_place_get_what_the_peers_had_before(ranks, is_captured):
    @ranks(3)
    def _(r):
        load_kernels(r)
        ring, rows = r.array(numbers(LARGE, r.rank)), r.array(numbers(12, 100 * r.rank))
        with replayed(r) if is_captured else contextlib.nullcontext():
            with group():
                r.run("Send", ring, LARGE, INT32, (r.rank + 1) % 3)
                r.run("Recv", ring, LARGE, INT32, (r.rank - 1) % 3)
            # Parts of three go out, and land one element further on.
            with group():
                for peer in range(3):
                    r.run("Send", rows[3 * peer :], 3, INT32, peer)
                    r.run("Recv", rows[3 * peer + 1 :], 3, INT32, peer)
        assert (ring.read() == numbers(LARGE, (r.rank - 1) % 3)).all()
        expected = [100 * peer + 3 * r.rank + i for peer in range(3) for i in range(3)]
        assert list(rows.read()[1:10]) == expected and not r.fault()


@pytest.mark.parametrize("grouped", ["collective first", "message first"])
@pytest.mark.parametrize("alone", ["collective first", "message first", "against a capture"])
def test_a_peer_may_make_a_groups_calls_one_by_one(ranks, grouped, alone):
    @ranks(2)
    def _(r):
        x, total = r.array(numbers(LARGE, r.rank)), r.array(numbers(4))
        calls = [
            lambda: r.run("AllReduce", total, total, 4, INT32, SUM),
            lambda: r.run(["Send", "Recv"][r.rank], x, LARGE, INT32, 1 - r.rank),
        ]
        with contextlib.ExitStack() as stack:
            if alone == "against a capture":
                load_kernels(r)
                r.rank or stack.enter_context(replayed(r))
            r.rank or stack.enter_context(group())
            for make_call in calls[:: -1 if [grouped, alone][r.rank] == "message first" else 1]:
                make_call()
        assert not r.fault() and list(total.read()) == [0, 2, 4, 6]
        assert (x.read() == numbers(LARGE)).all()


def test_communicators_of_a_group_keep_the_order_of_their_calls(ranks):
    @ranks(2)
    def _(r):
        x, other = r.array(numbers(4)), make("CommSplit", r.handle, 0, 0, ..., 0)
        for handles in (r.handle, other), (other, r.handle):
            with contextlib.nullcontext() if r.rank else group():
                for handle in handles:
                    call("AllReduce", x, x, 4, INT32, SUM, handle, r.stream)
        assert not r.fault() and list(x.read()) == [0, 16, 32, 48]
        call("CommDestroy", other)


def test_a_group_cannot_send_what_its_collective_writes(ranks):
    @ranks(1)
    def _(r):
        x, y = r.array(numbers(4, 1)), r.array(numbers(4))

        def send_after(*collective):
            with group():
                r.run(*collective)
                r.run("Send", x, 4, INT32, 0)
                r.run("Recv", y, 4, INT32, 0)

        with pytest.raises(Failure, match="that it also sends"):
            send_after("AllReduce", x, x, 4, INT32, SUM)
        send_after("Bcast", x, 4, INT32, 0)
        assert not r.fault() and list(y.read()) == [1, 2, 3, 4]


def test_a_rank_may_skip_an_empty_collective(ranks):
    @ranks(2)
    def _(r):
        x = r.array(numbers(4))
        if r.rank == 0:
            r.run("AllReduce", 0, 0, 0, INT32, SUM)
            with group():
                r.run("Bcast", x, 0, INT32, 1)
            with pytest.raises(Failure, match="the root is 2"):
                r.run("Bcast", x, 0, INT32, 2)
        r.run("AllReduce", x, x, 4, INT32, SUM)
        assert not r.fault() and list(x.read()) == [0, 2, 4, 6]


@pytest.mark.slow
def test_more_ranks_than_a_host_holds_each_trade_with_all_in_one_group(mock, monkeypatch):
    size = 65

    def trade(r):
        x, out = r.array(numbers(size, 100 * r.rank)), r.array(numbers(size))
        with group():
            for peer in range(size):
                r.run("Send", x[peer:], 1, INT32, peer)
                r.run("Recv", out[peer:], 1, INT32, peer)
        assert not r.fault()
        call("CommFinalize", r.handle)
        return list(out.read())

    monkeypatch.setenv("SYMWIN_INTERFACE", "lo")
    patience = {"SYMWIN_TIMEOUT": "120", "SYMWIN_HOST_TIMEOUT": "120", "OPENBLAS_NUM_THREADS": "1"}
    job, workers = unique_id(), Workers(mock | patience | {"SYMWIN_LOG": "error"})
    play = [functools.partial(as_host, r // 8, as_rank, trade, job, r, size) for r in range(size)]
    assert workers.run(play) == [[100 * peer + r for peer in range(size)] for r in range(size)]
    workers.stop()


@pytest.mark.parametrize(
    ("devices", "variables"), [([0, 3], {}), ([0, 1, 3], {}), ([0, 1], {"NCCL_P2P_DISABLE": "1"})]
)
def test_one_thread_drives_gpus_that_lack_peer_access(mock, devices, variables, capfd):
    def drive():
        cuda.use(0)
        size = len(devices)
        call(
            "CommInitAll",
            handles := (ctypes.c_uint64 * size)(),
            size,
            (ctypes.c_int * size)(*devices),
        )
        ranks = [NcclRank(handle) for handle in handles]
        xs, ys = ([r.use_gpu() and r.array(numbers(3, r.rank)) for r in ranks] for _ in range(2))
        each = functools.partial(zip, ranks, xs, ys, strict=True)
        with group():
            for r, x, y in each():
                r.run("Send", x, 3, INT32, (r.rank + 1) % size)
                r.run("Recv", y, 3, INT32, (r.rank - 1) % size)
        with group():
            for r, _, y in each():
                r.run("AllReduce", y, y, 3, INT32, SUM)
        with group():
            for r, x, y in each():
                r.run("Bcast", x, 1, INT32, 1)
                r.run("Send", y, 2, INT32, (r.rank + 1) % size)
                r.run("Recv", x[1:], 2, INT32, (r.rank - 1) % size)
        total = sum(numbers(3, rank) for rank in range(size))
        for r, x, _ in each():
            assert r.use_gpu() and list(x.read()) == [1, *total[:2]]
        for r in ranks:
            call("CommDestroy", r.handle)

    workers = Workers(mock | {"SYMWIN_TIMEOUT": "30", "SYMWIN_LOG": "debug"} | variables)
    workers.run([drive])
    workers.stop()
    printed = capfd.readouterr().err
    assert "ranks (HostMemory)" in printed and ("have no peer access" in printed) != bool(variables)
