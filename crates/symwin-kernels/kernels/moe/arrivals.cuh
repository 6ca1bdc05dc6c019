// The receiver's view of a dispatch: which of the other ranks' tokens are for it, and their rows.
// It decides what goes where, and moves nothing.
#pragma once

#include "moe/rows.cuh"

namespace sw::experts {

// The choices of as many pieces as fit.
template <class Weight>
struct ArrivalsMemory {
  static constexpr u32 kChoices = 32 * kScale;
  // kRepeat is set in all but one of a token's choices that have the same row.
  u32 rows[kChoices];
  i32 experts[kChoices];
  Weight weights[kChoices];
  u32 origins[kChoices];
};

// A token of some rank, and its choices that are here.
template <class Weight>
struct Arrival {
  u32 source, token;
  const u32* rows;
  const i32* experts;
  const Weight* weights;
  u32 choices;

  // A bit for each choice that is the first with its row.
  SW_FN u32 leaders() const {
    u32 bits = 0;
    SW_NO_UNROLL for (u32 first = 0; first < choices; first += 8) {
      SW_UNROLL for (u32 k = 0; k < 8; ++k) {
        u32 choice = least(first + k, choices - 1);
        bits |= u32(!(rows[choice] & kRepeat)) << choice;
      }
    }
    return bits;
  }
};

class Arrivals {
 public:
  // `lengths` has the tokens of each rank, and zero for one that is masked.
  SW_FN Arrivals(const Slot& slot, const u32* lengths) : slot_(slot), job_(slot.job), lengths_(lengths) {}

  SW_FN u32 length(u32 source) const { return lengths_[source]; }

  // A local bin is the number of a local expert, or `share` for the whole rank.
  SW_FN u32 tally(u32 source, u32 bin) const {
    u32 tally = slot_.tally(slot_.me, source, bin);
    return lengths_[source] ? tally : 0;
  }

  // A bin's tokens from the ranks below `source`.
  SW_FN u32 before(u32 source, u32 bin) const {
    u32 count = 0;
    SW_NO_UNROLL for (u32 first = 0; first < source; first += 8) {
      u32 tallies[8];
      SW_UNROLL for (u32 k = 0; k < 8; ++k) {
        tallies[k] = slot_.tally(slot_.me, least(first + k, source - 1), bin);
      }
      SW_UNROLL for (u32 k = 0; k < 8; ++k) count += first + k < source && lengths_[first + k] ? tallies[k] : 0;
    }
    return count;
  }

  SW_FN u32 total(u32 bin) const { return before(slot_.ranks, bin); }

  // Where each zone of the grouped layout starts, and then where they end.
  SW_FN u32* zones() const {
    return slot_.at<u32>(slot_.me, job_.map.zones) + slot_.turn * (job_.share + 1);
  }

  // The row of the first token that `source` has for a bin.
  SW_FN u32 base(u32 source, u32 bin) const {
    if (slot_.is(kRankMajor)) return source * job_.max_tokens;
    u32 start = slot_.is(kExpertMajor) ? bin * slot_.ranks * job_.max_tokens : 0;
    return (slot_.is(kGrouped) ? zones()[bin] : start) + before(source, bin);
  }

  // Gives the rows that a compact layout needs. `partial` is shared memory, a word for each thread.
  SW_FN u32 lay_out(u32* partial) const {
    if (!slot_.is(kGrouped)) return slot_.is(kFlat) ? total(job_.share) : 0;
    Block block;
    u32 each = job_.local / block.size() + 1, first = block.index() * each,
        end = least(first + each, job_.local);
    auto padded = [&](u32 expert) { return (total(expert) + job_.alignment - 1) / job_.alignment * job_.alignment; };
    u32 start = 0;
    SW_NO_UNROLL for (u32 expert = first; expert < end; ++expert) start += padded(expert);
    partial[block.index()] = start;
    block.sync();
    if (first <= job_.local) {
      start = 0;
      SW_UNROLL_8 for (u32 other = 0; other < block.index(); ++other) start += partial[other];
      SW_NO_UNROLL for (u32 expert = first; expert < end; ++expert) {
        zones()[expert] = start, start += padded(expert);
      }
      if (first + each > job_.local) zones()[job_.local] = start;
    }
    block.sync();
    return zones()[job_.local];
  }

