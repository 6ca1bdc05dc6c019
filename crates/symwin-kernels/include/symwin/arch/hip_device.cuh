// What symwin/device.cuh needs of sw::arch, for AMD GPUs. It has been compiled, and has never run.
#pragma once

#include <symwin/arch/hip.cuh>

namespace sw::arch {

SW_FN void thread_sync() { asm volatile("" ::: "memory"); }

// The lanes of a wavefront move as one, so only their accesses are waited for.
SW_FN void warp_sync() { await_own_accesses(), __builtin_amdgcn_wave_barrier(); }
SW_FN bool warp_all(bool value) { return warp_sync(), __builtin_amdgcn_ballot_w64(!value) == 0; }

SW_FN bool rejoin(bool value) {
  u32 opaque = value;
  asm volatile("" : "+v"(opaque)::"memory");
  return opaque;
}

SW_FN void add_release(u64* at, u64 value) { __atomic_fetch_add(global(at), value, __ATOMIC_RELEASE); }
SW_FN u64 fetch_add_relaxed(u64* at, u64 value) { return __atomic_fetch_add(global(at), value, __ATOMIC_RELAXED); }

SW_FN u64 claim(u64* at, u64 value) {
  u64 seen = 0;
  __atomic_compare_exchange_n(global(at), &seen, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
  return seen;
}

SW_FN void store_ordered(u64* at, u64 value) { __atomic_store_n(global(at), value, __ATOMIC_SEQ_CST); }
SW_FN u64 load_ordered(const u64* at) { return __atomic_load_n(global(at), __ATOMIC_SEQ_CST); }

}  // namespace sw::arch
