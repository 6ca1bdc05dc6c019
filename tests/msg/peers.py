"""The other side of a test's connection, in this process or in one of its own."""

import asyncio
import contextlib
import inspect
import os
import re
import signal
import sys
import textwrap

import numpy as np

from symwin import msg

MIB = 1 << 20


def pattern(nbytes):
    """Bytes that depend on their position, with a period that divides no block size."""
    return np.resize(np.arange(251, dtype=np.uint8), nbytes)


def same(left, right):
    return np.array_equal(np.frombuffer(left, np.uint8), np.frombuffer(right, np.uint8))


@contextlib.asynccontextmanager
async def serving(worker=None, host="127.0.0.1"):
    """Gives a listener's port, and a function that waits for the next client."""
    clients = asyncio.Queue()
    with await (worker or msg.default_worker()).listen(clients.put_nowait, host) as listener:
        yield listener.port, clients.get


@contextlib.asynccontextmanager
async def pair(worker=None):
    """Both ends of a connection to `worker`, or to the default one."""
    async with (
        serving(worker) as (port, accept),
        await msg.connect("127.0.0.1", port) as client,
        await accept() as server,
    ):
        yield client, server


class Process:
    def __init__(self, process):
        self._process = process
        self.pid, self.signal = process.pid, process.send_signal

    async def line(self):
        line = await self._process.stdout.readline()
        assert line, "the process has ended"
        return line.decode().strip()

    async def output(self):
        """All that it still prints, on either stream, once it has exited with success."""
        output = (await self._process.stdout.read()).decode()
        assert await self._process.wait() == 0, output
        return output


@contextlib.asynccontextmanager
async def process(function, *arguments, prefix=(), env=None):
    """Runs the source of `function` in a new Python, to be killed with its children."""
    call = f"{function.__name__}(*{arguments!r})"
    source = [
        "import asyncio, os, signal, sys, time, symwin; from symwin import msg; MIB = 1 << 20",
        *(["import numpy as np"] * bool({"np", "pattern", "same"} & _words(function))),
        *(textwrap.dedent(inspect.getsource(item)) for item in (pattern, same, function)),
        f"asyncio.run({call})" if inspect.iscoroutinefunction(function) else call,
    ]
    child = await asyncio.create_subprocess_exec(
        *prefix,
        *(sys.executable, "-u", "-W", "ignore::DeprecationWarning", "-c", "\n".join(source)),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env={**os.environ, **(env or {})},
        start_new_session=True,
    )
    try:
        yield Process(child)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        print((await child.communicate())[0].decode())


def _words(function):
    return set(re.findall(r"\w+", inspect.getsource(function)))
