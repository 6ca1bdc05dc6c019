// Sends and receives. All the messages of a launch progress together, so no order of calls can
// deadlock; those with the same peer and direction keep their order.
//
// Each block has a channel with the same block of every rank, with two slots at the receiver. A
// chunk goes into a slot once the receiver has taken the chunk two before it. Its signature follows
// with a release, or goes beside it where the chunk is in packets.
//
// A started message may take many launches, each going on from the marks that the last one left.
// Those in the background run beside the rank's other kernels, so a block then locks its channels.
// It holds the lock only while it is resident, and in the background only for a few turns.
//
// Blocks that have waited long for a peer hand their progress to a deputy and end, as deputy.cuh
// describes. The deputy then holds their locks.
//
// With a list, `m` stands for a peer and direction, and each block goes through its messages in turn.
#include "packet.cuh"

using namespace sw;
using namespace sw::collective;

namespace {

// A block's progress with one message.
struct Progress {
  // The next chunk of the message, and its number in the channel, counting from 1.
  u64 chunk, number;
  bool ready;
  // With a list, the message that it is at.
  u32 index;
};

// What a thread keeps from one turn to the next while its message waits.
struct Waiting {
  Deadline deadline;
  u32 polls;
};

// A stalled block reads the clock once in so many turns, and each of a deputy's slow polls counts as so many.
constexpr u32 kStride = arch::kPollsPerCheck / 16;
// One block moves several times as much, so the deputy adds only a part of the wait that led to it.
constexpr u64 kBytesPerNsOfPatience = 4;

// The smallest kernel is for blocking exchanges, whose time would show every test of this.
template <u32 Capacity>
SW_FN bool has_started(const TransferLaunch<Capacity>& all) {
  return Capacity != 2 && all.launch.flags & kResumes;
}

template <u32 Capacity>
SW_FN bool is_in_background(const TransferLaunch<Capacity>& all) {
  return has_started(all) && all.launch.flags & kBackground;
}

// A slot of plain data holds `launch.slice` packs, and one of packets an eighth of that.
SW_FN u32 packet_gap(const Launch& launch) { return launch.slice / 8; }

// The channel that `block` of rank `at` has with the same block of rank `with`.
template <u32 Capacity>
SW_FN Channel& channel_of(const TransferLaunch<Capacity>& all, u32 at, u32 with, u32 block) {
  u64 bytes = sizeof(Channel) + (2 * all.launch.slice + 4 * packet_gap(all.launch)) * sizeof(Pack);
  return *(Channel*)(all.channels.base + at * all.channels.stride + (with * all.launch.tile + block) * bytes);
}

template <u32 Capacity>
class Transfer {
  static constexpr bool kHasList = Capacity == kListed;
  struct Shared { Progress of[kHasList ? kMaxMessages : Capacity]; };

 public:
  explicit SW_FN Transfer(const TransferLaunch<Capacity>& all)
      : all_(all), launch_(all.launch), call_(launch_, is_in_background(all) ? Call::kAside : Call::kInTurns),
        progress_(arch::block_shared<Shared>().of) {}

  SW_FN void run() {
    if (resumes() || kHasList) for_own([&](u32 m) { begin(m, m), go_on(m); });
    if ((resumes() || kHasList || !try_at_once()) && !see_through()) return;
    if (is_in_background(all_) || !call_.finish(block_)) return;
    u32 length = all_.count;
    if constexpr (kHasList) length = all_.length;
    SW_NO_UNROLL for (u32 m = 0; m < length; ++m) {
      const Message& message = all_.messages[m];
      if (!message.sends && message.role == kAwaited) packs(message).poison(block_);
    }
  }

 private:
  SW_FN bool resumes() const { return has_started(all_); }
  SW_FN const Message& at(u32 m) const { return all_.messages[kHasList ? progress_[m].index : m]; }
  SW_FN Channel& home(u32 block) const { return channel_of(all_, launch_.rank, launch_.rank, block); }

  SW_FN Mark& mark(u32 m) const {
    u32 row = at(m).row, page = 0;
    if (row < kMaxMessages) return launch_.status->marks[row][call_.index()];
    while (row >> (page + 1) >= kMaxMessages) ++page;
    Mark* rows = (Mark*)arch::load_relaxed((u64*)&launch_.status->more_marks[page]);
    return rows[u64(row - (kMaxMessages << page)) * kMaxBlocks + call_.index()];
  }

