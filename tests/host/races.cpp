// Runs the shipped kernels for three ranks under ThreadSanitizer: a seeded mix of calls, algorithms
// and kinds of memory with fresh data each time, across the wrap of the tags, and then a mismatch.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "buffer.cuh"
#include "launch.hpp"

using namespace sw;
using namespace sw::collective;

using Kernel = void(const arch::Lane*, const void*);
extern "C" Kernel barrier, gate, all_reduce_one_shot, reduce_one_shot, reduce_two_shot, reduce_bulk, move_one_shot, move_bulk, transfer_2, transfer_16;

constexpr u32 N = 3, kBlocks = 2, kThreads = 4, kCapacity = 1024, kRounds = 100, kSlot = 32;
constexpr u32 kChannelBytes = sizeof(Channel) + (2 * kSlot + kSlot / 2) * sizeof(Pack);
enum Kind { kAllReduce, kAllGather, kAllToAll, kRing, kBarrier, kKinds };

static Scratch* scratch;
static Status status[N];
static u64 sms_in_use;
alignas(16) static i32 window[N][2 * kCapacity];
alignas(128) static char channels[N][N * kBlocks * kChannelBytes];

static void require(bool holds, const char* what, u32 rank, u32 round) {
  if (holds) return;
  std::printf("%s on rank %u in round %u\n", what, rank, round);
  std::fflush(stdout);
  std::_Exit(1);
}

static i32 value(u32 round, u32 rank, u32 i) { return round * i + rank; }

static Buffer buffer(i32* data, u64 count, u64 part, u64 stride) {
  return {(char*)data, 4 * count, 4 * part, 4 * stride, 0, N, u32((u64(data) | 4 * stride) % 16)};
}

static void ring(Launch launch, i32* input, i32* output, u32 count, bool in_packets, u64 ticket) {
  launch.flags = kTransfer, launch.slice = kSlot, launch.tile = kBlocks;
  auto message = [&](i32* data, u32 hops) {
    return Message{(char*)data, 4 * count, count, in_packets ? kSlot / 8 : kSlot, u8((launch.rank + hops) % N),
                   hops == 1, in_packets, u8(u64(data) % 16), 0, launch.input_layout, ticket, hops == 1, kOptional};
  };
  TransferLaunch<16> all{launch, {(char*)channels, sizeof channels[0]}, 2, 0, {message(output, N - 1), message(input, 1)}};
  // A block may have no chunk, and must then end by itself.
  auto run = [](TransferLaunch<16> all, u32 flags, u32 turns) {
    all.launch.flags |= flags, all.turns = turns;
    // The smaller kernel's parameter is the start of this one.
    run_kernel(flags ? transfer_16 : transfer_2, kBlocks, kThreads, &all);
  };
  if (!ticket) return run(all, 0, 0);
  // Started messages: a glance, and then a wait for each, beside kernels in the background.
  run(all, kResumes, 2);
  std::thread progress([=] { for (u32 i = 0; i < 3; ++i) run(all, kResumes | kBackground, 2); });
  for (u32 m = 0; m < all.count; ++m) all.messages[m].role = kAwaited, run(all, kResumes, 0);
  progress.join();
}

