"""One rank of a test, with buffers that look the same on every device."""

import ctypes
import os
import signal
import time

import numpy as np

from harness import cuda

GUARD = 256


def meet_on_host(folder, r, name="", count=None):
    """Lets ranks, or `count` of them, line up without their communicator: once for each name."""
    folder = folder / f"meeting {name}"
    folder.mkdir(exist_ok=True)
    (folder / str(r.rank)).touch()
    deadline = time.monotonic() + 150
    while len(os.listdir(folder)) < (count or r.size):
        assert time.monotonic() < deadline, f"only ranks {os.listdir(folder)} came to {folder.name}"
        time.sleep(0.005)


def await_fault(r, words=""):
    """The fault that another rank has met. From another host, it may come after the data.

    `poll` also tells of a death that has failed no call yet, so a fault needs `words` of its own.
    """
    while not (error := r.comm.poll()) or words not in str(error):
        time.sleep(0.005)
    return error


def die_among(folder, r, victims):
    """Kills the victims once every rank is here, so that the loss hits no earlier call."""
    meet_on_host(folder, r, "to die")
    if r.rank in victims:
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)


def warm_up(r, *comms):
    """Loads the kernels of a collective and of a message, and gives an array of zeros.

    A load may wait for all other kernels of a GPU, and no timeout should include it.
    """
    x, y = (r.array(np.zeros(4, np.float32)) for _ in "xy")
    for comm in comms:
        comm.all_reduce(x)
        with comm.batch():
            comm.send(x, (comm.rank + 1) % comm.size)
            comm.recv(y, (comm.rank - 1) % comm.size)
        comm.synchronize(stream=r.stream)
    return x


class Buffer:
    """A view of memory on the rank's device. NumPy works out the addresses of its slices."""

    def __init__(self, rank, address, shadow, view=None):
        self.rank, self.address, self.shadow = rank, address, shadow
        self.view = shadow if view is None else view
        self.dtype = self.view.dtype

    def like(self, pick):
        return Buffer(self.rank, self.address, self.shadow, pick(self.view))

    def __getitem__(self, index):
        return self.like(lambda view: view[index])

    def head(self, nbytes):
        """The first bytes of whole memory, as memory of their own."""
        assert nbytes <= self.shadow.nbytes
        return Buffer(self.rank, self.address, np.empty(nbytes, np.uint8))

    def read(self):
        self.rank.copy(self.address, self.shadow.ctypes.data, self.shadow.nbytes)
        return self.view.copy()

    def write(self, values):
        if self.view.nbytes < self.shadow.nbytes:
            self.read()
        self.view[...] = values
        self.rank.copy(self.shadow.ctypes.data, self.address, self.shadow.nbytes)
        return self

    def __getattr__(self, name):
        if name != ("__cuda_array_interface__" if self.rank.stream else "__array_interface__"):
            raise AttributeError(name)
        address = self.address + self.view.ctypes.data - self.shadow.ctypes.data
        stream = self.rank.stream and self.rank.stream.ptr
        return {**self.view.__array_interface__, "data": (address, False), "stream": stream}


class Rank:
    def __init__(self, comm):
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.stream, self.kept, self.allocations = None, [], []
        if self.use_gpu():
            self.stream = cuda.Stream()

    def use_gpu(self):
        """Makes the rank's GPU the calling thread's, if it has one."""
        if self.comm.device != "cpu":
            cuda.use(int(self.comm.device.split(":")[1]))
        return self.comm.device != "cpu"

    def drain(self):
        """Waits for the stream. A failed call holds that, so a long wait looks for the fault."""
        end, since = cuda.Event(self.stream), time.monotonic()
        while not end.is_reached():
            time.sleep(min((time.monotonic() - since) / 8, 0.005))
            if time.monotonic() - since > 0.5:
                self.comm.poll()
        end.destroy()

    def copy(self, source, target, nbytes):
        if self.stream:
            self.drain()
            self.stream.copy(source, target, nbytes)
            self.stream.drain()
        else:
            ctypes.memmove(target, source, nbytes)

    def memory(self, nbytes, kind="plain"):
        """Bytes of ordinary memory, or of a new window, which is a collective call."""
        if kind == "window":
            return self.part(self.comm.window(nbytes, "uint8").local)
        if self.stream:
            self.allocations.append(cuda.make("cuMemAlloc_v2", max(nbytes, 1)))
            return Buffer(self, self.allocations[-1], np.empty(nbytes, np.uint8))
        self.kept.append(np.empty(nbytes, np.uint8))
        return Buffer(self, self.kept[-1].ctypes.data, np.empty(nbytes, np.uint8))

    def part(self, part):
        self.kept.append(part)
        interface = part.__cuda_array_interface__ if self.stream else part.__array_interface__
        return Buffer(self, interface["data"][0], np.empty(part.shape, part.dtype))

    def array(self, values, kind="plain"):
        memory = self.memory(values.nbytes, kind)
        return memory.like(lambda x: x.view(values.dtype).reshape(values.shape)).write(values)

    def guarded(self, values, kind="plain", shift=0):
        """Like `array`, `shift` bytes off alignment. Also gives a check of the bytes around it."""
        memory, start = self.memory(values.nbytes + 2 * GUARD, kind).write(0xA5), GUARD + shift
        inside = memory[start : start + values.nbytes].like(lambda x: x.view(values.dtype))

        def untouched():
            whole = memory.read()
            return (whole[:start] == 0xA5).all() and (whole[start + values.nbytes :] == 0xA5).all()

        return inside.write(values), untouched

    def barrier(self):
        self.comm.barrier(stream=self.stream)

    def sync(self):
        self.comm.synchronize(stream=self.stream)

    def release(self):
        """Freeing can wait for the whole GPU, so it comes after every rank has finished."""
        if self.use_gpu():
            self.stream.destroy()
            for address in self.allocations:
                cuda.call("cuMemFree_v2", address)
        self.kept.clear()
