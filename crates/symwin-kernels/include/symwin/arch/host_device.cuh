// What symwin/device.cuh needs of sw::arch, for the host.
#pragma once

#include <symwin/arch/host_cluster.cuh>

namespace sw::arch {

inline void thread_sync() { asm volatile("" ::: "memory"); }

// Each warp counts every arrival there has been. A block's memory starts zeroed here.
struct Warps {
  struct { u32 arrivals, dissent; } of[32];
};

inline void warp_sync() {
  u32* arrivals = &library_shared<Warps>().of[thread_index() / kLanes].arrivals;
  u32 due = (__atomic_fetch_add(arrivals, 1, __ATOMIC_ACQ_REL) / kLanes + 1) * kLanes;
  while (__atomic_load_n(arrivals, __ATOMIC_ACQUIRE) < due) relax();
}

inline bool warp_all(bool value) {
  u32* dissent = &library_shared<Warps>().of[thread_index() / kLanes].dissent;
  if (!value) __atomic_fetch_add(dissent, 1, __ATOMIC_RELAXED);
  warp_sync();
  bool all = __atomic_load_n(dissent, __ATOMIC_RELAXED) == 0;
  warp_sync();
  if (!value) __atomic_fetch_sub(dissent, 1, __ATOMIC_RELAXED);
  if (!all) warp_sync();
  return all;
}

inline bool rejoin(bool value) { return value; }

inline void add_release(u64* at, u64 value) { __atomic_fetch_add(at, value, __ATOMIC_RELEASE); }
inline u64 fetch_add_relaxed(u64* at, u64 value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }

inline u64 claim(u64* at, u64 value) {
  u64 seen = 0;
  __atomic_compare_exchange_n(at, &seen, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  return seen;
}

inline void store_ordered(u64* at, u64 value) { __atomic_store_n(at, value, __ATOMIC_SEQ_CST); }
inline u64 load_ordered(const u64* at) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }

}  // namespace sw::arch
