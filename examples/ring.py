"""Several ranks in one process: one thread passes a token round a ring. Run `python ring.py`."""

import numpy as np

import symwin

ranks = symwin.Comm.local(4, device="cpu")
tokens = np.arange(4).reshape(4, 1)
inboxes = np.empty_like(tokens)

with ranks[0].batch():  # these calls progress together, so their order does not matter
    for comm in ranks:
        comm.recv(inboxes[comm.rank], (comm.rank - 1) % comm.size)
        comm.send(tokens[comm.rank], (comm.rank + 1) % comm.size)

print(inboxes.ravel().tolist())
