// The times that kernels leave for the record of calls. Only the first block of a launch does.
//
// A stamp is a few stores to the GPU's own memory that nothing waits for: no load, no fence, and no
// register held in between. Nothing is cleared, so a time counts only if it is not before `begun`.
#pragma once

#include "fault.cuh"

namespace sw::collective {

// A peer that answers within so many polls, about a microsecond, has kept nobody waiting.
constexpr u32 kPromptPolls = 4;

SW_FN Stamp& stamp_of(const Launch& launch, u64 call) { return launch.stamps[u32(call) % kStamps]; }

// The label gets the lap of the ring, which tells a reader whether the two stores belong together.
SW_FN void stamp_begin(const Launch& launch, u64 call, u64 signature) {
  if (!launch.stamps) return;
  Stamp& stamp = stamp_of(launch, call);
  arch::store_relaxed(&stamp.begun, Pair{call, arch::clock_ns()});
  arch::store_relaxed(&stamp.call, Pair{launch.label | call / kStamps << 56, signature});
}

// Each thread that has waited for a peer to come calls this, so the last one's time stays.
SW_FN void stamp_arrival(const Launch& launch, u64 call) {
  if (launch.stamps) arch::store_relaxed(&stamp_of(launch, call).met, arch::clock_ns());
}

SW_FN void stamp_end(const Launch& launch, u64 call) {
  if (launch.stamps) arch::store_relaxed(&stamp_of(launch, call).ended, arch::clock_ns());
}

}  // namespace sw::collective
