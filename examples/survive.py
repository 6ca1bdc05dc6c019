"""A training loop that loses a rank, shrinks and goes on: `symwin run -n 4 -- python survive.py`.

The lost rank exits with success, so that the launcher lets the others live.
"""

import os

import numpy as np

import symwin

comm = symwin.init(device="cpu")
doomed = comm.rank == 1
inputs = np.random.default_rng(comm.rank).standard_normal(256)
weight, step = 0.0, 0

while step < 40:
    if doomed and step == 10:
        os._exit(0)
    gradient = np.array([np.mean((weight * inputs - 3 * inputs) * inputs)])
    try:
        comm.all_reduce(gradient, op="avg")
    except symwin.PeerLost:
        comm = comm.shrink()
        # Some survivors may have finished the step that failed on others.
        weight, step = comm.broadcast(np.array([weight, step]), 0)
    else:
        weight, step = weight - 0.5 * gradient[0], step + 1

print(f"rank {comm.rank} of {comm.size} lost {comm.lost} and learnt {weight:.3f}\n", end="")
comm.close()
