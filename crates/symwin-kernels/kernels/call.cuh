// One thread's part in one call: its number, the check that ranks agree on it, bounded waits, and
// the barrier between the same block of every rank.
#pragma once

#include "deputy.cuh"
#include "stamp.cuh"

namespace sw::collective {

// Tags repeat after 2^31 uses. Each of two buffers is cleared twice as often, so none is met again.
SW_FN bool is_time_to_scrub(u64 number) { return number % (1ull << 30) < 2 && number > 1; }

SW_FN void clear(Block block, Pair* from, Pair* to) {
  SW_NO_UNROLL for (Pair* at = from + block.index(); at < to; at += block.size()) {
    arch::store_relaxed(at, Pair{});
  }
}

SW_COLD void scrub(const Launch& launch, u64 call) {
  await_other_blocks(Block(), launch, call);
  Half& half = scratch_of(launch, launch.rank).halves[call & 1];
  clear(Block(), (Pair*)&half, (Pair*)half.staging);
}

// What a header says besides the signature.
template <u32 Count>
struct Notes {
  static constexpr u32 kCount = Count;
  u64 at[Count ? Count : 1];
};

class Call {
 public:
  const Launch& launch;

  enum Part {
    // The kernel runs ahead of the call's own or beside it, and does not finish the call.
    kAside,
    // It is the call's gate, which does not either.
    kGate,
    kOwn,
    // The same, and its blocks may leave their turns to a deputy, as deputy.cuh describes.
    kInTurns,
  };

  explicit SW_FN Call(const Launch& launch, Part part = kOwn) : Call(launch, part, [] {}) {}

  // The loads that `meanwhile` begins are in flight together with those of the call's number.
  template <class Meanwhile>
  SW_FN Call(const Launch& launch, Part part, Meanwhile meanwhile)
      : launch(launch), index_(arch::block_index()), may_break_(part == kInTurns) {
    bool marks = part != kAside && Block().index() == Block().size() - 1;
    u64* begun = &launch.state->begun[part == kGate ? 3 : kind_of(launch)][index_];
    const u64* count = &counts_of(launch)[index_];
    arch::await_earlier_kernels();
    number_ = arch::load_relaxed(count) + 1;
    u64 before = marks ? arch::load_relaxed(begun) : 0;
    meanwhile();
    ok_ = !has_failed();
    if (!marks) return;
    arch::store_relaxed(begun, mark_of(number_));
    if (before == mark_of(number_)) raise_overlap(launch), ok_ = false;
    if (index_ == 0 && (part == kGate || !(launch.flags & kBegun))) note_beginning();
    if (import_peer_fault(launch)) ok_ = false;
  }

  // Fetches what a collective's `block` will read of its own rank's state and headers. Between two calls a
  // model's weights push those out of the cache, and they would otherwise be missed one after another.
  static SW_FN void prefetch(const Launch& launch, u32 block) {
    u32 peer = Block().index();
    if (peer >= launch.size) return;
    const State& state = *launch.state;
    arch::prefetch(&state.calls[block]), arch::prefetch(&state.begun[0][block]), arch::prefetch(&state.fault);
    SW_UNROLL for (const Half& half : scratch_of(launch, launch.rank).halves) arch::prefetch(&half.headers[block][peer]);
  }

  // For one thread of a call's first kernel.
  SW_FN void note_beginning() const { stamp_begin(launch, number_, launch.signature); }

  // From here on, the waits of a kOwn call may break off.
  SW_FN void begin_turns() { may_break_ = true; }

  // The block whose turn this is.
  SW_FN u32 index() const { return index_; }

  // Whether any thread has met a fault.
  SW_FN bool has_failed() const {
    Pair fault = arch::load_relaxed(&launch.state->fault);
    return fault.first | fault.second;
  }

  // False once this thread knows of a fault, or breaks off its turn. From then on its waits return at once.
  SW_FN bool ok() const { return ok_; }
  SW_FN u32 tag() const { return tag_of(number_); }
  SW_FN Half& half(u32 rank) const { return scratch_of(launch, rank).halves[number_ & 1]; }

  // Polls until `arrived()`, which is up to `peer`. Only a wait that is `kEarly` may break off.
  template <bool kEarly = true, class Arrived>
  SW_FN bool wait(u32 peer, Arrived arrived) {
    return poll<kEarly>(peer, arrived), ok_;
  }