  // Takes up a message at its start, or at its mark.
  SW_FN void begin(u32 m, u32 index) {
    if (kHasList) progress_[m].index = index;
    const Message& message = at(m);
    u64& chunk = progress_[m].chunk = call_.index();
    if (!message.ticket || is_done(m)) return;
    u64 state = arch::load_relaxed(&mark(m).state), marked = arch::load_relaxed(&mark(m).chunk);
    if (state == 2 * message.ticket) chunk = marked;
    if (state > 2 * message.ticket) chunk = packs(message).count() + 1;
  }

  SW_FN void go_on(u32 m) {
    SW_NO_UNROLL while (kHasList && is_done(m) && at(m).after) begin(m, at(m).after - 1);
  }

  SW_FN void leave_marks() {
    for_own([&](u32 m) {
      if (!at(m).ticket || is_done(m)) return;
      arch::store_relaxed(&mark(m).chunk, progress_[m].chunk);
      arch::store_relaxed(&mark(m).state, 2 * at(m).ticket);
    });
    block_.sync();
    if (block_.index()) return;
    if (!all_.turns) arch::store_relaxed(&home(call_.index()).served, call_.tag());
    arch::store_release(&home(call_.index()).lock, 0);
  }

  // Short messages, each with a channel to itself, need one turn. Once every send has a free slot,
  // nothing waits for this block, so it can poll the packets without first polling their headers.
  SW_FN bool try_at_once() {
    bool able = true;
    for_own([&](u32 m) {
      const Message& message = at(m);
      progress_[m].chunk = arch::block_index();
      progress_[m].ready = !is_done(m);
      able &= message.in_packets && !message.after && (poll(m, false) || is_done(m));
      able = able && !is_time_to_scrub(progress_[m].number);
      able &= packs(message).count() <= u64(message.chunk) * launch_.tile;
    });
    if (!block_.all(able && call_.ok())) return false;
    take_turn();
    // What a turn has done before it broke off can be done again, since it has scrubbed nothing.
    return call_.ok() || !call_.recover(block_);
  }

  // Runs until the launch needs nothing more of this block. False if it has left that to the deputy.
  SW_FN bool see_through() {
    for (Waiting waiting{};;) {
      bool is_over = keep_turning(waiting);
      if (!is_over) hand_over();
      else if (resumes()) leave_marks();
      if (call_.is_deputy()) {
        if (!call_.rotate(block_, is_over)) return true;
        take_over();
      } else if (is_over || call_.give_way(block_)) {
        return is_over;
      } else if (call_.is_deputy()) {
        waiting.polls = 0;
      }
    }
  }

  // True once the turns are over, or have failed. False if they have stalled.
  SW_FN bool keep_turning(Waiting& waiting) {
    bool moved = true;
    u64 stalled_since = 0;
    for (u32 turn = 0; call_.commit(block_); ++turn) {
      if ((moved || resumes()) && is_over(turn)) break;
      u32 awaited = kMaxRanks;
      bool idle = true;
      for_own([&](u32 m) {
        bool active = is_active(m);
        idle &= !(progress_[m].ready = active && poll(m, true));
        // A send fills both slots before it needs its peer.
        if (progress_[m].ready && progress_[m].chunk < (at(m).sends ? 3 : 1) * launch_.tile) call_.note_arrival(waiting.polls);
        if (active && awaited == kMaxRanks && !is_optional(m)) awaited = at(m).peer;
      });
      if (!idle) waiting = {};
      else if (awaited != kMaxRanks) call_.idle(awaited, waiting.polls += call_.is_deputy() ? kStride : 1, waiting.deadline);
      else if (resumes()) arch::relax();
      moved = !block_.all(idle) && call_.settle(block_);
      if (moved) take_turn(), stalled_since = 0;
      else if (call_.is_deputy() || ((turn + 1) % kStride == 0 && is_out_of_patience(stalled_since))) return !call_.settle(block_);
    }
    return true;
  }

  SW_FN bool is_out_of_patience(u64& since) {
    if (all_.turns || arch::block_count() == 1) return false;
    u64 now = arch::clock_ns();
    if (!since) since = now;
    bool is_out = true;
    for_own([&](u32 m) { is_out &= is_done(m) || now - since >= kPatienceNs + at(m).bytes / kBytesPerNsOfPatience; });
    return block_.all(is_out);
  }

