// The memory of one batch of dispatch and combine, and the kernels' parameter. src/experts.rs
// mirrors it, and the CPU keeps the same arrays.
#pragma once

#include "matrix.cuh"

namespace sw::experts {

using collective::kMaxBlocks;
using collective::kMaxRanks;

constexpr u32 kThreads = 512;
// The packs that a lane holds of a row that it copies, and of each term of a sum unless that is lean.
constexpr u32 kCopyPacks = 4, kSumPacks = 2;

// The first two have a row for each token and expert, the others for each token and rank.
enum Layout : u32 { kExpertMajor, kGrouped, kRankMajor, kFlat };

enum Option : u32 {
  // The halves of the call that this launch runs.
  kSends = 1,
  kReceives = 2,
  // A dispatch of the routing alone, or a combine without weights: those of the backward pass.
  kBackward = 4,
  // A combine also takes the gradient of each row's weights home.
  kWeightGradients = 8,
  // Late ranks are skipped.
  kMasks = 16,
  // The ids are int64.
  kWideIds = 32,
  // The tokens become fp8, and their scales powers of two.
  kQuantizes = 64,
  kRoundsScales = 128,
  // A combine reads the rows of this rank's own tokens straight from its input.
  kOwnInPlace = 256,
  // The input and the output are rows of whole, aligned packs.
  kAligned = 512,
  // A dispatch takes three steps, so that senders can write into the ranks that set kTakesPushes.
  kPushSteps = 1024,
  kTakesPushes = 2048,
  // A combine of some columns, after one of others and a barrier.
  kAgain = 4096,
  // The capacity is the size that a routing has foretold.
  kExact = 8192,
  // The call is a combine.
  kCombines = 16384,
  // The scales of each expert's rows stand column by column, and are only their exponents.
  kScalesByColumn = 1 << 20,
  kScaleExponents = 1 << 21,
};

// The low bits of a call's signature are its *note*, which also travels in its signals.
constexpr u64 kNote = 0xff, kEmptyStep = 0x80;

// Why a kernel refused its arguments. Two numbers go with each.
enum Refusal : u64 { kBadId, kOverCapacity, kStale, kOtherRouting, kUnsent };

// Values for each fp8 scale.
constexpr u32 kScaleGroup = 128;

// One choice of one token. A *bin* is an expert, or a rank where rows are for each token and rank.
// `position` counts the sender's earlier tokens in the same bin.
struct alignas(8) Entry {
  i32 id;
  u32 position;
};

// Set in a position if an earlier choice of the token has the same bin.
constexpr u32 kRepeat = 1u << 31;
// Set in a base if its rank takes pushes.
constexpr u32 kPush = 1u << 31;
constexpr u32 kNoRow = ~0u;

// A division takes a fifth of the time if the host has found the reciprocal.
struct Divisor {
  // `reciprocal` is (2^32 - 1) / value.
  u32 value, reciprocal;

