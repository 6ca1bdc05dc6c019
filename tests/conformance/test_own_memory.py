"""Large collectives on a rank's own allocations, which peers map for a graph or on a hint."""

import ctypes
import functools
import re
import time
from pathlib import Path

import numpy as np
import pytest

import symwin
from harness import cuda
from harness.experts import Round, small
from harness.rank import Buffer, await_fault, meet_on_host
from harness.reference import assert_same_bits, reduce, sample
from symwin import peer
from symwin._peer import allocator_functions

pytestmark = [pytest.mark.only("mock", "cuda"), pytest.mark.one_host, pytest.mark.needs_p2p]

# Nothing else on the mock has this size, so its mappings can be counted.
BYTES = 301 * 4096
COUNT = 150_001


def allocate(r):
    """An allocation that the test frees itself, with a first call that has loaded the kernels."""
    r.comm.all_reduce(r.array(np.zeros(4, np.float32)))
    r.sync()
    return Buffer(r, cuda.make("cuMemAlloc_v2", BYTES), np.empty(BYTES, np.uint8))


def floats(memory, start, count=COUNT):
    return memory[start : start + 4 * count].like(lambda x: x.view(np.float32))


def smaps():
    return Path("/proc/self/smaps").read_text()


def mapped(nbytes):
    """How many of the mock's allocations of this size are mapped here, with this rank's own."""
    return len(re.findall(rf"memfd:mock.*\nSize: +{nbytes >> 10} kB", smaps()))


def imported(*own):
    """For each peer's allocation that is mapped here, on the mock, whether it has been used."""
    entry = r"^(\w+)-\w+ rw-s .*memfd:mock.*\nSize: +(\d+)(?:.*\n)+?Rss: +(\d+)"
    found = re.findall(entry, smaps(), re.MULTILINE)
    starts = {memory.address for memory in own}
    ours = [(int(at, 16), int(rss)) for at, size, rss in found if int(size) == BYTES >> 10]
    return [rss > 0 for at, rss in ours if at not in starts]


@pytest.fixture
def can_see(world):
    """Whether ranks can see their mappings."""
    return world.mode == "processes" and not world.real_gpu


def repeat_until(r, can_see, holds, step=lambda turn: None):
    """Ranks that cannot see whether it holds just go on for a while."""
    flag, since = r.array(np.zeros(1, np.float32)), time.monotonic()
    for turn in range(1 << 30):
        step(turn)
        time.sleep(0.03)
        is_over = holds() if can_see else turn >= 7
        if r.comm.all_reduce(flag.write(is_over)).read() == r.size:
            return
        assert time.monotonic() - since < 60


def summing(r, x, run):
    def step(turn):
        data = [sample((turn, rank), x.view.size, "float32") for rank in range(r.size)]
        x.write(data[r.rank])
        run()
        assert_same_bits(x.read(), reduce(data))

    return step


def captured(r, call):
    with r.stream.capture() as replay:
        call()
    return replay


def mapped_sum(r, can_see, memory):
    """An array in `memory` and a graph that sums it, once that uses every peer's buffer."""
    x, in_use = floats(memory, 0), [True] * (r.size - 1)
    replay = captured(r, lambda: r.comm.all_reduce(x))
    repeat_until(r, can_see, lambda: imported(memory) == in_use, summing(r, x, replay))
    return x, replay


def destroy_graphs(r):
    while r.stream.graphs:
        cuda.call("cuGraphExecDestroy", r.stream.graphs.pop())


def capture_again(r):
    """A step that gives a rank the chance to unmap what its peers have withdrawn."""
    x = r.array(np.zeros(COUNT, np.float32))
    return lambda turn: captured(r, lambda: r.comm.all_reduce(x))


def free(r, tmp_path, name, *memories):
    """A free waits for the GPU, which ranks in one process share."""
    r.sync()
    meet_on_host(tmp_path, r, f"before {name}")
    for memory in memories:
        cuda.call("cuMemFree_v2", memory.address)
    meet_on_host(tmp_path, r, f"after {name}")


