"""State dicts of a `MoE` have every expert, however they are taken, and load at any rank count."""

import gc
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import symwin

from .conftest import bound, on_cpu
from .moe_model import (
    Dense,
    Model,
    adam_in_two_groups,
    batch,
    layer,
    models,
    summed_step,
    train,
    whole,
    wrapped,
)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-4)


def trained(steps, device, model, rank=0, size=1, optimizer=None):
    train(model, optimizer := optimizer or adam(model), steps, device, rank, size)
    return optimizer


def same_weights(model, plain):
    assert_close(*([whole(p) for p in m.parameters()] for m in (model, plain)))


def test_rank_0_alone_saves_all_experts_and_their_optimizer_state(ranks, device, tmp_path):
    @ranks(4, **bound(device))
    def _(rank, size, device):
        model, _ = models(device, 5)
        ddp, optimizer = wrapped(model, "ddp", device), adam(model)
        # The others take their steps late, and then go on to the next pass without rank 0.
        optimizer.register_step_pre_hook(lambda *_: time.sleep(0.1 * (rank > 0)))
        trained(range(2), device, ddp, rank, size, optimizer)
        if rank == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved")
        trained(range(2, 3), device, ddp, rank, size, optimizer)

    @ranks(2, **bound(device))
    def _(rank, size, device):
        (model, plain), saved = models(device, 5), torch.load(tmp_path / "saved")
        reference = trained(range(2), device, plain)
        expected = [plain.state_dict(), reference.state_dict()["state"]]
        assert_close([saved[0], saved[1]["state"]], expected, check_device=False)

        ddp, optimizer = wrapped(model, "ddp", device), adam(model)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        trained(range(2, 4), device, ddp, rank, size, optimizer)
        trained(range(2, 4), device, plain, optimizer=reference)
        same_weights(model, plain)
        states = (each.state_dict()["state"] for each in (optimizer, reference))
        assert_close(*states, check_device=False)


@pytest.mark.parametrize("how", ["fsdp", "fsdp, experts ignored"])
def test_a_full_state_dict_under_fsdp2_has_all_experts(ranks, device, how):
    @ranks(2, **bound(device))
    def _(rank, size, device):
        from torch.distributed.checkpoint import state_dict as dcp

        model, plain = models(device, 3)
        optimizer = trained(range(1), device, wrapped(model, how, device), rank, size)
        reference = trained(range(1), device, plain)
        full = dcp.StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights, state = dcp.get_state_dict(model, optimizer, options=full)
        expected = dcp.get_state_dict(plain, reference)
        if rank == 0:
            found = [weights, state["state"]]
            assert_close(found, [expected[0], expected[1]["state"]], check_device=False)

        other = wrapped(models(device, 3)[0], how, device)
        spread = dcp.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        dcp.set_model_state_dict(other, weights, options=spread)
        same_weights(other, plain)


@on_cpu
@pytest.mark.parametrize(("saver", "loader"), [("fsdp", "ddp"), ("ddp", "fsdp")])
def test_a_distributed_checkpoint_resumes_on_other_ranks(ranks, tmp_path, saver, loader):
    def run(how, rank, size, device):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        model, plain = models(device, 5)
        optimizer = adam(model := wrapped(model, how, device))
        if how == saver:
            trained(range(2), device, model, rank, size, optimizer)
            state = dict(enumerate(get_state_dict(model, optimizer)))
            dcp.save({"model": state[0], "optimizer": state[1]}, checkpoint_id=tmp_path / "saved")
            return
        state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=tmp_path / "saved")
        named = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        set_state_dict(model, optimizer, **named)
        trained(range(2, 4), device, model, rank, size, optimizer)
        trained(range(4), device, plain)
        same_weights(model, plain)

    ranks(4)(lambda *place: run(saver, *place))
    ranks(2)(lambda *place: run(loader, *place))


@on_cpu
def test_writing_to_a_state_dict_writes_to_the_experts(ranks):
    @ranks(2)
    def _(rank, size, device):
        model, plain = models(device)
        time.sleep(0.1 * rank)
        for x in *model.state_dict().values(), *plain.state_dict().values():
            x.mul_(2)
        if rank == 0:
            with torch.inference_mode():
                assert_close(model.state_dict(), plain.state_dict())
        assert_close(model(batch(0, device)), plain(batch(0, device)))


@on_cpu
def test_a_state_dict_that_comes_too_late_is_refused(ranks):
    @ranks(2)
    def _(rank, size, device):
        moe = layer()
        if rank == 1:
            moe.get_parameter("experts.0.bias").data.zero_()
        dist.barrier()
        if rank == 0:
            with pytest.raises(symwin.Mismatch, match=r"rank 1 .*'0.bias'.* has changed them"):
                moe.state_dict()
        dist.barrier()


