// The calls that move no data: the barrier, empty collectives, and the agreement that comes
// before a window or a close. They are a header to every peer and a header from every peer.
#include "call.cuh"

using namespace sw;
using namespace sw::collective;

static SW_FN void send_headers(Block block, const Call& call) {
  for (u32 peer = block.index(); peer < call.launch.size; peer += block.size()) {
    call.send_header(peer);
  }
}

SW_KERNEL(barrier, kMaxThreads, Launch, launch) {
  Block block;
  Call call(launch);
  send_headers(block, call);
  for (u32 peer = block.index(); peer < launch.size; peer += block.size()) call.check_header(peer);
  call.finish(block);
}

// Sends the next call's headers ahead of its kernel, which sends them again. Loading that kernel
// can wait for the GPU to go idle, and so for a peer that must first learn of a mismatch.
SW_KERNEL(announce, kMaxThreads, Launch, launch) { send_headers(Block(), Call(launch)); }
