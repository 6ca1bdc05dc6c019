"""symwin's collectives on GPUs of several hosts, beside NCCL called directly.

    symwin run -n 8 --nodes 2 --node-rank R --root HOST:PORT -- python benchmarks/hosts_gpu.py
    symwin run -n 2 -- python benchmarks/hosts_gpu.py --pose    # each rank poses as a host

It needs torch, whose NCCL both contenders use. The target is that `reproducible=False` takes at
most 5% and one round trip more than NCCL. Each figure is the slowest rank's median, and every
result is checked first. A size is that of the longer buffer.
"""

import argparse
import ctypes
import functools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist

import symwin
from tables import binary, print_table
from timing import graph_timer, interleave, line_up, stream_timer

FLOAT32, SUM = 7, 0
SIZES = [4 << 10, 256 << 10, 4 << 20, 64 << 20]
Run = Callable[[], object]


class Id(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class Nccl:
    """A blocking communicator, with as little as can be between the caller and the library."""

    def __init__(self, rank: int, size: int) -> None:
        self.library = ctypes.CDLL(symwin.version_info().libraries["NCCL"].path)
        self.handle, token = ctypes.c_void_p(), Id()
        if rank == 0:
            assert self.library.ncclGetUniqueId(ctypes.byref(token)) == 0
        token = Id.from_buffer_copy(shared(bytes(token)))
        assert self.library.ncclCommInitRank(ctypes.byref(self.handle), size, token, rank) == 0

    def bind(self, name: str, *arguments: torch.Tensor | int) -> Run:
        words = [ctypes.c_int64(a if isinstance(a, int) else a.data_ptr()) for a in arguments]
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        return functools.partial(getattr(self.library, name), *words, self.handle, stream)


def shared(value: bytes) -> bytes:
    """Rank 0's."""
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def measure(runs: dict[str, Run], calls: int, in_graph: bool) -> dict[str, float]:
    for run in runs.values():
        run()
    timer = graph_timer if in_graph else stream_timer
    return interleave({name: timer(run, calls) for name, run in runs.items()})


def round_trip(nccl: Nccl, rank: int, size: int) -> Run:
    """Four bytes from the first rank to the last, and back."""
    word, peer = torch.zeros(1, device="cuda"), size - 1 - rank
    names = {0: ["ncclSend", "ncclRecv"], size - 1: ["ncclRecv", "ncclSend"]}.get(rank, [])
    halves = [nccl.bind(name, word, 1, FLOAT32, peer) for name in names]
    return lambda: [half() for half in halves] or word.zero_()


def contenders(
    nccl: Nccl, comms: dict[str, symwin.Comm], operation: str, nbytes: int
) -> dict[str, Run]:
    """It checks each one's result."""
    size, whole = dist.get_world_size(), nbytes // 4
    part = whole // size
    lengths = {"all_gather": (part, part * size), "reduce_scatter": (part * size, part)}
    x, out = (torch.ones(n, device="cuda") for n in lengths.get(operation, (whole, whole)))
    direct = {
        "all_reduce": ("ncclAllReduce", x, out, whole, FLOAT32, SUM),
        "all_gather": ("ncclAllGather", x, out, part, FLOAT32),
        "reduce_scatter": ("ncclReduceScatter", x, out, part, FLOAT32, SUM),
    }
    runs = {"NCCL": nccl.bind(*direct[operation])}
    runs |= {n: functools.partial(getattr(c, operation), x, out=out) for n, c in comms.items()}
    for name, run in runs.items():
        out.zero_()
        run()
        assert (out == (1 if operation == "all_gather" else size)).all(), name
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", nargs="*", default=["all_reduce"])
    parser.add_argument("--pose", action="store_true", help="each rank acts as a host of its own")
    parser.add_argument("--eager", action="store_true", help="no CUDA graphs")
    parser.add_argument("--calls", type=int, default=4, help="the calls in each timing")
    arguments = parser.parse_args()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if arguments.pose:
        os.environ.update(SYMWIN_HOST_ID=str(rank), NCCL_HOSTID=f"rank-{rank}")
        os.environ.update(NCCL_SOCKET_IFNAME="lo")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_stream(torch.cuda.Stream())
    dist.init_process_group("gloo")

    def join(reproducible: bool) -> symwin.Comm:
        interface = "lo" if arguments.pose else os.environ.get("SYMWIN_INTERFACE", "auto")
        job = shared(symwin.unique_id(interface=interface) if rank == 0 else b"")
        device = f"cuda:{torch.cuda.current_device()}"
        return symwin.Comm(job, rank, size, device=device, reproducible=reproducible)

    nccl, comms, rows = Nccl(rank, size), {"any order": join(False), "default": join(True)}, []
    for operation in arguments.operations:
        for nbytes in SIZES:
            runs = contenders(nccl, comms, operation, nbytes)
            runs["round trip"] = round_trip(nccl, rank, size)
            us = measure(runs, arguments.calls, not arguments.eager)
            limit = 1.05 * us["NCCL"] + us["round trip"]
            verdict = "met" if us["any order"] <= limit else "missed"
            figures = [f"{figure:.1f}" for figure in (*us.values(), limit)]
            rows.append([operation, binary(nbytes), *figures, verdict])
    if rank == 0:
        print(f"{torch.cuda.get_device_name()}, {'eager' if arguments.eager else 'in graphs'}")
        print_table(["µs", "bytes", "NCCL", *comms, "round trip", "limit", "target"], rows)
    line_up()
    for comm in comms.values():
        comm.close()


if __name__ == "__main__":
    main()