  SW_FN Pair* handed_over() const { return launch_.state->handed_over[call_.index()]; }

  SW_FN void hand_over() {
    for_own([&](u32 m) { arch::store_relaxed(handed_over() + m, Pair{progress_[m].chunk, kHasList ? progress_[m].index : m}); });
    block_.sync();
  }

  SW_FN void take_over() {
    for_own([&](u32 m) {
      Pair progress = arch::load_relaxed(handed_over() + m);
      progress_[m].chunk = progress.first, progress_[m].index = progress.second;
    });
  }

  // A block with only optional messages left stays while any other block is needed, since a peer
  // may want those first.
  SW_FN bool is_over(u32 turn) {
    bool done = true, served = true;
    for_own([&](u32 m) { done &= is_done(m), served &= is_done(m) || is_optional(m); });
    if (block_.all(done)) return true;
    if (!resumes()) return false;
    if (all_.turns) return turn == all_.turns;
    if (!block_.all(served)) return false;
    if (block_.index() == 0) arch::store_relaxed(&home(call_.index()).served, call_.tag());
    SW_NO_UNROLL for (u32 other = block_.index(); other < arch::block_count(); other += block_.size()) {
      served &= arch::load_relaxed(&home(other).served) == call_.tag();
    }
    return block_.all(served);
  }

  SW_FN bool is_optional(u32 m) const { return resumes() && at(m).role == kOptional; }

  // Moves a chunk of every message that is ready. Sends come first, since a peer waits for them.
  SW_FN void take_turn() {
    SW_NO_UNROLL for (u32 i = 0; i < 2 * all_.count; ++i) {
      u32 m = least<u32>(i, i - all_.count);
      if (progress_[m].ready && at(m).sends == (i == m)) move(m);
    }
    if (!call_.settle(block_)) return;
    for_own([&](u32 m) {
      if (progress_[m].ready) post(m);
    });
  }

  template <class Visit>
  SW_FN void for_own(Visit visit) {
    SW_NO_UNROLL for (u32 m = block_.index(); m < all_.count; m += block_.size()) visit(m);
  }

  static SW_FN Packs packs(const Message& message) {
    return {message.data, message.misfit, message.layout, {0, message.bytes}};
  }

  // Even an empty message has one chunk, for its signature.
  SW_FN bool is_done(u32 m) const {
    const Message& message = at(m);
    return progress_[m].chunk && progress_[m].chunk * message.chunk >= packs(message).count();
  }

  SW_FN bool is_active(u32 m) const {
    if (is_done(m)) return false;
    SW_NO_UNROLL while (!kHasList && at(m).after) {
      m = at(m).after - 1;
      if (!is_done(m)) return false;
    }
    return true;
  }

  SW_FN u32 packet_gap() const { return ::packet_gap(launch_); }
  SW_FN Channel& channel(u32 at, u32 with) const { return channel_of(all_, at, with, call_.index()); }

  SW_FN Pair* packet_slot(Channel& channel, u64 number) const {
    return (Pair*)(&channel + 1) + number % 2 * 2 * packet_gap();
  }

  SW_FN Pack* data_slot(Channel& channel, u64 number) const {
    return (Pack*)(&channel + 1) + 4 * packet_gap() + number % 2 * launch_.slice;
  }

  // Whether the message's next chunk has a free slot, or has arrived if `arrival` is asked for.
  SW_FN bool poll(u32 m, bool arrival) {
    const Message& message = at(m);
    const Channel& own = channel(launch_.rank, message.peer);
    u64 number = arch::load_relaxed(message.sends ? &own.sent : &own.received) + 1;
    if (message.sends) {
      u64 taken = arch::load_acquire(&own.taken);
      return (progress_[m].number = number) - taken <= 2;
    }
    progress_[m].number = number;
    if (!arrival) return true;
    Pair even = arch::load_relaxed(&own.arrived[0]), odd = arch::load_relaxed(&own.arrived[1]);
    Pair header = number % 2 ? odd : even;
    if (!has_tag(header, tag_of(number))) return false;
    if (!message.in_packets) header = arch::load_acquire(&own.arrived[number % 2]);
    call_.expect(message.peer, joined(header), message.signature);
    return true;
  }

