"""GPUs that PCIe joins, with peer access or through host memory.

This is a sample. With SYMWIN_P2P=0 set, the whole suite goes through host memory.
"""

import os

import numpy as np
import pytest

import symwin
from harness.collectives import COLLECTIVES, check
from harness.experts import LAYOUTS, Round, small
from harness.reference import assert_same_bits, reduce, sample
from harness.workers import Workers
from harness.world import World, as_process, with_variables

pytestmark = pytest.mark.only("mock", "cuda")


@pytest.fixture
def through_host(world):
    return world.setting(SYMWIN_P2P="0")


def check_all(r, counts):
    for kind in ("plain", "window"):
        memory = [r.memory(4 * r.size * max(counts) + 1024, kind) for _ in range(2)]
        for name in COLLECTIVES:
            for count in counts:
                check(r, memory, name, count, root=1)
    return r.comm.interconnect


@pytest.mark.only("threads", "hosts")
def test_every_collective_has_the_same_bits_through_host_memory(through_host):
    counts = [12_000] if through_host.hosts else [77, 4000, 20_000]
    alone = "one_gpu" if through_host.hosts else "host_memory"
    assert through_host.run(3, lambda r: check_all(r, counts)) == ["host_memory"] * 2 + [alone]


@pytest.mark.also_on("processes", "hosts")
def test_puts_signals_and_experts_go_through_host_memory(through_host):
    @through_host.ranks(3)
    def _(r):
        window, arrived = r.comm.window(3 * 999, "int32"), r.comm.signals(1)[0]
        x = r.array(np.arange(999, dtype=np.int32) + 999 * r.rank)
        for peer in range(3):
            window.put(peer, x, offset=999 * r.rank, signal=arrived)
        arrived.wait(3, stream=r.stream)
        assert (r.part(window.local).read() == np.arange(3 * 999)).all()
        moe = small(r, "grouped", num_experts=4, top_k=2)
        Round(moe.settings, 3, 1).play(r, moe)


@pytest.mark.one_host
def test_through_host_memory_a_refusal_a_pause_and_a_fault_are_survived(through_host):
    @through_host.ranks(2)
    def _(r):
        x = r.array(np.ones(50_000, np.float32))
        with pytest.raises(symwin.Unsupported, match=r"host memory.*`window`"):
            r.comm.register(x)
        r.comm.all_reduce(x)
        r.comm.suspend()
        r.comm.resume()
        assert not r.comm.has_native_atomics and (r.comm.all_reduce(x).read() == 4).all()
        with pytest.raises(symwin.Mismatch):
            r.comm.all_reduce(x[: 9 + r.rank])
            r.sync()
        assert np.isnan(x[:9].read()).all()
        with r.comm.shrink() as rest:
            assert rest.interconnect == "host_memory"
            assert (rest.all_reduce(x[10:]).read() == 8).all()


@pytest.mark.only("mock")
@pytest.mark.only("threads")
def test_a_window_that_cannot_be_pinned_is_refused_on_all_ranks(through_host):
    @through_host.setting(MOCK_PINNABLE=str(90 << 20)).ranks(2)
    def _(r):
        with pytest.raises(symwin.Unsupported, match=f"{92 << 20} bytes .* cannot be pinned"):
            r.comm.window(46 << 20, "uint8")
        assert not r.part(r.comm.window(9, "uint8").local).read().any()


@pytest.mark.only("mock")
@pytest.mark.only("threads")
@pytest.mark.needs_p2p
def test_the_slowest_link_gives_the_row_and_changes_no_bit(world):
    def joined(size, body=lambda r: r.comm.interconnect, **variables):
        return set(world.setting(**variables).run(size, body, device="cuda"))

    assert joined(2, MOCK_NVLINKED="2") == {"gpu_fabric"}
    assert joined(3, lambda r: check_all(r, [20_000]), MOCK_NVLINKED="2") == {"pcie"}


