"""The four cases of docs/status.md, on every device, on two hosts, and with 64 ranks."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import symwin
from harness.rank import meet_on_host, warm_up
from harness.status import status

pytestmark = pytest.mark.also_on("hosts")


def sizes(world):
    return (4, 64) if (world.device, world.mode) == ("cpu", "threads") else (4,)


def on_two_hosts(world, size, name):
    return world.ranks(size, name=name, layout=[2 * r // size for r in range(size)], timeout=600.0)


def until(prefix, holds):
    """The communicators whose names begin with `prefix`, by the rest, once `holds` of them."""
    deadline = time.monotonic() + 60
    while True:
        own = (it for it in status(os.getpid()) if it["name"].startswith(prefix))
        groups = {it["name"].removeprefix(prefix): it for it in own}
        if (groups and holds(groups)) or time.monotonic() > deadline:
            return groups


def waiting(count):
    def holds(groups):
        ranks = [rank for group in groups.values() for rank in group["ranks"]]
        is_whole = all(rank["state"] != "silent" for rank in ranks)
        return is_whole and sum(rank["state"] == "waiting" for rank in ranks) == count

    return holds


def test_a_rank_that_is_stuck_in_its_data_loader(world, tmp_path):
    for size in sizes(world):
        name = f"{tmp_path} {size}"

        @on_two_hosts(world, size, name)
        def seen(r, name=name):
            x = warm_up(r, r.comm)
            meet_on_host(tmp_path, r, r.size)
            groups = r.rank == 2 and until(name, waiting(r.size - 1))
            r.comm.all_reduce(x)
            r.sync()
            return groups

        group = seen[2][""]
        assert (group["size"], group["late"], group["causes"]) == (size, [2], [2])
        assert "in all_reduce #2 for rank 2" in group["verdict"]


def test_a_skipped_collective(world, tmp_path):
    for size in sizes(world):
        name = f"{tmp_path} {size}"

        @on_two_hosts(world, size, name)
        def seen(r, name=name):
            def watch():
                try:
                    return until(
                        name, lambda it: waiting(r.size)(it) and it[""]["causes"] == [0, 3]
                    )
                finally:
                    r.comm.abort()

            x = warm_up(r, r.comm)
            meet_on_host(tmp_path, r, r.size)
            with ThreadPoolExecutor(1) as pool:
                watcher = r.rank == 0 and pool.submit(watch)
                with pytest.raises(symwin.Error):
                    r.comm.recv(x, 0) if r.rank == 3 else r.comm.all_reduce(x)
                    r.sync()
            r.comm.__exit__(Exception, None, None)
            return watcher and watcher.result()

        group = seen[0][""]
        assert group["late"] == [3], group["verdict"]
        assert "The waits of ranks 0, 3 form a cycle" in group["verdict"], group["verdict"]


def test_a_hung_stage_of_a_pipeline_over_a_mesh(world, tmp_path):
    for size in sizes(world):
        name = f"{tmp_path} {size}"

        @on_two_hosts(world, size, name)
        def seen(r, name=name):
            row, column = divmod(r.rank, r.size // 2)
            with contextlib.ExitStack() as stack:
                stage, pipeline = (stack.enter_context(r.comm.split(n)) for n in (row, column))
                stage.name, pipeline.name = f"{name}stage {row}", f"{name}pipeline {column}"
                x = warm_up(r, stage, pipeline)
                meet_on_host(tmp_path, r, r.size)
                # A kernel's wait in the warm-up is still known for a moment after its end.
                time.sleep(0.5 * (r.stream is not None and r.rank == 0))
                groups = r.rank == 0 and until(name, waiting(r.size - 1))
                pipeline.recv(x, 0) if row else pipeline.send(x, 1)
                pipeline.synchronize(stream=r.stream)
                stage.all_reduce(x)
                stage.synchronize(stream=r.stream)
            return groups

        held_up = {key: (it["late"], it["causes"]) for key, it in seen[0].items() if it["causes"]}
        assert held_up == {"stage 0": ([0], [0]), "pipeline 0": ([0], [0]), "stage 1": ([], [0])}


def test_a_slow_rank(world, tmp_path):
    for size in sizes(world):
        name = f"{tmp_path} {size}"

        @on_two_hosts(world, size, name)
        def seen(r, name=name):
            def stands_out(groups):
                return groups[""]["stragglers"] == [1] and "kept" in groups[""]["verdict"]

            x = warm_up(r, r.comm)
            with ThreadPoolExecutor(1) as pool:
                watcher = r.rank == 0 and pool.submit(until, name, stands_out)
                while not x.read().any():
                    x.write(watcher and watcher.done())
                    time.sleep(0.04 if r.rank == 1 else 0)
                    r.comm.all_reduce(x)
            return watcher and watcher.result()

        assert seen[0][""]["verdict"].startswith("Rank 1 kept the others waiting for")


@pytest.mark.parametrize("is_started", [False, True], ids=["blocking", "started"])
def test_the_slow_stage_of_a_pipeline(world, is_started, tmp_path):
    """One item goes round, so every stage spends most of its time waiting for the one before."""

    @on_two_hosts(world, 4, str(tmp_path))
    def seen(r):
        x, before, after = warm_up(r, r.comm), (r.rank - 1) % 4, (r.rank + 1) % 4

        def recv():
            r.comm.irecv(x, before).wait(stream=r.stream) if is_started else r.comm.recv(x, before)

        with ThreadPoolExecutor(1) as pool:
            slow = r.rank == 0 and pool.submit(
                until, str(tmp_path), lambda groups: groups[""]["stragglers"] == [2]
            )
            while not x.read().any():
                if r.rank == 0:
                    x.write(slow.done())
                else:
                    recv(), r.sync()
                time.sleep(0.03 if r.rank == 2 else 0)
                r.comm.send(x, after)
                if r.rank == 0:
                    recv()
        return slow and slow.result()

    assert seen[0][""]["stragglers"] == [2]


@pytest.mark.only("threads")
def test_the_ranks_that_a_slow_one_holds_up_in_a_mesh_are_not_named(world, tmp_path):
    """Rank 3 is slow. Rank 2 waits for it in their row, and so comes late to its column."""

    def only_the_slow_one(groups):
        held_up, slow = (groups[f"column {i}"]["ranks"][1]["lateness"] for i in range(2))
        return None not in (held_up, slow) and slow > 0.2 and held_up < slow / 3

    @world.ranks(4, name=str(tmp_path))
    def seen(r):
        with r.comm.split(r.rank // 2) as row, r.comm.split(r.rank % 2) as column:
            row.name, column.name = f"{tmp_path}row {r.rank // 2}", f"{tmp_path}column {r.rank % 2}"
            x = warm_up(r, row, column)
            with ThreadPoolExecutor(1) as pool:
                watcher = r.rank == 0 and pool.submit(until, str(tmp_path), only_the_slow_one)
                while not x.read().any():
                    x.write(watcher and watcher.done())
                    time.sleep(0.04 if r.rank == 3 else 0)
                    row.all_reduce(x), column.all_reduce(x)
        return watcher and watcher.result()

    assert only_the_slow_one(seen[0])
