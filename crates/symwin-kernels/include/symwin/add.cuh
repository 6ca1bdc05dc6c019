// Adding to a count in the memory of a mapped rank, with or without atomics between the GPUs.
#pragma once

#include <symwin/watch.cuh>

namespace sw::detail {

// Adds with loads and stores alone, under a lock of the peer's. A rank's first word admits one of
// its threads, and the others hold each rank's claim. The lowest rank that claims wins (Burns).
SW_FN void add_under_lock(const symwin_handle& handle, u32 peer, u64* word, u64 amount) {
  u64 locks = arch::load_relaxed(&watch_of(handle).locks), stride = arch::load_relaxed(&watch_of(handle).lock_stride);
  u64 *turn = (u64*)(locks + handle.rank * stride), *claims = (u64*)(locks + peer * stride) + 1;
  bool has_turn = false, claiming = true;
  // The lock is taken and released within one poll, since the lanes of a warp may move as one.
  auto try_to_add = [&] {
    has_turn = has_turn || arch::claim(turn, 1) == 0;
    if (!has_turn) return false;
    arch::store_ordered(&claims[handle.rank], claiming);
    bool alone = claiming;
    claiming = true;
    SW_NO_UNROLL for (u32 other = handle.first_mapped; is_mapped(handle, other); ++other) {
      if (other != handle.rank && arch::load_ordered(&claims[other])) alone = false, claiming &= other > handle.rank;
    }
    if (!alone) return false;
    arch::store_release(word, arch::load_acquire(word) + amount);
    arch::store_release(&claims[handle.rank], 0);
    arch::store_release(turn, 0);
    return true;
  };
  auto warn = [&] { write(watch_of(handle).stall, kLateLock, peer, 0); };
  Fault fault = await(handle, handle.rank, kLateLock, [&] { return arch::rejoin(try_to_add()); }, warn);
  if (fault) give_up(handle, fault, peer);
}

// One thread's add to a word of `peer`, after a release.
SW_FN void add(const symwin_handle& handle, u32 peer, u64* word, u64 amount) {
  if (handle.flags & SYMWIN_HANDLE_ATOMICS) arch::add_release(word, amount);
  else add_under_lock(handle, peer, word, amount);
}

}  // namespace sw::detail