  // The same for the first sign of a peer in this call. The record counts the time until then as waiting.
  template <class Arrived>
  SW_FN bool meet(u32 peer, Arrived arrived) {
    return note_arrival(poll<true>(peer, arrived)), ok_;
  }

  // A peer has come after so many polls. A deputy for messages may see that in any block's turn.
  SW_FN void note_arrival(u32 polls) const {
    if (polls > kPromptPolls && (index_ == 0 || (is_deputy_ && launch.flags & kTransfer))) stamp_arrival(launch, number_);
  }

  // The same for several peers at once: `missing()` gives one that has not arrived, or `launch.size`.
  template <class Missing>
  SW_FN bool wait_for_all(Missing missing) {
    Deadline deadline{};
    for (u32 polls = 1, peer; (peer = missing()) < launch.size && ok_; ++polls) idle(peer, polls, deadline, may_break_);
    return ok_;
  }

  // Comes after the `polls`th poll in a row that `peer` has left unanswered.
  SW_FN void idle(u32 peer, u32 polls, Deadline& deadline, bool may_break = false) {
    arch::relax();
    if (polls % arch::kPollsPerCheck) return;
    deadline = review(launch, number_, peer, deadline, may_break);
    ok_ = ok_ && !deadline.over;
  }

  // Fails the call unless `peer` sent what was expected.
  SW_FN void expect(u32 peer, u64 sent, u64 expected) {
    if (!ok_ || sent == expected) return;
    dispute(launch, peer, sent, expected);
    ok_ = false;
  }

  // Fails the call for an argument that only the GPU could check. The host words the error.
  SW_FN void refuse(u64 why, u64 first, u64 second) {
    u64* refusal = launch.status->refusal;
    arch::store_relaxed(refusal, why), arch::store_relaxed(refusal + 1, first), arch::store_relaxed(refusal + 2, second);
    raise(launch, kRefused, launch.rank);
    ok_ = false;
  }

  // The note that tells `peer` where a buffer is, or zero. For a registered one it is the peer's own address
  // in packs. The host may enter that at any moment, and all blocks must send the same. So the first call
  // that sees it only leaves its mark, and it counts from the next.
  SW_FN u64 offer(const Place& place, u32 peer) const {
    if (!(place.word & kRegistered)) return place.word;
    Registration& entry = *(Registration*)place.window.base;
    Pair head = arch::load_relaxed(&entry.head);
    u64 address = arch::load_relaxed(&entry.addresses[peer]);
    if (head.first != place.window.stride || head.second == mark_of(number_)) return 0;
    if (head.second) return place.word + address / sizeof(Pack);
    return arch::store_relaxed(&entry.head.second, mark_of(number_)), 0;
  }

  // Tells every rank what this one is calling, with `notes(peer)`, and that its earlier kernels
  // have finished. Only a header that `kReleases` also orders what those stored in peers' memory.
  template <bool kReleases = false, class Team, class Write>
  SW_FN void send_headers(Team team, Write notes) const {
    SW_NO_UNROLL for (u32 peer = team.index(); peer < launch.size && ok_; peer += team.size()) {
      Header& header = half(peer).headers[index_][launch.rank];
      auto words = notes(peer);
      SW_UNROLL for (u32 k = 0; k != words.kCount; ++k) {
        arch::store_relaxed(&header.notes[k], split(tag(), words.at[k]));
      }
      Pair signature = split(tag(), launch.signature);
      kReleases ? arch::store_release(&header.signature, signature) : arch::store_started(&header.signature, signature);
    }
  }

  // Waits for every rank's header, and fails the call if one is making another. One thread calls
  // `read(peer, notes)` for each.
  template <u32 Count, class Team, class Read>
  SW_FN void await_headers(Team team, Read read) {
    SW_NO_UNROLL for (u32 peer = team.index(); peer < launch.size; peer += team.size()) {
      const Header& header = half(launch.rank).headers[index_][peer];
      Notes<Count> notes{};
      Pair signature;
      meet(peer, [&] {
        bool noted = true;
        SW_UNROLL for (u32 k = 0; k != Count; ++k) {
          Pair note = arch::load_relaxed(&header.notes[k]);
          noted &= has_tag(note, tag()), notes.at[k] = joined(note);
        }
        signature = arch::load_acquire(&header.signature);
        return has_tag(signature, tag()) && (noted || joined(signature) != launch.signature);
      });
      if (ok_ && joined(signature) != launch.signature) disagree(peer);
      if (ok_) read(peer, notes);
    }
  }

