// Runs every rule of the memory model under ThreadSanitizer: for three ranks and each team, with
// native atomics and under the lock.
#include <cstdio>

#include "../host/launch.hpp"
#include "probes.cu"

constexpr u32 N = 3, kUnits = 2, kCount = 13, kRounds = 4;

struct alignas(128) Memory {
  Pair barriers[kUnits][N];
  u64 counters[kUnits][16], signals[kUnits][16], words[kUnits], locks[1 + N];
  i32 outbox[kUnits * kCount], inbox[kUnits * kCount], seen[2 * kUnits];
  detail::Watch watch;
  detail::Watch::Peer peers[N];
};

static Memory memory[N];

static void run_rank(u16 rank, i32 probe, i32 rule, bool atomics) {
  Memory &own = memory[rank], &first = memory[0];
  auto handle = [&](auto& part, u64 offset = 0) {
    return symwin_handle{u64(&part) - offset, sizeof(Memory), offset, sizeof part, u64(&own.watch), rank, N, 0, N,
                         SYMWIN_HANDLE_VERSION, atomics, 2, 0};
  };
  Probe p{{handle(first.counters, sizeof first.barriers)}, {handle(first.outbox)}, {handle(first.inbox)},
          {handle(first.words)}, {{handle(first.signals)}}, own.seen, rule, kRounds, kCount, probe};
  run_kernel(device, probe == 0 ? kUnits : 1, probe == 2 ? kUnits : kUnits * arch::kLanes, &p);
}

static void run(i32 probe, i32 rule, bool atomics) {
  for (Memory& own : memory) {
    own = {};
    own.watch.patience_ns = own.watch.warning_ns = 60'000'000'000;
    own.watch.locks = u64(memory[0].locks), own.watch.lock_stride = sizeof(Memory);
  }
  std::vector<std::thread> ranks;
  for (u16 rank = 0; rank < N; ++rank) ranks.emplace_back(run_rank, rank, probe, rule, atomics);
  for (auto& rank : ranks) rank.join();
}

int main() {
  for (bool atomics : {true, false}) {
    for (i32 i = 0; i < 3 * 7; ++i) {
      run(i / 7, i % 7, atomics);
      for (Memory& own : memory) {
        for (u32 k = 0; k < 2 * kUnits; ++k) {
          if (own.seen[k] != (k % 2 ? 0 : i32(kRounds))) return std::printf("team %d broke rule %d\n", i / 7, i % 7), 1;
        }
      }
    }
    run(3, 0, atomics);
    if (memory[0].signals[0][0] != kUnits * arch::kLanes * kRounds * (1 + 2 + 3)) return std::puts("an add was lost"), 1;
  }
}
