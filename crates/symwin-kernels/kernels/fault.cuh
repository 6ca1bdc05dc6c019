// How a kernel gives up. Nothing here runs in a call that goes well.
//
// A waiter that has had enough sets the fault word of its rank, which ends every other wait of
// this and later kernels. One block then reports to the host, fails the peers, sets every bit of
// the output, and holds the stream until the program has been told. So work that is already queued
// cannot take garbage for a result.
#pragma once

#include "buffer.cuh"

namespace sw::collective {

// How long a failed rank lets peers finish writing into its window before it overwrites them.
constexpr u64 kGraceNs = 250'000'000;
// How long a call keeps its SMs for a late peer. After a gate, the peer's blocks can only be late because
// kernels outside the budget, such as another job's under MPS, have their SMs.
constexpr u64 kPatienceNs = 1'000'000, kGatedPatienceNs = 100'000'000;

SW_FN Scratch& scratch_of(const Launch& launch, u32 rank) {
  return *(Scratch*)(launch.scratch.base + rank * launch.scratch.stride);
}

// Zero for a collective, one for a transfer, and two for a launch apart.
SW_FN u32 kind_of(const Launch& launch) { return launch.flags & kApart ? 2 : launch.flags & kTransfer ? 1 : 0; }

// Each block's count of finished launches of this one's kind.
SW_FN u64* counts_of(const Launch& launch) {
  return launch.state->calls + kind_of(launch) * kMaxBlocks;
}

// Brings a peer's fault into a state that lies apart from the scratch, and tells whether there was one.
SW_FN bool import_peer_fault(const Launch& launch) {
  Scratch& scratch = scratch_of(launch, launch.rank);
  if (launch.state == &scratch.state || !arch::load_relaxed(&scratch.peer_faults[arch::block_index()].word)) return false;
  return arch::store_relaxed(&launch.state->fault.second, kPeerFailed), true;
}

// A tag marks the words of one call or chunk. It is never zero, which is what cleared scratch holds.
SW_FN u32 tag_of(u64 number) { return u32(number) | 1u << 31; }
SW_FN u64 tagged(u32 tag, u32 value) { return u64(tag) << 32 | value; }
SW_FN Pair split(u32 tag, u64 value) { return {tagged(tag, value), tagged(tag, value >> 32)}; }
SW_FN u64 joined(Pair pair) { return pair.second << 32 | u32(pair.first); }
SW_FN bool has_tag(u64 word, u32 tag) { return word >> 32 == tag; }
SW_FN bool has_tag(Pair pair, u32 tag) { return has_tag(pair.first, tag) & has_tag(pair.second, tag); }

// Reads the signature that `peer` has sent for `call`, if it has arrived.
SW_FN bool read_signature(const Launch& launch, u64 call, u32 peer, u64& signature) {
  const Half& half = scratch_of(launch, launch.rank).halves[call & 1];
  Pair words = arch::load_acquire(&half.headers[0][peer].signature);
  signature = joined(words);
  return has_tag(words, tag_of(call));
}

// Blames the ranks that have not begun the call, or else the one that was awaited.
SW_FN void write_report(const Launch& launch, u64 call, Report& report, u64 reason, u32 awaited) {
  u64 missing = 0, signature;
  bool in_step = kind_of(launch) == 0 && reason != kDispute;
  SW_NO_UNROLL for (u32 peer = 0; in_step && peer < launch.size; ++peer) {
    if (!read_signature(launch, call, peer, signature)) missing |= 1ull << peer;
    else if (reason == kMismatch) arch::store_relaxed(&launch.status->signatures[peer], signature);
  }
  arch::store_relaxed(&report.call, call);
  arch::store_relaxed(&report.signature, launch.signature);
  arch::store_relaxed(&report.missing, missing ? missing : 1ull << awaited);
  arch::store_release(&report.reason, reason);
}

SW_FN void raise(const Launch& launch, Reason reason, u32 awaited) {
  arch::store_if_zero(&launch.state->fault.first, reason | awaited << 8);
}

// `peer` sent something other than what this rank expected of it.
SW_COLD void dispute(const Launch& launch, u32 peer, u64 sent, u64 expected) {
  arch::store_relaxed(&launch.status->signatures[peer], sent);
  arch::store_relaxed(&launch.status->expected[peer], expected);
  raise(launch, kDispute, peer);
}

// Another launch of this rank is under way.
SW_FN void raise_overlap(const Launch& launch) {
  arch::store_relaxed(&launch.state->overlapped, 1);
  raise(launch, kOverlap, launch.rank);
}

// The state of one long wait.
struct Deadline {
  u64 since;
  bool peer_was_gone, over;
};

// Decides, about once a millisecond, whether a wait for `peer` goes on. One that `may_break` also ends
// with no fault, as deputy.cuh describes.
SW_COLD Deadline review(const Launch& launch, u64 call, u32 peer, Deadline deadline, bool may_break) {
  Status& status = *launch.status;
  if (deadline.since == 0) deadline.since = arch::clock_ns();
  u64 waited = arch::clock_ns() - deadline.since;
  // A peer may do its part and then leave, so it must be gone for two reviews with polls between.
  if (deadline.peer_was_gone) raise(launch, kPeerGone, peer);
  deadline.peer_was_gone = arch::load_acquire(&status.gone) >> peer & 1;
  if (arch::load_relaxed(&status.stop)) raise(launch, kStopped, peer);
  if (waited >= arch::load_relaxed(&status.timeout_ns)) raise(launch, kTimeout, peer);
  // The host clears each report that it takes, and so sees whom the wait is for as long as it lasts.
  if (arch::block_index() == 0 && waited >= arch::load_relaxed(&status.warning_ns) &&
      !arch::load_relaxed(&status.stall.reason)) {
    write_report(launch, call, status.stall, kTimeout, peer);
  }
  import_peer_fault(launch);
  Pair fault = arch::load_relaxed(&launch.state->fault);
  u64 patience = launch.flags & kGated ? kGatedPatienceNs : kPatienceNs;
  bool breaks = may_break && waited >= patience && arch::block_count() > 1;
  deadline.over = fault.first || fault.second || breaks;
  return deadline;
}

// One thread of a failed kernel keeps its stream from going on. The host ends a program that it
// cannot tell, so only a host that has stopped lets the time run out.
SW_COLD void hold_until_told(Status& status) {
  arch::store_relaxed(&status.holds, 1);
  for (u64 since = arch::clock_ns(); !arch::load_relaxed(&status.told); arch::relax()) {
    if (arch::clock_ns() - since >= arch::load_relaxed(&status.hold_ns)) return;
  }
}

// Waits until the other blocks of this launch are done. Their own waits are bounded, so this is,
// unless launches have overlapped and spoiled each other's counts.
SW_FN void await_other_blocks(Block block, const Launch& launch, u64 call) {
  const u64* overlapped = &launch.state->overlapped;
  SW_NO_UNROLL for (u32 other = block.index(); other < arch::block_count(); other += block.size()) {
    while (arch::load_acquire(&counts_of(launch)[other]) != call && !arch::load_relaxed(overlapped)) arch::relax();
  }
  arch::let_stores_land();
  block.sync();
}

// Peers that began this call may be writing straight into the output, until their first step.
SW_FN void await_writing_peers(Block block, const Launch& launch, u64 call) {
  const Half& half = scratch_of(launch, launch.rank).halves[call & 1];
  u64 start = arch::clock_ns(), signature;
  SW_NO_UNROLL for (u32 i = block.index(); i < arch::block_count() * launch.size; i += block.size()) {
    u32 peer = i % launch.size;
    if (peer == launch.rank || !read_signature(launch, call, peer, signature)) continue;
    while (!has_tag(arch::load_acquire(&half.steps[i / launch.size][peer]), tag_of(call)) &&
           arch::clock_ns() - start < kGraceNs) {
      arch::relax();
    }
  }
  block.sync();
}

// Run by every block that failed, after it has counted the call as finished. It returns true in
// the one block that cleans up, when nothing else will write the output.
SW_COLD bool clean_up(const Launch& launch, u64 call) {
  Block block;
  State& state = *launch.state;
  // Launches that overlap have the same number, and each has an output to poison.
  u64 name = 4 * (call + (u64(launch.output.data) << 8)) + kind_of(launch) + 1;
  if (!block.all(block.index() != 0 || arch::exchange(&state.cleaner, name) != name)) return false;

  bool first = block.all(block.index() != 0 || !arch::load_relaxed(&launch.status->fault.reason));
  // A collective and a launch of messages may fail side by side.
  if (first && block.index() == 0 && !arch::exchange(&state.reported, 1)) {
    u64 own = arch::load_acquire(&state.fault.first);
    write_report(launch, call, launch.status->fault, own ? own & 0xff : u64(kPeerFailed), own >> 8);
    SW_NO_UNROLL for (u32 peer = 0; peer < launch.size; ++peer) {
      Scratch& scratch = scratch_of(launch, peer);
      arch::store_relaxed(&scratch.state.fault.second, kPeerFailed);
      SW_NO_UNROLL for (u32 i = 0; i < kMaxBlocks; ++i) arch::store_relaxed(&scratch.peer_faults[i].word, kPeerFailed);
    }
  }
  await_other_blocks(block, launch, call);
  if (first && launch.output_place.word) await_writing_peers(block, launch, call);
  output_in(launch, {0, launch.output.bytes}).poison(block);
  if (block.index() == 0) hold_until_told(*launch.status);
  return true;
}

}  // namespace sw::collective
