"""symwin/device.cuh inside a tilelang kernel: symwin run -n 2 --mps -- python shift_tilelang.py

The prelude wraps the calls in plain functions, and the handles travel in a tensor.
"""

import subprocess
import sys

import tilelang
import tilelang.language as T
import torch

import symwin

N = 256
PRELUDE = """
#include <symwin/device.cuh>

struct Ring {
  sw::Comm comm;
  sw::Window<float> outbox, inbox;
  sw::Signal ready;
};

__device__ void exchange(const void* handles) {
  const Ring& ring = *static_cast<const Ring*>(handles);
  int next = (ring.comm.rank() + 1) % ring.comm.size();
  ring.inbox.at(next).put(sw::Block(), 0, ring.outbox, ring.ready);
  (void)ring.ready.wait(sw::Block());
}

__device__ void meet(const void* handles) {
  static_cast<const Ring*>(handles)->comm.barrier(sw::Block());
}
"""


@T.prim_func
def shift(
    handles: T.Tensor((28,), "int64"),
    outbox: T.Tensor((N,), "float32"),
    inbox: T.Tensor((N,), "float32"),
) -> None:
    with T.Kernel(1, threads=N, prelude=PRELUDE):
        # Peers write the inbox, so the compiler must not take it for read-only.
        T.annotate_restrict_buffers(outbox, inbox)
        T.call_extern("handle", "exchange", T.address_of(handles[0]))
        for i in T.Parallel(N):
            outbox[i] = inbox[i] + 10
        T.call_extern("handle", "meet", T.address_of(handles[0]))


def build(target: object = "auto") -> tilelang.JITKernel:
    include = subprocess.check_output(
        [sys.executable, "-m", "symwin", "info", "--include"], text=True
    )
    return tilelang.compile(shift, target=target, compile_flags=["-I" + include.strip()])


if __name__ == "__main__":
    with symwin.init(device="cuda") as comm:
        torch.cuda.set_device(comm.device)
        outbox, inbox = comm.window(N, "float32"), comm.window(N, "float32")
        owners = comm.device_comm(), outbox, inbox, comm.signals(1)
        words = bytearray(b"".join(owner.handle for owner in owners))
        handles = torch.frombuffer(words, dtype=torch.int64).cuda()
        values, kernel = torch.from_dlpack(outbox.local).fill_(comm.rank), build()
        for _ in range(3):
            kernel(handles, values, torch.from_dlpack(inbox.local))
        comm.synchronize()
        print(f"rank {comm.rank} has {values[-1]:.0f}\n", end="")