  // The same, and lets the stream's next kernel start early. This block of every rank is running, so
  // that cannot take an SM that one needs.
  template <u32 Count, class Team, class Read>
  SW_FN void check_headers(Team team, Read read) {
    await_headers<Count>(team, read);
    bool admits = ok_ && !is_deputy_ && !(launch.flags & kExclusive);
    if (launch.size <= arch::kLanes && team.index() < arch::kLanes) arch::admit_next_kernel(admits);
  }

  SW_FN void send_headers(Block block) const { send_headers(block, [](u32) { return Notes<0>{}; }); }
  SW_FN void check_headers(Block block) { check_headers<0>(block, [](u32, Notes<0>) {}); }

  // For a kernel that waits ahead of the call's own: both, with no early start of that one.
  SW_FN void meet_all(Block block) { send_headers(block), await_headers<0>(block, [](u32, Notes<0>) {}); }

  // A barrier with this block of every rank, for the `step`th time in this call, counting from 1.
  // After it, the peers see what this block has written for them.
  SW_FN bool barrier(Block block, u32 step) {
    if (!settle(block)) return false;
    return trade_steps(block, step, true), settle(block);
  }

  // A peer that gives up overwrites its buffers, but it fails this rank first. So what a block has read from
  // those only counts if there is still no fault. It has synchronised since it read, and must settle next.
  SW_FN void confirm_reads(Block block) {
    if (block.index() < launch.size && (import_peer_fault(launch) || has_failed())) ok_ = false;
  }

  // The one barrier of a call that reaches its peers' own buffers, after which they may reuse them. A block
  // that has only read, and has used what it read, saves the fence.
  SW_FN void leave_buffers(Block block, bool has_written) {
    if (settle(block)) trade_steps(block, 1, has_written), confirm_reads(block), settle(block);
  }

  // Round `number` of a pipeline, in a block that has settled. The movers `work`. Meanwhile, if the round
  // before `is_awaited` by a peer, the last warp makes the barrier for that one, so no round stands idle for
  // its fence. Hence kLag. The block must settle again before the next.
  template <class Work>
  SW_FN void run_round(u32 number, bool is_awaited, Work work) {
    if (Movers().index() < Movers().size()) work();
    else if (is_awaited) trade_steps(Warp(), number, true);
  }

  // Synchronises the block, and makes one thread's failure everyone's.
  SW_FN bool settle(Block block) { return ok_ = block.all(ok_); }

  // The same, after the headers and before the first write that could not be repeated.
  SW_FN bool commit(Block block) { return may_break_ = false, settle(block); }

  // For a block whose crew could not commit.
  SW_FN void break_off() { ok_ = false; }

  // Ends the call. Every thread of the launch comes here, whatever has happened. After a fault,
  // one block poisons the launch's output and gets true, to poison any others.
  SW_FN bool finish(Block block) { return settle(block), conclude(block); }

  // The same, in a block that has just settled.
  SW_FN bool conclude(Block block) {
    count_as_finished(block);
    if (block.index() == block.size() - 1 && index_ == 0) stamp_end(launch, number_);
    give_back_sm(block);
    if (!ok_) return clean_up(launch, number_);
    if (is_time_to_scrub(number_) && index_ == 0 && kind_of(launch) == 0) scrub(launch, number_);
    return false;
  }

  enum class Next { kTurn, kConclude, kLeave };

  // What a block that has settled does after a turn. All of its `crew` have broken off, or none.
  // Until it `is_last_pass`, a deputy comes back to its own turn and goes through all of them again.
  template <class Crew>
  SW_FN Next after_turn(Block block, Crew crew, bool has_broken_off, bool is_last_pass = true) {
    if (has_broken_off && !is_deputy_) {
      auto choice = Choice(crew.follow([&] { return u32(block.all(!has_failed()) ? choose_after_break(launch, number_) : Choice::kFail); }));
      if (choice == Choice::kDelegate) return give_back_sm(block), Next::kLeave;
      ok_ = choice != Choice::kFail, is_deputy_ = choice == Choice::kDeputize, may_break_ = !is_deputy_;
      return ok_ ? Next::kTurn : Next::kConclude;
    }
    if (!is_deputy_) return Next::kConclude;
    if (is_last_pass && index_ != arch::block_index()) count_as_finished(block);
    index_ = crew.follow([&] { return next_delegated(launch, number_, index_, crew.size()); }) + crew.rank();
    if (index_ < arch::block_count()) return Next::kTurn;
    return index_ = arch::block_index(), is_last_pass ? Next::kConclude : Next::kTurn;
  }

