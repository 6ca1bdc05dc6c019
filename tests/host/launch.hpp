// Runs a kernel that was compiled with arch/host.cuh, with a thread for each lane.
#pragma once

#include <symwin/arch.cuh>
#include <thread>
#include <vector>

using HostKernel = void (*)(const sw::arch::Lane*, const void*);

inline void run_kernel(HostKernel kernel, unsigned blocks, unsigned threads, const void* parameter,
                       unsigned cluster_size = 1) {
  std::vector<sw::arch::Multiprocessor> multiprocessors(blocks);
  std::vector<std::thread> lanes;
  for (unsigned block = 0; block < blocks; ++block) {
    pthread_barrier_init(&multiprocessors[block].barrier, nullptr, threads);
    for (unsigned thread = 0; thread < threads; ++thread) {
      sw::arch::Lane lane{thread, threads, block, blocks, &multiprocessors[block], cluster_size};
      lanes.emplace_back([=] { kernel(&lane, parameter); });
    }
  }
  for (auto& lane : lanes) lane.join();
  for (auto& each : multiprocessors) pthread_barrier_destroy(&each.barrier);
}
