// One thread's part in one collective call: its number, the check that ranks agree on it,
// bounded waits, and the barrier between the same block of every rank.
#pragma once

#include "fault.cuh"

namespace sw::collective {

// Tags repeat after 2^31 calls. Each half is cleared twice as often, so none is ever met again.
constexpr u64 kCallsBetweenScrubs = 1ull << 30;

SW_COLD void scrub(const Launch& launch, u64 call) {
  Block block;
  await_other_blocks(block, launch, call);
  Half& half = scratch_of(launch, launch.rank).halves[call & 1];
  SW_NO_UNROLL for (Pair* at = (Pair*)&half + block.index(); at < (Pair*)half.staging;
                    at += block.size()) {
    arch::store_relaxed(at, Pair{});
  }
}

class Call {
 public:
  const Launch& launch;

  explicit SW_FN Call(const Launch& launch) : launch(launch) {
    Scratch& scratch = scratch_of(launch, launch.rank);
#ifdef TUNE_PDL
#if TUNE_PDL == 2
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    asm volatile("griddepcontrol.wait;" ::: "memory");
#if TUNE_PDL == 3
    asm volatile("griddepcontrol.launch_dependents;");
#endif
#endif
    number_ = arch::load_relaxed(&scratch.calls[arch::block_index()]) + 1;
    Pair fault = arch::load_relaxed(&scratch.fault);
    ok_ = (fault.first | fault.second) == 0;
  }

  // False once this thread knows of a fault. From then on its waits return at once.
  SW_FN bool ok() const { return ok_; }
  SW_FN u32 tag() const { return tag_of(number_); }
  SW_FN Half& half(u32 rank) const { return scratch_of(launch, rank).halves[number_ & 1]; }

  // Polls until `arrived()`. `awaited()` names a peer that is holding it up.
  template <class Arrived, class Awaited>
  SW_FN bool wait(Arrived arrived, Awaited awaited) {
    Vigil vigil{};
    for (u32 polls = 1; !arrived() && ok_; ++polls) {
      arch::relax();
      if (polls % arch::kPollsPerCheck) continue;
      vigil = review(launch, number_, awaited(), vigil);
      ok_ = !vigil.over;
    }
    return ok_;
  }

  // Tells `peer` what this rank is calling, and that its earlier kernels have finished.
  SW_FN void send_header(u32 peer) const {
    if (!ok_ || arch::block_index() != 0) return;
    Header& header = half(peer).headers[launch.rank];
    if (offers_windows(launch)) {
      arch::store_relaxed(&header.input, split(launch.input.place));
      arch::store_relaxed(&header.output, split(launch.output.place));
    }
    Pair signature = split(launch.signature | (offers_windows(launch) ? kOffersWindows : 0));
    arch::store_relaxed(&header.signature[0], signature.first);
    arch::store_started(&header.signature[1], signature.second);
  }

  // Waits for the header of `peer`, and fails the call if that rank is making another one.
  // Returns whether that rank's input and output are both in windows.
  SW_FN bool check_header(u32 peer) {
    u64 signature = await_signature(peer);
    if (ok_ && (signature & ~kOffersWindows) != launch.signature) {
      // Whose fault it is depends on what the majority called, so hear everyone.
      SW_NO_UNROLL for (u32 other = 0; other < launch.size; ++other) await_signature(other);
      if (ok_) raise(launch, kMismatch, peer);
      ok_ = false;
    }
    return ok_ && signature & kOffersWindows;
  }

  // Where a peer that offers windows has its input (`first`) and output (`second`).
  SW_FN Pair places(u32 peer) {
    const Header& header = half(launch.rank).headers[peer];
    Pair input{}, output{};
    wait([&] {
      input = arch::load_relaxed(&header.input), output = arch::load_relaxed(&header.output);
      return fresh(input) && fresh(output);
    }, [&] { return peer; });
    return {untagged(input.first, input.second), untagged(output.first, output.second)};
  }

  // A barrier with this block of every rank, for the `step`th time in this call, counting from 1.
  // What a block wrote before it is visible to the others after it.
  SW_FN bool barrier(Block block, u32 step) {
    if (!settle(block)) return false;
    u32 me = launch.rank, index = arch::block_index();
    for (u32 peer = block.index(); peer < launch.size; peer += block.size()) {
      if (peer != me) arch::store_release(&half(peer).steps[index][me], tagged(tag(), step));
    }
    for (u32 peer = block.index(); peer < launch.size; peer += block.size()) {
      if (peer == me) continue;
      wait([&] {
        u64 word = arch::load_acquire(&half(me).steps[index][peer]);
        return has_tag(word, tag()) && u32(word) >= step;
      }, [&] { return peer; });
    }
    return settle(block);
  }

  // Synchronises the block, and makes one thread's failure everyone's.
  SW_FN bool settle(Block block) { return ok_ = block.all(ok_); }

  // Ends the call. Every thread of the launch comes here, whatever has happened.
  SW_FN void finish(Block block) {
    settle(block);
    // Launches differ in size, so the blocks that run keep the others' counts too.
    u64* calls = scratch_of(launch, launch.rank).calls;
    SW_NO_UNROLL for (u32 i = arch::block_index() + block.index() * arch::block_count();
                      i < kMaxBlocks; i += block.size() * arch::block_count()) {
      arch::store_finished(&calls[i], number_);
    }
    if (!ok_) clean_up(launch, number_);
    else if (number_ % kCallsBetweenScrubs < 2 && number_ > 1 && arch::block_index() == 0)
      scrub(launch, number_);
  }

  SW_FN Pair split(u64 value) const {
    return {tagged(tag(), u32(value)), tagged(tag(), u32(value >> 32))};
  }
  SW_FN bool fresh(Pair pair) const {
    return has_tag(pair.first, tag()) & has_tag(pair.second, tag());
  }

 private:
  SW_FN u64 await_signature(u32 peer) {
    u64 signature = 0;
    wait([&] { return read_signature(launch, number_, peer, signature); }, [&] { return peer; });
    return signature;
  }

  u64 number_;
  bool ok_;
};

}  // namespace sw::collective
