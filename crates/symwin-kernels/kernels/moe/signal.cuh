// The steps of a slot. In each, a rank fills memory of its own, signals every rank, waits for every
// rank's signal, and reads theirs.
//
// Dispatches and combines alternate, so neither needs a second barrier: whoever has every signal of
// one step knows that all have finished reading the step before. A dispatch that follows a dispatch
// first takes an empty step. Its signal takes the place of that of the last combine, so it too comes only
// after every signal of the dispatch between, also if that was never completed.
//
// With masking, the first block to wait decides for all whom to skip. It tells those ranks
// before this one overwrites anything that they might still read.
#pragma once

#include "call.cuh"
#include "moe/remote.cuh"

namespace sw::experts {

using collective::Call;

// A push signals its routing, the places of the rows, and the rows.
constexpr u32 kStepsOfPush = 3;

class Steps {
 public:
  // `lengths` is shared memory, for the tokens of each rank.
  SW_FN Steps(const Slot& slot, u32* lengths) : slot_(slot), job_(slot.job), lengths_(lengths) {
    arch::await_earlier_kernels();
    progress_ = slot.control(slot.me).progress[arch::block_index()];
    masked_ = slot.has(kMasks) ? arch::load_relaxed(&slot.masks(slot.me).masked) : 0;
  }

  SW_FN bool is_masked(u32 rank) const { return slot_.has(kMasks) && masked_ >> rank & 1; }

  // Ends a batch that had no combine.
  SW_FN void make_idle(Call& call) {
    if (progress_.stage % 4 == kIdle) return;
    masked_ = reclaim(*this, call);
    progress_.step += progress_.step % 2;
    if (masked_ >> slot_.me & 1) call.wait(slot_.seat(slot_.me), [] { return false; });
  }

  SW_FN void begin_dispatch(Call& call) {
    make_idle(call);
    last_step_ = call.ok() ? progress_.step + kStepsOfPush : 0;
    ++progress_.step;
  }

  SW_FN void begin_combine(Call& call) {
    expect(call, slot_.has(kAgain) ? kIdle : kDispatched);
    progress_.step += 1 + slot_.has(kAgain);
  }

  // The host cannot know what graphs have done to the slot.
  SW_FN void expect(Call& call, Phase phase) const {
    if (call.ok() && progress_.stage != (job_.serial << 2 | phase)) call.refuse(kStale, job_.serial, 0);
  }

  // To another step of the same call.
  SW_FN void move_by(i64 steps) { progress_.step += steps; }

  // Ends a turn's part in this step. The signal of the next goes out once every turn has come here.
  SW_FN void pass_on(Call& call) { move_by(1), publish(call, arch::block_count()), move_by(-1); }

  // Ends a send. The first `writers` blocks have written something, and the last to finish signals.
  SW_FN void publish(Call& call, u32 writers) const {
    if (arch::block_index() >= (writers ? writers : 1) || !call.settle(Block())) return;
    if (writers <= 1 || is_last(slot_.control(slot_.me).staged, writers)) {
      signal(job_.launch.signature & kNote, writers > 0);
    }
  }

  // Follows a send in a launch of its own, and passes it on to the other hosts.
  template <class T>
  SW_FN void send_remote() const {
    progress_.step % 2 ? export_tokens<T>(slot_) : export_results<T>(slot_);
    Block().sync();
    Control& own = slot_.control(slot_.me);
    if (is_last(own.staged, arch::block_count()) && arch::thread_index() == 0) {
      export_signal(slot_, progress_.step, arch::load_relaxed(&own.signals[progress_.step % 2][slot_.me]));
    }
  }

  // After a fault, lets the peers that may be pushing into this rank finish.
  SW_FN void await_pushes() const {
    if (!slot_.has(kTakesPushes) || !last_step_) return;
    u64 start = arch::clock_ns(), word;
    SW_NO_UNROLL for (u32 peer = arch::thread_index(); peer < slot_.ranks; peer += arch::thread_count()) {
      while (peer != slot_.me && !has_arrived(peer, word, last_step_) &&
             arch::clock_ns() - start < collective::kGraceNs) {
        arch::relax();
      }
    }
    Block().sync();
  }

  // Waits for every rank's signal, and synchronises the block.
  SW_FN bool await(Call& call, bool compares = true) {
    if (slot_.has(kMasks)) {
      masked_ = decide(*this, call);
      if (masked_ >> slot_.me & 1) call.wait(slot_.seat(slot_.me), [] { return false; });
    }
    Block block;
    SW_NO_UNROLL for (u32 peer = thread_from_last(); peer < slot_.ranks; peer += block.size()) {
      u64 word = 0;
      u32 seat = slot_.seat(peer);
      if (!is_masked(peer) && call.meet(seat, [&] { return has_arrived(peer, word); }) && compares) {
        // A rank that has masked this one since the verdict may be anywhere. was_expelled() will tell.
        if (has_expelled(peer)) word = 0;
        else call.expect(seat, (job_.launch.signature & ~kNote) | (word >> 32 & kNote), job_.launch.signature);
      }
      lengths_[peer] = least(u32(word), job_.max_tokens);
    }
    return call.settle(block);
  }

  // Called by every block after its last read of a peer's memory. It is true in one block, if a peer
  // has masked this rank meanwhile, and so may have overwritten what was read.
  SW_FN bool was_expelled() const {
    if (!slot_.has(kMasks)) return false;
    Block block;
    block.sync();
    if (!is_last(slot_.control(slot_.me).finished, arch::block_count())) return false;
    bool welcome = true;
    SW_NO_UNROLL for (u32 peer = block.index(); peer < slot_.ranks; peer += block.size()) {
      welcome &= is_masked(peer) || !has_expelled(peer);
    }
    return !block.all(welcome);
  }