  // Visits this block's share of the tokens. If it `moves`, a warp calls move(arrival, leaders,
  // segment) for each segment of those for this rank. A thread calls note(arrival, k) for each choice.
  // Every rank takes the tokens in the same order, and from all ranks by turns.
  template <class Weight, class Move, class Note>
  SW_FN void sweep(ArrivalsMemory<Weight>& memory, bool moves, Move move, Note note) const {
    Block block;
    Divisor top_k = job_.top_k;
    u32 longest = 0, held = memory.kChoices / top_k;
    SW_UNROLL_8 for (u32 source = 0; source < slot_.ranks; ++source) {
      longest = longest < lengths_[source] ? lengths_[source] : longest;
    }
    Share share(slot_, longest * slot_.ranks, job_.segments);
    auto arrival = [&](u32 piece) {
      u32 origin = memory.origins[piece], first = piece * top_k;
      return Arrival<Weight>{origin % kMaxRanks, origin / kMaxRanks, memory.rows + first,
                             memory.experts + first, memory.weights + first, top_k};
    };
    SW_NO_UNROLL for (u32 first = 0; first < share.pieces; first += held) {
      u32 pieces = least(held, share.pieces - first);
      if (first) block.sync();
      SW_NO_UNROLL for (u32 i = block.index(); i < pieces * top_k; i += block.size()) {
        resolve(memory, i, share.item(first + i / top_k));
      }
      block.sync();
      SW_NO_UNROLL for (u32 unit = warp(); moves && unit < pieces * share.span; unit += warps()) {
        u32 piece = unit / share.span;
        auto token = arrival(piece);
        if (u32 leaders = token.leaders()) {
          move(token, leaders, share.first_segment(first + piece) + unit % share.span);
        }
      }
      // In a short call, the first warps copy and the last report.
      SW_NO_UNROLL for (u32 i = block.index() ^ block.size() / 2; i < pieces * top_k; i += block.size()) {
        if (share.first_segment(first + i / top_k) == 0) note(arrival(i / top_k), i % top_k);
      }
    }
  }

 private:
  // What peers wrote is checked before it forms an address.
  template <class Weight>
  SW_FN void resolve(ArrivalsMemory<Weight>& memory, u32 index, u32 item) const {
    // The turn moves on with each of a block's rows, so that none stays with one rank.
    u32 token = item / job_.ranks, source = (item + token * slot_.ranks / job_.blocks) % job_.ranks;
    u32 k = index % job_.top_k, row = kNoRow, expert = ~0u;
    if (token < lengths_[source]) {
      Entry entry = slot_.sent<Entry>(source, slot_.me, job_.map.entries)[token * job_.top_k + k];
      Weight weight = slot_.sent<Weight>(source, slot_.me, job_.map.weights)[token * job_.top_k + k];
      expert = entry.id - slot_.me * job_.share;
      if (expert < job_.local) {
        row = base(source, slot_.by_expert() ? expert : job_.share.value) + (entry.position & ~kRepeat);
        row = row < job_.capacity ? row | (entry.position & kRepeat) : kNoRow;
      }
      memory.weights[index] = weight;
    }
    memory.rows[index] = row, memory.experts[index] = row == kNoRow ? -1 : i32(expert);
    if (k == 0) memory.origins[index / job_.top_k] = token * kMaxRanks + source;
  }

  const Slot& slot_;
  const ExpertsLaunch& job_;
  const u32* lengths_;
};

}  // namespace sw::experts
