// Runs the shipped kernels for three ranks under ThreadSanitizer: a seeded mix of algorithms and
// kinds of memory with fresh data each time, across the wrap of the tags, and then a mismatch.
#define SW_TYPE i32
#define SW_OP sum
#define SW_RANKS 3
#include <cstdio>
#include <cstdlib>
#include <random>

#include "all_reduce.cu"
#include "barrier.cu"
#include "launch.hpp"

constexpr u32 kBlocks = 2, kThreads = 4, kCapacity = 1024, kRounds = 120;

static Scratch* scratch;
static Status status[N];
alignas(16) static i32 window[N][2 * kCapacity];

static void require(bool holds, const char* what, u32 rank, u32 round) {
  if (holds) return;
  std::printf("%s on rank %u in round %u\n", what, rank, round);
  std::exit(1);
}

static Buffer buffer(i32* data, u32 count, u32 rank, bool in_window) {
  Buffer buffer{(char*)data, u64(data) % 16 ? 0 : count / 4, 0};
  if (in_window) buffer.place = 1ull << 40 | (data - window[rank]) / 4;
  return buffer;
}

static void run_rank(u32 rank) {
  alignas(16) i32 plain[2 * kCapacity + 1];
  std::mt19937 shared(1), own(rank);
  for (u32 round = 0; round <= kRounds; ++round) {
    bool disagree = round == kRounds;
    u32 count = 1 + shared() % kCapacity + (disagree && rank == 1), algorithm = shared() % 5;
    bool in_window = algorithm == 3 || own() % 2, in_place = own() % 2;
    i32* input = in_window ? window[rank] : plain + own() % 2;
    i32* output = in_place ? input : input + kCapacity;
    for (u32 i = 0; i < count; ++i) input[i] = round * i + rank;

    Details details{{(char*)window, sizeof window[0]}, 0, {}, {}};
    Launch launch{{(char*)scratch, sizeof(Scratch)}, rank, N, count, 4 * count, 16, 32,
                  buffer(input, count, rank, in_window), buffer(output, count, rank, in_window),
                  &status[rank], 4, details, details};
    if (algorithm < 2) launch.slice = ceil_div(pack_count(launch), algorithm == 0 ? 1 : N);
    if (algorithm == 4 && !disagree) {
      launch.bytes = 0;
      run_kernel(barrier, 1, kThreads, &launch);
      continue;
    }
    HostKernel kernels[] = {all_reduce_one_shot, all_reduce_two_shot, all_reduce_bulk};
    run_kernel(kernels[least(algorithm, 2u)], kBlocks, kThreads, &launch);
    for (u32 i = 0; i < count; ++i) {
      require(output[i] == (disagree ? -1 : i32(N * round * i + 3)), "a wrong result", rank, round);
    }
    require((status[rank].fault.reason != 0) == disagree, "a wrong report", rank, round);
  }
}

int main() {
  scratch = (Scratch*)std::aligned_alloc(alignof(Scratch), N * sizeof(Scratch));
  memset(scratch, 0, N * sizeof(Scratch));
  std::vector<std::thread> ranks;
  for (u32 rank = 0; rank < N; ++rank) {
    for (u64& calls : scratch[rank].calls) calls = (1ull << 31) - kRounds / 2;
    status[rank].timeout_ns = status[rank].warning_ns = 60'000'000'000;
  }
  for (u32 rank = 0; rank < N; ++rank) ranks.emplace_back(run_rank, rank);
  for (auto& rank : ranks) rank.join();
}
