// The sender's view of a dispatch: the rank and the row of each of its own tokens' choices. It
// decides what goes where, and moves nothing.
#pragma once

#include "moe/route.cuh"
#include "moe/signal.cuh"

namespace sw::experts {

// For the choices of as many pieces as fit, a row or null, and a weight.
template <class Weight>
struct DeparturesMemory {
  static constexpr u32 kChoices = 32 * kScale;
  char* rows[kChoices];
  Weight weights[kChoices];
};

// Where one choice went. One that went nowhere has kNoRow.
struct Departure {
  u32 token, k, rank, row;
  // An earlier choice has the same row; the rank takes pushes; this block has the first segment.
  bool repeats, pushed, leads;
  // It names an expert that the dispatch did not.
  bool is_unsent;
};

// Visits this block's share of the rank's tokens. A thread calls locate(departure) for each choice,
// which gives an address or null. Then a warp calls move(token, segment, addresses, weights).
// The weights are the dispatch's, unless the launch `has_weights` of its own. With those it may have ids
// too, and each then stands for a choice of the dispatch that has the same expert.
template <class Weight, class Locate, class Move>
SW_FN void sweep_departures(const Slot& slot, const Steps& steps, DeparturesMemory<Weight>& memory,
                            Divisor segments, bool has_weights, Locate locate, Move move) {
  Block block;
  const ExpertsLaunch& job = slot.job;
  Share share(slot, job.tokens, segments);
  u32 held = memory.kChoices / job.top_k;
  SW_NO_UNROLL for (u32 first = 0; first < share.pieces; first += held) {
    u32 pieces = least(held, share.pieces - first);
    if (first) block.sync();
    SW_NO_UNROLL for (u32 i = block.index(); i < pieces * job.top_k; i += block.size()) {
      u32 piece = first + i / job.top_k, token = share.item(piece), k = i % job.top_k;
      const Entry* entries = slot.at<Entry>(slot.me, job.map.entries) + token * job.top_k;
      Entry entry = entries[k];
      Weight weight = has_weights ? read<Weight>(slot, job.weights, token, k, job.top_k)
                                  : slot.at<Weight>(slot.me, job.map.weights)[token * job.top_k + k];
      i64 id = has_weights && job.ids.data ? id_of(slot, token, k) : entry.id;
      if (id != entry.id) {
        entry = {-1, 0};
        SW_NO_UNROLL for (u32 other = 0; other < job.top_k && id != entry.id; ++other) {
          if (entries[other].id == id) entry = entries[k = other];
        }
      }
      u32 rank = u32(entry.id) / job.share, base = 0, row = kNoRow;
      if (u32(entry.id) < job.experts && !steps.is_masked(rank)) {
        u32* bases = slot.is_remote(rank) ? slot.port<u32>(job.map.bases) : slot.at<u32>(slot.me, job.map.bases);
        base = bases[slot.by_expert() ? entry.id : rank];
        row = (base & ~kPush) + (entry.position & ~kRepeat);
      }
      // What a peer wrote is checked before it forms an address.
      u32 rows = slot.is_remote(rank) ? slot.remote().return_rows : rank == slot.me ? job.capacity : job.room;
      if (row >= rows) row = kNoRow;
      bool repeats = entry.position & kRepeat, pushed = base & kPush, leads = share.first_segment(piece) == 0;
      memory.rows[i] = locate(Departure{token, k, rank, row, repeats, pushed, leads, id != entry.id});
      memory.weights[i] = weight;
    }
    block.sync();
    SW_NO_UNROLL for (u32 unit = warp(); unit < pieces * share.span; unit += warps()) {
      u32 piece = unit / share.span;
      move(share.item(first + piece), share.first_segment(first + piece) + unit % share.span,
           memory.rows + piece * job.top_k, memory.weights + piece * job.top_k);
    }
  }
}

}  // namespace sw::experts
