"""A ring shift from inside a CuTe DSL kernel: symwin run -n 2 --mps -- python shift_cute.py"""

import torch
from cutlass import cute

import symwin
import symwin.cute as sw

N = 256


@cute.kernel
def shift(comm: sw.Comm, outbox: sw.Window, inbox: sw.Window, ready: sw.Signal) -> None:
    inbox.at((comm.rank() + 1) % comm.size()).put(sw.BLOCK, 0, outbox, signal=ready)
    sent, received, i = outbox.tensor(), inbox.tensor(), cute.arch.thread_idx()[0]
    if ready.wait(sw.BLOCK):  # on a timeout the host gets the error
        sent[i] = received[i] + 10
        comm.barrier(sw.BLOCK)  # the inbox may be written again


@cute.jit
def launch(comm: sw.Comm, outbox: sw.Window, inbox: sw.Window, ready: sw.Signal) -> None:
    shift(comm, outbox, inbox, ready).launch(grid=[1, 1, 1], block=[N, 1, 1])


if __name__ == "__main__":
    with symwin.init(device="cuda") as comm:
        torch.cuda.set_device(comm.device)
        outbox, inbox = comm.window(N, "float32"), comm.window(N, "float32")
        handles = [sw.handle(x) for x in (comm.device_comm(), outbox, inbox, comm.signals(1))]
        values = torch.from_dlpack(outbox.local).fill_(comm.rank)
        compiled = cute.compile(launch, *handles)
        for _ in range(3):
            compiled(*handles)
        comm.synchronize()
        print(f"rank {comm.rank} has {values[-1]:.0f}\n", end="")
