// The collectives that move bytes: broadcast, gather, scatter, all-gather and all-to-all. They
// differ only in their spans: rank s's input for rank r goes to rank r's output for rank s.
#include "packet.cuh"

using namespace sw;
using namespace sw::collective;

namespace {

// Where a block stages a pair's packs among those of its round, and how many.
struct Row {
  u16 start, width;
};

// What a rank tells a peer of the rows in its scratch, when counts are uneven.
struct Staging {
  Row row;
  u32 rounds;
};

// What the headers of a bulk call say.
struct Peers {
  Pack* span[kMaxRanks];
  Staging staging[kMaxRanks];
};

// A span with this many packs for each block keeps the memory busy by itself.
constexpr u64 kStreamPacks = 4096;

// A chunk is one row's width of every span, and blocks take chunks in turn. A sender stages it in its
// own scratch or, with kOnlyWrites, in the receiver's. With even counts, all rows have `launch.slice`.
template <class Spans>
class Bulk {
 public:
  SW_FN Bulk(Call& call, Spans spans)
      : call_(call), launch_(call.launch), spans_(spans), peers_(arch::block_shared<Peers>()) {}

  SW_FN void take_turn() {
    call_.send_headers(block_, [&](u32 peer) { return notes(peer); });
    // A rank that offers no window knows that the call is staged, and need not wait to begin.
    bool met = place().word || (kUneven && only_writes());
    direct_ = met && meet();
    u64 longest = kUneven ? launch_.output.part : launch_.input.part;
    bool streams = direct_ && (fans_out() || longest >= arch::block_count() * (kStreamPacks * sizeof(Pack)));
    if (streams) stream();
    u32 lag = direct_ ? 0 : relays() ? 2 * kLag : kLag;
    for (u32 round = 0; !streams && call_.settle(block_); ++round) {
      // Peers await every round that has sent or relayed a chunk.
      bool is_awaited = !direct_ && round && (round + kLag <= lag || !is_done_after(round + kLag - lag - 1));
      call_.run_round(round, is_awaited, [&] {
        if ((!direct_ || pushes()) && !(round && is_done_after(round))) send(round);
        if (relays() && !direct_ && round >= kLag) relay(round - kLag);
        if ((!direct_ || !pushes()) && round >= lag) receive(round - lag);
      });
      if (round == 0 && !met) meet();
      if (round >= lag && is_done_after(round + 1 - lag)) break;
    }
    if (direct_) call_.leave_buffers(block_, pushes() || launch_.flags & kForwards);
  }

 private:
  static constexpr bool kUneven = Spans::kNotes > 1;

  SW_FN bool pushes() const { return launch_.flags & kPushes; }
  SW_FN bool common() const { return launch_.flags & kCommon; }
  SW_FN bool only_writes() const { return launch_.flags & kOnlyWrites; }
  SW_FN bool fans_out() const { return common() && (pushes() || launch_.flags & kForwards); }
  SW_FN bool spares_root() const { return launch_.spared_root; }
  SW_FN bool relays() const { return !kUneven && only_writes() && spares_root(); }
  // Whether one row serves all of a rank's receivers.
  SW_FN bool stages_once() const { return common() && (!only_writes() || launch_.flags & kForwards); }
  SW_FN const Place& place() const { return pushes() ? launch_.output_place : launch_.input_place; }
  SW_FN u64 signature_of(Span span) const {
    return launch_.signature | span.bytes >> arch::log2(launch_.input_layout.element_bytes);
  }

  SW_FN Notes<Spans::kNotes> notes(u32 peer) const {
    Span span = pushes() ? spans_.from(peer) : spans_.to(peer);
    u64 word = call_.offer(place(), peer);
    Notes<Spans::kNotes> notes{{word ? word + span.start / sizeof(Pack) : 0}};
    if constexpr (kUneven) notes.at[1] = signature_of(span), notes.at[2] = bit_cast<u64>(spans_.staging(peer));
    return notes;
  }

