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
    arch::await_earlier_kernels();
    number_ = arch::load_relaxed(&scratch.calls[arch::block_index()]) + 1;
    Pair fault = arch::load_relaxed(&scratch.fault);
    ok_ = (fault.first | fault.second) == 0;
  }

  // False once this thread knows of a fault. From then on its waits return at once.
  SW_FN bool ok() const { return ok_; }
  SW_FN u32 tag() const { return tag_of(number_); }
  SW_FN Half& half(u32 rank) const { return scratch_of(launch, rank).halves[number_ & 1]; }

  // Polls until `arrived()`, which is up to `peer`.
  template <class Arrived>
  SW_FN bool wait(u32 peer, Arrived arrived) {
    Vigil vigil{};
    for (u32 polls = 1; !arrived() && ok_; ++polls) {
      arch::relax();
      if (polls % arch::kPollsPerCheck) continue;
      vigil = review(launch, number_, peer, vigil);
      ok_ = !vigil.over;
    }
    return ok_;
  }

  // Tells every rank what this one is calling, and that its earlier kernels have finished.
  SW_FN void send_headers(Block block) const {
    if (arch::block_index() != 0) return;
    SW_NO_UNROLL for (u32 peer = block.index(); peer < launch.size && ok_; peer += block.size()) {
      Header& header = half(peer).headers[launch.rank];
      bool offers = offers_windows(launch);
      if (offers) {
        arch::store_relaxed(&header.input, split(launch.input.place));
        arch::store_relaxed(&header.output, split(launch.output.place));
      }
      arch::store_started(&header.signature, split(launch.signature | (offers ? kOffersWindows : 0)));
    }
  }

  SW_FN void check_headers(Block block) {
    SW_NO_UNROLL for (u32 peer = block.index(); peer < launch.size; peer += block.size()) {
      check_header(peer);
    }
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
    wait(peer, [&] {
      input = arch::load_relaxed(&header.input), output = arch::load_relaxed(&header.output);
      return fresh(input) && fresh(output);
    });
    return {untagged(input.first, input.second), untagged(output.first, output.second)};
  }

  // A barrier with this block of every rank, for the `step`th time in this call, counting from 1.
  // What a block wrote before it is visible to the others after it.
  SW_FN bool barrier(Block block, u32 step) {
    if (!settle(block)) return false;
    u32 me = launch.rank, index = arch::block_index();
    SW_NO_UNROLL for (u32 peer = block.index(); peer < launch.size; peer += block.size()) {
      if (peer != me) arch::store_release(&half(peer).steps[index][me], tagged(tag(), step));
    }
    SW_NO_UNROLL for (u32 peer = block.index(); peer < launch.size; peer += block.size()) {
      if (peer == me) continue;
      wait(peer, [&] {
        u64 word = arch::load_acquire(&half(me).steps[index][peer]);
        return has_tag(word, tag()) && u32(word) >= step;
      });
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
    wait(peer, [&] { return read_signature(launch, number_, peer, signature); });
    return signature;
  }

  u64 number_;
  bool ok_;
};

}  // namespace sw::collective
