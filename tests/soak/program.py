"""A rank's part of an endless random program, every result of which is checked."""

import contextlib
import os
import time

import numpy as np

import symwin
from harness.collectives import COLLECTIVES, check
from harness.reference import assert_same_bits, reduce, sample

MOST = 1 << 17


def pose_as(host):
    """Host 0 is the real one."""
    if host:
        os.environ["SYMWIN_HOST_ID"] = str(host)


def holdings():
    """This process's descriptors, threads, mappings and resident MiB."""
    with open("/proc/self/maps") as maps, open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20
        listed = [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")]
        return np.array([*listed, len(maps.readlines()), resident])


class Program:
    def __init__(self, r, seed):
        self.r, self.calls = r, 0
        self.shared, self.own = np.random.default_rng(seed), np.random.default_rng((*seed, r.rank))
        nbytes = 2 * 8 * r.size * MOST + 1024
        self.homes = [[r.memory(nbytes, kind) for _ in "xo"] for kind in ("plain", "window")]
        self.inbox, self.ready = r.comm.window(MOST, "float32"), r.comm.signals(1)[0]
        self.received, self.outbox = r.part(self.inbox.local), r.memory(4 * MOST)
        self.graphs = []
        for count in (100, 25_000, MOST) if r.stream else ():
            x = r.comm.all_reduce(r.array(np.zeros(count, np.float32)))
            with r.stream.capture() as replay:
                r.comm.all_reduce(x)
            self.graphs.append((x, replay))

    def step(self):
        actions = [self.collective] * 12 + [self.shift] * 2 + [self.replay] * len(self.graphs)
        action = self.visit if self.shared.random() < 0.01 else self.shared.choice(actions)
        if self.own.random() < 0.02:
            time.sleep(self.own.uniform(0, 0.005))
        action()
        self.calls += 1

    def count(self):
        return int(MOST ** self.shared.random()) * (self.shared.random() > 0.02)

    def collective(self):
        shared, name = self.shared, self.shared.choice(COLLECTIVES)
        dtype = shared.choice(["float32", "bfloat16", "float64", "int32"])
        kind = (self.own if shared.random() < 0.3 else shared).integers(2)
        in_place = name not in ("uneven", "ring") and shared.random() < 0.2
        is_strided = not in_place and self.own.random() < 0.05
        options = {"root": int(shared.integers(self.r.size)), "in_place": in_place}
        steps = (2, 2) if is_strided else (1, 1)
        check(self.r, self.homes[kind], name, self.count(), dtype, steps=steps, **options)

    def shift(self):
        r, count = self.r, self.count()
        values = [
            sample((self.calls, (r.rank - back) % r.size), count, "float32") for back in (0, 1)
        ]
        x = self.outbox.head(4 * count).like(lambda raw: raw.view(np.float32)).write(values[0])
        self.inbox.put((r.rank + 1) % r.size, x, signal=self.ready, stream=r.stream)
        self.ready.wait(stream=r.stream)
        assert_same_bits(self.received[:count].read(), values[1], f"a put of {count}")
        r.barrier()

    def replay(self):
        """Ranks need not agree on which calls are replayed and which are eager."""
        r, (x, replay) = self.r, self.graphs[self.shared.integers(len(self.graphs))]
        data = [sample((self.calls, rank), x.view.size, "float32") for rank in range(r.size)]
        x.write(data[r.rank])
        replay() if self.own.random() < 0.7 else r.comm.all_reduce(x)
        assert_same_bits(x.read(), reduce(data), "a replayed all_reduce")

    def visit(self):
        """Makes, uses and closes a communicator and a window."""
        r, colors = self.r, self.shared.integers(2, size=self.r.size)
        r.sync()
        members = np.flatnonzero(colors == colors[r.rank])
        part = r.comm.split(int(colors[r.rank]))
        try:
            with contextlib.closing(part):
                x = r.part(part.window(5000, "int32").local).write(r.rank)
                assert (part.all_reduce(x).read() == members.sum()).all()
                r.kept.pop()
        except symwin.PeerLost as error:
            error.ranks = members[error.ranks].tolist()
            raise
