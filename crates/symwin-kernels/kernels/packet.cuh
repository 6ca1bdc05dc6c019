// Flag-in-data messages. Each 8-byte word holds 4 bytes of data and a tag, and arrives whole, so
// the receiver polls the data itself: one trip, no fence, and nothing to clear.
#pragma once

#include "call.cuh"

namespace sw::collective {

// A pack travels as two Pairs, `gap` apart, so that a warp's accesses are contiguous.
SW_FN void send_packet(Pair* at, u32 gap, u32 tag, Pack pack) {
  Pair data = bit_cast<Pair>(pack);
  arch::store_relaxed(at, split(tag, data.first));
  arch::store_relaxed(at + gap, split(tag, data.second));
}

SW_FN Pack receive_packet(Call& call, u32 peer, const Pair* at, u32 gap, u32 tag) {
  Pair low, high;
  call.wait(peer, [&] {
    low = arch::load_relaxed(at), high = arch::load_relaxed(at + gap);
    return has_tag(low, tag) & has_tag(high, tag);
  });
  return bit_cast<Pack>(Pair{joined(low), joined(high)});
}

// A table of packs in every rank's scratch, with rows of `launch.slice` packs.
class Mailbox {
 public:
  explicit SW_FN Mailbox(Call& call) : call_(call), length_(call.launch.slice) {}

  SW_FN void send(u32 peer, u32 row, u32 column, Pack pack) const {
    if (call_.ok()) send_packet(slot(peer, row, column), length_, call_.tag(), pack);
  }

  // Waits for the pack that `peer` sends to this rank.
  SW_FN Pack receive(u32 peer, u32 row, u32 column) {
    return receive_packet(call_, peer, slot(call_.launch.rank, row, column), length_, call_.tag());
  }

 private:
  SW_FN Pair* slot(u32 rank, u32 row, u32 column) const {
    return call_.half(rank).packets + (2 * row * length_ + column);
  }

  Call& call_;
  u32 length_;
};

// One thread's share of a small exchange: one column of the mailbox, with one peer.
struct Item {
  u32 peer, column;
  // The column within the tile.
  u32 offset;
};

// A block takes `launch.tile` columns at a time, a power of two. A short call's time is the length
// of its longest chain of instructions, so each peer gets threads of its own.
class Tile {
 public:
  SW_FN Tile(const Launch& launch, u32 block) : launch_(launch), block_(block), start_(block * launch.tile) {}

  SW_FN bool is_first() const { return start_ == block_ * launch_.tile; }
  SW_FN bool advance() { return (start_ += arch::block_count() * launch_.tile) < launch_.slice; }

  // Item number `index`. This rank's own come first, and fall to the threads that check headers.
  SW_FN Item item(u32 index) const {
    u32 hops = index >> arch::log2(launch_.tile), offset = index & (launch_.tile - 1);
    return {after(launch_.rank, hops, launch_.size), start_ + offset, offset};
  }

  SW_FN u32 items() const { return launch_.size * launch_.tile; }

  template <class Visit>
  SW_FN void for_each(Block block, Visit visit) const {
    SW_NO_UNROLL for (u32 i = block.index(); i < items(); i += block.size()) visit(item(i));
  }

 private:
  const Launch& launch_;
  u32 block_, start_;
};

SW_FN bool has_input(const Launch& launch, Item item) { return item.column < input_for(launch, item.peer).count(); }

// A thread's first pack of input. If that is whole, its address is worked out while the kernel before
// may still be running, and it is loaded beside the call's number.
class Preload {
 public:
  SW_FN Preload(const Packs& input, u32 column, bool is_wanted)
      : from_(is_wanted && input.is_whole(column) ? input.at(column) : nullptr) {}

  SW_FN void begin() {
    if (from_) pack_ = arch::load(from_);
  }

  // That pack if this `is_first` and it was whole, or else what `load()` gives.
  template <class Load>
  SW_FN Pack or_else(bool is_first, Load load) const { return is_first && from_ ? pack_ : load(); }

 private:
  const Pack* from_;
  Pack pack_{};
};

// A block's turn in a call that goes by tiles.
template <void (*take_turn)(Call&, const Preload&)>
struct TileTurn {
  Preload first;

  SW_FN TileTurn(const Launch& launch, u32 block) : TileTurn(launch, Tile(launch, block)) {}
  SW_FN void take(Call& call) const { take_turn(call, first); }

