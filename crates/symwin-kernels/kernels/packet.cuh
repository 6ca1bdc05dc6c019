// Flag-in-data messages. Each 8-byte word holds 4 bytes of data and the call's tag, and arrives
// whole, so the receiver polls the data itself: one trip, no fence, and nothing to clear.
#pragma once

#include "call.cuh"

namespace sw::collective {

// A table of packs in every rank's scratch, with rows of `launch.slice` packs. A pack travels as
// two Pairs, a row's length apart, so that a warp's accesses are contiguous.
class Mailbox {
 public:
  explicit SW_FN Mailbox(Call& call) : call_(call), length_(call.launch.slice) {}

  SW_FN void send(u32 peer, u32 row, u32 column, Pack pack) const {
    if (!call_.ok()) return;
    Pair data = bit_cast<Pair>(pack);
    Pair* at = slot(peer, row, column);
    arch::store_relaxed(at, call_.split(data.first));
    arch::store_relaxed(at + length_, call_.split(data.second));
  }

  // Waits for the pack that `peer` sends to this rank.
  SW_FN Pack receive(u32 peer, u32 row, u32 column) {
    const Pair* at = slot(call_.launch.rank, row, column);
    Pair low, high;
    call_.wait(peer, [&] {
      low = arch::load_relaxed(at), high = arch::load_relaxed(at + length_);
      return call_.fresh(low) & call_.fresh(high);
    });
    return {{u32(low.first), u32(low.second), u32(high.first), u32(high.second)}};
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
    u32 peer = launch_.rank + (index >> arch::log2(launch_.tile));
    u32 offset = index & (launch_.tile - 1);
    return {least(peer, peer - launch_.size), start_ + offset, offset};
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

// Runs a whole small call. For each tile, `load(item)` gives a pack, which `send(mailbox, item,
// pack)` passes on; then `complete(call, mailbox, tile)` waits and writes the output.
template <class Load, class Send, class Complete>
SW_FN void exchange_packets(const Launch& launch, Load load, Send send, Complete complete) {
  Block block;
  Tile tile(launch);
  // The first load is in flight while the call's number is read.
  arch::await_earlier_kernels();
  Pack pack = block.index() < tile.items() ? load(tile.item(block.index())) : Pack{};
  Call call(launch);
  Mailbox mailbox(call);
  call.send_headers(block);
  do {
    SW_NO_UNROLL for (u32 i = block.index(); i < tile.items(); i += block.size()) {
      if (i != block.index() || !tile.is_first()) pack = load(tile.item(i));
      send(mailbox, tile.item(i), pack);
    }
    if (tile.is_first()) call.check_headers(block);
    complete(call, mailbox, tile);
  } while (tile.advance() && call.settle(block));
  call.finish(block);
}

}  // namespace sw::collective
