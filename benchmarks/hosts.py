"""symwin's CPU all-reduce over TCP beside gloo's and Open MPI's, between two network namespaces.

    python benchmarks/hosts.py --openmpi PREFIX

It needs root, to make the namespaces. A prefix is an installation, as for cpu.py.
The contenders take turns for several rounds, and each keeps its best median.
"""

import argparse
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cpu import compile_mpi
from tables import binary, cores, print_table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from harness.namespaces import NETWORKS, bytes_sent, two_hosts

SIZES = [8, 1 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 16 << 20, 64 << 20]


class Cluster:
    def __init__(self, names: list[str], address: str, options: argparse.Namespace) -> None:
        self.hosts = [["ip", "netns", "exec", name] for name in names]
        self.address, self.options, self.sizes = address, options, list(map(str, options.sizes))

    def launch(self, command: list[str]) -> bytes:
        """Runs the ranks of both hosts, and gives the output of the first."""
        variables = {"SYMWIN_SECRET": secrets.token_hex(), "GLOO_SOCKET_IFNAME": "cable"}
        run = [*self.options.symwin, "run", "-n", str(self.options.ranks), "--nodes", "2"]
        run += ["--root", f"{self.address}:7700", "--node-rank"]
        first, second = (
            [*host, *run, str(number), "--", *command] for number, host in enumerate(self.hosts)
        )
        with subprocess.Popen(second, env=os.environ | variables):
            return subprocess.check_output(first, env=os.environ | variables)

    def symwin(self) -> list[float]:
        bench = ["bench", "--device", "cpu", "--memory", "plain", "--json"]
        rows = self.launch([*self.options.symwin, *bench, "--sizes", ",".join(self.sizes)])
        return [row["us"] for row in json.loads(rows)]

    def gloo(self) -> list[float]:
        times = self.launch([sys.executable, __file__, "--gloo-rank", "--sizes", *self.sizes])
        return list(map(float, times.split()))

    def open_mpi(self, program: str) -> list[float]:
        # One mpirun starts the ranks of both hosts, and they reach it over the cable.
        command = [*self.hosts[0], str(self.options.openmpi / "bin/mpirun"), "--allow-run-as-root"]
        command += ["--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "tcp,self"]
        command += ["--mca", "btl_tcp_if_include", "cable"]
        variables = {"PMIX_MCA_ptl_base_if_include": "cable"}
        variables["PMIX_MCA_pmix_server_remote_connections"] = "1"
        for host in self.hosts:
            command += [
                "-n",
                str(self.options.ranks),
                *host,
                program,
                "all_reduce",
                *self.sizes,
                ":",
            ]
        times = subprocess.check_output(command[:-1], env=os.environ | variables)
        return list(map(float, times.split()))


def gloo_rank(sizes: list[int]) -> None:
    """Times as `symwin bench` does, with fewer of the small calls."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    for nbytes in sizes:
        x, times = torch.zeros(nbytes // 4), []
        calls = min(max((32 << 20) // (nbytes + 4096) // dist.get_world_size(), 2), 50)
        dist.all_reduce(x)
        for _ in range(9):
            dist.barrier()
            start = time.perf_counter()
            for _ in range(calls):
                dist.all_reduce(x)
            times.append((time.perf_counter() - start) / calls * 1e6)
        median = torch.tensor(statistics.median(times))
        dist.all_reduce(median, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            print(median.item())
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--openmpi", type=Path)
    parser.add_argument("--no-gloo", action="store_true")
    parser.add_argument("-n", "--ranks", type=int, default=1, help="on each host")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--symwin",
        nargs=1,
        default=[sys.executable, "-m", "symwin"],
        help="another build's command",
    )
    parser.add_argument("--gloo-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.gloo_rank:
        return gloo_rank(options.sizes)
    with two_hosts(NETWORKS["IPv4"]) as made, tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(*made, options)
        contenders = {"symwin": cluster.symwin}
        if options.openmpi:
            program = compile_mpi(options.openmpi, folder)
            contenders["Open MPI"] = lambda: cluster.open_mpi(program)
        if not options.no_gloo:
            contenders["gloo"] = cluster.gloo
        best: dict[str, list[float]] = {}
        for name, contender in list(contenders.items()) * options.rounds:
            time.sleep(3)  # The kernel is still busy with the memory that the last one has freed.
            before, times = bytes_sent(made[0][0]), contender()
            assert bytes_sent(made[0][0]) - before > sum(options.sizes), f"{name} went another way"
            best[name] = list(map(min, times, best.get(name, times)))
    rows = [
        [binary(nbytes)]
        + [f"{us:.{1 if us < 100 else 0}f}" for us in (own, *peers)]
        + [f"{us / own:.2f}x" for us in peers]
        for nbytes, own, *peers in zip(options.sizes, *best.values(), strict=True)
    ]
    print(f"all_reduce, 2 hosts of {options.ranks} rank(s), on {cores()}; µs")
    print_table(["size", *best, *(f"ratio, {name}" for name in list(best)[1:])], rows)


if __name__ == "__main__":
    main()
