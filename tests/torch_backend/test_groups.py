"""Making groups, beside other backends too, and their timeouts and their end."""

import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

import symwin
import symwin.torch
from harness.rank import meet_on_host

from .conftest import bound, on_cpu, on_gpu


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:symwin", "cuda:symwin,cpu:gloo"])
def test_each_device_gets_the_backend_that_the_string_names(ranks, device, backend):
    @ranks(2, backend=backend, **bound(device))
    def _(rank, size, device):
        mesh = dist.device_mesh.init_device_mesh(torch.device(device).type, (1, 2))
        for group in dist.group.WORLD, dist.new_group(), mesh.get_group(1):
            names = [group._get_backend(torch.device(d)).name() for d in ("cpu", "cuda")]
            assert names == ["gloo", "symwin"]
            for x in torch.ones(2), torch.ones(2, device=device):
                dist.all_reduce(x, group=group)
                assert x.tolist() == [2, 2]
            # symwin has this sum, and gloo does not.
            with pytest.raises(RuntimeError, match="Invalid scalar type"):
                dist.all_reduce(torch.ones(2, dtype=torch.float8_e5m2), group=group)
            dist.all_gather_object(objects := [None, None], rank, group)
            assert objects == [0, 1]
            time.sleep(0.05 * rank)
            dist.all_reduce(x := torch.ones(1 << 20), group=group, async_op=True)
            dist.barrier(group)
            assert (x == 2).all() or (device != "cpu" and torch.__version__ >= "2.16")


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "cpu:gloo,cuda:symwin"), ("cuda", "cpu:gloo,cuda:symwin"), ("cuda", "symwin")],
    indirect=["device"],
)
def test_barriers_go_on_beside_an_async_checkpoint(ranks, device, backend, tmp_path):
    if device == "cpu" and torch.__version__ >= "2.16":
        pytest.skip("with no device_id, torch gives gloo the barrier too")

    @ranks(2, backend=backend, **bound(device))
    def _(rank, size, device):
        import torch.distributed.checkpoint as dcp

        state = {f"rank {rank}": torch.full((3,), rank + 1.0, device=device)}
        for turn in range(3):
            saving = dcp.async_save(state, checkpoint_id=tmp_path / str(turn))
            time.sleep(0.05 * ((rank + turn) % 2))
            for _ in range(20):
                dist.barrier()
            saving.result()
        dcp.load(other := {f"rank {1 - rank}": torch.zeros(3)}, checkpoint_id=tmp_path / "2")
        assert other[f"rank {1 - rank}"].tolist() == [2 - rank] * 3


@on_gpu
def test_a_group_of_nccl_can_be_made_beside_one_with_a_device(ranks, device):
    @ranks(2, **bound(device))
    def _(rank, size, device):
        # NCCL refuses two ranks on one GPU.
        alone = [dist.new_group([r], backend="nccl") for r in range(size)][rank]
        dist.all_reduce(x := torch.ones(2, device=device), group=alone)
        dist.all_reduce(x)
        assert dist.get_backend(alone) == "nccl" and x.tolist() == [2, 2]


@on_cpu
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the group is really made")
@pytest.mark.skipif(torch.__version__ >= "2.15", reason="its NCCL group aborts without a driver")
def test_nccl_is_not_asked_to_split_from_symwin(ranks):
    @ranks(1, backend="cpu:symwin,cuda:symwin")
    def _(rank, size, device):
        dist.group.WORLD.bound_device_id = torch.device("cuda:0")
        with pytest.raises((ValueError, RuntimeError), match=r"GPU|NVIDIA|CUDA"):
            dist.new_group(backend="nccl")


@on_cpu
@pytest.mark.parametrize("backend", ["symwin", "cpu:symwin"])
def test_a_sharded_tensor_is_gathered_on_the_cpu(ranks, backend):
    @ranks(2, backend=backend)
    def _(rank, size, device):
        from torch.distributed._shard import sharded_tensor, sharding_spec

        spec = sharding_spec.ChunkShardingSpec(0, [f"rank:{r}/{device}" for r in range(size)])
        x = sharded_tensor.full(spec, (4,), rank + 1.0)
        x.gather(out=(out := None if rank else torch.zeros(4, device=device)))
        assert rank or out.tolist() == [1, 1, 2, 2]


def test_a_group_serves_the_gpus_that_are_visible_when_it_is_made(monkeypatch):
    for count, devices in (0, "cpu:symwin"), (1, "cpu:symwin,cuda:symwin"):
        monkeypatch.setattr(torch.cuda, "device_count", lambda count=count: count)
        assert str(dist.BackendConfig("symwin")) == devices


