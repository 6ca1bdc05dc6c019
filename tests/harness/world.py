"""Running one function as every rank of a communicator, in threads or in processes."""

import copy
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


def as_host(host, function, *arguments):
    # NCCL refuses two ranks on one GPU of one host, and reads its variables only once.
    os.environ.update(NCCL_HOSTID=f"process-{os.getpid()}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_GRAPH_REGISTER="0", SYMWIN_HOST_ID=str(host))
    return function(*arguments)


def with_variables(variables, function):
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        return function()
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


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
        try:
            return body(rank)
        except AssertionError as error:
            error.add_note(f"The communicator's fault: {rank.comm.poll()}")
            raise


class World:
    def __init__(self, workers, device, mode, real_gpu):
        self.workers, self.device, self.real_gpu = workers, device, real_gpu
        # Processes that pose as hosts of two ranks, so an odd number gives uneven ones.
        self.hosts, self.mode = mode == "hosts", mode.replace("hosts", "processes")
        self.vendor = device.split(":")[0]
        # Under compute-sanitizer, a GPU gets small cases too.
        self.large = real_gpu and not os.environ.get("SYMWIN_TEST_SMALL")
        self.variables = {}

    def setting(self, **variables):
        """The same world, with these variables set while its ranks run."""
        world = copy.copy(self)
        world.variables = self.variables | variables
        return world

    def start(self, functions):
        return self.workers.run(
            [functools.partial(with_variables, self.variables, each) for each in functions]
        )

    def run(self, size, body, layout=None, **options):
        """Calls `body(rank)` on each of `size` ranks, and gives the results."""
        options = {"device": self.device, "timeout": 30.0, **options}
        if self.vendor == "hip":
            options["device"] = options["device"].replace("cuda", "hip")
        if self.mode == "threads":
            return self.start([functools.partial(as_threads, body, size, options)])[0]
        job = self.unique_id()
        return self.processes(size, lambda r: as_process(body, job, r, size, options), layout)

    def processes(self, size, function, layout=None):
        """Calls `function(rank number)` in `size` processes, which may pose as hosts."""
        ranks = [functools.partial(function, rank) for rank in range(size)]
        if self.hosts:
            hosts = layout or [r // (1 if size == 2 else 2) for r in range(size)]
            ranks = [functools.partial(as_host, *pair) for pair in zip(hosts, ranks, strict=True)]
        return self.start(ranks)

    def unique_id(self):
        return symwin.unique_id(interface="lo" if self.hosts else None)

    def ranks(self, size, **options):
        """`run` as a decorator: the function's name becomes the list of results."""
        return lambda body: self.run(size, body, **options)
