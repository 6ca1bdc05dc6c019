"""Forked children of a process that uses messaging, whatever its other threads are doing."""

import asyncio
import os
import signal
import sys
import time

import pytest

import symwin
from symwin import msg

from .peers import MIB, process, serving


async def test_a_fork_cannot_use_messaging_and_its_exit_harms_nothing():
    def forks(port):
        endpoint = asyncio.run(msg.connect("127.0.0.1", port))
        if (child := os.fork()) == 0:
            for use in lambda: asyncio.run(endpoint.send(b"child")), msg.Worker:
                try:
                    use()
                except symwin.Closed as error:
                    print("fork" in str(error))
            del endpoint
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        asyncio.run(endpoint.send(b"parent"))

    async with serving() as (port, accept), process(forks, port) as peer:
        assert await (await accept()).recv() == b"parent"
        assert (await peer.output()).split() == ["True", "True"]


async def test_a_fork_may_use_messaging_though_another_thread_was_mapping_memory():
    def forks():
        import mmap
        import threading

        def churn():
            while True:
                mmap.mmap(-1, 256 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()

        async def echo():
            worker = msg.Worker(allow_fork=True)
            with await worker.listen(lambda endpoint: endpoint.send(bytes(MIB))) as listener:
                return len(await (await worker.connect("127.0.0.1", listener.port)).recv())

        asyncio.run(echo())
        threading.Thread(target=churn, daemon=True).start()
        for _ in range(3):
            time.sleep(0.01)
            if os.fork() == 0:
                signal.alarm(60)
                os._exit(asyncio.run(echo()) != MIB)
        print([os.wait()[1] for _ in range(3)])
        os._exit(0)

    async with process(forks) as peer:
        assert await peer.output() == "[0, 0, 0]\n"


@pytest.mark.parametrize("is_first_use", [True, False])
async def test_a_fork_can_map_memory_though_another_thread_starts_and_stops_ucx(is_first_use):
    def forks(is_first_use):
        import mmap
        import threading

        def map_memory():  # It keeps UCX waiting for the lock of its hooks.
            while True:
                mmap.mmap(-1, 16 * MIB, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()

        async def start_and_stop(times):
            for _ in range(times):
                await msg.Worker().close()

        if not is_first_use:
            asyncio.run(start_and_stop(1))
            threading.Thread(target=map_memory, daemon=True).start()
        user = threading.Thread(target=asyncio.run, args=[start_and_stop(20)], daemon=True)
        user.start()
        statuses = set()
        while user.is_alive() and statuses <= {0}:
            if os.fork() == 0:
                signal.alarm(20)
                mmap.mmap(-1, MIB).close()
                os._exit(0)
            statuses.add(os.wait()[1])
        print(statuses)
        os._exit(0)

    async with process(forks, is_first_use) as peer:
        assert await peer.output() == "{0}\n"


async def test_a_fork_has_none_of_ucxs_hooks_whose_locks_another_thread_may_have_held():
    def forks():
        import ctypes

        def code():
            libc = ctypes.CDLL("libc.so.6")
            names = "mmap", "munmap", "mremap", "shmat", "shmdt", "sbrk", "brk", "madvise"
            return [ctypes.string_at(libc[name], 32) for name in names]

        plain = code()
        msg.default_worker()
        hooked = code()
        assert hooked != plain
        if os.fork() == 0:
            os._exit(code() != plain)
        assert os.wait()[1] == 0
        assert code() == hooked

    async with process(forks) as peer:
        assert await peer.output() == ""


async def test_a_fork_can_exit_though_another_thread_was_mapping_memory():
    def forks():
        import ctypes
        import threading

        msg.default_worker()
        # This makes UCX's cache of memory types, as the first message from a GPU does.
        ucs, answer = ctypes.CDLL("libucs.so.0"), ctypes.create_string_buffer(256)
        ucs.ucs_memtype_cache_lookup(answer, ctypes.c_size_t(1), answer)
        assert ctypes.c_void_p.in_dll(ucs, "ucs_memtype_cache_global_instance")
        # UCX's hook of `mmap` begins with this call.
        mapping = threading.Thread(target=ctypes.CDLL("libucm.so.0").ucm_event_enter)
        mapping.start()
        mapping.join()
        if os.fork() == 0:
            signal.alarm(20)
            sys.exit()
        print(os.wait()[1])
        os._exit(0)

    async with process(forks) as peer:
        assert await peer.output() == "0\n"
