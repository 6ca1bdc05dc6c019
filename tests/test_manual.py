"""The examples of the guides run. A page's blocks of Python are one program, in their order.

The first example of messaging.md, and the whole programs of c.md, are tested beside their features.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

import symwin
from symwin import msg

ROOT = Path(__file__).parents[1]
SYMWIN = [sys.executable, "-m", "symwin"]
on_gpus = pytest.mark.only("cuda", "mock")
as_threads = pytest.mark.only("threads")


def blocks(page, language="python"):
    text = (ROOT / f"docs/{page}.md").read_text()
    found = re.findall(rf"^```{re.escape(language)}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert found
    return found


def output(*command):
    return subprocess.check_output(command, text=True, env=os.environ | {"UCX_NET_DEVICES": "lo"})


@pytest.mark.parametrize(
    ("page", "size"),
    [("collectives", 3), ("one-sided", 3), ("experts", 2), ("errors", 2), ("deep_ep", 2)],
)
def test_a_guide_runs_on_the_cpu(page, size):
    """The examples assert their own results."""
    program = "\n".join(blocks(page))
    printed = output(*SYMWIN, "run", "-n", str(size), "--", sys.executable, "-c", program)
    assert printed.count("ranks disagree") == (size if page == "errors" else 0)


def test_dask(tmp_path):
    (tmp_path / "program.py").write_text(blocks("messaging")[1])
    output(sys.executable, tmp_path / "program.py")


def test_the_rust_example_is_the_one_that_rustdoc_runs():
    crate = (ROOT / "crates/symwin-msg/src/lib.rs").read_text()
    assert blocks("messaging", "rust")[0] in re.sub(r"(?m)^//! ?", "", crate)


def test_transfers(capsys):
    layouts, fetch = blocks("transfers")
    exec(layouts, {})
    assert capsys.readouterr().out.count("goes to") == 6

    here, there = (msg.Worker(ucx={"TLS": "sm"}) for _ in range(2))
    cache, full = np.zeros((3, 1024)), np.arange(3.0).repeat(1024)
    with there.expose(full) as region:
        endpoint = msg.wait(here.connect_worker(there.address))
        lists = {"blocks": [0, 2], "remote_blocks": [2, 1]}
        exec(fetch, {"msg": msg, "endpoint": endpoint, "key": region.key, "cache": cache, **lists})
    assert cache.mean(1).tolist() == [2, 0, 1]
    for worker in here, there:
        msg.wait(worker.close())


def test_the_view_in_cpp(tmp_path):
    main = """int main() {
      symwin::msg::Worker worker;
      auto listener = worker.listen();
      auto client = worker.connect("127.0.0.1", listener.port()).wait();
      float x = 7;
      reduce_and_send(symwin::Comm::init({"cpu"}), client, &x, 1, nullptr);
      return listener.accept().wait().recv<std::vector<float>>().wait() != std::vector<float>{7};
    }"""
    source = tmp_path / "main.cpp"
    source.write_text("\n".join(["#include <symwin.hpp>", *blocks("c", "c++"), main]))
    flags = shlex.split(output(*SYMWIN, "info", "--cflags", "--libs"))
    output("c++", "-std=c++17", source, *flags, "-o", tmp_path / "main")
    output(tmp_path / "main")


class MockKernel:
    """`symwin.Kernel` for the mock, whose kernels have one parameter and four threads."""

    def __init__(self, source, name, device):
        head = re.search(r'extern "C" __global__ void \w+\((.*)\)', source)
        members = ", ".join(f"all.{parameter.split()[-1]}" for parameter in head[1].split(","))
        source = source.replace(head[0], f"static void body({head[1]})")
        source += f"struct All {{ {head[1].replace(',', ';')}; }};\n"
        source += f"SW_KERNEL({name}, 256, All, all) {{ body({members}); }}"
        self.kernel = symwin.Kernel(source, name, device=device)

    def launch(self, *arguments, **geometry):
        def packed(argument):
            if isinstance(argument, np.generic):
                return argument.tobytes().ljust(8, b"\0")
            return getattr(argument, "handle", None) or np.uint64(argument.address).tobytes()

        self.kernel.launch(b"".join(map(packed, arguments)), **geometry | {"block": 4})


def package(real_gpu):
    return SimpleNamespace(**vars(symwin) | ({} if real_gpu else {"Kernel": MockKernel}))


@on_gpus
@pytest.mark.only("processes")
@pytest.mark.one_host
def test_kernels(world):
    (source,), (launch,) = blocks("kernels", "cpp"), blocks("kernels")
    allocate, rest = launch.split("\n", 1)
    real_gpu = world.real_gpu

    @world.ranks(2)
    def received(rank):
        names = {"symwin": package(real_gpu), "comm": rank.comm, "source": source}
        exec(allocate, names)
        rank.part(names["outbox"].local).write(rank.rank + 1)
        exec(rest, names)
        return np.unique(rank.part(names["inbox"].local).read()).tolist()

    assert received == [[2], [1]]


@on_gpus
@as_threads
@pytest.mark.clusters
def test_clusters(world):
    (source,), (norms, fused, launch) = blocks("clusters", "cpp"), blocks("clusters")
    real_gpu = world.real_gpu

    @world.ranks(1)
    def _(rank):
        rows = {name: rank.array(np.full((2, 8), 3, "f4")) for name in ("x", "y", "residual")}
        words = {"numbers": np.zeros(100, "u4"), "counter": np.zeros(1, "u4")}
        names = rows | {name: rank.array(values) for name, values in words.items()}
        names |= {"symwin": package(real_gpu), "np": np, "comm": rank.comm, "source": source}
        names["weight"] = rank.array(np.full(8, 2, "f4"))
        exec(norms, names)
        assert np.allclose(rows["y"].read(), 1 / 8) and np.allclose(rows["x"].read(), 2)
        exec(fused, names)
        assert np.allclose(rows["residual"].read(), 5) and np.allclose(rows["y"].read(), 2)
        exec(launch, names)
        rank.comm.synchronize()
        assert names["numbers"].read().tolist() == list(range(100))


@pytest.mark.only("mock")
@as_threads
@pytest.mark.clusters
def test_peers(world):
    """Only the mock has a second GPU."""
    copy, export, open_ = blocks("peers")

    @world.ranks(1)
    def _(rank):
        x, out = rank.array(np.arange(8)), rank.array(np.zeros(8, int))
        for program in copy, export + open_:
            out.write(0)
            exec(program, {"peer": symwin.peer, "x": x, "out": out, "queue": SimpleQueue()})
            rank.comm.synchronize()
            assert out.read().tolist() == list(range(8))


def test_amd(hipmock):
    program = "\n".join(["import symwin", *blocks("amd"), "print(comm.device)"])
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True, env=os.environ | hipmock) == "hip:0\n"


def test_the_readme_and_its_plot_have_the_published_figures():
    shares = runpy.run_path(ROOT / "benchmarks/plot_programs.py")["published_shares"]()
    readme, plot = (ROOT / "README.md").read_text(), (ROOT / "docs/programs.svg").read_text()
    figures = {ranks: [f"{share:.2f}" for share in row.values()] for ranks, row in shares.items()}
    assert re.findall(r">(\d\.\d\d)</text>", plot) == [f for row in figures.values() for f in row]
    for ranks, row in figures.items():
        assert re.findall(r"\d\.\d\d", re.search(rf"(?m)^\| {ranks} \|.*", readme)[0]) == row