  SW_FN operator u32() const { return value; }
  friend SW_FN u32 operator%(u32 n, Divisor d) { return n - n / d * d.value; }
  friend SW_FN u32 operator/(u32 n, Divisor d) {
    u32 quotient = u64(n) * d.reciprocal >> 32;
    return quotient + (n - quotient * d.value >= d.value);
  }
};

// What a block remembers between launches. In device memory, so that graphs replay.
struct alignas(16) Progress {
  // Dispatches are the odd steps, and combines the even ones.
  u64 step;
  // The batch's serial number, above two bits of Phase.
  u64 stage;
};

enum Phase : u64 { kIdle, kDispatchSent, kDispatched, kCombineSent };

// The start of a slot.
struct Control {
  // From each rank, for even and odd steps: its outbox or its results are ready.
  u64 signals[2][kMaxRanks];
  // Set by each rank that has masked this one. Like `masked`, only that of the first slot counts.
  u64 expelled[kMaxRanks];
  u64 masked;
  // The last step for which `masked` is settled.
  u64 verdict;
  // The blocks that have finished staging, and reading.
  u64 staged, finished;
  // The tokens of each rank in the last dispatch.
  u32 lengths[kMaxRanks];
  Progress progress[kMaxBlocks];
  // The step of a push at which each block has broken off.
  u64 broken_at[kMaxBlocks];
};

// Where a slot's arrays are, in bytes from its start.
struct Map {
  // The outbox: this rank's tokens, with their routing. Peers read the rows that are for them.
  u64 entries, weights, outbox, outbox_scales;
  // From each rank, its tokens for each local expert, and then for this rank.
  u64 tallies;
  // From the rank of each bin, the row at which this rank's tokens begin.
  u64 bases;
  // For each block, the first row of each local expert's zone.
  u64 zones;
  // The scratch of blocks that route together.
  u64 partials;
  // The batch's arrays. Peers read `results` in a combine.
  u64 counts, offsets, expert_counts, row_ids, row_weights, row_scales, results;
};

// With kInboxes a slot has more arrays, in which the host's other ranks leave what would be read in theirs.
struct Inboxes {
  // For each of them, a copy of its slot from `entries` up to `tallies`, with the tokens for this rank.
  u64 outboxes;
  // The results for this rank's tokens, and the gradients of their weights.
  u64 results, gradients;
};

struct ExpertsLaunch {
  collective::Launch launch;
  // The batch's slot, and the first slot.
  collective::Symmetric slot, masks;
  u32 layout, options;
  // `share` experts are on each rank, until they run out. This rank has `local`.
  Divisor share, top_k, ranks, blocks;
  // The segments of a row that is copied, and of a sum.
  Divisor segments, sum_segments;
  u32 experts, local, max_tokens, tokens, hidden, alignment;
  // The rows of this batch, and those that every rank's slot has.
  u32 capacity, room;
  // The bytes of a dispatched row, and its scales.
  u32 wire_bytes, groups;
  // The blocks that have something to stage, those that route, and the tokens of each of those.
  u32 stagers, routers, routed;
  u64 serial;
  Map map;
  // A routing that is made already: `max_tokens` rows of entries, then a tally for each expert and rank.
  Entry* routing;
  // A count of the routers that are done, and then the tallies of each.
  u64* partials;
  // In the backward pass `weights` are the rows' gradients, and `ids` gets the tokens'. With kAgain,
  // `scales` is the output with all its columns, which a fault poisons. In `experts_route` it is the caller's
  // counts, which go after the routing's tallies.
  rows::Matrix input, output, ids, weights, scales;
  Inboxes inboxes;
};

// What stands in for the ranks on other hosts. It is all in the host's memory, where a thread sends
// and receives it: see moe/remote.cuh.
struct RemoteSlots {
  // For a rank of this host its slot, and for any other the *mirror* of the start of its slot.
  char* parts[kMaxRanks];
  // The *port* is laid out like the start of this rank's slot, and has what goes to or comes from
  // other hosts.
  char* port;
  // From the port and the mirrors to those of the first slot.
  u64 to_masks;
  // Results for other hosts, and the gradients of their weights. An array at `berths` in each
  // mirror has the first row for each bin.
  char *staged, *staged_weights;
  u64 berths;
  // The same from other hosts. The port has the bases.
  char *returns, *returned_weights;
  u32 staged_rows, return_rows;
  // This host has launch.size of the communicator's ranks, from this one on.
  u32 first;
};

struct MultinodeLaunch : ExpertsLaunch {
  RemoteSlots remote;
};

// Several hosts have a program of their own, so that one host pays nothing for them.
#ifdef SW_MULTINODE
constexpr bool kMultinode = true;
using Parameter = MultinodeLaunch;
#else
constexpr bool kMultinode = false;
using Parameter = ExpertsLaunch;
#endif

// So have GPUs that must not read each other's memory.
#ifdef SW_INBOXES
constexpr bool kInboxes = true;
#else
constexpr bool kInboxes = false;
#endif

// Whether peers may read a caller's own results.
constexpr bool kOffers = !kMultinode && !kInboxes;

// A short call spends most of its time fetching instructions. So dispatch and combine each have a
// *lean* kernel too, in which the choices that decoding does not need are settled at compile time:
// it is a whole collective on aligned rows of a fixed layout, with one router and nothing to stage
// or offer in a combine.
class Slot {
 public:
  const ExpertsLaunch& job;
  const u32 me, ranks;
  const bool lean;
  // The block whose share of a receiving half this one takes: its own, unless it is a deputy.
  u32 turn = arch::block_index();

