// The memory that collectives share. src/abi.rs mirrors what the host sees, and every
// compilation checks the two against each other.
#pragma once

#include <symwin/types.cuh>

namespace sw::collective {

constexpr u32 kMaxRanks = 64;
constexpr u32 kMaxBlocks = 128;
constexpr u32 kMaxMessages = 128;
// The most threads of a block in the kernels that move packets, and in the others.
constexpr u32 kPacketThreads = 1024;
constexpr u32 kBulkThreads = 512;
// What a block stages in one round, a peer may read so many rounds later. After as many more, it is free.
constexpr u32 kLag = 2;
// The most ranks of an all-reduce in which a thread takes a whole column, and the most such threads.
constexpr u32 kColumnRanks = 8;
constexpr u32 kColumnThreads = 512;
constexpr u32 kMaxDims = 8;
// The length of each of a rank's rings of stamps.
constexpr u32 kStamps = 4096;
constexpr u64 kPacketBytes = 4 << 20;
constexpr u64 kStagingBytes = 16 << 20;

// What a block tells the same block of a peer about a call: the signature that they must agree on,
// and notes whose meaning is the kernel's. Like a packet, each word carries the call's tag.
struct alignas(64) Header {
  Pair signature, notes[3];
};

// The scratch of one call. Calls alternate between two. A rank finishes call c + 1 only after it
// has every peer's header for it, so when it starts c + 2 they have all finished c.
struct Half {
  Header headers[kMaxBlocks][kMaxRanks];
  u64 steps[kMaxBlocks][kMaxRanks];
  // Whether each rank's gate has SMs for the call. Rounds of the vote alternate between two rows.
  u64 votes[2][kMaxRanks];
  Pair packets[kPacketBytes / sizeof(Pair)];
  Pack staging[kStagingBytes / sizeof(Pack)];
};

// Marks of the last calls in which a block became the deputy, and in which each left its work to it.
struct Delegation {
  u64 deputy, delegated[kMaxBlocks];
};

// What a rank's kernels keep for themselves. Every warp reads some of it, and reads of one line of host
// memory take turns. So where the scratch is there, this lies apart from it, in the GPU's memory.
struct State {
  // The collectives finished so far, once for each block. In device memory, so that graphs replay.
  u64 calls[kMaxBlocks];
  // The same for launches that send and receive, which ranks do not make in step.
  u64 transfers[kMaxBlocks];
  // And for dispatches and combines that do not wait for every rank.
  u64 apart[kMaxBlocks];
  // `first` is this rank's own Reason, with the awaited peer in its second byte; peers set `second`.
  Pair fault;
  // The last failed launch for which a block has taken on the cleaning up.
  u64 cleaner;
  // Whether one has taken on the report to the host.
  u64 reported;
  // Whether a failed get or signal wait has taken on holding the stream.
  u64 holder;
  // Marks of the last launch of each of the three kinds, and of the last gate, that each block has begun.
  alignas(128) u64 begun[4][kMaxBlocks];
  // Whether a block has found its own number there, which means another launch under way.
  u64 overlapped;
  // For collectives, and for launches that send and receive.
  Delegation delegations[2];
  // How far each block that has left its messages to the deputy had come with each.
  Pair handed_over[kMaxBlocks][kMaxMessages];
};

// A rank's scratch, which all its peers map.
struct Scratch {
  State state;
  // For a state that lies apart, each block's copy of the fault word that peers set.
  struct alignas(128) { u64 word; } peer_faults[kMaxBlocks];
  alignas(4096) Half halves[2];
};

enum Reason : u64 { kTimeout = 1, kMismatch, kPeerGone, kDispute, kStopped, kPeerFailed, kRefused, kOverlap };

struct Report {
  u64 call, signature, missing;
  u64 reason;  // written last; zero while there is nothing to report
};

// How far one block has come with a started message.
struct Mark {
  // Twice the message's ticket, and one more once it is done. Tickets only grow.
  u64 state;
  u64 chunk;
};

// Pinned host memory: orders to waiting kernels, and their reports.
struct Status {
  u64 timeout_ns, warning_ns, stop, gone;
  Report stall, fault;
  // After a mismatch, each rank's. After a dispute, what that peer sent and what was expected.
  u64 signatures[kMaxRanks], expected[kMaxRanks];
  Mark marks[kMaxMessages][kMaxBlocks];
  // Entry k has the rows from kMaxMessages << k to twice that, once so many are under way.
  Mark* more_marks[25];
  // What was wrong with a refused argument, and the ranks that a dispatch or combine last masked.
  u64 refusal[3], masked;
  // A failed kernel sets `holds`, and goes on once the host has set `told`, or after `hold_ns`.
  u64 holds, told, hold_ns;
};

// What the record keeps of one launch. Times are those of the GPU's clock.
struct Stamp {
  // The launch's number among those of its kind, and when it began.
  Pair begun;
  // Its label and its signature.
  Pair call;
  // When the last peer came that it had to wait for.
  u64 met, ended;
};

// One allocation of each rank, all mapped at base + rank * stride.
struct Symmetric {
  char* base;
  u64 stride;
};

// A caller's buffer, and which span of it concerns which peer: each of the `peers` ranks from
// `first_peer` on has `part` bytes at `stride` times its rank, cut short by the buffer's end.
struct Buffer {
  char* data;
  u64 bytes, part, stride;
  u16 first_peer, peers;
  // Its low four bits are zero if the buffer is contiguous and every span is aligned.
  u32 misfit;
};

// Outermost first, in bytes. No dimensions means contiguous.
struct Layout {
  u32 element_bytes, dims;
  u64 shape[kMaxDims];
  i64 strides[kMaxDims];
};

// One of this rank's own allocations that every peer has mapped. The host writes the id last.
struct Registration {
  // Its id, and a mark of the first call that has seen that.
  Pair head;
  // Where each rank has it.
  u64 addresses[kMaxRanks];
};

constexpr u64 kRegistered = 1ull << 63;

// Where peers may reach a buffer directly.
struct Place {
  // Zero if they may not; else the window's id, or kRegistered, above 40 bits of offset in packs.
  u64 word;
  // A registered window has no stride, and its base is a table of the parts' addresses. With
  // kRegistered, the base is where its Registration will be, and the stride is the id of that.
  Symmetric window;
};

enum Flag : u32 {
  // Every receiver gets the same data, as in an all-reduce, all-gather or broadcast.
  kCommon = 1,
  // A rank passes on what it has reduced, or in a broadcast on windows, what it has read.
  kForwards = 2,
  // On windows the sender writes, where otherwise the receiver reads.
  kPushes = 4,
  // `scale` is the address of the scalar.
  kScaleOnDevice = 8,
  // The launch sends and receives, and is no collective.
  kTransfer = 16,
  // It has started messages.
  kResumes = 32,
  // It runs beside the rank's other kernels, and is not counted among them.
  kBackground = 64,
  // It has signals of its own, and is no collective either.
  kApart = 128,
  // A gate has taken an SM from the budget for each block, which gives it back.
  kGated = 256,
  // The next kernel may start only as its blocks end, since the two would pass `max_sms`.
  kExclusive = 512,
  // No rank reads a peer's memory, so data is staged in the scratch of whoever needs it.
  kOnlyWrites = 1024,
  // The call has begun in a kernel before this one, which waited in its place.
  kBegun = 2048,
};

// The parameter of every kernel. It is read through a cold cache, so what a short call needs
// comes first.
struct Launch {
  Symmetric scratch;
  State* state;
  u16 rank, size;
  u32 flags;
  u64 signature;
  // The packs of a row of the mailbox, or those that a block stages for each rank in one round.
  u32 slice;
  u32 tile;
  Buffer input, output;
  // The ring for its kind of launch, or null if it is not recorded.
  Stamp* stamps;
  // 56 bits that lead the host from a stamp to its own entry for the call.
  u64 label;
  Place input_place, output_place;
  u64 scale;
  Status* status;
  // How many SMs the gates of this process have taken on this GPU.
  u64* sms_in_use;
  // In a bulk broadcast or reduce: zero, or one more than the root if that leaves all work to the others.
  u32 spared_root;
  Layout input_layout, output_layout;
};

struct ClockReading {
  u64* to;
};

// For the gate before `launch`. It takes `sms` of `budget`.
struct GateLaunch {
  Launch launch;
  u32 sms, budget;
  // The same on all ranks, and another in each communicator.
  u64 seed;
};

// For an all-to-all with uneven counts: the span of rank r is from entry r to entry r + 1.
struct UnevenLaunch {
  Launch launch;
  u64 sends[kMaxRanks + 1], receives[kMaxRanks + 1];
  // The same for the rows that a block stages in this rank's scratch, in packs, and the rounds that they take.
  u16 rows[kMaxRanks + 1];
  u32 rounds;
};

// What a launch owes a message.
enum Role : u32 {
  // Its end, or after a fault its poisoning.
  kAwaited,
  // Its end, since an awaited one comes after it.
  kNeeded,
  kOptional,
};

// One send or receive.
struct Message {
  char* data;
  u64 bytes, signature;
  // The packs of a chunk. Chunk i goes through the channel of block i % launch.tile.
  u32 chunk;
  u8 peer, sends, in_packets, misfit;
  // One more than the index of the last earlier message with the same peer and direction, or zero.
  u64 after;
  Layout layout;
  // Zero unless it is started. Then `row` is that of its marks.
  u64 ticket;
  u32 row, role;
};

template <u32 Capacity>
struct TransferLaunch {
  Launch launch;
  Symmetric channels;
  u32 count;
  // If not zero, the launch ends after this many turns.
  u32 turns;
  Message messages[Capacity];
};

// For more messages than a parameter holds. The list begins with the first message of each of `count`
// peers and directions. In it, `after` is one more than the index of the next of the same, or zero.
constexpr u32 kListed = 0;
template <>
struct TransferLaunch<kListed> {
  Launch launch;
  Symmetric channels;
  u32 count, turns;
  const Message* messages;
  u64 length;
};

struct ListPiece {
  Message* to;
  u64 count;
  Message messages[kMaxMessages];
};

// What one block of a rank shares with the same block of one peer. Two slots of packets and two
// of plain data follow it, which the peer fills.
struct alignas(128) Channel {
  // From the peer: the signature of the chunk in each slot, and how many of ours it has taken.
  Pair arrived[2];
  u64 taken;
  // Our own counts of chunks.
  u64 sent, received;
  // In a block's channel with itself: the lock on all its channels, and the tag of the last launch
  // in which it has done what was needed.
  u64 lock, served;
};

}  // namespace sw::collective
