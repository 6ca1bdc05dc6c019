// Runs a kernel that was compiled with arch/host.cuh.
//
// The lanes of a launch are fibers of the calling thread, which take turns whenever one waits.
// ThreadSanitizer only sees races between threads, so under it each lane is a thread.
#pragma once

#include <symwin/arch.cuh>
#include <thread>
#include <vector>

using HostKernel = void (*)(const sw::arch::Lane*, const void*);

#ifdef __SANITIZE_THREAD__
#include "threads.hpp"
#else
#include "fibers.hpp"
#endif

inline void run_kernel(HostKernel kernel, unsigned blocks, unsigned threads, const void* parameter,
                       unsigned cluster_size = 1) {
  std::vector<sw::arch::Multiprocessor> multiprocessors(blocks);
  std::vector<sw::arch::Lane> lanes;
  for (unsigned i = 0; i < blocks * threads; ++i) {
    lanes.push_back({i % threads, threads, i / threads, blocks, &multiprocessors[i / threads],
                     cluster_size, nullptr, 0});
  }
  run_lanes(kernel, lanes, parameter);
}