@pytest.mark.also_on("processes")
def test_a_graph_comes_to_use_its_peers_buffers_and_lets_go_of_them(world, can_see, tmp_path):
    @world.ranks(3)
    def _(r):
        for life in range(2):
            # The second allocation usually has the address of the first.
            memory = allocate(r).write(0xA5)
            start = 4096 + 528 * r.rank
            x = floats(memory, start)
            step = summing(r, x, captured(r, lambda x=x: r.comm.all_reduce(x)))
            # Instantiating a graph can wait for the GPU, which ranks in one process share.
            meet_on_host(tmp_path, r, f"captured {life}")
            repeat_until(r, can_see, lambda m=memory: imported(m) == [True, True], step)
            assert (np.delete(memory.read(), np.s_[start : start + 4 * COUNT]) == 0xA5).all()
            destroy_graphs(r)
            free(r, tmp_path, life, memory)
            repeat_until(r, can_see, lambda: not imported(), capture_again(r))


@pytest.mark.only("processes")
@pytest.mark.parametrize("other", ["eager", "window", "unshareable", "unaligned"])
def test_a_call_is_staged_unless_every_rank_offers_its_buffer(world, can_see, tmp_path, other):
    @world.ranks(2)
    def _(r):
        own, window = allocate(r), r.memory(BYTES, "window")
        managed = Buffer(r, cuda.make("cuMemAllocManaged", BYTES, 1), np.empty(BYTES, np.uint8))
        memory = {"window": window, "unshareable": managed}.get(other, own) if r.rank else own
        x = floats(memory, 4 * (r.rank and other == "unaligned"))
        is_eager = r.rank and other == "eager"
        call = functools.partial(r.comm.all_reduce, x)
        step = summing(r, x, call if is_eager else captured(r, call))
        repeat_until(r, can_see, lambda: len(imported(own)) == r.rank, step)
        for turn in range(4):
            step(turn)
        assert not any(imported(own))
        destroy_graphs(r)
        free(r, tmp_path, "end", own, managed)


@pytest.mark.only("processes")
def test_a_rank_captures_while_its_peer_waits_in_the_same_call(world, can_see, tmp_path):
    @world.ranks(2)
    def _(r):
        memory = allocate(r)
        x = floats(memory, 0).write(r.rank + 1)
        if r.rank:
            r.comm.all_reduce(x)
        meet_on_host(tmp_path, r)
        replay = captured(r, lambda: r.comm.all_reduce(x)) if not r.rank else None
        if replay:
            replay()
        assert (x.read() == 3).all()
        # The other rank captures much later, and the first graph then gains too.
        step = summing(r, x, replay or captured(r, lambda: r.comm.all_reduce(x)))
        repeat_until(r, can_see, lambda: imported(memory) == [True], step)
        destroy_graphs(r)
        free(r, tmp_path, "end", memory)


@pytest.mark.only("processes")
def test_peers_map_and_unmap_during_a_capture_without_spoiling_it(world, can_see, tmp_path):
    @world.ranks(2)
    def _(r):
        memory = allocate(r)
        x, calls = floats(memory, 0), r.array(np.zeros(1, np.int32))

        def linger():
            for count in 1, 0:
                meet_on_host(tmp_path, r, f"go {count}")
                while True:
                    time.sleep(0.2)
                    yield r.comm.all_reduce(x, op="max")
                    if not can_see or len(imported(memory)) == count:
                        break
                meet_on_host(tmp_path, r, f"seen {count}")

        if r.rank:
            with r.stream.capture() as replay:
                count = len(list(linger()))
            calls.write(count)
        else:
            for count in 1, 0:
                captured(r, lambda: r.comm.all_reduce(x)) if count else destroy_graphs(r)
                meet_on_host(tmp_path, r, f"go {count}")
                meet_on_host(tmp_path, r, f"seen {count}")
        count = r.comm.all_reduce(calls).read()[0]
        x.write(r.rank)
        replay() if r.rank else [r.comm.all_reduce(x, op="max") for _ in range(count)]
        assert (x.read() == 1).all()
        destroy_graphs(r)
        free(r, tmp_path, "end", memory)


@pytest.mark.only("processes")
def test_memory_is_let_go_once_it_is_freed_although_a_graph_still_names_it(
    world, can_see, tmp_path
):
    @world.ranks(2)
    def _(r):
        mapped_sum(r, can_see, memory := allocate(r))
        free(r, tmp_path, "end", memory)
        # An unmap waits for the GPU, so it is left to a call that may do that.
        time.sleep(0.5)
        assert len(imported()) == can_see
        repeat_until(r, can_see, lambda: not imported(), lambda turn: r.comm.window(1, "int32"))


