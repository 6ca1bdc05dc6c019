// sw::arch for the host, which runs kernels without a GPU, and under ThreadSanitizer. Whoever
// launches a kernel gives each lane an arch::Lane, and a thread or a fiber. So a lane's own state
// belongs in its Lane, never in a thread_local, and every wait calls block_sync() or relax().
#pragma once

#include <string.h>
#include <time.h>

#include <symwin/types.cuh>

#define SW_FN inline
#define SW_COLD inline
#define SW_UNROLL
#define SW_UNROLL_8
#define SW_NO_UNROLL
#define SW_KERNEL(kernel, max_threads, Parameter, name) \
  static void kernel##_lane(const Parameter&); \
  extern "C" void kernel(const sw::arch::Lane* lane, const void* parameter) { \
    sw::arch::current = lane; \
    kernel##_lane(*static_cast<const Parameter*>(parameter)); \
  } \
  extern "C" const unsigned kernel##_parameter_bytes = sizeof(Parameter); \
  static void kernel##_lane(const Parameter& name)

#ifndef SW_HOST_LANES
#define SW_HOST_LANES 2
#endif

namespace sw::arch {

constexpr u32 kLanes = SW_HOST_LANES;
constexpr u32 kPollsPerCheck = 16;

// What the threads of one block share.
struct Multiprocessor {
  u32 dissent, arrivals;
  alignas(16) char memory[36 << 10];
  alignas(16) char library[8 << 10];
  Pack dynamic[256];
};

struct Lane;

// How lanes wait.
struct Scheduler {
  virtual void sync(const Lane&) = 0;
  virtual void relax(const Lane&) = 0;
};

struct Lane {
  u32 thread, threads, block, blocks;
  Multiprocessor* multiprocessor;
  u32 cluster_size;
  Scheduler* scheduler;
  mutable u32 arrivals_due;
};

inline thread_local const Lane* current;

inline u32 thread_index() { return current->thread; }
inline u32 thread_count() { return current->threads; }
inline u32 block_index() { return current->block; }
inline u32 block_count() { return current->blocks; }

inline void block_sync() {
  const Lane* lane = current;
  lane->scheduler->sync(*lane);
  current = lane;
}

inline bool block_all(bool value) {
  u32* dissent = &current->multiprocessor->dissent;
  if (!value) __atomic_fetch_add(dissent, 1, __ATOMIC_RELAXED);
  block_sync();
  bool all = __atomic_load_n(dissent, __ATOMIC_RELAXED) == 0;
  block_sync();
  if (all) return true;
  if (!value) __atomic_fetch_sub(dissent, 1, __ATOMIC_RELAXED);
  block_sync();
  return false;
}

template <class T>
inline T& block_shared() {
  static_assert(sizeof(T) <= sizeof current->multiprocessor->memory);
  return *reinterpret_cast<T*>(current->multiprocessor->memory);
}

inline u64 clock_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return u64(now.tv_sec) * 1'000'000'000 + now.tv_nsec;
}

inline u32 log2(u32 value) { return 31 - __builtin_clz(value); }
inline void await_earlier_kernels() {}
inline void admit_next_kernel(bool) {}
inline void prefetch(const void*) {}

inline char* global(char* at) { return at; }

inline void relax() {
  const Lane* lane = current;
  lane->scheduler->relax(*lane);
  current = lane;
}

inline u64 load_relaxed(const u64* at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }
[[nodiscard]] inline u64 load_acquire(const u64* at) { return __atomic_load_n(at, __ATOMIC_ACQUIRE); }
inline void store_relaxed(u64* at, u64 value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }
inline void store_release(u64* at, u64 value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }
inline Pair load_relaxed(const Pair* at) {
  return {load_relaxed(&at->first), load_relaxed(&at->second)};
}
[[nodiscard]] inline Pair load_acquire(const Pair* at) {
  return {load_acquire(&at->first), load_acquire(&at->second)};
}
inline void store_relaxed(Pair* at, Pair pair) {
  store_relaxed(&at->first, pair.first);
  store_relaxed(&at->second, pair.second);
}
inline void store_release(Pair* at, Pair pair) {
  store_release(&at->first, pair.first);
  store_release(&at->second, pair.second);
}

// The host has no kernel boundary to lean on, so these two are real releases.
inline void store_started(Pair* at, Pair pair) { store_release(at, pair); }
inline void store_finished(u64* at, u64 value) { __atomic_store_n(at, value, __ATOMIC_RELEASE); }
inline void let_stores_land() {}

inline u64 exchange(u64* at, u64 value) { return __atomic_exchange_n(at, value, __ATOMIC_ACQ_REL); }
inline void add_relaxed(u64* at, u64 value) { __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
inline void store_if_zero(u64* at, u64 value) {
  u64 zero = 0;
  __atomic_compare_exchange_n(at, &zero, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

inline Pack load(const Pack* at) { return *at; }
inline void store(Pack* at, Pack pack) { *at = pack; }
inline Pack load_once(const Pack* at) { return *at; }
inline void store_once(Pack* at, Pack pack) { *at = pack; }

}  // namespace sw::arch