  SW_FN void move(u32 m) {
    const Message& message = at(m);
    Packs buffer = packs(message);
    u64 number = progress_[m].number, first = progress_[m].chunk * message.chunk;
    u32 count = least<u64>(message.chunk, buffer.count() - first), tag = tag_of(number);
    u32 me = launch_.rank, peer = message.peer;
    Channel& remote = message.sends ? channel(peer, me) : channel(me, peer);
    Pair* packets = packet_slot(remote, number);
    Pack* slot = data_slot(remote, number);
    if (message.in_packets && block_.index() == block_.size() - 1) {
      Pair *at = &remote.arrived[number % 2], header = split(tag, message.signature);
      if (message.sends) arch::store_relaxed(at, header);
      else call_.meet(peer, [&] { return has_tag(header = arch::load_relaxed(at), tag); });
      call_.expect(peer, joined(header), message.signature);
    }
    if (!message.in_packets && count && buffer.is_whole(first + count - 1)) {
      Pack *from = message.sends ? buffer.at(first) : slot, *to = message.sends ? slot : buffer.at(first);
      sweep<kCopyDepth, u32>(block_.index(), block_.size(), count, [&](u32 i) { return arch::load(from + i); },
                             [&](u32 i, Pack pack) { arch::store(to + i, pack); });
    } else {
      SW_NO_UNROLL for (u32 i = block_.index(); i < count; i += block_.size()) {
        if (!message.sends) {
          buffer.store(first + i, message.in_packets ? receive_packet(call_, peer, packets + i, packet_gap(), tag)
                                                     : arch::load(slot + i));
        } else if (message.in_packets) {
          send_packet(packets + i, packet_gap(), tag, buffer.load(first + i));
        } else {
          arch::store(slot + i, buffer.load(first + i));
        }
      }
    }
    if (!message.sends && is_time_to_scrub(number)) {
      block_.sync();
      clear(block_, packets, packets + 2 * packet_gap());
      arch::let_stores_land();
    }
  }

  SW_FN void post(u32 m) {
    const Message& message = at(m);
    Channel &own = channel(launch_.rank, message.peer), &theirs = channel(message.peer, launch_.rank);
    u64 number = progress_[m].number;
    if (!message.sends) {
      arch::store_finished(&theirs.taken, number);
    } else if (!message.in_packets) {
      arch::store_release(&theirs.arrived[number % 2], split(tag_of(number), message.signature));
    }
    arch::store_relaxed(message.sends ? &own.sent : &own.received, number);
    progress_[m].chunk += launch_.tile;
    if (resumes() && message.ticket && is_done(m)) arch::store_release(&mark(m).state, 2 * message.ticket + 1);
    go_on(m);
  }

  const TransferLaunch<Capacity>& all_;
  const Launch& launch_;
  Block block_;
  Call call_;
  Progress* progress_;
};

// The lock comes before the look at the fault word. So once a failed wait has ended, and its buffer
// may be gone, no kernel in the background touches that.
template <u32 Capacity>
SW_FN void transfer(const TransferLaunch<Capacity>& all) {
  if (has_started(all)) {
    Block block;
    arch::await_earlier_kernels();
    u64* lock = &channel_of(all, all.launch.rank, all.launch.rank, arch::block_index()).lock;
    while (!block.all(block.index() || !arch::exchange(lock, 1))) {
      if (all.launch.flags & kBackground) return;
      arch::relax();
    }
  }
  Transfer<Capacity>(all).run();
}

}  // namespace

// A launch takes time for each byte of its parameter, so there are three sizes, and a list.
SW_KERNEL(transfer_2, kBulkThreads, TransferLaunch<2>, all) { transfer(all); }
SW_KERNEL(transfer_16, kBulkThreads, TransferLaunch<16>, all) { transfer(all); }
SW_KERNEL(transfer_128, kBulkThreads, TransferLaunch<128>, all) { transfer(all); }
SW_KERNEL(transfer_list, kBulkThreads, TransferLaunch<kListed>, all) { transfer(all); }

SW_KERNEL(write_list, kBulkThreads, ListPiece, piece) {
  arch::await_earlier_kernels();
  Block block;
  SW_NO_UNROLL for (u32 m = block.index(); m < piece.count; m += block.size()) piece.to[m] = piece.messages[m];
}
