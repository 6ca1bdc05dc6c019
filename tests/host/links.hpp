// Counts the bytes that enter and leave each of the mock's GPUs.
//
// With -DCOUNT_LINKS, the mock of NVRTC has the compiler call a hook before every access of a kernel,
// as it would for a sanitizer. So nothing that a kernel does can go uncounted.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <cstdint>

#include "launch.hpp"

namespace links {

constexpr int kPageShift = 12, kMostGpus = 16, kMostBlocks = 128;

// For each page of the address space: one more than the GPU whose memory is mapped there, or zero.
inline uint8_t* const owners = (uint8_t*)mmap(0, 1ull << (47 - kPageShift), PROT_READ | PROT_WRITE,
                                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
// By the GPU that the bytes leave, and the one that they enter.
inline std::atomic<uint64_t> bytes[kMostGpus][kMostGpus];
// Those of them that were read from afar, and not written.
inline std::atomic<uint64_t> loaded;
// All of them again, by the block that moved them.
inline std::atomic<uint64_t> by_block[kMostBlocks];
// The GPU of the kernel that this thread runs.
inline thread_local int running;

// `gpu` is -1 for memory that is no longer mapped.
inline void place(uint64_t address, size_t length, int gpu) {
  memset(owners + (address >> kPageShift), gpu + 1, length >> kPageShift);
}

inline void count(uint64_t address, size_t length, bool is_store) {
  int owner = owners[address >> kPageShift] - 1;
  if (owner < 0 || owner == running) return;
  (is_store ? bytes[running][owner] : bytes[owner][running]) += length;
  if (!is_store) loaded += length;
  by_block[Fibers::running_block % kMostBlocks] += length;
}

}  // namespace links

extern "C" {

// Gives the bytes that have gone from one GPU to another since it was last asked.
int mock_take_link(uint64_t* bytes, int from, int to) { return *bytes = links::bytes[from][to].exchange(0), 0; }
int mock_take_loaded(uint64_t* bytes) { return *bytes = links::loaded.exchange(0), 0; }
int mock_take_block(uint64_t* bytes, int block) { return *bytes = links::by_block[block].exchange(0), 0; }

#define HOOKS(length) \
  void __asan_load##length##_noabort(uint64_t at) { links::count(at, length, false); } \
  void __asan_store##length##_noabort(uint64_t at) { links::count(at, length, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __asan_loadN_noabort(uint64_t at, size_t length) { links::count(at, length, false); }
void __asan_storeN_noabort(uint64_t at, size_t length) { links::count(at, length, true); }
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}
}
