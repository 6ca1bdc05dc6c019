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
  explicit SW_FN Tile(const Launch& launch)
      : launch_(launch), start_(arch::block_index() * launch.tile) {}

  SW_FN bool is_first() const { return start_ == arch::block_index() * launch_.tile; }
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
  u32 start_;
};

// Runs a whole small call. A tile at a time, it sends each peer its span of the input, to the row
// of this rank, and gives this rank's own to `keep(item, pack)`. Then `complete(call, mailbox,
// tile)` waits and writes the output. `notes` and `read` are those of the headers.
template <class Write, class Read, class Keep, class Complete>
SW_FN void exchange_packets(const Launch& launch, Write notes, Read read, Keep keep, Complete complete) {
  Block block;
  Tile tile(launch);
  auto has = [&](Item item) { return item.column < input_for(launch, item.peer).count(); };
  auto load = [&](Item item) { return has(item) ? input_for(launch, item.peer).load(item.column) : Pack{}; };
  // The first load is in flight while the call's number is read.
  arch::await_earlier_kernels();
  Pack pack = block.index() < tile.items() ? load(tile.item(block.index())) : Pack{};
  Call call(launch);
  Mailbox mailbox(call);
  call.send_headers(block, notes);
  do {
    SW_NO_UNROLL for (u32 i = block.index(); i < tile.items(); i += block.size()) {
      Item item = tile.item(i);
      if (i != block.index() || !tile.is_first()) pack = load(item);
      if (!has(item)) continue;
      if (item.peer == launch.rank) keep(item, pack);
      else mailbox.send(item.peer, launch.rank, item.column, pack);
    }
    if (tile.is_first()) call.check_headers<decltype(notes(0))::kCount>(block, read);
    complete(call, mailbox, tile);
  } while (tile.advance() && call.settle(block));
  call.finish(block);
}

}  // namespace sw::collective
