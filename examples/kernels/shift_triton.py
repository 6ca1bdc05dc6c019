"""A ring shift from inside a Triton kernel.

symwin run -n 2 --mps -- python shift_triton.py
TRITON_INTERPRET=1 symwin run -n 2 --device cpu -- python shift_triton.py
"""

import torch
import triton
import triton.language as tl

import symwin
import symwin.triton as sw


@triton.jit
def shift(
    comm: sw.Handle, outbox: sw.Window, inbox: sw.Window, ready: sw.Handle, n: tl.constexpr
) -> None:
    sw.put(inbox, (sw.rank(comm) + 1) % sw.size(comm), 0, outbox, ready)
    if sw.wait(ready):  # on a timeout the host gets the error
        i = tl.arange(0, n)
        tl.store(sw.local(outbox) + i, tl.load(sw.local(inbox) + i) + 10)
        sw.barrier(comm)  # the inbox may be written again


with symwin.init() as comm:
    if comm.device != "cpu":
        torch.cuda.set_device(comm.device)
    outbox, inbox = comm.window(1024, "float32"), comm.window(1024, "float32")
    handles = [sw.handle(x) for x in (comm.device_comm(), outbox, inbox, comm.signals(1))]
    values = torch.from_dlpack(outbox.local).fill_(comm.rank)
    for _ in range(3):
        shift[(1,)](*handles, 1024)
    comm.synchronize()
    print(f"rank {comm.rank} has {values[-1]:.0f}\n", end="")
