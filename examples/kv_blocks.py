"""One process fetches a request's scattered KV blocks from another, with no asyncio.

python examples/kv_blocks.py [--device cuda]
"""

import argparse
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from symwin import msg

BLOCKS, BLOCK_BYTES, REQUEST_BLOCKS = 1024, 8192, 256


def keys_and_values() -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (REQUEST_BLOCKS, BLOCK_BYTES), np.uint8)


def place(cache: np.ndarray, device: str) -> Any:  # noqa: ANN401
    if device == "cpu":
        return cache
    import torch

    return torch.from_numpy(cache).to(device)


def prefill(scheduler: Connection, device: str) -> None:
    cache = np.zeros((BLOCKS, BLOCK_BYTES), np.uint8)
    blocks = np.random.default_rng(1).permutation(BLOCKS)[:REQUEST_BLOCKS]
    cache[blocks] = keys_and_values()
    cache = place(cache, device)
    worker = msg.default_worker()
    with worker.expose(cache) as region:
        scheduler.send((worker.address, region.key, blocks.tolist()))
        scheduler.recv()  # The blocks may be used again after this.


def decode(scheduler: Connection, device: str) -> None:
    cache = place(np.zeros((BLOCKS, BLOCK_BYTES), np.uint8), device)
    blocks = np.random.default_rng(2).permutation(BLOCKS)[:REQUEST_BLOCKS].tolist()
    address, key, remote_blocks = scheduler.recv()
    endpoint, times = msg.wait(msg.default_worker().connect_worker(address)), []
    with msg.wait(endpoint.attach(key)) as remote:
        for _ in range(9):
            start = time.perf_counter()
            msg.wait(remote.get_blocks(cache, blocks, remote_blocks, block_bytes=BLOCK_BYTES))
            times.append((time.perf_counter() - start) / len(blocks))
    msg.wait(endpoint.close())
    scheduler.send("done")
    arrived = (cache[blocks] == place(keys_and_values(), device)).all(1).sum().item()
    print(
        f"{arrived} of {len(blocks)} blocks arrived, {statistics.median(times) * 1e6:.1f} µs each"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", help="cpu, or a GPU as torch names it")
    device = parser.parse_args().device
    here, there = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=prefill, args=(there, device), daemon=True
    )
    process.start()
    there.close()
    decode(here, device)
    process.join()