  // Checks the headers, and tells whether every rank offers the same window.
  SW_FN bool meet() {
    bool direct = true;
    call_.template check_headers<Spans::kNotes>(block_, [&](u32 peer, Notes<Spans::kNotes> notes) {
      direct &= locate(place(), peer, notes.at[0], peers_.span[peer]);
      if constexpr (kUneven) {
        call_.expect(peer, notes.at[1], signature_of(spans_.from(peer)));
        peers_.staging[peer] = bit_cast<Staging>(notes.at[2]);
      }
    });
    return block_.all(direct && call_.ok());
  }

  SW_FN bool is_done_after(u32 rounds) const {
    if (!kUneven) return u64(rounds) * arch::block_count() * launch_.slice * sizeof(Pack) >= launch_.input.part;
    bool is_done = true;
    SW_NO_UNROLL for (u32 peer = 0; peer < launch_.size; ++peer) is_done &= rounds >= peers_.staging[peer].rounds;
    return is_done;
  }

  SW_FN Row row_of(u32 sender, u32 receiver) const {
    u32 holder = only_writes() ? receiver : sender, other = only_writes() ? sender : receiver;
    if constexpr (kUneven) return holder == launch_.rank ? spans_.staging(other).row : peers_.staging[holder].row;
    else return {u16(stages_once() ? 0 : other * launch_.slice), 0};
  }
  SW_FN u32 width(u32 sender, u32 receiver) const { return kUneven ? row_of(sender, receiver).width : launch_.slice; }
  SW_FN u64 start(u32 round, u32 width) const { return (u64(round) * arch::block_count() + call_.index()) * width; }

  // The `row`th peer of a buffer. With all ranks, each starts at itself, to spread the load.
  SW_FN u32 peer(const Buffer& buffer, u32 row) const {
    return buffer.peers == 1 ? buffer.first_peer : after(launch_.rank, row, launch_.size);
  }

  // The rank in whose scratch a broadcast's root stages: the next. A root that is spared uses those of the
  // others in turn, and so sends each byte once.
  SW_FN u32 holder(u32 root, u32 round) const {
    u32 turn = spares_root() ? (round * arch::block_count() + call_.index()) % (launch_.size - 1) : 0;
    return after(root, 1 + turn, launch_.size);
  }

  // Where `sender` stages for `receiver`. A chunk that is relayed keeps its row for longer.
  SW_FN Pack* staged(u32 sender, u32 receiver, u32 round) const {
    u32 area = relays() ? call_.index() * 3 * kLag + round % (3 * kLag) : call_.index() * 2 * kLag + round % (2 * kLag);
    u32 rank = only_writes() ? receiver : sender;
    if (!kUneven && launch_.flags & kForwards && rank == sender) rank = holder(sender, round);
    return call_.half(rank).staging + (area * (stages_once() ? 1 : launch_.size) * launch_.slice + row_of(sender, receiver).start);
  }

  SW_FN Packs input(u32 peer) const { return input_in(launch_, spans_.to(peer)); }
  SW_FN Packs output(u32 peer) const { return output_in(launch_, spans_.from(peer)); }
  // Uneven spans are whole in every round or in none.
  SW_FN bool is_plain(const Buffer& buffer, u32 round) const {
    return are_whole(buffer, start(round, launch_.slice), launch_.slice);
  }
  // Whether this rank's own span goes straight from its input to its output.
  SW_FN bool skips_own(u32 round) const {
    return !direct_ && !stages_once() && is_plain(launch_.input, round) && is_plain(launch_.output, round);
  }

  template <Way kWay, class Describe>
  SW_FN void copy(u32 rows, Describe describe) const {
    if constexpr (kUneven) copy_uneven_runs<kWay>(Movers(), rows, describe);
    else copy_runs<kWay>(Movers(), rows, launch_.slice, describe);
  }

