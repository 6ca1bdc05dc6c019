// The cluster part of sw::arch for the host. A cluster's Multiprocessors are consecutive.
#pragma once

#include <stdlib.h>

#include <symwin/arch/host.cuh>

namespace sw::arch {

inline u32 library_bytes_used;

template <class T>
inline T& library_shared() {
  constexpr u32 kBytes = (sizeof(T) + 15) / 16 * 16;
  static const u32 offset = __atomic_fetch_add(&library_bytes_used, kBytes, __ATOMIC_RELAXED);
  if (offset + kBytes > sizeof current->multiprocessor->library) abort();
  return *reinterpret_cast<T*>(current->multiprocessor->library + offset);
}

inline Pack* dynamic_shared() { return current->multiprocessor->dynamic; }

inline u32 shuffle(u32 word, u32 lane) {
  struct Words { u32 of[256]; };
  Words& words = library_shared<Words>();
  words.of[thread_index()] = word;
  block_sync();
  word = words.of[thread_index() / kLanes * kLanes + lane % kLanes];
  block_sync();
  return word;
}

inline u32 increment(u32* at, u32 last) {
  u32 seen = __atomic_load_n(at, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(at, &seen, seen >= last ? 0 : seen + 1, true, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {}
  return seen;
}

inline u32 cluster_size() { return current->cluster_size; }
inline u32 cluster_rank() { return block_index() % cluster_size(); }
inline u32 cluster_count() { return block_count() / cluster_size(); }
inline u32 cluster_index() { return block_index() / cluster_size(); }

inline void* map_shared(const void* at, u32 rank) {
  return (char*)at + (i64(rank) - cluster_rank()) * i64(sizeof(Multiprocessor));
}

// The first block counts every arrival there has been.
inline u32* cluster_arrivals() { return (u32*)map_shared(&current->multiprocessor->arrivals, 0); }

inline void cluster_arrive() { __atomic_fetch_add(cluster_arrivals(), 1, __ATOMIC_RELEASE); }
inline void cluster_arrive_relaxed() { __atomic_fetch_add(cluster_arrivals(), 1, __ATOMIC_RELAXED); }
inline void cluster_wait() {
  u32 due = current->arrivals_due += cluster_size() * thread_count();
  while (__atomic_load_n(cluster_arrivals(), __ATOMIC_ACQUIRE) < due) relax();
}

inline void fence_async() {}
inline void meter_init(u64* meter) { *meter = 0; }
inline void meter_expect(u64*, u32) {}
inline bool meter_reached(u64* meter, u32, u32 total) { return u32(load_acquire(meter)) == total; }
inline void meter_add(u64* meter, u32 rank, u32 bytes) {
  __atomic_fetch_add((u64*)map_shared(meter, rank), bytes, __ATOMIC_RELEASE);
}
inline void bulk_copy(u32 rank, void* to, const void* from, u32 bytes, u64* meter) {
  if ((u64(to) | u64(from) | bytes) % 16) abort();
  memcpy(map_shared(to, rank), from, bytes);
  meter_add(meter, rank, bytes);
}

}  // namespace sw::arch
