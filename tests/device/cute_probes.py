"""The kernels of probes.cu, in CuTe DSL. They compile without a GPU:

python cute_probes.py sm_90a FOLDER            writes device.cubin and device.ptx
python cute_probes.py sm_90a FOLDER hosts      with the code for other hosts; only warps hammer
python cute_probes.py sm_90a FOLDER quick      that without the faults, and less of that code
"""

import sys
import tempfile
from pathlib import Path

import cutlass
from cutlass import Boolean, Int32, Int64, cute

import symwin.cute as sw
from symwin.cute import BLOCK, THREAD, WARP


def words_at(pointer):
    return cute.make_tensor(pointer, cute.make_layout(1 << 30))


@cute.jit
def fill(to, seed, n, index, size):
    for i in range(index, n, size):
        words_at(to)[i] = seed * 7919 + i


@cute.jit
def hammer(team: cutlass.Constexpr, u, index, size, handles, seen, choice, rounds, n):
    comm, outboxes, inboxes, words, signals = handles
    me, half = comm.rank(), n // 2
    following, previous = (me + 1) % comm.size(), (me + comm.size() - 1) % comm.size()
    outbox, inbox, ready = outboxes.slice(u * n, n), inboxes.slice(u * n, n), signals[u]
    turn, ok = seen[2 * u], Boolean(True)
    last = turn + rounds
    while ok and turn < last:
        fill(outbox.local(), turn * 64 + me, n, index, size)
        if choice == 0:
            inbox.at(following).put(team, 0, outbox, signal=ready)
            ok = ready.wait(team)
        elif choice == 1:
            far = inbox.at(following, comm.context(1))
            far.put(team, 0, outbox.slice(0, half))
            far.put(team, half, outbox.slice(half, n - half), signal=ready, amount=3)
            ok = ready.wait(team, 3)
        elif choice == 2:
            if comm.is_mapped(following):
                fill(inbox.peer(following), turn * 64 + me, n, index, size)
            else:
                inbox.at(following).put(team, 0, outbox)
            words.word(2 * u).add(team, following)
            ok = words.word(2 * u).wait_until(team, turn + 1)
        elif choice == 3:
            inbox.at(following).put(team, 0, outbox)
            comm.barrier_at(u).arrive(team)
            ok = comm.barrier_at(u).wait(team)
        elif choice == 4:
            ok = comm.barrier(team, u) & outbox.at(previous).get(team, 0, inbox)
        else:
            if choice == 5:
                inbox.at(following).put(team, 0, outbox, counter=comm.counter(u))
                ok = comm.counter(u).wait(team)
            else:
                inbox.at(following).put(team, 0, outbox)
                ok = comm.flush(team)
            fill(outbox.local(), Int32(0xBAD), n, index, size)
            ready.add(team, following)
            ok = ok & ready.wait(team)
        received = inbox.tensor()
        for i in range(index, n, size):
            if received[i] != (turn * 64 + previous) * 7919 + i:
                cute.arch.atomic_add(seen.iterator + 2 * u + 1, Int32(1))
        ok = ok & comm.barrier(team, u)
        turn += Int32(ok)
    seen[2 * u] = turn


@cute.jit
def tour(comm, inbox, signals, seen):
    following, ready = (comm.rank() + 1) % comm.size(), signals[1]
    host, rail = comm.ranks(sw.HOST), comm.ranks(sw.RAIL)
    notes = [comm.rank(), comm.size(), comm.is_mapped(following), comm.is_mapped(comm.size())]
    notes += [host[0], host[2], rail[0], rail[2], inbox.count(), inbox.slice(3, 2).count()]
    inbox.slice(3, 2).at(following).put_value(BLOCK, 1, -5 - comm.rank(), signal=ready, amount=5)
    notes += [ready.wait(BLOCK, 5), inbox.tensor()[4], ready.read()]
    ready.reset(BLOCK)
    notes += [ready.read()]
    notes += [comm.barrier_at(0, sw.HOST).sync(BLOCK), comm.barrier_at(0, sw.RAIL).sync(BLOCK)]
    ready.add(BLOCK, following, 2)
    notes += [ready.wait(BLOCK, 2), ready.read()]
    for i in cutlass.range_constexpr(len(notes)):
        seen[i] = Int32(notes[i])


