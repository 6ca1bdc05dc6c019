// The kernel of device_proxy.py.
#include <symwin/device.cuh>

struct Call {
  sw::Comm comm;
  sw::Window<int> outbox, inbox;
  sw::Signal ready, wrong;
  int what, count, rounds, seed;
};

enum { kFill, kCheck, kPingPong, kFlood };

SW_KERNEL(proxy, 256, Call, call) {
  sw::Block block;
  int rank = call.comm.rank(), thread = sw::arch::block_index() * block.size() + block.index();
  sw::Remote<int> far = call.inbox.at(1 - rank);
  for (int i = block.index(); call.what <= kCheck && i < call.count; i += block.size()) {
    if (call.what == kFill) call.outbox.local()[i] = call.seed + i;
    else if (call.inbox.local()[i] != call.seed + i) call.wrong.add(sw::Thread(), rank);
  }
  for (int round = 0; call.what == kPingPong && round < call.rounds; ++round) {
    if (rank == 1 && !call.ready.wait(block)) return;
    far.put(block, 0, call.outbox.slice(0, call.count), call.ready);
    if (rank == 0 && !call.ready.wait(block)) return;
  }
  // Each thread's put is a command.
  for (int round = 0; call.what == kFlood && round < call.rounds; ++round) {
    far.put_value(sw::Thread(), thread, call.seed + thread);
  }
}
