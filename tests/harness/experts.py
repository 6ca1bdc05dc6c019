"""The plain reference of dispatch and combine, and one checked round trip."""

import collections
import functools

import ml_dtypes
import numpy as np

from harness.reference import assert_same_bits

LAYOUTS = ["expert_major", "grouped", "rank_major", "flat"]
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)


def choose(rng, pattern, tokens, top_k, experts):
    """Ids with repeats and gaps: "uniform", "skewed", or "one", which is the last expert or two."""
    shape = (tokens, top_k)
    ids = {
        "uniform": lambda: rng.integers(0, experts, shape),
        "skewed": lambda: (rng.zipf(1.5, shape) - 1) % experts,
        "one": lambda: rng.integers(max(experts - 2, 0), experts, shape),
    }[pattern]()
    return np.where(rng.random(shape) < 0.1, -1, ids)


def quantize(x, rounds):
    groups = -(-x.shape[1] // 128)
    wide = np.zeros((len(x), groups * 128), np.float32)
    wide[:, : x.shape[1]] = x
    wide = wide.reshape(len(x), groups, 128)
    scales = np.maximum(np.abs(wide).max(-1), np.float32(1e-4)) / np.float32(448)
    if rounds:
        scales = np.exp2(np.ceil(np.log2(scales.astype(np.float64)))).astype(np.float32)
    scaled = np.clip(wide * (1 / scales)[..., None], -448, 448)
    return scaled.reshape(len(x), groups * 128)[:, : x.shape[1]].astype(FP8), scales


def from_columns(scales, groups):
    """The formats "columns" and "ue8m0" as a row of float32 for each token."""
    rows = scales.swapaxes(1, 2).reshape(-1, scales.shape[1]).copy()
    if rows.dtype == np.float32:
        return rows
    return (rows.view(np.uint8)[:, :groups].astype(np.uint32) << 23).view(np.float32)


class Round:
    """Every rank's inputs for one round trip, and what should come of them."""

    def __init__(self, settings, size, seed, pattern="uniform", ids=None, absent=()):
        self.settings, self.size, self.absent = settings, size, absent
        self.layout, self.dtype = settings["layout"], np.dtype(settings["dtype"])
        self.by_expert = self.layout in ("expert_major", "grouped")
        self.wide = np.promote_types(np.float32, "f8" if self.dtype == "f8" else "f4")
        experts, top_k, most = (settings[n] for n in ("num_experts", "top_k", "max_tokens"))
        self.share, rng = -(-experts // size), np.random.default_rng(seed)
        lengths = rng.choice([0, most, most, *rng.integers(1, most + 1, 3)], size)
        self.ids = ids or [choose(rng, pattern, n, top_k, experts) for n in lengths]
        self.ids = [
            np.asarray(ids, rng.choice(["i4", "i8"])).reshape(-1, top_k) for ids in self.ids
        ]

        def draw(*shape):
            return rng.standard_normal(shape, np.float32) * 4.0 ** rng.integers(-3, 3, shape[-1])

        self.x = [draw(len(ids), settings["hidden"]).astype(self.dtype) for ids in self.ids]
        self.weights = [np.where(i < 0, np.nan, draw(*i.shape)).astype(self.wide) for i in self.ids]
        self.wire = [(x, None) for x in self.x]
        if settings["fp8"]:
            self.wire = [quantize(x, settings["round_scales"]) for x in self.x]
        self.place = functools.cache(self.place)

    def bin_of(self, expert):
        return expert if self.by_expert else expert // self.share

    def local(self, rank):
        return range(self.settings["num_experts"])[rank * self.share : (rank + 1) * self.share]

    def choices(self, rank):
        """Each (expert, source, token) that is for a rank, once and in order."""
        local = self.local(rank)
        return sorted(
            {
                (int(ids[token, k]), source, int(token))
                for source, ids in enumerate(self.ids)
                if source not in self.absent
                for token, k in np.argwhere((ids >= local.start) & (ids < local.stop))
            }
        )

    def place(self, rank):
        """The row of each (bin, source, token) on a rank, and the batch's counts and offsets."""
        most, alignment = self.settings["max_tokens"], self.settings["alignment"]
        zones = {zone: [] for zone in (self.local(rank) if self.by_expert else range(self.size))}
        for key in sorted({(self.bin_of(e), *sender) for e, *sender in self.choices(rank)}):
            zones[key[0] if self.by_expert else key[1]].append(key)
        zones = list(zones.values())
        fixed = {"expert_major": self.size * most, "rank_major": most}.get(self.layout)
        offsets = np.cumsum([0] + [fixed or -(-len(z) // alignment) * alignment for z in zones])
        rows = {
            key: start + i
            for start, z in zip(offsets.tolist(), zones, strict=False)
            for i, key in enumerate(z)
        }
        shape = (len(zones), fixed) if fixed else (self.settings["capacity"] or offsets[-1],)
        return rows, [len(zone) for zone in zones], offsets, shape

    def arrivals(self, rank, arrays):
        """For each row that has a token on a rank, that token's row of its source's array."""
        firsts = np.cumsum([0, *map(len, self.ids)]).tolist()
        return np.concatenate(arrays)[[firsts[s] + token for _, s, token in self.place(rank)[0]]]

    def result(self, bins, x):
        """What the experts of a bin for each row make of it."""
        factors = (0.37 + np.asarray(bins, int) % 7).astype(self.wide)
        return (x.astype(self.wide) * factors[:, None]).astype(self.dtype)

    def results(self, rank):
        rows, _, _, shape = self.place(rank)
        y = np.full((np.prod(shape), self.settings["hidden"]), np.nan, self.dtype)
        y[list(rows.values())] = self.result([key[0] for key in rows], self.arrivals(rank, self.x))
        return y.reshape(*shape, y.shape[1])

    def sums(self, rank, weighted=True, skipped=()):
        x, ids, weighs = self.x[rank], self.ids[rank], weighted and self.by_expert
        out, bins = np.zeros(x.shape, self.wide), self.bin_of(ids)
        present = (ids >= 0) & ~np.isin(ids // self.share, [*self.absent, *skipped])
        for k in range(ids.shape[1]):
            repeats = (bins[:, :k] == bins[:, k, None]).any(1)
            adds = present[:, k] & (weighs | ~repeats)
            terms = self.result(bins[adds, k], x[adds]).astype(self.wide)
            out[adds] += self.weights[rank][adds, k, None] * terms if weighs else terms
        return out.astype(self.dtype)

    def check_batch(self, r, batch, tokens=None):
        rows, counts, offsets, shape = self.place(r.rank)
        local, top_k, used = self.local(r.rank), self.settings["top_k"], list(rows.values())

        def by_row(array, *length):
            values = (r.part(array) if hasattr(array, "__dlpack__") else array).read()
            assert values.shape == (*shape, *length)
            return values.reshape(np.prod(shape), *length)

        assert r.part(batch.counts).read().tolist() == counts
        tallies = collections.Counter(expert for expert, _, _ in self.choices(r.rank))
        assert r.part(batch.expert_counts).read().tolist() == [tallies[e] for e in local]
        if len(shape) == 1:
            assert r.part(batch.offsets).read().tolist() == offsets.tolist()
        tokens = by_row(tokens or batch.tokens, self.settings["hidden"])
        assert_same_bits(tokens[used], self.arrivals(r.rank, [wire[0] for wire in self.wire]))
        scales, groups = None, -(-self.settings["hidden"] // 128)
        if batch.scales and self.settings["scale_format"] == "rows":
            scales = by_row(batch.scales, groups)
        elif batch.scales:
            scales = from_columns(r.part(batch.scales).read().reshape(batch.scales.shape), groups)
        if batch.scales:
            assert_same_bits(scales[used], self.arrivals(r.rank, [wire[1] for wire in self.wire]))
        weights = by_row(batch.weights, *[top_k][self.by_expert :])
        ids, given = self.arrivals(r.rank, self.ids), self.arrivals(r.rank, self.weights)
        if self.by_expert:
            chosen = ids == np.array([key[0] for key in rows], int)[:, None]
            np.testing.assert_array_equal(weights[used], sum(np.where(chosen, given, 0).T))
        else:
            here = (ids >= local.start) & (ids < local.stop)
            expected_ids, expected_weights = np.full(weights.shape, -1), np.zeros_like(weights)
            expected_ids[used] = np.where(here, ids - local.start, -1)
            expected_weights[used] = np.where(here, given, 0)
            np.testing.assert_array_equal(by_row(batch.ids, top_k), expected_ids)
            assert_same_bits(weights, expected_weights)
        if self.layout == "grouped":
            padding = np.setdiff1d(np.arange(offsets[-1]), used).astype(int)
            for array in (tokens, weights, *[scales][not batch.scales :]):
                assert not array[padding].view(np.uint8).any()

    def dispatch(self, r, moe, **options):
        inputs = (r.array(values[r.rank]) for values in (self.x, self.ids, self.weights))
        return moe.dispatch(*inputs, **options)

    def combine(self, r, moe, batch, in_place=False, **options):
        y = self.results(r.rank)
        y = r.part(batch.results).write(y) if in_place and batch.results else r.array(y)
        return moe.combine(batch, y, out=r.array(np.ones_like(self.x[r.rank])), **options)

    def play(self, r, moe, in_place=False, send_only=False):
        batch = self.dispatch(r, moe, send_only=send_only)
        moe.complete(batch, stream=r.stream)
        self.check_batch(r, batch)
        out = self.combine(r, moe, batch, in_place, send_only=send_only and bool(batch.results))
        moe.complete(batch, stream=r.stream)
        assert_same_bits(out.read(), self.sums(r.rank))


def small(r, layout="expert_major", **options):
    """Experts of a small shape, unless the options say otherwise."""
    shape = {"num_experts": 3 * r.size, "hidden": 40, "top_k": 3, "max_tokens": 6}
    return r.comm.experts(**shape | options, layout=layout)