  // Calls `visit(row, column)`, one pack at a time, for rows of `width_of(row)`.
  template <class Width, class Visit>
  SW_FN void visit(u32 rows, Width width_of, Visit visit) const {
    if constexpr (kUneven) {
      SW_NO_UNROLL for (u32 row = 0; row < rows; ++row) {
        SW_NO_UNROLL for (u32 i = Movers().index(); i < width_of(row); i += Movers().size()) visit(row, i);
      }
    } else {
      visit_rows(Movers(), rows, launch_.slice, visit);
    }
  }

  // Long spans on windows, one after another. What many ranks want is read once and written to
  // all of them: an all-gather's input by its owner, and a slice of a broadcast by each rank.
  SW_FN void stream() const {
    const Buffer& buffer = pushes() ? launch_.input : launch_.output;
    u32 me = launch_.rank, size = launch_.size, root = launch_.output.peers ? launch_.output.first_peer : me;
    bool forwards = launch_.flags & kForwards, fans = fans_out();
    SW_NO_UNROLL for (u32 row = 0; row < (fans ? 1 : buffer.peers); ++row) {
      u32 other = forwards ? root : peer(buffer, row);
      Packs own = pushes() ? input(other) : output(other);
      const Pack* from = pushes() ? own.at(0) : peers_.span[other];
      Pack* to = pushes() ? peers_.span[other] : own.at(0);
      u64 packs = forwards ? launch_.input.part / sizeof(Pack) : own.count();
      u64 share = forwards ? ceil_div(packs, (size - spares_root()) * 32) * 32 : packs;
      u64 first = forwards ? share_of(launch_, me, size) * share : 0;
      sweep<kCopyDepth, u64>(
          first + call_.index() * block_.size() + block_.index(), arch::block_count() * block_.size(),
          least(first + share, packs), [&](u64 i) { return arch::load(from + i); },
          [&](u64 i, Pack pack) {
            if (!fans) return arch::store(to + i, pack);
            SW_NO_UNROLL for (u32 hop = 0; hop < size; ++hop) {
              u32 receiver = after(me, hop, size);
              if (!forwards || receiver != root) arch::store(peers_.span[receiver] + i, pack);
            }
          });
    }
  }

  // From the input to the rows or, directly, to the peers' outputs. A rank only offers a window if
  // all its spans are plain.
  SW_FN void send(u32 round) const {
    const Buffer& buffer = launch_.input;
    u32 me = launch_.rank, rows = stages_once() ? least<u32>(buffer.peers, 1) : buffer.peers;
    auto width_of = [&](u32 row) { return width(me, peer(buffer, row)); };
    if (is_plain(buffer, round)) {
      copy<kToScratch>(rows, [&](u32 row) {
        u64 first = start(round, width_of(row));
        u32 to = peer(buffer, row), packs = to == me && skips_own(round) ? 0 : input(to).count(first, width_of(row));
        return Run{input(to).at(first), direct_ ? peers_.span[to] + first : staged(me, to, round), packs};
      });
    } else {
      visit(rows, width_of, [&](u32 row, u32 i) {
        u64 index = start(round, width_of(row)) + i;
        u32 to = peer(buffer, row);
        if (index < input(to).count()) arch::store(staged(me, to, round) + i, input(to).load(index));
      });
    }
  }

  // The holder of a broadcast's chunk writes it to the rows of the other receivers.
  SW_FN void relay(u32 round) const {
    u32 me = launch_.rank, root = launch_.spared_root - 1, slice = launch_.slice;
    if (holder(root, round) != me) return;
    copy_runs<kFromScratch>(Movers(), launch_.size - 1, slice, [&](u32 row) {
      u32 to = after(me, row + 1, launch_.size), packs = to == root ? 0 : output(root).count(start(round, slice), slice);
      return Run{staged(root, me, round), staged(root, to, round), packs};
    });
  }

