"""The torch backend and the NCCL library, beside what they replace. Each result is checked first.

    symwin run -n 2 -- python benchmarks/dropin.py cpu                # dist.all_reduce, and gloo
    symwin run --mps -n 2 -- python benchmarks/dropin.py gpu          # the same, and torch's NCCL
    symwin run --mps -n 2 -- python benchmarks/dropin.py nccl4py      # again with --nccl

The last two need NCCL 2.30 or newer where ranks share a GPU. A figure is the slowest rank's median.
"""

import argparse
import functools
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

import symwin.torch
from tables import binary, print_table
from timing import graph_timer, host_us, interleave, line_up

KIB, MIB = 1 << 10, 1 << 20
Reduce = Callable[[torch.Tensor], object]


def checked(reduce: Reduce, nbytes: int, device: str) -> Callable[[], object]:
    x, size = (
        torch.full((nbytes // 4,), dist.get_rank() + 1.0, device=device),
        dist.get_world_size(),
    )
    reduce(x)
    if not (x == size * (size + 1) // 2).all():
        raise SystemExit(f"a wrong sum of {nbytes} bytes")
    return lambda: reduce(x)


def eager_us(call: Callable[[], object], calls: int = 200) -> float:
    """Until the GPU has run them."""
    return (host_us(call, calls) * calls + host_us(torch.cuda.synchronize, 1)) / calls


def show(header: list[str], rows: list[list[object]]) -> None:
    if dist.get_rank() == 0:
        print_table(
            header, [[f"{c:.1f}" if isinstance(c, float) else str(c) for c in r] for r in rows]
        )


def through(backend: str) -> Reduce:
    return functools.partial(dist.all_reduce, group=dist.new_group(backend=backend))


def on_cpu() -> None:
    field, rows = {name: through(name) for name in ("symwin", "gloo")}, []
    for nbytes in 8, KIB, 64 * KIB, 256 * KIB, MIB, 16 * MIB:
        calls = 40 if nbytes <= MIB else 3
        timers = {
            n: functools.partial(host_us, checked(r, nbytes, "cpu"), calls)
            for n, r in field.items()
        }
        ours, theirs = interleave(timers).values()
        rows.append([binary(nbytes), ours, theirs, f"{theirs / ours:.1f}x"])
    show(["size", "symwin, µs", "gloo, µs", "ratio"], rows)


def on_gpu() -> None:
    field, rows = {name: through(name) for name in ("symwin", "nccl")}, []
    forms: dict[str, Callable[[Reduce], Reduce]] = {
        "all_reduce": lambda reduce: reduce,
        "with async_op and wait": lambda reduce: lambda x: reduce(x, async_op=True).wait(),
    }
    # torch's fake backend does nothing, so its time is what torch adds to every backend's.
    fake, x = through("fake"), torch.zeros(KIB // 4, device="cuda")
    for name, form in forms.items():
        calls = {n: checked(form(reduce), KIB, "cuda") for n, reduce in field.items()}
        calls["fake"] = functools.partial(form(fake), x)
        ours, theirs, least = interleave(
            {n: functools.partial(host_us, c, 200) for n, c in calls.items()}
        ).values()
        rows.append([name, least, ours, theirs, f"{ours / theirs:.2f}"])
    show(["host time", "fake, µs", "symwin, µs", "nccl, µs", "symwin / nccl"], rows)

    comm, rows = symwin.torch.comm_from_group(), []
    field = {"symwin": field["symwin"], "Comm": comm.all_reduce, "nccl": field["nccl"]}
    for nbytes in KIB, 16 * KIB, MIB, 16 * MIB:
        calls = {name: checked(reduce, nbytes, "cuda") for name, reduce in field.items()}
        rows.append(
            [
                binary(nbytes),
                *interleave({n: graph_timer(c, 50) for n, c in calls.items()}).values(),
            ]
        )
    show(["device time, µs", "symwin backend", "Comm.all_reduce", "nccl backend"], rows)


def with_nccl4py() -> None:
    import nccl.core as nccl

    token, times = [nccl.get_unique_id().as_bytes], []
    dist.broadcast_object_list(token)
    comm = nccl.Communicator.init(
        dist.get_world_size(), dist.get_rank(), nccl.UniqueId.from_bytes(token[0])
    )
    stream = torch.cuda.current_stream().cuda_stream
    sizes = 16, KIB, 16 * KIB, MIB, 16 * MIB
    for nbytes in sizes:
        call = checked(lambda x: comm.allreduce(x, x, nccl.SUM, stream=stream), nbytes, "cuda")
        eager = functools.partial(eager_us, call)
        times.append(interleave({"in a graph": graph_timer(call, 50), "eager": eager}))
    library = "symwin" if token[0].startswith(b"symwin") else "NCCL"
    rows = [[library, mode, *(us[mode] for us in times)] for mode in times[0]]
    show(["nccl4py on", "µs", *map(binary, sizes)], rows)


def main() -> None:
    parts = {"cpu": on_cpu, "gpu": on_gpu, "nccl4py": with_nccl4py}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parser.parse_args().part
    os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(1)
    dist.init_process_group("symwin")
    if part != "cpu":
        # NCCL refuses to share a GPU unless told to, and its ranks' blocks must all fit at once.
        sms = min(64, 128 // dist.get_world_size())
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_MAX_CTAS=str(sms))
        torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        torch.cuda.set_stream(torch.cuda.Stream())
    parts[part]()
    line_up()
    os._exit(0)  # NCCL's teardown waits for ever for graphs that Python has not yet freed


if __name__ == "__main__":
    main()
