// Flag-in-data messages. Each 8-byte word holds 4 bytes of data and the call's tag, and arrives
// whole, so the receiver polls the data itself: one trip, no fence, and nothing to clear.
#pragma once

#include "call.cuh"

namespace sw::collective {

// The threads that move packets. The last warp of each block is not among them: it checks the
// headers meanwhile. Consecutive warps are in different blocks, so a short range uses every SM.
struct Carriers {
  SW_FN u32 per_block() const { return arch::thread_count() - arch::kLanes; }
  SW_FN bool member() const { return arch::thread_index() < per_block(); }
  SW_FN u32 size() const { return per_block() * arch::block_count(); }
  SW_FN u32 index() const {
    u32 warp = arch::thread_index() / arch::kLanes, lane = arch::thread_index() % arch::kLanes;
    return (warp * arch::block_count() + arch::block_index()) * arch::kLanes + lane;
  }
};

// Runs `carry` on the carriers, checks that the ranks agree, and finishes the call.
template <class Carry>
SW_FN void with_carriers(Call& call, Carry carry) {
  Carriers carriers;
  if (carriers.member()) {
    carry(carriers);
  } else {
    u32 lane = arch::thread_index() - carriers.per_block(), size = call.launch.size;
    SW_NO_UNROLL for (u32 peer = lane; peer < size; peer += arch::kLanes) call.send_header(peer);
    SW_NO_UNROLL for (u32 peer = lane; peer < size; peer += arch::kLanes) call.check_header(peer);
  }
  call.finish(Block());
}

// A table of packs in every rank's scratch. A pack travels as two Pairs, a row's length apart,
// so that a warp's accesses are contiguous.
class Mailbox {
 public:
  SW_FN Mailbox(Call& call, u32 row_length) : call_(call), length_(row_length) {}

  SW_FN void send(u32 peer, u32 row, u32 column, Pack pack) const {
    if (!call_.ok()) return;
    Pair data = bit_cast<Pair>(pack);
    Pair* at = slot(peer, row, column);
    arch::store_relaxed(at, call_.split(data.first));
    arch::store_relaxed(at + length_, call_.split(data.second));
  }

  // Waits for `column` of the rows from `first_row` on, which `first_peer` and the ranks after it
  // send. Nothing is sent to oneself: that row gets `own`.
  template <u32 Count>
  SW_FN void receive(u32 first_peer, u32 first_row, u32 column, Pack own, Pack (&packs)[Count]) {
    u32 me = call_.launch.rank, late = 0;
    call_.wait([&] {
      Pair low[Count], high[Count];
      SW_UNROLL for (u32 k = 0; k < Count; ++k) {
        const Pair* at = slot(me, first_row + k, column);
        if (first_peer + k == me) continue;
        low[k] = arch::load_relaxed(at), high[k] = arch::load_relaxed(at + length_);
      }
      late = kMaxRanks;
      SW_UNROLL for (u32 k = 0; k < Count; ++k) {
        packs[k] = own;
        if (first_peer + k == me) continue;
        if (!(call_.fresh(low[k]) & call_.fresh(high[k]))) late = first_peer + k;
        packs[k] = {{u32(low[k].first), u32(low[k].second), u32(high[k].first), u32(high[k].second)}};
      }
      return late == kMaxRanks;
    }, [&] { return late; });
  }

 private:
  SW_FN Pair* slot(u32 rank, u32 row, u32 column) const {
    return call_.half(rank).packets + (2 * row * length_ + column);
  }

  Call& call_;
  u32 length_;
};

}  // namespace sw::collective
