// Runs dispatch and combine for three ranks under ThreadSanitizer: every layout, whole and in halves,
// fetched and pushed, with fresh routings, batches that get no combine, and the wrap of the steps.
#include <cstdio>
#include <cstdlib>
#include <random>

#include "moe/slot.cuh"
#include "launch.hpp"

using namespace sw;
using namespace sw::experts;

using Kernel = void(const arch::Lane*, const void*);
extern "C" Kernel experts_await, experts_dispatch, experts_dispatch_lean, experts_combine, experts_combine_lean;

constexpr u32 N = 3, kBlocks = 3, kLanes = 4, kRounds = 48, kShare = 2, kTopK = 3, kTokens = 5, kHidden = 40;
constexpr u32 kRows = kShare * N * kTokens, kArrayBytes = 8192, kArrays = sizeof(Map) / sizeof(u64);

static collective::Scratch* scratch;
static collective::Status status[N];
alignas(128) static char slots[N][(1 + kArrays) * kArrayBytes];

static Divisor divisor(u32 value) { return {value, ~0u / value}; }
static rows::Matrix matrix(void* data,
    u32 length) { return {(char*)data, 4 * length, rows::kPacks, 0, {}, {}}; }

static ExpertsLaunch describe(u32 rank) {
  ExpertsLaunch job{};
  job.launch.scratch = {(char*)scratch, sizeof *scratch}, job.launch.status = &status[rank];
  job.launch.state = &scratch[rank].state;
  job.launch.rank = rank, job.launch.size = N;
  job.slot = job.masks = {(char*)slots, sizeof slots[0]};
  for (u32 i = 0; i < kArrays; ++i) ((u64*)&job.map)[i] = (1 + i) * kArrayBytes;
  job.partials = (u64*)(slots[rank] + job.map.partials);
  job.share = divisor(kShare), job.top_k = divisor(kTopK), job.ranks = divisor(N),
      job.blocks = divisor(kBlocks);
  job.segments = divisor(ceil_div(kHidden / 4, kCopyPacks * arch::kLanes));
  job.experts = N * kShare, job.local = kShare, job.max_tokens = kTokens, job.hidden = kHidden;
  job.alignment = 1, job.capacity = job.room = kRows, job.wire_bytes = 4 * kHidden;
  return job;
}

static void call(HostKernel kernel, ExpertsLaunch job, bool in_halves) {
  job.launch.flags = in_halves || job.options & kMasks ? u32(collective::kApart) : 0;
  for (u32 options = job.options, half = 0; half <= in_halves; ++half) {
    job.options = options | kAligned | (in_halves ? (half ? kReceives : kSends) : kSends | kReceives);
    // Some ranks wait ahead, and the others in the launch itself.
    if (job.launch.rank != 1 && (half || !(job.options & kCombines))) run_kernel(experts_await, 1, kLanes, &job);
    run_kernel(kernel, kBlocks, kLanes, &job);
  }
}

static void run_rank(u32 rank) {
  alignas(16) f32 x[kTokens][kHidden], out[kTokens][kHidden], plain[kRows][kHidden];
  i32 ids[kTokens][kTopK];
  std::mt19937 shared(1), own(rank);
  for (u32 round = 0; round < kRounds; ++round) {
    ExpertsLaunch job = describe(rank);
    job.layout = round % 4, job.serial = round, job.tokens = own() % (kTokens + 1);
    if (job.layout == kRankMajor) job.capacity = N * kTokens;
    bool by_expert = job.layout <= kGrouped, in_halves = shared() % 3 == 0, masks = shared() % 4 == 0;
    bool compact = job.layout == kGrouped || job.layout == kFlat, in_place = own() % 2;
    bool pushes = shared() % 2 && compact && !in_halves && !masks, lean = !compact && !in_halves && !masks;
    void* rows = in_place ? (void*)(slots[rank] + job.map.results) : plain;
    for (u32 i = 0; i < kTokens * kHidden; ++i) x[i / kHidden][i % kHidden] = round * rank + i;
    for (u32 i = 0; i < kTokens * kTopK; ++i) ids[i / kTopK][i % kTopK] = own() % (job.experts + 1) - 1;

    job.options = masks * kMasks | pushes * kPushSteps | (pushes && in_place) * kTakesPushes;
    job.stagers = 1 + own() % kBlocks, job.routers = 1 + own() % job.stagers,
        job.routed = ceil_div(job.tokens, job.routers);
    job.input = matrix(x, kHidden), job.ids = matrix(ids, kTopK), job.output = matrix(rows, kHidden);
    call(lean && job.routers == 1 ? experts_dispatch_lean : experts_dispatch, job, in_halves);
    if (shared() % 5 == 0) continue;

    job.options = kCombines | masks * kMasks | !in_halves * kOwnInPlace, job.stagers = in_place ? 0 : kBlocks;
    job.input = job.output, job.output = matrix(out, kHidden);
    job.sum_segments = divisor(ceil_div(kHidden / 4, (lean && in_place ? 1 : kSumPacks) * arch::kLanes));
    call(lean && in_place ? experts_combine_lean : experts_combine, job, in_halves);
    for (u32 token = 0; token < job.tokens; ++token) {
      u32 choices = 0, ranks = 0;
      for (i32 id : ids[token]) choices += id >= 0, ranks |= id >= 0 ? 1 << id / kShare : 0;
      for (u32 i = 0; i < kHidden; ++i) {
        if (out[token][i] == x[token][i] * (by_expert ? choices : arch::count_bits(ranks))) continue;
        std::fprintf(stderr, "a wrong result on rank %u in round %u\n", rank, round);
        std::_Exit(1);
      }
    }
  }
}

int main() {
  scratch = (collective::Scratch*)std::aligned_alloc(alignof(collective::Scratch), N * sizeof *scratch);
  memset(scratch, 0, N * sizeof *scratch);
  for (u32 rank = 0; rank < N; ++rank) {
    constexpr u64 kStep = (1 << 16) - kRounds;
    Control& control = *(Control*)slots[rank];
    for (Progress& progress : control.progress) progress.step = kStep;
    for (u32 peer = 0; peer < N; ++peer) control.signals[0][peer] = control.signals[1][peer] = kStep << 48;
    status[rank].timeout_ns = status[rank].warning_ns = 20'000'000'000;
  }
  std::vector<std::thread> ranks;
  for (u32 rank = 0; rank < N; ++rank) ranks.emplace_back(run_rank, rank);
  for (auto& rank : ranks) rank.join();
}
