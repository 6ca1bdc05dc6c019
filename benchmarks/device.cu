// The C++ kernels of device.py. Each runs in one block.
#include <symwin/device.cuh>

// The code for other hosts would take more registers than the largest block has.
#ifdef SYMWIN_ONE_HOST
#define KERNEL extern "C" __global__ void
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#endif

// Ranks 0 and 1 take turns to put `count` elements with a signal.
KERNEL ping_pong(sw::Comm comm, sw::Window<int> outbox, sw::Window<int> inbox, sw::Signal ready, int count, int rounds) {
  sw::Block block;
  sw::Window<int> message = outbox.slice(0, count);
  for (int round = 0; round < rounds; ++round) {
    if (comm.rank() == 1 && !ready.wait(block)) return;
    inbox.at(1 - comm.rank()).put(block, 0, message, ready);
    if (comm.rank() == 0 && !ready.wait(block)) return;
  }
}

KERNEL barriers(sw::Comm comm, int rounds) {
  for (int round = 0; round < rounds && comm.barrier(sw::Block()); ++round) {}
}