  // Comes after a sync of the block.
  SW_FN void save(Phase phase, u32 block) const {
    slot_.control(slot_.me).progress[block] = {progress_.step, job_.serial << 2 | phase};
  }

 private:
  // Whether this block is the last of `count` to come here. It comes after a sync.
  static SW_FN bool is_last(u64& counter, u32 count) {
    bool last = arch::thread_index() != 0 || arch::check_in(&counter) == count - 1;
    // Before the sync, since a signal after it lets blocks check in for the next step.
    if (last && arch::thread_index() == 0) arch::store_relaxed(&counter, 0);
    return Block().all(last);
  }

  // A signal is 16 bits of the step, 16 for the note, and the sender's tokens. It is a release even
  // if this launch wrote nothing, since a combine also publishes the bases that its dispatch stored in peers.
  SW_FN void signal(u64 note, bool wrote) const {
    if (arch::block_index() != 0 && !wrote) return;
    u64 word = progress_.step << 48 | note << 32 | job_.tokens;
    SW_NO_UNROLL for (u32 peer = arch::thread_index(); peer < slot_.ranks; peer += arch::thread_count()) {
      if (slot_.is_remote(peer)) continue;
      if (kMultinode && peer == slot_.me && note == kEmptyStep) export_signal(slot_, progress_.step, word);
      u64* at = &slot_.control(peer).signals[progress_.step % 2][slot_.me];
      arch::store_release(at, word);
    }
  }

  SW_FN bool has_arrived(u32 peer, u64& word, u64 step) const {
    if (slot_.is_remote(peer) && arch::block_index() == 0) import_signal(slot_, peer, step);
    word = arch::load_acquire(&slot_.control(slot_.me).signals[step % 2][peer]);
    return has_reached(word, step);
  }

  SW_FN bool has_arrived(u32 peer, u64& word) const { return has_arrived(peer, word, progress_.step); }

  SW_FN bool has_expelled(u32 peer) const {
    if (!slot_.has(kMasks)) return false;
    Control& masks = slot_.is_remote(peer) ? *slot_.port<Control>(slot_.remote().to_masks) : slot_.masks(slot_.me);
    return arch::load_acquire(&masks.expelled[peer]);
  }

  // Waits until `peer` has signalled, or is late, gone or done with this rank.
  SW_FN bool comes(Call& call, u32 peer, u64 since) const {
    const collective::Status& status = *job_.launch.status;
    bool was_gone = false;
    u64 word;
    for (u32 polls = 1; !has_arrived(peer, word); ++polls) {
      arch::relax();
      if (polls % arch::kPollsPerCheck) continue;
      if (arch::load_relaxed(&status.stop)) return call.wait(slot_.seat(peer), [] { return false; });
      if (was_gone || has_expelled(peer)) return false;
      if (arch::clock_ns() - since >= arch::load_relaxed(&status.timeout_ns)) return false;
      was_gone = arch::load_acquire(&status.gone) >> slot_.seat(peer) & 1;
    }
    return !has_expelled(peer);
  }

  // These two give the masked ranks, and after a fault, all. Their arguments are copies, so that the
  // caller's stay in registers.
  static SW_COLD u64 decide(Steps steps, Call call) { return steps.decide(call); }

  // Waits until no peer reads what a dispatch is about to overwrite.
  static SW_COLD u64 reclaim(Steps steps, Call call) {
    if (!call.settle(Block())) return ~0ull;
    if (steps.progress_.stage % 4 == kDispatchSent && !steps.await(call, false)) return ~0ull;
    if (steps.progress_.step % 2) ++steps.progress_.step, steps.signal(kEmptyStep, false);
    return steps.await(call, false) ? steps.masked_ : ~0ull;
  }

  SW_FN u64 decide(Call& call) const {
    Block block;
    Control &own = slot_.control(slot_.me), &masks = slot_.masks(slot_.me);
    auto decided = [&] { return arch::load_acquire(&own.verdict) >= progress_.step; };
    if (arch::block_index() == 0 && !decided()) {
      u64 since = arch::clock_ns();
      SW_NO_UNROLL for (u32 peer = block.index(); peer < slot_.ranks; peer += block.size()) {
        u64 word;
        if (peer == slot_.me) call.wait(slot_.seat(peer), [&] { return has_arrived(peer, word); });
        lengths_[peer] = peer != slot_.me && (is_masked(peer) || !call.ok() || !comes(call, peer, since));
      }
      if (call.settle(block) && block.index() == 0) {
        u64 masked = 0;
        SW_NO_UNROLL for (u32 peer = 0; peer < slot_.ranks; ++peer) {
          if (!lengths_[peer]) continue;
          masked |= 1ull << peer;
          arch::store_relaxed(&slot_.masks(peer).expelled[slot_.me], 1);
        }
        if (masked != masked_) arch::store_relaxed(&job_.launch.status->masked, masked);
        arch::store_relaxed(&masks.masked, masked);
        arch::store_release(&own.verdict, progress_.step);
      }
    }
    // Block 0's wait is bounded, and may rightly last the whole timeout.
    if (block.index() == 0) {
      while (!decided() && !call.has_failed()) arch::relax();
      call.wait(slot_.seat(slot_.me), decided);
    }
    return call.settle(block) ? arch::load_relaxed(&masks.masked) : ~0ull;
  }

  const Slot slot_;
  const ExpertsLaunch& job_;
  u32* lengths_;
  Progress progress_;
  // The last step of a dispatch with pushes, unless it had failed before it began.
  u64 masked_, last_step_ = 0;
};

}  // namespace sw::experts