 private:
  SW_FN TileTurn(const Launch& launch, Tile tile) : TileTurn(launch, tile.item(Block().index()), Block().index() < tile.items()) {}
  SW_FN TileTurn(const Launch& launch, Item item, bool exists) : first(input_for(launch, item.peer), item.column, exists) {}
};

// One block's turn in a small call. A tile at a time, it sends each
// peer its span of the input, to the row of this rank, and gives this rank's own to `keep(item, pack)`.
// Then `complete(mailbox, tile)` waits and writes the output, and commits before it may overwrite the
// input. `notes` and `read` are those of the headers.
template <class Write, class Read, class Keep, class Complete>
SW_FN void exchange_packets(Call& call, const Preload& first, Write notes, Read read, Keep keep, Complete complete) {
  const Launch& launch = call.launch;
  Block block;
  Tile tile(launch, call.index());
  Mailbox mailbox(call);
  call.send_headers(block, notes);
  do {
    SW_NO_UNROLL for (u32 i = block.index(); i < tile.items(); i += block.size()) {
      Item item = tile.item(i);
      if (!has_input(launch, item)) continue;
      Pack pack = first.or_else(i == block.index() && tile.is_first(), [&] { return input_for(launch, item.peer).load(item.column); });
      if (item.peer == launch.rank) keep(item, pack);
      else mailbox.send(item.peer, launch.rank, item.column, pack);
    }
    if (tile.is_first()) call.check_headers<decltype(notes(0))::kCount>(block, read);
    complete(mailbox, tile);
  } while (tile.advance() && call.settle(block));
}

// One thread's column in the mailboxes of all N ranks, which have a row for each rank but their own.
// The rows of a warp's columns lie side by side, so that they are at constant distances.
template <u32 N>
class ColumnMailbox {
  static constexpr u32 kGap = arch::kLanes, kRows = N > 1 ? N - 1 : 1;

 public:
  SW_FN ColumnMailbox(const Launch& launch, u32 column) {
    u32 me = launch.rank, slot = column / kGap * (2 * kRows * kGap) + column % kGap;
    inbox_ = scratch_of(launch, me).halves[0].packets + slot;
    SW_UNROLL for (u32 row = 0; row + 1 < N; ++row) {
      outboxes_[row] = scratch_of(launch, row + (row >= me)).halves[0].packets + (slot + (me - (row < me)) * 2 * kGap);
    }
  }

  // The call's number is not known yet, so this fetches the inbox in both halves.
  SW_FN void prefetch() const {
    SW_UNROLL for (u32 gaps = 0; gaps < 2 * kRows; ++gaps) {
      arch::prefetch(inbox_ + gaps * kGap), arch::prefetch(inbox_ + gaps * kGap + sizeof(Half) / sizeof(Pair));
    }
  }

  // Sends `own` to every peer, and waits for theirs. They are polled together, so that takes one trip in
  // whatever order they come. It uses the column `skip` further on, a multiple of the lanes.
  SW_FN void share(Call& call, u32 skip, Pack own, Pack (&packs)[N]) const {
    u32 me = call.launch.rank, tag = call.tag(), offset = tag % 2 * (sizeof(Half) / sizeof(Pair)) + skip * 2 * kRows;
    SW_UNROLL for (u32 row = 0; row + 1 < N; ++row) send_packet(outboxes_[row] + offset, kGap, tag, own);
    Pack got[kRows] = {};
    call.wait_for_all([&] {
      u32 missing = N;
      SW_UNROLL for (u32 row = 0; row + 1 < N; ++row) {
        const Pair* at = inbox_ + offset + row * 2 * kGap;
        Pair low = arch::load_relaxed(at), high = arch::load_relaxed(at + kGap);
        missing = (has_tag(low, tag) & has_tag(high, tag)) ? missing : row + (row >= me);
        got[row] = bit_cast<Pack>(Pair{joined(low), joined(high)});
      }
      return missing;
    });
    SW_UNROLL for (u32 rank = 0; rank < N; ++rank) {
      SW_UNROLL for (u32 k = 0; k < 4; ++k) {
        u32 before = got[least(rank, kRows - 1)].word[k], behind = got[rank ? rank - 1 : 0].word[k];
        packs[rank].word[k] = rank == me ? own.word[k] : rank < me ? before : behind;
      }
    }
  }

 private:
  const Pair* inbox_;
  Pair* outboxes_[kRows];
};

// Runs a whole small call. Further turns have a copy of their own, since a loop or a call here would
// slow the first by a tenth.
template <class Turn>
SW_FN void run_with_packets(const Launch& launch) {
  Turn own(launch, arch::block_index());
  Call call(launch, Call::kInTurns, [&] { own.first.begin(); });
  own.take(call);
  if (call.settle(Block())) return void(call.conclude(Block()));
  for (Call again = Call::after_break(launch); again.find_turn(Block());) {
    Turn turn(launch, again.index());
    turn.first.begin(), turn.take(again);
  }
}

}  // namespace sw::collective