static void run_rank(u32 rank) {
  alignas(16) i32 plain[2 * kCapacity + 1];
  std::mt19937 shared(1), own(rank);
  for (u32 round = 0; round <= kRounds; ++round) {
    bool disagree = round == kRounds;
    u32 kind = disagree ? kAllReduce : Kind(shared() % kKinds), algorithm = shared() % 4;
    u32 part = 4 * (1 + shared() % 80) - (algorithm < 3 && shared() % 2) + (disagree && rank == 1), count = N * part;
    bool in_window = algorithm == 3 || (own() % 2 && part % 4 == 0);
    i32* input = in_window ? window[rank] : plain + own() % 2;
    i32* output = kind == kAllReduce && own() % 2 ? input : input + kCapacity;
    for (u32 i = 0; i < count; ++i) input[i] = value(round, rank, i);

    Launch launch{};
    launch.scratch = {(char*)scratch, sizeof(Scratch)}, launch.status = &status[rank];
    launch.state = &scratch[rank].state;
    launch.rank = rank, launch.size = N, launch.signature = count, launch.slice = 16, launch.tile = 32;
    launch.input_layout.element_bytes = launch.output_layout.element_bytes = 4;
    auto place = [&](i32* data) {
      return Place{in_window && algorithm > 1 ? 1ull << 40 | (data - window[rank]) / 4 : 0, {(char*)window, sizeof window[0]}};
    };
    if (kind != kBarrier && kind != kRing && algorithm > 1 && round % 2) {
      launch.sms_in_use = &sms_in_use;
      GateLaunch before{launch, kBlocks, N * kBlocks, 1};
      run_kernel(gate, 1, kThreads, &before);
      launch.flags = kGated;
    }
    if (kind == kBarrier) {
      run_kernel(barrier, 1, kThreads, &launch);
      continue;
    } else if (kind == kRing) {
      ring(launch, input, output, count, algorithm < 2, own() % 2 * (round + 1));
    } else if (kind == kAllReduce) {
      u32 slice = algorithm == 0 ? count : ceil_div(part, 4) * 4, stride = algorithm == 0 ? 0 : slice;
      launch.flags |= kCommon | kForwards, launch.input_place = place(input), launch.output_place = place(output);
      launch.input = buffer(input, count, slice, stride), launch.output = buffer(output, count, slice, stride);
      if (algorithm < 2) launch.slice = ceil_div(slice, 4);
      bool by_column = algorithm == 0 && round % 2;
      if (by_column) launch.tile = arch::kLanes;
      if (by_column) run_kernel(all_reduce_one_shot, kBlocks, kThreads + arch::kLanes, &launch);
      else run_kernel(algorithm == 0 ? reduce_one_shot : algorithm == 1 ? reduce_two_shot : reduce_bulk, kBlocks, kThreads, &launch);
    } else {
      bool gathers = kind == kAllGather;
      launch.flags |= gathers ? kCommon | kPushes : 0;
      launch.input = gathers ? buffer(input, part, part, 0) : buffer(input, count, part, part);
      launch.output = buffer(output, count, part, part);
      (gathers ? launch.output_place : launch.input_place) = place(gathers ? output : input);
      if (algorithm < 2) launch.slice = ceil_div(part, 4);
      run_kernel(algorithm < 2 ? move_one_shot : move_bulk, kBlocks, kThreads, &launch);
    }

    for (u32 i = 0; i < count; ++i) {
      i32 expected[] = {i32(N * round * i + 3), value(round, i / part, i % part),
                        value(round, i / part, rank * part + i % part), value(round, (rank + N - 1) % N, i)};
      require(output[i] == (disagree ? -1 : expected[kind]), "a wrong result", rank, round);
    }
    require((status[rank].fault.reason != 0) == disagree, "a wrong report", rank, round);
  }
}

int main() {
  scratch = (Scratch*)std::aligned_alloc(alignof(Scratch), N * sizeof(Scratch));
  memset(scratch, 0, N * sizeof(Scratch));
  std::vector<std::thread> ranks;
  for (u32 rank = 0; rank < N; ++rank) {
    for (u64& calls : scratch[rank].state.calls) calls = (1ull << 31) - kRounds / 2;
    for (u32 i = 0; i < N * kBlocks; ++i) {
      Channel& channel = *(Channel*)&channels[rank][i * kChannelBytes];
      channel.sent = channel.received = channel.taken = (1ull << 31) - 50;
    }
    status[rank].timeout_ns = status[rank].warning_ns = 20'000'000'000;
    status[rank].told = 1;
  }
  for (u32 rank = 0; rank < N; ++rank) ranks.emplace_back(run_rank, rank);
  for (auto& rank : ranks) rank.join();
  require(sms_in_use == 0, "SMs that were not given back", 0, kRounds);
}
