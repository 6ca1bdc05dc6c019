"""Running one function as every rank of a communicator, in threads or in processes."""

import functools
import os
import traceback
from concurrent.futures import ThreadPoolExecutor

import symwin
from harness.rank import Rank


def as_threads(body, size, options):
    comms = symwin.Comm.local(size, **options)
    ranks = [Rank(comm) for comm in comms]
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(play, body, rank) for rank in ranks]
    for rank in ranks:
        rank.release()
    failures = [future.exception() for future in futures if future.exception()]
    assert not failures, "\n".join("".join(traceback.format_exception(f)) for f in failures)
    return [future.result() for future in futures]


def as_process(body, unique_id, rank, size, options):
    rank = Rank(symwin.Comm(unique_id, rank, size, **options))
    try:
        return play(body, rank)
    finally:
        rank.release()


def play(body, rank):
    """A rank that fails leaves, so that the others do not wait for it."""
    rank.use_gpu()
    with rank.comm:
        return body(rank)


class World:
    def __init__(self, workers, device, mode, real_gpu):
        self.workers, self.device, self.mode, self.real_gpu = workers, device, mode, real_gpu
        self.vendor = device.split(":")[0]
        # Under compute-sanitizer, a GPU gets small cases too.
        self.large = real_gpu and not os.environ.get("SYMWIN_TEST_SMALL")

    def run(self, size, body, **options):
        """Calls `body(rank)` on each of `size` ranks, and gives the results."""
        options = {"device": self.device, "timeout": 30.0, **options}
        if self.vendor == "hip":
            options["device"] = options["device"].replace("cuda", "hip")
        if self.mode == "threads":
            return self.workers.run([functools.partial(as_threads, body, size, options)])[0]
        job = symwin.unique_id()
        ranks = [functools.partial(as_process, body, job, r, size, options) for r in range(size)]
        return self.workers.run(ranks)

    def ranks(self, size, **options):
        """`run` as a decorator: the function's name becomes the list of results."""
        return lambda body: self.run(size, body, **options)
