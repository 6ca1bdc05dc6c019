// The gate: one warp that waits in a large call's place, so that the call's own blocks never do.
//
// It first waits for every rank to arrive. Then it takes SMs from the budget that the communicators
// of its process share. A call needs its SMs on all ranks at once, so the ranks vote, and unless all
// have theirs, all give them back and try again. Calls that have passed thus fit beside each other
// and wait for nothing but their peers' blocks, however many communicators are at work.
#include "call.cuh"

using namespace sw;
using namespace sw::collective;

namespace {

// The longest pause after the first lost vote. It doubles a few times.
constexpr u64 kBackoffNs = 4'000;
constexpr u32 kDoublings = 4;

SW_FN void give_back(const GateLaunch& gate) { arch::add_relaxed(gate.launch.sms_in_use, -u64(gate.sms)); }

SW_FN bool try_to_take(const GateLaunch& gate) {
  bool fits = arch::fetch_add_relaxed(gate.launch.sms_in_use, gate.sms) + gate.sms <= gate.budget;
  if (!fits) give_back(gate);
  return fits;
}

// Whether every rank has voted yes in this round.
SW_FN bool vote(Block block, Call& call, u32 round, bool yes) {
  const Launch& launch = call.launch;
  u64 no = tagged(call.tag(), 2 * round);
  SW_NO_UNROLL for (u32 peer = block.index(); peer < launch.size; peer += block.size()) {
    if (peer != launch.rank) arch::store_relaxed(&call.half(peer).votes[round % 2][launch.rank], no + yes);
  }
  SW_NO_UNROLL for (u32 peer = block.index(); peer < launch.size; peer += block.size()) {
    if (peer == launch.rank) continue;
    u64 word;
    call.wait(peer, [&] { return (word = arch::load_relaxed(&call.half(launch.rank).votes[round % 2][peer])) - no < 2; });
    yes &= word != no;
  }
  return block.all(yes && call.ok());
}

// The ranks of a communicator pause for the same time, and those of another for another.
SW_FN u64 backoff_ns(const GateLaunch& gate, u32 tag, u32 round) {
  u64 random = (gate.seed ^ tagged(tag, round)) * 0x9e3779b97f4a7c15 >> 32;
  return random % (kBackoffNs << least(round, kDoublings));
}

}  // namespace

// A fault is left to the call's own kernel, whose blocks give their SMs back either way.
SW_KERNEL(gate, kBulkThreads, GateLaunch, gate) {
  Block block;
  Call call(gate.launch, Call::kGate);
  call.meet_all(block);
  bool leads = block.index() == 0;
  Deadline deadline{};
  for (u32 round = 0, polls = 0; call.settle(block); ++round) {
    bool has_taken = block.all(!leads || try_to_take(gate));
    if (vote(block, call, round, has_taken)) return;
    if (!leads) continue;
    if (has_taken) give_back(gate);
    u64 since = arch::clock_ns(), pause = backoff_ns(gate, call.tag(), round);
    do call.idle(gate.launch.rank, ++polls, deadline);
    while (arch::clock_ns() - since < pause);
  }
  if (leads) arch::add_relaxed(gate.launch.sms_in_use, gate.sms);
}
