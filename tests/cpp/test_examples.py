"""The programs of examples/cpp, under the address and thread sanitizers."""

import subprocess
import sys

import pytest

from harness.mock import build_ucx_wrapper

from .programs import ENVIRONMENT, PREFIX, ROOT, SYMWIN, Project, output, run

EXAMPLES = ROOT / "examples/cpp"
SHUFFLED = [f"rank {r} has {n} keys" for r, n in enumerate([720002, 700902, 20901, 720902])]
DYING_CLIENT = """if True:
    import asyncio, os, sys
    from symwin import msg

    async def main():
        server = await msg.connect("127.0.0.1", int(sys.argv[1]))
        await server.send(b"ping")
        os._exit(await server.recv() != b"PING")

    asyncio.run(main())
"""


def shuffle(program, **variables):
    return sorted(output(*SYMWIN, "run", "-n", "4", "--", program, **variables).splitlines())


@pytest.mark.parametrize("name", ["server", "server_coroutines"])
def test_a_server_outlives_its_clients(programs, name):
    command, client = [programs[name], "2"], programs["client"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().strip()
            output(sys.executable, "-c", DYING_CLIENT, port)
            assert output(client, port, "hello", "world") == "HELLO\nWORLD\n"
            said = server.communicate(timeout=60)[0]
        finally:
            server.kill()
    assert server.returncode == 0
    assert sorted(said.splitlines()) == ["a client has left", "a client was lost"]
    assert "cannot connect" in run(client, port).stderr


@pytest.mark.parametrize("transport", ["sm,self", "tcp"])
def test_the_shuffle(programs, transport):
    assert shuffle(programs["shuffle"], UCX_TLS=transport) == SHUFFLED


def test_the_shuffle_of_cuda_buffers_on_the_mock(programs, mock):
    ucx = str(build_ucx_wrapper("ucx_gpu.cpp"))
    assert shuffle(programs["shuffle_cuda"], **mock, SYMWIN_UCX_LIBRARY=ucx) == SHUFFLED


def test_the_shuffle_of_cuda_buffers(gpu, tmp_path):
    project = Project(EXAMPLES, tmp_path, CMAKE_PREFIX_PATH=PREFIX)
    assert shuffle(project["shuffle_cuda"], UCX_MEM_EVENTS="yes") == SHUFFLED


def test_a_python_peer(programs):
    said = output(sys.executable, EXAMPLES / "python_peer.py", programs["python_peer"])
    assert said.splitlines() == ["scaled: 499999.5", "gauss: 5050.0", "counts: 0 7 8 0"]
