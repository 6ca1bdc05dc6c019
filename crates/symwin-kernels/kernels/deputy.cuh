// How a call gives up its SMs while a peer is late. Nothing here runs in a prompt call.
//
// Until a block has met every rank's, it has written nothing that it could not write again. So after a
// long wait it breaks off. The lowest block that is left becomes the deputy, and the others end. The
// deputy then takes their turns one after another. It goes upwards, as does a peer's, so the two never
// wait for each other. That is slow, but short beside the wait that led to it.
//
// A turn with messages may wait for several peers, who come in any order. It can break off between any
// two chunks, so there the deputy goes round and round, and leaves each turn as soon as it stalls.
#pragma once

#include "fault.cuh"

namespace sw::collective {

// It is never zero, which is what cleared scratch holds.
SW_FN u64 mark_of(u64 call) { return call | 1ull << 63; }

SW_FN Delegation& delegation_of(const Launch& launch) {
  return launch.state->delegations[launch.flags & kTransfer ? 1 : 0];
}

enum class Choice { kTryAgain, kDeputize, kDelegate, kFail };

// A *crew* is blocks that take their turns together. Its first block decides for all of them.
struct Alone {
  SW_FN u32 rank() const { return 0; }
  SW_FN u32 size() const { return 1; }
  template <class Decide>
  SW_FN u32 follow(Decide decide) const { return decide(); }
};

// What a block does that has broken off.
SW_COLD Choice choose_after_break(const Launch& launch, u64 call) {
  Block block;
  Delegation& delegation = delegation_of(launch);
  bool leads = block.index() == 0, is_lowest = true;
  if (block.all(!leads || arch::load_relaxed(&delegation.deputy) == mark_of(call))) {
    if (leads) arch::store_release(&delegation.delegated[arch::block_index()], mark_of(call));
    return Choice::kDelegate;
  }
  SW_NO_UNROLL for (u32 lower = block.index(); lower < arch::block_index(); lower += block.size()) {
    is_lowest &= arch::load_relaxed(&counts_of(launch)[lower]) == call;
  }
  if (!block.all(is_lowest)) return Choice::kTryAgain;
  if (leads) arch::store_relaxed(&delegation.deputy, mark_of(call));
  return Choice::kDeputize;
}

// The next block after `index`, in `step`s, that leaves its turn to the deputy, or the number of blocks.
// Each does that or finishes, since its own waits are bounded.
SW_COLD u32 next_delegated(const Launch& launch, u64 call, u32 index, u32 step) {
  Block block;
  while ((index += step) < arch::block_count()) {
    bool is_left = false;
    while (block.index() == 0 && !arch::load_relaxed(&launch.state->overlapped) &&
           arch::load_relaxed(&counts_of(launch)[index]) != call &&
           !(is_left = arch::load_acquire(&delegation_of(launch).delegated[index]) == mark_of(call))) {
      arch::relax();
    }
    if (!block.all(!is_left)) break;
  }
  return index;
}

// The same for a deputy that goes round, and has a turn of its own among the others.
SW_COLD u32 next_in_rotation(const Launch& launch, u64 call, u32 index) {
  Block block;
  bool leads = block.index() == 0;
  for (u32 finished = 0; finished < arch::block_count();) {
    index = (index + 1) % arch::block_count();
    if (!block.all(!leads || arch::load_acquire(&delegation_of(launch).delegated[index]) != mark_of(call))) return index;
    bool has_finished = !leads || index == arch::block_index() || arch::load_relaxed(&counts_of(launch)[index]) == call ||
                        arch::load_relaxed(&launch.state->overlapped);
    if (block.all(has_finished)) ++finished;
    else finished = 0, arch::relax();
  }
  return arch::block_count();
}

}  // namespace sw::collective
