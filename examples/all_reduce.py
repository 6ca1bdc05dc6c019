"""All-reduce on ordinary, registered and window memory, and an all-gather on windows.

Start it with `symwin run -n 4 -- python all_reduce.py`, or with torchrun, mpirun or srun.
"""

import torch

import symwin

with symwin.init() as comm:
    x = torch.full((1024,), comm.rank + 1.0, device=comm.device)
    comm.all_reduce(x)

    # Collectives on a window, or on slices of one, need no staging. Your own memory can become one:
    # on the CPU, if it is shared.
    own = x.clone().share_memory_()
    registered = comm.register(own)
    comm.all_reduce(own, op="max")

    everyone = torch.from_dlpack(comm.window((comm.size, 1024), torch.float32).local)
    mine = everyone[comm.rank].copy_(own)
    comm.all_reduce(mine, op="avg")
    comm.all_gather(mine, everyone)

    comm.synchronize()
    print(f"rank {comm.rank} of {comm.size}: {everyone[:, 0].tolist()}\n", end="")