@on_cpu
def test_a_dropped_layer_is_served_until_the_next_pass_and_then_freed(ranks):
    @ranks(2)
    def _(rank, size, device):
        from torch.multiprocessing.reductions import StorageWeakRef

        (model, plain), other = models(device), layer()
        rows = model.get_parameter("block.1.experts.0.weight").to_local()
        memory = StorageWeakRef(rows.untyped_storage())
        if rank == 0:
            dist.barrier()
            assert_close(model.state_dict(), plain.state_dict())
        del model, rows
        gc.collect()
        if rank == 1:
            dist.barrier()
        other(batch(0, device))
        assert memory.expired()


@on_cpu
def test_the_serving_thread_ends_with_its_group_and_layers(ranks):
    @ranks(2)
    def _(rank, size, device):
        before, group = set(threading.enumerate()), dist.new_group()
        layers = [layer(group=group), layer(group=group)]
        (thread,) = set(threading.enumerate()) - before
        dist.destroy_process_group(group)
        del group, layers
        gc.collect()
        thread.join(15)
        assert not thread.is_alive()


ENDING = """
import json, os, sys, time, torch, torch.distributed as dist
import symwin.torch.experts._server
from torch_backend.moe_model import models

def await_exits(pids):
    while any(os.path.exists(f"/proc/{pid}") for pid in pids):
        time.sleep(0.05)

def main(linger, saver, other=None):
    symwin.torch.experts._server._LINGER = linger
    model, plain = models("cpu")
    rank, pids = dist.get_rank(), [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    dist.destroy_process_group()
    if rank == other:
        await_exits([pids[saver]])
    if rank == saver:
        time.sleep(1)
        await_exits([pid for r, pid in enumerate(pids) if r not in (saver, other) and linger < 1])
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
        print("saved")

dist.init_process_group("symwin")
main(*json.loads(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("size", "case"),
    [(2, [10, 0]), (3, [0.3, 0]), (3, [0.3, 2]), (3, [0.3, 0, 1])],
    ids=["asked", "handed over", "to the last", "both"],
)
def test_a_rank_saves_after_the_others_have_ended_their_programs(size, case):
    command = [sys.executable, "-m", "symwin", "run", "-n", str(size), "--", sys.executable, "-c"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([*command, ENDING, str(case)], text=True, env=environment)
    assert output == "saved\n"


@on_cpu
@pytest.mark.parametrize("size", [1, 3])
def test_state_dicts_with_a_key_for_each_expert_load(ranks, size):
    """Each of three ranks saved one of these files with symwin 0.1.0. The last had no experts."""
    folder = Path(__file__).with_name("moe_per_rank")

    @ranks(size)
    def _(rank, size, device):
        files = [torch.load(folder / f"rank{r}.pt") for r in range(3)]
        states = [file["state"] for file in files]
        model = Model(layer())
        model.load_state_dict(states[rank] if size == 3 else states[0] | states[1] | states[2])
        assert_close(model(batch(rank, device)), files[rank]["output"])
        Model(Dense(4)).load_state_dict(model.state_dict())
        if size == 1:
            with pytest.raises(RuntimeError, match=r"Missing key.*experts.0.weight"):
                model.load_state_dict(states[0])


@on_cpu
def test_training_goes_on_from_an_optimizer_with_a_parameter_for_each_expert(ranks):
    """Four ranks with 2, 2, 1 and 0 experts saved these files with symwin 0.1.0. Each has the state
    after two calls of `summed_step`, and the model after a third."""
    folder = Path(__file__).with_name("moe_per_rank")

    @ranks(4)
    def _(rank, size, device):
        saved = torch.load(folder / f"trained{rank}.pt")
        model, expected = Model(layer(5)), Model(layer(5))
        model.load_state_dict(saved["model"]), expected.load_state_dict(saved["next"])
        (optimizer := adam_in_two_groups(model)).load_state_dict(saved["optimizer"])
        state = optimizer.state_dict()
        assert {int(it["step"]) for it in state["state"].values()} == {2}
        assert len(state["state"]) == len(list(model.parameters()))
        dist.barrier()
        summed_step(model, optimizer, 2, rank, size)
        assert_close(*([whole(p) for p in m.parameters()] for m in (model, expected)))

        if rank == 0:
            saved["optimizer"]["state"][3]["step"] += 1
            with pytest.raises(symwin.Unsupported, match="'step' for experts"):
                adam_in_two_groups(model).load_state_dict(saved["optimizer"])
        if rank == 3:
            with pytest.raises(ValueError, match="doesn't match the size"):
                optimizer.load_state_dict(torch.load(folder / "trained0.pt")["optimizer"])


@on_cpu
def test_loading_with_assign_fills_a_layer_from_meta(ranks):
    @ranks(2)
    def _(rank, size, device):
        plain = models(device)[1]
        with torch.device("meta"):
            model = Model(layer())
        model.load_state_dict(plain.state_dict(), assign=True)
        assert isinstance(model.get_parameter("block.1.experts.0.bias"), nn.Parameter)
        assert_close(model.state_dict(), plain.state_dict())
        assert_close(model(batch(0, device)), plain(batch(0, device)))
