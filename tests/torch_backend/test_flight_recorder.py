"""torch's own analyser, on the dumps that `symwin trace` and `symwin run` write."""

import functools
import gc
import os
import pickle
import re
import subprocess
import sys
import time

import torch
import torch.distributed as dist

from harness.status import status

from .conftest import bound

SYMWIN = [sys.executable, "-m", "symwin"]


def analyse(folder):
    from torch.distributed.flight_recorder.components import builder, config_manager, loader

    arguments = config_manager.JobConfig().parse_args([str(folder)])
    details, version = loader.read_dir(arguments)
    gc.enable()  # torch 2.11 has left it off.
    return builder.build_db(details, arguments, version).collectives


def analysed(forked, folder):
    """All collectives, and those that it finds fault with."""
    (found,) = forked.run([functools.partial(analyse, folder)])
    return found, [it for it in found if it.missing_ranks or not it.pass_check]


def test_it_finds_the_rank_that_has_skipped_a_collective(ranks, forked, device, tmp_path):
    @ranks(3, **bound(device))
    def _(rank, size, device):
        pair, x = dist.new_group([1, 2], group_desc="pair"), torch.ones(6, device=device)
        for call in dist.broadcast, dist.reduce:
            call(x, 1)
        dist.all_gather_into_tensor(x.repeat(3), x)
        dist.reduce_scatter_tensor(x[:2].clone(), x)
        dist.all_to_all_single(x.clone(), x)
        dist.all_to_all_single(x.new_empty(3 * rank), x[:3], [rank] * 3, [0, 1, 2])
        dist.gather(x, [x.clone() for _ in range(3)] if rank == 0 else None)
        dist.scatter(x, [x.clone() for _ in range(3)] if rank == 0 else None)
        if rank:
            dist.send(x, 2) if rank == 1 else dist.recv(x, 1)
            dist.all_reduce(x, group=pair)
        dist.barrier()
        if rank == 2:

            def waiting():
                calls = (it for group in status(os.getpid()) for it in group["ranks"])
                return sum(it["state"] == "waiting" and "all_reduce" in it["call"] for it in calls)

            while waiting() < 2:
                time.sleep(0.05)
            command = [*SYMWIN, "trace", "--flight-recorder", tmp_path / "dumps", str(os.getpid())]
            subprocess.run(command, check=True)
        dist.all_reduce(x[:5])
        dist.barrier()

    found, faults = analysed(forked, tmp_path / "dumps")
    faults = [it for it in faults if it.collective_name != "nccl:all_reduce_barrier"]
    assert [(it.collective_name, it.input_sizes, it.missing_ranks) for it in faults] == [
        ("nccl:all_reduce", [[5]], {2})
    ]
    assert [it.expected_ranks for it in found if "pair" in it.pg_desc][-1] == {1, 2}
    sent = [it for it in found if it.pg_desc.endswith("messages from 1 to 2")][-1]
    assert sent.collective_name in ("nccl:send 0->1", "nccl:recv 1<-0") and sent.input_sizes == [
        [6]
    ]
    names = "broadcast reduce all_gather reduce_scatter all_to_all gather scatter all_reduce"
    assert {it.collective_name for it in found} >= {f"nccl:{name}" for name in names.split()}


def test_a_group_has_one_table_in_the_status(ranks, device):
    @ranks(3, **bound(device))
    def _(rank, size, device):
        pair, x = dist.new_group([1, 2], group_desc="pair"), torch.ones(6, device=device)
        if rank == 0:
            text = ""
            while not re.search(r"1 .*waiting .* recv.*\n.*2 .*waiting .* all_reduce", text):
                text = subprocess.check_output([*SYMWIN, "status", str(os.getpid())], text=True)
            titles = re.findall(r"(?m)^(.*) \(\d ranks on", text)
            assert titles == ["world", "the group pair of global ranks [1, 2]"]
            dist.send(x, 1, tag=1)
        elif rank == 1:
            dist.recv(x, 0, tag=1)
        dist.all_reduce(x.cpu())
        dist.destroy_process_group(pair)


MISMATCH = """
import array, symwin
comm, x = symwin.init(device="cpu"), array.array("f", [0])
for _ in range(9000):
    comm.all_reduce(x)
comm.all_reduce(x * (2 + comm.rank))
"""


def test_it_finds_a_mismatch_after_the_job_has_ended(forked, tmp_path):
    command = [*SYMWIN, "run", "-n", "2", "--flight-recorder", tmp_path / "dumps", "--"]
    assert subprocess.run([*command, sys.executable, "-c", MISMATCH]).returncode == 1
    found, (fault,) = analysed(forked, tmp_path / "dumps")
    (other,) = fault.mismatch_collectives.values()
    assert [it.collective_seq_id for it in found] == list(range(4097, 9002))
    assert sorted([fault.input_sizes, other.input_sizes]) == [[[2]], [[3]]]
    assert [it.collective_state for it in found[-2:]] == ["completed", "started"]
    assert other.type_of_mismatch.state.name == "SIZE_OR_SYNTAX_MISMATCH"


UNEVEN = """
import array, os, subprocess, sys, symwin
comm, x = symwin.init(device="cpu"), array.array("f", [0])
for _ in range(3000):
    comm.all_reduce(x)
    if comm.rank:
        comm.send(x, 2) if comm.rank == 1 else comm.recv(x, 1)
if comm.rank == 0:
    subprocess.run([*sys.argv[1:], str(os.getpid())], check=True)
comm.barrier()
"""


def test_records_that_reach_back_unequally_far_are_no_fault(forked, tmp_path):
    trace = [*SYMWIN, "trace", "--flight-recorder", tmp_path]
    command = [*SYMWIN, "run", "-n", "3", "--", sys.executable, "-c", UNEVEN, *trace]
    subprocess.run(command, check=True)
    found, faults = analysed(forked, tmp_path)
    assert len(found) > 2000 and {it.collective_seq_id for it in faults} <= {3000, 3001}
    dumps = (pickle.loads(file.read_bytes())["entries"] for file in tmp_path.iterdir())
    first = (next(it for it in entries if not it["is_p2p"]) for entries in dumps)
    assert len({entry["collective_seq_id"] for entry in first}) == 1
    assert sum("messages from 1 to 2" in it.pg_desc for it in found) > 2000


MESSAGES = """
import array, symwin
world, x = symwin.init(device="cpu"), array.array("f", [0, 0])
comm = world.split(0, -world.rank)
for _ in range(3):
    comm.send(x, 1) if comm.rank == 0 else comm.rank == 1 and comm.recv(x, 0)
comm.barrier()
if comm.rank == 1:
    comm.recv(x, 2)
"""


def test_it_pairs_messages_and_finds_the_send_that_never_came(forked, tmp_path):
    command = [*SYMWIN, "run", "-n", "3", "--flight-recorder", tmp_path, "--"]
    assert subprocess.run([*command, sys.executable, "-c", MESSAGES]).returncode == 1
    found, (fault,) = analysed(forked, tmp_path)
    paired = [it for it in found if it.pg_desc.endswith("messages from 2 to 1")]
    assert [(it.collective_seq_id, it.expected_ranks) for it in paired] == [
        (number, {1, 2}) for number in (1, 2, 3)
    ]
    assert (fault.collective_name, fault.missing_ranks) == ("nccl:recv 1<-0", {0})
