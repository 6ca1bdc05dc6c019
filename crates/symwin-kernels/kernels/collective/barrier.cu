// The calls that move no data: the barrier, empty collectives, and the agreement that comes
// before a window or a close. They are a header to every peer and a header from every peer.
// The headers are releases, since a rank that has passed a barrier must see the puts from before it.
#include "call.cuh"

using namespace sw;
using namespace sw::collective;

SW_KERNEL(barrier, kBulkThreads, Launch, launch) {
  Block block;
  Call call(launch);
  call.send_headers<true>(block, [](u32) { return Notes<0>{}; });
  call.check_headers(block);
  call.finish(block);
}

// Tells the host the time on this GPU.
SW_KERNEL(read_clock, kBulkThreads, ClockReading, reading) { arch::store_relaxed(reading.to, arch::clock_ns()); }

// Sends the next call's headers ahead of its kernel, which sends them again. Loading that kernel
// can wait for the GPU to go idle, and so for a peer that must first learn of a mismatch.
SW_KERNEL(announce, kBulkThreads, Launch, launch) { Call(launch, Call::kAside).send_headers(Block()); }