  // In place of finish(), after each turn: whether this block has another to take. If not, it finishes.
  SW_FN bool find_turn(Block block) {
    Next next = after_turn(block, Alone(), !settle(block));
    if (next == Next::kConclude) conclude(block);
    return next == Next::kTurn;
  }

  // In a block that has settled and is not ok: whether it has only broken off. It may then go on.
  SW_FN bool recover(Block block) { return ok_ = block.all(!has_failed()); }

  SW_FN bool is_deputy() const { return is_deputy_; }

  // For a stalled turn that any block could go on with: whether it is left to another, so that this
  // block must end at once. Otherwise this block may have become a deputy that goes round.
  SW_FN bool give_way(Block block) {
    Choice choice = choose_after_break(launch, number_);
    is_deputy_ = choice == Choice::kDeputize;
    if (is_deputy_ && block.index() == 0) arch::store_relaxed(&delegation_of(launch).delegated[index_], mark_of(number_));
    return choice == Choice::kDelegate;
  }

  // Takes that deputy on from a turn that has stalled or `is_over`. False once no turn is left.
  SW_FN bool rotate(Block block, bool is_over) {
    if (is_over && block.index() == 0) arch::store_relaxed(&delegation_of(launch).delegated[index_], 0);
    if (is_over && index_ != arch::block_index()) count_as_finished(block);
    if ((index_ = next_in_rotation(launch, number_, index_)) < arch::block_count()) return true;
    return index_ = arch::block_index(), false;
  }

  // For further turns, with nothing kept in registers from one that has broken off or failed.
  static SW_FN Call after_break(const Launch& launch) {
    Call call(launch, kAside);
    call.ok_ = false;
    return call;
  }

 private:
  template <class Team>
  SW_FN void trade_steps(Team team, u32 step, bool has_written) {
    u32 me = launch.rank;
    SW_NO_UNROLL for (u32 peer = team.index(); peer < launch.size; peer += team.size()) {
      if (peer == me) continue;
      u64 *at = &half(peer).steps[index_][me], word = tagged(tag(), step);
      has_written ? arch::store_release(at, word) : arch::store_finished(at, word);
    }
    SW_NO_UNROLL for (u32 peer = team.index(); peer < launch.size; peer += team.size()) {
      if (peer == me) continue;
      wait<false>(peer, [&] {
        u64 word = arch::load_acquire(&half(me).steps[index_][peer]);
        return has_tag(word, tag()) && u32(word) >= step;
      });
    }
  }

  template <bool kEarly, class Arrived>
  SW_FN u32 poll(u32 peer, Arrived arrived) {
    Deadline deadline{};
    u32 polls = 1;
    for (; !arrived() && ok_; ++polls) idle(peer, polls, deadline, kEarly && may_break_);
    return polls;
  }

  SW_FN void give_back_sm(Block block) const {
    if (launch.flags & kGated && block.index() == 0) arch::add_relaxed(launch.sms_in_use, ~0ull);
  }

  // Launches differ in size, so the blocks that run keep the others' counts too.
  SW_FN void count_as_finished(Block block) const {
    SW_NO_UNROLL for (u32 i = index_ + block.index() * arch::block_count(); i < kMaxBlocks;
                      i += block.size() * arch::block_count()) {
      arch::store_finished(&counts_of(launch)[i], number_);
    }
  }

  // Whose fault it is depends on what the majority called, so hear everyone first.
  SW_FN void disagree(u32 peer) {
    u64 signature;
    SW_NO_UNROLL for (u32 other = 0; other < launch.size; ++other) {
      wait<false>(other, [&] { return read_signature(launch, number_, other, signature); });
    }
    if (ok_) raise(launch, kMismatch, peer);
    ok_ = false;
  }

  u64 number_;
  u32 index_;
  bool ok_, may_break_, is_deputy_ = false;
};

}  // namespace sw::collective
