"""What symwin asks of the driver for the sake of machines with several GPUs and a network."""

from pathlib import Path

import numpy as np
import pytest

import symwin
from harness import cuda
from harness.experts import Round, small
from harness.rank import warm_up

pytestmark = pytest.mark.only("mock", "cuda")


@pytest.mark.only("threads")
def test_a_network_card_can_register_a_window(world):
    @world.ranks(1)
    def _(r):
        device_has_rdma, pointer_has_rdma = 110, 15
        address = r.memory(1 << 20, "window").address
        expected = cuda.HIP or cuda.make("cuDeviceGetAttribute", device_has_rdma, 0)
        assert cuda.HIP or cuda.make("cuPointerGetAttribute", pointer_has_rdma, address) == expected


@pytest.mark.only("mock")
@pytest.mark.only("threads")
def test_pinned_pages_are_shared_so_that_a_fork_cannot_move_them(world):
    def permissions():
        with symwin.Comm(symwin.unique_id(), 0, 1, device="cuda:0"):
            start = f"{cuda.make('mock_last_pinned'):x}-"
            maps = Path("/proc/self/maps").read_text().splitlines()
            return [line.split()[1] for line in maps if line.startswith(start)]

    assert world.workers.run([permissions]) == [["rw-s"]]


@pytest.mark.only("mock")
@pytest.mark.only("threads")
def test_only_kernels_that_communicate_run_in_the_remote_domain(world):
    @world.ranks(1)
    def _(r):
        x, out = r.array(np.ones(64, np.float32)), r.array(np.ones(64, np.float32))
        r.comm.all_reduce(x, out=out)
        assert cuda.driver().mock_last_domain() == 1
        symwin.softmax(x, out=out)
        assert cuda.driver().mock_last_domain() == 0 and (out.read() == 1 / 64).all()


@pytest.mark.only("mock")
@pytest.mark.only("hosts")
def test_messages_puts_experts_and_the_proxy_run_in_the_remote_domain(world):
    @world.ranks(3, timeout=120.0)
    def runs(r):
        x, window = warm_up(r, r.comm), r.comm.window(4, "float32")
        window.put((r.rank + 1) % 3, x)
        moe = small(r, "grouped", num_experts=4, top_k=2)
        Round(moe.settings, 3, 1).play(r, moe)
        r.barrier(), r.sync()
        names = [b"transfer_2", b"put", b"meet", b"experts_dispatch", b"experts_combine"]
        return [[cuda.make(f"mock_{what}", n) for n in names] for what in ("runs", "remote_runs")]

    total, remote = runs[0]
    assert all(total) and remote == total