@pytest.mark.only("threads")
@pytest.mark.needs_p2p
@pytest.mark.parametrize("size", [2, 4])
def test_the_algorithms_that_only_write_have_the_same_bits(world, size):
    # With so few blocks, the calls take several rounds.
    @world.setting(SYMWIN_PCIE="1").ranks(size, max_sms=4 if world.real_gpu else 1)
    def _(r):
        assert r.comm.interconnect == "pcie"
        count = 1_200_001 if world.large else 140_001
        memory = [r.memory(8 * size * count + 1024) for _ in range(2)]
        for name in COLLECTIVES:
            check(r, memory, name, count + 7, root=1, in_place=name not in ("uneven", "ring"))
            check(r, memory, name, count // 3, steps=(1 + r.rank % 2, 2 - r.rank % 2))
        sends, receives = [9000] * size, [9000 - 8000 * (r.rank == 1)] * size
        x, (out, untouched) = (
            r.array(np.ones(sum(sends), np.float32)),
            r.guarded(np.ones(sum(receives), np.float32)),
        )
        with pytest.raises(symwin.Mismatch):
            r.comm.all_to_all(x, out, send_counts=sends, recv_counts=receives)
            r.sync()
        assert untouched()


@pytest.mark.only("threads")
@pytest.mark.needs_p2p
def test_experts_that_only_write_have_the_same_bits(world):
    @world.setting(SYMWIN_PCIE="1").ranks(3)
    def _(r):
        for seed, layout in enumerate(2 * LAYOUTS):
            large = {"hidden": 512, "max_tokens": 40} if seed % 4 == 1 else {}
            moe = small(r, layout, fp8=seed > 3, **large)
            case = Round(moe.settings, 3, seed, "skewed")
            case.play(r, moe, in_place=(seed + r.rank) % 2, send_only=seed % 3 == 0)
            if seed < 4:
                routing, y = moe.route(r.array(case.ids[r.rank])), r.array(case.results(r.rank))
                batch = moe.dispatch(r.array(case.x[r.rank]), routing)
                ones = r.array(np.ones(batch.weights.shape, np.float32))
                moe.release(batch)
                x, weights = (r.part(a).read() for a in moe.dispatch_backward(routing, y, ones))
                assert_same_bits(x, case.sums(r.rank, weighted=False))
                assert (weights == (case.ids[r.rank] >= 0)).all()


@pytest.mark.only("mock")
@pytest.mark.only("processes")
@pytest.mark.one_host
@pytest.mark.needs_p2p
@pytest.mark.parametrize(("hidden", "has_atomics"), [(1, True), (2, False)])
def test_a_gpu_that_a_rank_cannot_see_may_still_have_atomics(world, hidden, has_atomics):
    job = world.unique_id()

    def rank(rank):
        options = {"device": f"cuda:{rank * hidden}"}
        arguments = lambda r: r.comm.has_native_atomics, job, rank, 2, options
        return with_variables({"MOCK_GPUS": "4" if rank else "1"}, lambda: as_process(*arguments))

    assert world.processes(2, rank) == [has_atomics] * 2


def sum_on_gpus(world, gpus, hosts=None):
    """Gives each rank's interconnect, after an all-reduce in a process for each of `gpus`."""
    job, size = world.unique_id(), len(gpus)

    def body(r):
        data = [sample(rank, 9000, "float32") for rank in range(size)]
        assert_same_bits(r.comm.all_reduce(r.array(data[r.rank])).read(), reduce(data))
        return r.comm.interconnect

    def rank(rank):
        return as_process(body, job, rank, size, {"device": f"cuda:{gpus[rank]}", "timeout": 120})

    return world.processes(size, rank, hosts)


@pytest.fixture
def without_libraries(mock):
    absent = {f"SYMWIN_{name}_LIBRARY": "/no/such.so" for name in ("UCX", "NCCL", "NVML")}
    workers = Workers(mock | absent)
    yield World(workers, "cuda:0", "processes", False)
    workers.stop()


@pytest.mark.needs_p2p
def test_gpus_without_peer_access_need_no_other_library(without_libraries, capfd):
    for world in (without_libraries, without_libraries.setting(MOCK_CLAIMS_ACCESS="1")):
        assert sum_on_gpus(world, [0, 1, 3]) == ["host_memory"] * 3
        assert capfd.readouterr().err.count("the slower way through host memory") == 1
    assert sum_on_gpus(without_libraries, [0, 1, 2]) == ["gpu_fabric"] * 3


@pytest.mark.only("mock")
@pytest.mark.only("hosts")
@pytest.mark.needs_p2p
def test_a_host_whose_mapping_fails_falls_back_alone(world):
    found = sum_on_gpus(world.setting(MOCK_CLAIMS_ACCESS="1"), [0, 3, 1, 2], [0, 0, 1, 1])
    assert found == ["host_memory"] * 2 + ["gpu_fabric"] * 2


@pytest.mark.only("mock")
@pytest.mark.only("processes")
@pytest.mark.needs_p2p
@pytest.mark.skipif(
    "SYMWIN_TEST_FAULTY_BOARD" not in os.environ,
    reason="it waits for 20 s: set SYMWIN_TEST_FAULTY_BOARD",
)
@pytest.mark.also_on("hosts")
def test_a_board_that_loses_stores_in_one_direction_is_found_out(world):
    found = sum_on_gpus(world.setting(MOCK_LOSES_STORES="1"), [0, 1, 2], [0, 0, 1])
    assert found == ["host_memory"] * 2 + ["one_gpu" if world.hosts else "host_memory"]