  SW_FN Slot(const ExpertsLaunch& job, bool lean)
      : job(job), me(job.launch.rank + (kMultinode ? remote().first : 0)),
        ranks(kMultinode ? job.ranks.value : job.launch.size), lean(lean) {}

  SW_FN const RemoteSlots& remote() const { return static_cast<const MultinodeLaunch&>(job).remote; }
  SW_FN bool is_remote(u32 rank) const { return kMultinode && rank - remote().first >= job.launch.size; }
  // The number by which a wait knows a rank: those of this host come first.
  SW_FN u32 seat(u32 rank) const { return kMultinode ? (rank + ranks - remote().first) % job.ranks : rank; }

  SW_FN bool has(Option option) const {
    constexpr u32 kOpen = kWideIds | kQuantizes | kRoundsScales;
    return (lean ? kSends | kReceives | kAligned | (job.options & kOpen) : job.options) & option;
  }

  SW_FN bool is(Layout layout) const {
    return !(lean && (layout == kGrouped || layout == kFlat)) && job.layout == layout;
  }
  SW_FN bool by_expert() const { return job.layout <= kGrouped; }

  template <class T>
  SW_FN T* at(u32 rank, u64 offset) const {
    return (T*)((kMultinode ? remote().parts[rank] : job.slot.base + rank * job.slot.stride) + offset);
  }
  SW_FN Control& control(u32 rank) const { return *at<Control>(rank, 0); }
  SW_FN Control& masks(u32 rank) const {
    if (is_remote(rank)) return *(Control*)(u64(remote().parts[rank]) + remote().to_masks);
    return *(Control*)(job.masks.base + on_host(rank) * job.masks.stride);
  }

  template <class T>
  SW_FN T* port(u64 offset = 0) const { return (T*)(u64(remote().port) + offset); }

  // Rows of the outbox are whole packs.
  SW_FN u32 wire_packs() const { return (job.wire_bytes + sizeof(Pack) - 1) / sizeof(Pack); }
  SW_FN Pack* row_of(Pack* outbox, u32 token) const { return outbox + u64(token) * wire_packs(); }
  SW_FN Pack* outbox(u32 rank, u32 token) const { return row_of(at<Pack>(rank, job.map.outbox), token); }

  // Whether this rank and `rank` write to each other's inboxes.
  SW_FN bool writes_to(u32 rank) const { return kInboxes && rank != me && !is_remote(rank); }

  // Where `reader` finds the array at `offset` in the outbox of `writer`. One of them is this rank.
  template <class T>
  SW_FN T* sent(u32 writer, u32 reader, u64 offset) const {
    if (!writes_to(writer == me ? reader : writer)) return at<T>(writer, offset);
    u64 start = job.inboxes.outboxes + on_host(writer) * (job.map.tallies - job.map.entries);
    return at<T>(reader, start + (offset - job.map.entries));
  }

  // The number of a token's place in an inbox for results. It is the same for all writers only if each
  // has its own choices there, and none can be masked and then write late.
  SW_FN u64 place_of(u32 writer, u32 token) const {
    return (by_expert() && !has(kMasks) ? 0 : on_host(writer) * job.max_tokens) + token;
  }
  SW_FN u32 on_host(u32 rank) const { return rank - (kMultinode ? remote().first : 0); }

  // Where `rank` keeps what `source` has for its expert number `local`, or at `share`, for itself.
  SW_FN u32& tally(u32 rank, u32 source, u32 local) const {
    return at<u32>(rank, job.map.tallies)[source * (job.share + 1) + local];
  }
};

// Shared memory is sized in multiples of this. The host's is small, so that its tests cross every
// boundary.
constexpr u32 kScale = arch::kLanes < 32 ? arch::kLanes : 32;

}  // namespace sw::experts
