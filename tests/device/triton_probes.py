"""The kernels of probes.cu, in Triton. They compile without a GPU: python triton_probes.py"""

import triton
import triton.language as tl

import symwin
import symwin.triton as sw

BLOCK = tl.constexpr(128)


@triton.jit
def fill(to, seed, n):
    # Triton 3.6's interpreter has no `range` of a variable under NumPy 2.4.
    i = tl.arange(0, BLOCK)
    while tl.min(i) < n:
        tl.store(to + i, seed * 7919 + i, i < n)
        i += BLOCK


@triton.jit(do_not_specialize=["choice", "rounds", "n"])
def hammer(comm, outboxes, inboxes, words, signals, seen, choice, rounds, n):
    u, me, size = tl.program_id(0), sw.rank(comm), sw.size(comm)
    following, previous, half = (me + 1) % size, (me + size - 1) % size, n // 2
    outbox, inbox = sw.slice(outboxes, u * n, n), sw.slice(inboxes, u * n, n)
    ready, turn = sw.signal(signals, u), tl.load(seen + 2 * u)
    last, ok = turn + rounds, rounds > 0
    while ok and turn < last:
        fill(sw.local(outbox), turn * 64 + me, n)
        if choice == 0:
            sw.put(inbox, following, 0, outbox, ready)
            ok = sw.wait(ready)
        elif choice == 1:
            context = sw.context(comm, 1)
            sw.put(inbox, following, 0, sw.slice(outbox, 0, half), context=context)
            sw.put(
                inbox, following, half, sw.slice(outbox, half, n - half), ready, 3, None, context
            )
            ok = sw.wait(ready, 3)
        elif choice == 2:
            if sw.is_mapped(comm, following):
                fill(sw.peer(inbox, following), turn * 64 + me, n)
            else:
                sw.put(inbox, following, 0, outbox)
            sw.add(sw.word(words, 2 * u), following)
            ok = sw.wait_until(sw.word(words, 2 * u), turn + 1)
        elif choice == 3:
            sw.put(inbox, following, 0, outbox)
            sw.barrier_arrive(comm, u)
            ok = sw.barrier_wait(comm, u)
        elif choice == 4:
            ok = sw.barrier(comm, u) & sw.get(outbox, previous, 0, inbox)
        else:
            if choice == 5:
                sw.put(inbox, following, 0, outbox, counter=sw.counter(comm, u))
                ok = sw.wait(sw.counter(comm, u))
            else:
                sw.put(inbox, following, 0, outbox)
                ok = sw.flush(comm)
            fill(sw.local(outbox), 0xBAD, n)
            sw.add(ready, following)
            ok &= sw.wait(ready)
        i = tl.arange(0, BLOCK)
        while tl.min(i) < n:
            wrong = tl.load(sw.local(inbox) + i, i < n) != (turn * 64 + previous) * 7919 + i
            tl.atomic_add(seen + 2 * u + 1, tl.sum((wrong & (i < n)).to(tl.int32)))
            i += BLOCK
        ok &= sw.barrier(comm, u)
        turn += ok.to(tl.int32)
    tl.store(seen + 2 * u, turn)


@triton.jit(do_not_specialize=["choice", "rounds", "n"])
def pile(comm, outbox, inbox, words, signals, seen, choice, rounds, n):
    while rounds > 0:
        sw.add(signals, 0, sw.rank(comm) + 1)
        rounds -= 1


@triton.jit
def note(at, value):
    tl.store(at, value.to(tl.int32))
    return at + 1


@triton.jit(do_not_specialize=["choice", "rounds", "n"])
def tour(comm, outbox, inbox, words, signals, seen, choice, rounds, n):
    me, size = sw.rank(comm), sw.size(comm)
    following, ready = (me + 1) % size, sw.signal(signals, 1)
    host, rail = sw.ranks(comm, sw.HOST), sw.ranks(comm, sw.RAIL)
    at = note(note(seen, me), size)
    at = note(note(at, sw.is_mapped(comm, following)), sw.is_mapped(comm, size))
    at = note(note(note(note(at, host[0]), host[2]), rail[0]), rail[2])
    at = note(note(at, sw.count(inbox)), sw.count(sw.slice(inbox, 3, 2)))
    sw.put_value(sw.slice(inbox, 3, 2), following, 1, -5 - me, ready, 5)
    at = note(note(note(at, sw.wait(ready, 5)), tl.load(sw.local(inbox) + 4)), sw.read(ready))
    sw.reset(ready)
    at = note(at, sw.read(ready))
    at = note(note(at, sw.barrier(comm, 0, sw.HOST)), sw.barrier(comm, 0, sw.RAIL))
    sw.add(ready, following, 2)
    note(note(at, sw.wait(ready, 2)), sw.read(ready))