@cute.jit
def stray(handles, seen, choice, n):
    comm, outbox, inbox, words, signals = handles
    me, ok = comm.rank(), Boolean(False)
    if choice == 0:
        signals.add(BLOCK, me)
        ok = signals.wait(BLOCK, 3)
    if choice == 1:
        ok = comm.barrier(BLOCK, 1)
    if choice == 2:
        inbox.at(comm.size()).put(BLOCK, 0, outbox.slice(0, 1), signal=signals)
    if choice == 3:
        inbox.at(me).put(BLOCK, 1, outbox, signal=signals)
    if choice == 4:
        inbox.at(me).put(BLOCK, 0, outbox.slice(n, 1), signal=signals)
    if choice == 5:
        ok = inbox.at(me).get(BLOCK, -1, outbox.slice(0, 2))
    if choice == 6:
        ok = signals[n].wait(BLOCK)
    if choice == 7:
        ok = comm.barrier(BLOCK, 2)
    if choice == 8:
        comm.context(2)
    if choice == 9:
        words.word(1).add(BLOCK, me)
    if choice == 10:
        inbox.at(me).put(BLOCK, cutlass.Int64(n) << 59, outbox, signal=signals)
    seen[0] = 1 + Int32(ok)


@cute.kernel
def device(
    comm: sw.Comm,
    outbox: sw.Window,
    inbox: sw.Window,
    words: sw.Window,
    signals: sw.Signal,
    address: Int64,
    choice: Int32,
    rounds: Int32,
    n: Int32,
    probe: Int32,
    variant: cutlass.Constexpr,
):
    seen = words_at(cute.make_ptr(Int32, address, cutlass.AddressSpace.gmem))
    block, index, size = (
        cute.arch.block_idx()[0],
        cute.arch.thread_idx()[0],
        cute.arch.block_dim()[0],
    )
    thread, handles = block * size + index, (comm, outbox, inbox, words, signals)
    if cutlass.const_expr(variant == "whole"):
        if probe == 0:
            hammer(BLOCK, block, index, size, handles, seen, choice, rounds, n)
        if probe == 2:
            hammer(THREAD, thread, Int32(0), Int32(1), handles, seen, choice, rounds, n)
    if cutlass.const_expr(variant != "quick"):  # noqa: SIM102
        if probe == 5:
            stray(handles, seen, choice, n)
    if probe == 1:
        hammer(WARP, thread // 32, index % 32, Int32(32), handles, seen, choice, rounds, n)
    if probe == 3:
        for _ in range(rounds):
            signals.add(THREAD, 0, comm.rank() + 1)
    if probe == 4:
        tour(comm, inbox, signals, seen)


@cute.jit
def launch(
    comm,
    outbox,
    inbox,
    words,
    signals,
    address: Int64,
    a: Int32,
    b: Int32,
    variant: cutlass.Constexpr,
):
    # A block size that is not a constant leaves it to the launch.
    kernel = device(comm, outbox, inbox, words, signals, address, a, b, a + b, a - b, variant)
    kernel.launch(grid=[a, 1, 1], block=[b, 1, 1])


def main(target, folder, variant="whole"):
    handles = sw.Comm(), *(sw.Window(Int32) for _ in range(3)), sw.Signal()
    for each in {"whole": handles, "hosts": (), "quick": handles[:4]}[variant]:
        each._spans_hosts = False
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as dump:
        options = f"--gpu-arch {target} --keep-ptx --keep-cubin --dump-dir {dump}"
        cute.compile(launch, *handles, Int64(0), Int32(1), Int32(1), variant, options=options)
        for suffix in (".ptx", ".cubin"):
            (made,) = Path(dump).glob(f"*{suffix}")
            Path(folder, "device" + suffix).write_bytes(made.read_bytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
