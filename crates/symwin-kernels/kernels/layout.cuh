// The memory that collectives share. src/abi.rs mirrors what the host sees, and every
// compilation checks the two against each other.
#pragma once

#include <symwin/types.cuh>

namespace sw::collective {

constexpr u32 kMaxRanks = 64;
constexpr u32 kMaxBlocks = 128;
// The most threads of a block in the kernels that move packets, and in the others.
constexpr u32 kPacketThreads = 1024;
constexpr u32 kBulkThreads = 512;
constexpr u32 kMaxDims = 8;
constexpr u64 kPacketBytes = 8 << 20;
constexpr u64 kStagingBytes = 16 << 20;
// The top bit of a signature in a header is no part of what ranks must agree on.
constexpr u64 kOffersWindows = 1ull << 63;

// What a rank tells every peer about a call. Like a packet, each word carries the call's tag.
struct alignas(64) Header {
  Pair signature, input, output;
};

// The scratch of one call. Calls alternate between two. A rank finishes call c + 1 only after it
// has every peer's header for it, so when it starts c + 2 they have all finished c.
struct Half {
  Header headers[kMaxRanks];
  u64 steps[kMaxBlocks][kMaxRanks];
  Pair packets[kPacketBytes / sizeof(Pair)];
  Pack staging[kStagingBytes / sizeof(Pack)];
};

// A rank's scratch, which all its peers map.
struct Scratch {
  // The calls finished so far, once for each block. In device memory, so that graphs replay.
  u64 calls[kMaxBlocks];
  // `first` is this rank's own Reason, with the awaited peer in its second byte; peers set `second`.
  Pair fault;
  // The last failed call for which a block has taken on the cleaning up.
  u64 cleaner;
  alignas(4096) Half halves[2];
};

enum Reason : u64 { kTimeout = 1, kMismatch, kPeerGone, kStopped, kPeerFailed };

struct Report {
  u64 call, signature, missing;
  u64 reason;  // written last; zero while there is nothing to report
};

// Pinned host memory: orders to waiting kernels, and their reports.
struct Status {
  u64 timeout_ns, warning_ns, stop, gone;
  Report stall, fault;
  u64 signatures[kMaxRanks];
};

// One allocation of each rank, all mapped at base + rank * stride.
struct Symmetric {
  char* base;
  u64 stride;
};

// A caller's buffer.
struct Buffer {
  char* data;
  // The leading packs that are contiguous and aligned.
  u64 whole_packs;
  // Zero for ordinary memory; else the window's id above 40 bits of offset in packs.
  u64 place;
};

// What few calls need to know of a buffer.
struct Details {
  Symmetric window;
  // Outermost first, in bytes. No dimensions means contiguous.
  u64 dims;
  u64 shape[kMaxDims];
  i64 strides[kMaxDims];
};

// The parameter of every collective kernel. It is read through a cold cache, so what a short call
// needs comes first.
struct Launch {
  Symmetric scratch;
  u32 rank, size;
  u64 signature;
  u64 bytes;
  // The packs of a row of the mailbox, or those that a block stages for each rank in one round.
  u32 slice;
  u32 tile;
  Buffer input, output;
  Status* status;
  u64 element_bytes;
  Details input_details, output_details;
};

}  // namespace sw::collective