@triton.jit(do_not_specialize=["choice", "rounds", "n"])
def stray(comm, outbox, inbox, words, signals, seen, choice, rounds, n):
    me, ok = sw.rank(comm), choice < 0
    if choice == 0:
        sw.add(signals, me)
        ok = sw.wait(signals, 3)
    if choice == 1:
        ok = sw.barrier(comm, 1)
    if choice == 2:
        sw.put(inbox, sw.size(comm), 0, sw.slice(outbox, 0, 1), signals)
    if choice == 3:
        sw.put(inbox, me, 1, outbox, signals)
    if choice == 4:
        sw.put(inbox, me, 0, sw.slice(outbox, n, 1), signals)
    if choice == 5:
        ok = sw.get(inbox, me, -1, sw.slice(outbox, 0, 2))
    if choice == 6:
        ok = sw.wait(sw.signal(signals, n))
    if choice == 7:
        ok = sw.barrier(comm, 2)
    if choice == 8:
        sw.context(comm, 2)
    if choice == 9:
        sw.add(sw.word(words, 1), me)
    if choice == 10:
        sw.put(inbox, me, n.to(tl.int64) << 59, outbox, signals)
    tl.store(seen, 1 + ok.to(tl.int32))


@triton.jit
def fetch(comm, outbox, inbox, words, signals, seen, choice, rounds, n):
    """What `tour` lacks of the calls that reach other hosts."""
    sw.put(inbox, choice, 0, outbox, signals)
    sw.get(outbox, choice, 0, inbox)


@triton.jit
def slip(comm, window, signals, which: tl.constexpr):
    """Mistakes that only Python's annotations tell of."""
    if which == 0:
        sw.add(signals, 0)
    elif which == 1:
        sw.wait(window)
    elif which == 2:
        sw.put(window, 0, 0, window, signal=1)
    elif which == 3:
        sw.add(signals, comm)
    elif which == 4:
        sw.barrier(comm, 0, sw.ranks(comm, sw.RAIL))
    else:
        sw.barrier(comm, 0, 3)


SLIPS = ["num_ctas=1", *["takes a signal"] * 2, "takes a number", *["WORLD, HOST or RAIL"] * 2]


def refusal(*arguments, **options):
    """Why `slip` does not compile."""
    try:
        slip.warmup(*arguments, grid=(1,), **options)
    except triton.CompilationError as error:
        while error.__cause__:
            error = error.__cause__
        return str(error)
    return "it does"


class Driver:
    """Enough of a GPU for Triton to take the arguments of a launch and compile for them."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", 90, 32)


def main():
    triton.runtime.driver.set_active(Driver())
    with symwin.init(device="cpu") as comm, triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = True
        window, signals = sw.handle(comm.window(8, "int32")), sw.handle(comm.signals(2))
        arguments = sw.handle(comm.device_comm()), *[window] * 3, signals, window.local, 0, 1, 4
    far = [each._replace(reach=2**33) for each in (arguments[0], window.handle, signals)]
    across = far[0], *[window._replace(handle=far[1])] * 3, far[2], *arguments[5:]
    sizes = []
    for kernel, given in [(hammer, arguments), (tour, arguments), (tour, across), (fetch, across)]:
        compiled = kernel.warmup(*given, grid=(1,))
        sizes.append(len(compiled.asm["cubin"]))
        print(compiled.asm["ptx"])
    assert sizes[2] > 1.5 * sizes[1], "only a kernel for several hosts has the code for them"
    for which, message in enumerate(SLIPS):
        said = refusal(arguments[0], window, signals, which, num_ctas=1 if which else 2)
        assert message in said, (which, said)


if __name__ == "__main__":
    main()