@pytest.mark.parametrize("backend", ["cpu:symwin,cuda:symwin", "cpu:gloo,cuda:symwin"])
def test_a_split_gives_each_part_its_ranks(ranks, device, backend):
    @ranks(3, backend=backend, **bound(device))
    def _(rank, size, device):
        with pytest.MonkeyPatch.context() as patch:
            if torch.__version__ < "2.16":  # These split only where they see a GPU.
                dist.group.WORLD.bound_device_id = torch.device("cuda:0")
                patch.setattr(torch.accelerator, "is_available", lambda: True)
            part = dist.split_group(split_ranks=[[0, 2]])
        assert isinstance(part, dist.ProcessGroup) == (rank != 1)
        if rank != 1:
            dist.all_reduce(x := torch.tensor([rank + 1.0], device=device), group=part)
            assert (part.rank(), x.item()) == (rank // 2, 4)
        dist.all_reduce(torch.ones(1))


@pytest.mark.parametrize("how", ["set_timeout", "_set_pg_timeout"])
def test_a_new_timeout_holds_and_names_the_rank_that_did_not_come(ranks, tmp_path, how):
    @ranks(2)
    def _(rank, size, device):
        x, group = torch.ones(1, device=device), dist.new_group()
        dist.all_reduce(x, group=group)
        dist.barrier()
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            if how == "set_timeout":
                group.set_timeout(timedelta(seconds=0.3))
            else:
                distributed_c10d._set_pg_timeout(timedelta(seconds=0.3), group)
        if rank == 0:
            with pytest.raises(symwin.Timeout, match=r"global ranks \[0, 1\].* 0.3 s .* rank 1"):
                dist.all_reduce(x, group=group)
                dist.barrier(group)
            with pytest.raises(symwin.Timeout, match=r"0.2 s"):
                dist.new_group([0, 1], timedelta(seconds=0.2), use_local_synchronization=True)
        # Not a barrier, which the first rank's abort could fail on the other.
        meet_on_host(tmp_path, SimpleNamespace(rank=rank, size=size))
        distributed_c10d._abort_process_group()


@on_cpu
def test_a_call_may_have_a_timeout_of_its_own(ranks):
    @ranks(2)
    def _(rank, size, device):
        group, options = dist.new_group(), distributed_c10d.AllreduceOptions()
        options.timeout = timedelta(seconds=0.2)
        if rank == 0:
            with pytest.raises(symwin.Timeout, match=r"0.2 s .* rank 1"):
                group.allreduce([torch.ones(1)], options).wait()
        dist.barrier()


def test_destroying_a_group_finishes_its_work_and_ends_its_threads(ranks):
    @ranks(2)
    def _(rank, size, device):
        x, y = torch.ones(2, 300_000, device=device)
        dist.all_reduce(x, async_op=True)
        time.sleep(0.1 * rank)
        dist.recv(y, 0) if rank else dist.isend(y.fill_(7), 1)
        dist.destroy_process_group()
        assert (x == 2).all() and (y == 7).all()
        assert not backend_threads()


def backend_threads():
    names = (thread.name for thread in threading.enumerate())
    return [name for name in names if name.startswith("symwin") and "experts" not in name]


WAITS = {
    "all_reduce": lambda x: dist.all_reduce(x),
    "async": lambda x: (dist.all_reduce(x, async_op=True), time.sleep(0.05))[0].wait(),
    "barrier": lambda x: dist.barrier(),
    "recv": lambda x: dist.recv(x, 1),
}


@on_cpu
@pytest.mark.parametrize("end", ["destroy", "abort"])
@pytest.mark.parametrize("wait", WAITS)
def test_a_signal_handler_ends_the_wait_and_the_group(ranks, tmp_path, wait, end):
    @ranks(2)
    def _(rank, size, device):
        world = dist.group.WORLD
        if rank == 0:
            handler = dist.destroy_process_group if end == "destroy" else world.abort
            usual = signal.signal(signal.SIGALRM, lambda *_: handler())
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(symwin.Aborted):
                WAITS[wait](torch.ones(1))
            signal.signal(signal.SIGALRM, usual)
            assert dist.is_initialized() == (end == "abort")
            while backend_threads():
                time.sleep(0.01)
        meet_on_host(tmp_path, SimpleNamespace(rank=rank, size=size))
        with pytest.raises(symwin.PeerLost if rank else symwin.Closed):
            world.allreduce([torch.ones(1)]).wait()


RESTARTED = """
import os, pathlib, sys, time, torch, torch.distributed as dist, symwin.torch

rank, folder = int(os.environ["RANK"]), pathlib.Path(sys.argv[1])
attempt = int(os.environ.pop("TORCHELASTIC_RESTART_COUNT"))
if (attempt, rank) == (0, 0):
    (folder / "waiting").touch()
if (attempt, rank) == (0, 1):
    while not (folder / "waiting").exists():
        time.sleep(0.01)
    time.sleep(0.5)
    os._exit(1)
dist.init_process_group("symwin")
dist.all_reduce(x := torch.ones(1), group=dist.new_group())
print(f"attempt {attempt} gave {x.item()}\\n", end="")
"""


def test_torchrun_restarts_a_job_whose_first_try_never_met(tmp_path):
    (tmp_path / "program.py").write_text(RESTARTED)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1"]
    command = [*launcher, "--local-addr=127.0.0.1", "--nproc-per-node=2", tmp_path / "program.py"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([*command, tmp_path], text=True, env=environment, timeout=150)
    assert output.splitlines() == ["attempt 1 gave 2.0"] * 2


@on_cpu
@pytest.mark.parametrize("earlier", [[0], [1], [0, 1], [1, 2], [0, 1, 2]], ids=str)
def test_a_store_may_hold_what_any_earlier_try_left(ranks, tmp_path, earlier):
    @ranks(3)
    def _(rank, size, device):
        store = dist.FileStore(str(tmp_path / "kept"))
        dist.destroy_process_group()

        def meet(seconds):
            place = {"store": store, "rank": rank, "world_size": size}
            dist.init_process_group("symwin", timeout=timedelta(seconds=seconds), **place)

        if len(earlier) == size:
            meet(20)
            dist.destroy_process_group()
        elif rank in earlier:
            with pytest.raises(symwin.Timeout) as caught:
                meet(0.3)
            assert not set(caught.value.ranks) & set(earlier)
            distributed_c10d._world.group_count = 0  # as in a new process
        meet_on_host(tmp_path, SimpleNamespace(rank=rank, size=size))
        time.sleep(0.2 * (rank == 0))
        meet(20)
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == size