@pytest.mark.only("processes")
@pytest.mark.only("mock")
def test_a_large_allocation_is_mapped_only_if_it_is_shared(world):
    @world.ranks(2)
    def _(r):
        # The mock's GPU has 16 GiB.
        large = 513 << 20
        x = floats(Buffer(r, cuda.make("cuMemAlloc_v2", large), np.empty(BYTES, np.uint8)), 0)
        step = summing(r, x, captured(r, lambda: r.comm.all_reduce(x)))
        repeat_until(r, False, None, step)
        assert mapped(large) == 1
        peer.share(x)
        step = summing(r, x, lambda: r.comm.all_reduce(x))
        repeat_until(r, True, lambda: mapped(large) == 2, step)
        destroy_graphs(r)
        cuda.call("cuMemFree_v2", x.address)


@pytest.mark.only("processes")
@pytest.mark.only("mock")
def test_a_rank_that_never_captures_keeps_only_so_much_of_what_its_peer_has_freed(world, tmp_path):
    @world.ranks(2)
    def _(r):
        # The limit has room for two.
        large, held = 200 << 20, []
        own = floats(r.memory(BYTES), 0)
        for life in range(4):
            memory = Buffer(r, cuda.make("cuMemAlloc_v2", large), np.empty(BYTES, np.uint8))
            x = own if r.rank else floats(memory, 0)
            call = functools.partial(r.comm.all_reduce, x)
            step = summing(r, x, call if r.rank else captured(r, call))
            repeat_until(r, True, lambda n=life: not r.rank or mapped(large) > min(n, 1), step)
            # Time enough to map what should be refused.
            time.sleep(1.5)
            step(life)
            destroy_graphs(r)
            free(r, tmp_path, life, memory)
            time.sleep(1)
            held.append(mapped(large))
        assert held == ([1, 2, 2, 2] if r.rank else [0] * 4)


@pytest.mark.also_on("processes")
@pytest.mark.parametrize("layout", ["expert_major", "flat"])
@pytest.mark.parametrize("capturing", [1, 3])
def test_a_combine_in_a_graph_reads_the_results_where_they_lie(world, can_see, layout, capturing):
    @world.ranks(3)
    def _(r):
        moe = small(r, layout, **{"capacity": 18} if layout == "flat" else {})
        rng, memory = np.random.default_rng(0), allocate(r)
        cases = [
            Round(moe.settings, 3, i, ids=list(rng.integers(9, size=(3, 6, 3)))) for i in range(5)
        ]
        cases[0].play(r, moe)
        x, weights, out = (r.array(a[0]) for a in (cases[0].x, cases[0].weights, cases[0].x))
        ids, results = r.array(np.zeros((6, 3), np.int64)), cases[0].results(r.rank)
        y = memory[: results.nbytes].like(lambda it: it.view(results.dtype).reshape(results.shape))
        garbage = r.array(np.full_like(results, np.nan))

        def trip():
            moe.combine(moe.dispatch(x, ids, weights), y, out=out)
            # No peer may still be reading.
            r.stream.copy(garbage.address, y.address, results.nbytes)

        run = captured(r, trip) if r.rank < capturing else trip

        def step(turn):
            case = cases[turn % 5]
            for buffer, values in (x, case.x), (ids, case.ids), (weights, case.weights):
                buffer.write(values[r.rank])
            y.write(case.results(r.rank))
            run()
            assert_same_bits(out.read(), case.sums(r.rank))

        offers = capturing - (r.rank < capturing)
        repeat_until(r, can_see, lambda: imported(memory) == [True] * offers, step)
        repeat_until(r, False, None, step)
        destroy_graphs(r)
        r.allocations.append(memory.address)