  // To the output, from the rows or, directly, from the peers' inputs.
  SW_FN void receive(u32 round) const {
    const Buffer& buffer = launch_.output;
    u32 me = launch_.rank;
    auto width_of = [&](u32 row) { return width(peer(buffer, row), me); };
    if (is_plain(buffer, round)) {
      copy<kFromScratch>(buffer.peers, [&](u32 row) {
        u64 first = start(round, width_of(row));
        u32 from = peer(buffer, row);
        Pack* source = direct_ ? peers_.span[from] + first : staged(from, me, round);
        if (from == me && skips_own(round)) source = input(me).at(first);
        return Run{source, output(from).at(first), output(from).count(first, width_of(row))};
      });
    } else {
      visit(buffer.peers, width_of, [&](u32 row, u32 i) {
        u64 index = start(round, width_of(row)) + i;
        u32 from = peer(buffer, row);
        if (index < output(from).count()) output(from).store(index, arch::load(staged(from, me, round) + i));
      });
    }
  }

  Block block_;
  Call& call_;
  const Launch& launch_;
  Spans spans_;
  Peers& peers_;
  bool direct_;
};

}  // namespace

#ifdef SW_UNEVEN

namespace {

// Here each header also says what is sent, for the receiver to check, and how the rank has shared
// out its scratch. All ranks take as many rounds as the one that needs the most.
struct Uneven {
  static constexpr u32 kNotes = 3;
  const UnevenLaunch& spans;
  SW_FN Span to(u32 peer) const { return between(spans.sends + peer); }
  SW_FN Span from(u32 peer) const { return between(spans.receives + peer); }
  SW_FN Staging staging(u32 peer) const {
    return {{spans.rows[peer], u16(spans.rows[peer + 1] - spans.rows[peer])}, spans.rounds};
  }
  static SW_FN Span between(const u64* at) { return {at[0], at[1] - at[0]}; }
};

}  // namespace

SW_KERNEL(move_uneven, kBulkThreads + arch::kLanes, UnevenLaunch, spans) {
  Call call(spans.launch, Call::kInTurns);
  do Bulk<Uneven>(call, {spans}).take_turn();
  while (call.find_turn(Block()));
}

#else

namespace {

// The spans of a call whose ranks all know each other's counts.
struct Even {
  static constexpr u32 kNotes = 1;
  const Launch& launch;
  SW_FN Span to(u32 peer) const { return span_of(launch.input, peer); }
  SW_FN Span from(u32 peer) const { return span_of(launch.output, peer); }
};

// One trip, with flags in the data. A thread reads a pack before it writes that column, so an
// all-to-all works in place.
SW_FN void one_shot(Call& call, const Preload& first) {
  const Launch& launch = call.launch;
  Packs own = output_for(launch, launch.rank);
  bool in_place = own.at(0) == input_for(launch, launch.rank).at(0);
  exchange_packets(
      call, first, [](u32) { return Notes<0>{}; }, [](u32, Notes<0>) {},
      [&](Item item, Pack pack) {
        if (!in_place && item.column < own.count()) own.store(item.column, pack);
      },
      [&](Mailbox& mailbox, const Tile& tile) {
        // A turn cannot be taken again once its input is overwritten.
        if (in_place && !(launch.flags & kCommon) && !call.commit(Block())) return;
        tile.for_each(Block(), [&](Item item) {
          Packs output = output_for(launch, item.peer);
          if (item.peer == launch.rank || item.column >= output.count()) return;
          output.store(item.column, mailbox.receive(item.peer, item.peer, item.column));
        });
      });
}

// At full bandwidth: one copy if every rank offers a window, else two through scratch.
SW_FN void bulk(Call& call) { Bulk<Even>(call, {call.launch}).take_turn(); }

}  // namespace

SW_KERNEL(move_one_shot, kPacketThreads, Launch, launch) { run_with_packets<TileTurn<one_shot>>(launch); }

SW_KERNEL(move_bulk, kBulkThreads + arch::kLanes, Launch, launch) {
  Call call(launch, Call::kInTurns);
  do bulk(call);
  while (call.find_turn(Block()));
}

#endif
