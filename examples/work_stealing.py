"""Tiles of very uneven cost, split statically and with `sw::for_each_tile`.

    python examples/work_stealing.py

A tile is a segment of an array, and a cluster sums it. Segments' lengths follow a power law, as
the degrees of a graph or the lengths of documents do. It needs torch and a GPU.
"""

import ctypes
import statistics

import torch

import symwin

SOURCE = """
#include <symwin/cluster.cuh>

extern "C" __global__ void segment_sums(const float* x, const long long* bounds, float* sums,
                                        unsigned tiles, unsigned* counter, bool steal) {
  sw::Cluster cluster;
  auto sum_up = [&](unsigned tile) {
    unsigned thread = cluster.rank() * blockDim.x + threadIdx.x, step = cluster.size() * blockDim.x;
    float sum = 0;
    for (long long i = bounds[tile] + thread; i < bounds[tile + 1]; i += step) sum += sinf(x[i]);
    sum = cluster.reduce(sum, [](float a, float b) { return a + b; });
    if (thread == 0) sums[tile] = sum;
  };
  if (steal) sw::for_each_tile(counter, tiles, sum_up);
  else for (unsigned tile = cluster.index(); tile < tiles; tile += cluster.count()) sum_up(tile);
}
"""
TILES, CLUSTER = 8192, 2


def main() -> None:
    torch.manual_seed(0)
    lengths = (2048 / torch.rand(TILES, device="cuda")).clamp(max=1 << 19).long()
    bounds = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    x = torch.rand(int(bounds[-1]), device="cuda")
    expected = torch.segment_reduce(x.double().sin(), "sum", lengths=lengths)
    counter = torch.zeros(1, dtype=torch.int32, device="cuda")
    kernel = symwin.Kernel(SOURCE, "segment_sums")
    blocks = torch.cuda.get_device_properties().multi_processor_count // CLUSTER * CLUSTER

    def microseconds(steal: bool) -> float:
        sums = torch.zeros(TILES, device="cuda")
        arguments = x, bounds, sums, ctypes.c_uint(TILES), counter, ctypes.c_bool(steal)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for event in (start, end):
            kernel.launch(*arguments, grid=2 * blocks, block=1024, cluster=CLUSTER)
            event.record()
        torch.testing.assert_close(sums.double(), expected, rtol=1e-5, atol=0)
        return start.elapsed_time(end) * 1e3

    times = [(microseconds(False), microseconds(True)) for _ in range(9)]
    static, stolen = map(statistics.median, zip(*times, strict=True))
    print(f"{torch.cuda.get_device_name()}, {TILES} tiles of {lengths.min()} to {lengths.max()}")
    print(f"static split {static:.0f} µs, for_each_tile {stolen:.0f} µs: {static / stolen:.2f}x")


if __name__ == "__main__":
    main()