@pytest.mark.also_on("processes")
def test_every_collective_works_on_shared_memory_outside_graphs(world, can_see, tmp_path):
    part = 80_000

    @world.ranks(3)
    def _(r):
        memories = allocate(r), allocate(r)
        for memory in memories:
            peer.share(memory[100:200])
        x, out = (floats(memory, 16 * r.rank, 3 * part) for memory in memories)
        data = np.stack([sample(rank, 3 * part, "float32") for rank in range(3)])
        total, mine = reduce(list(data)), np.s_[r.rank * part : (r.rank + 1) * part]
        step = summing(r, x, lambda: (r.comm.all_reduce(x, out=out), r.comm.all_reduce(x)))
        repeat_until(r, can_see, lambda: imported(*memories) == [True] * 4, step)
        x.write(data[r.rank])
        assert_same_bits(r.comm.all_reduce(x, out=out).read(), total)
        assert_same_bits(r.comm.reduce_scatter(x, out[:part]).read(), total[mine])
        assert_same_bits(r.comm.all_gather(x[:part], out).read(), data[:, :part].ravel())
        assert_same_bits(r.comm.all_to_all(x, out).read(), data[:, mine].ravel())
        assert_same_bits(r.comm.broadcast(x, root=1).read(), data[1])
        assert_same_bits(r.comm.all_to_all(x, x).read(), np.tile(data[1, mine], 3))
        free(r, tmp_path, "end", *memories)
        repeat_until(r, can_see, lambda: not imported())
        # Whatever now has those addresses is not shared.
        memory = allocate(r)
        x = floats(memory, 0)
        for turn in range(3):
            summing(r, x, lambda: r.comm.all_reduce(x))(turn)
            assert not imported()
        free(r, tmp_path, "last", memory)


@pytest.mark.only("processes")
def test_the_allocator_for_torch_gives_memory_that_is_shared(world, can_see):
    @world.ranks(2)
    def _(r):
        word, (first, second) = ctypes.c_size_t, allocator_functions()
        allocate = ctypes.CFUNCTYPE(word, word, ctypes.c_int, word)(first)
        free = ctypes.CFUNCTYPE(None, word, word, ctypes.c_int, word)(second)
        assert allocate(1 << 50, 0, 0) == 0
        memory = Buffer(r, allocate(BYTES, 0, 0), np.empty(BYTES, np.uint8))
        x = floats(memory, 0)
        step = summing(r, x, lambda: r.comm.all_reduce(x))
        repeat_until(r, can_see, lambda: imported(memory) == [True], step)
        free(memory.address, BYTES, 0, 0)
        repeat_until(r, can_see, lambda: not imported())


@pytest.mark.only("processes")
def test_a_fault_spoils_a_registered_output_and_closing_unmaps_it(world, can_see, tmp_path):
    @world.ranks(2)
    def _(r):
        x, replay = mapped_sum(r, can_see, memory := allocate(r))
        r.comm.all_reduce(x, op="max") if r.rank else replay()
        assert isinstance(await_fault(r), symwin.Mismatch)
        assert (x.read().view(np.int32) == -1).all()
        destroy_graphs(r)
        meet_on_host(tmp_path, r)
        with pytest.raises(symwin.Mismatch):
            r.comm.close()
        assert not imported(memory)
        cuda.call("cuMemFree_v2", memory.address)


@pytest.mark.only("processes")
def test_a_rank_that_replays_after_a_shrink_has_left_it_out_writes_to_no_survivor(
    world, can_see, tmp_path
):
    @world.ranks(3)
    def _(r):
        x, replay = mapped_sum(r, can_see, memory := allocate(r))
        r.allocations.append(memory.address)
        if r.rank == 1:
            meet_on_host(tmp_path, r, "shrunk")
            # The survivors' headers for this call are waiting here, with their addresses.
            replay()
            await_fault(r)
            meet_on_host(tmp_path, r, "replayed")
            destroy_graphs(r)
            return r.comm.__exit__(Exception, None, None)
        r.comm.timeout = 1
        replay()
        assert await_fault(r).ranks == [1]
        r.comm.timeout = 30
        with r.comm.shrink(exclude=[1]):
            x.write(7)
            meet_on_host(tmp_path, r, "shrunk")
            meet_on_host(tmp_path, r, "replayed")
            assert (x.read() == 7).all()
        destroy_graphs(r)


@pytest.mark.only("processes")
@pytest.mark.only("mock")
def test_a_variable_turns_it_off(world):
    @world.setting(SYMWIN_REGISTER="0").ranks(2)
    def _(r):
        x = floats(r.memory(BYTES), 0)
        peer.share(x)
        for turn in range(3):
            summing(r, x, lambda: r.comm.all_reduce(x))(turn)
            assert not imported()
