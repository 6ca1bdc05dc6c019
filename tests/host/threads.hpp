// A thread for each lane.
#pragma once

#include <pthread.h>
#include <unistd.h>

struct Threads final : sw::arch::Scheduler {
  std::vector<pthread_barrier_t> barriers;
  void sync(const sw::arch::Lane& lane) override { pthread_barrier_wait(&barriers[lane.block]); }
  // Lanes far outnumber cores, and a yield would hand a whole time slice to any busy process.
  void relax(const sw::arch::Lane&) override { usleep(30); }
};

inline void run_lanes(HostKernel kernel, std::vector<sw::arch::Lane>& lanes, const void* parameter) {
  Threads scheduler;
  scheduler.barriers.resize(lanes[0].blocks);
  for (auto& barrier : scheduler.barriers) pthread_barrier_init(&barrier, nullptr, lanes[0].threads);
  std::vector<std::thread> threads;
  for (auto& lane : lanes) lane.scheduler = &scheduler, threads.emplace_back(kernel, &lane, parameter);
  for (auto& thread : threads) thread.join();
  for (auto& barrier : scheduler.barriers) pthread_barrier_destroy(&barrier);
}
