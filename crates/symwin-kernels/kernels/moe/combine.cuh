// The two halves of a combine. The experts' rows go into the slot's results, unless they were written
// there, or the peers have mapped them where they lie. Then each token's own rank reads its rows, and adds
// them up in the order of its choices, so the sum does not depend on where the experts are.
//
// With kInboxes, the rows go to the inbox of each token's own rank instead.
#pragma once

#include "moe/arrivals.cuh"
#include "moe/departures.cuh"

namespace sw::experts {

template <class T>
class Combine {
 public:
  using Weight = decltype(widen(T{}));

  SW_FN Combine(const Slot& slot)
      : slot_(slot), job_(slot.job), map_(job_.map), bytes_(job_.hidden * sizeof(T)),
        packs_((bytes_ + sizeof(Pack) - 1) / sizeof(Pack)), weighs_(slot.by_expert() && !slot.has(kBackward)) {}

  // The outboxes still hold the dispatch's routing, which says which rows have a token.
  SW_FN void send(const Arrivals& arrivals, ArrivalsMemory<Weight>& memory) const {
    auto move = [&](const Arrival<Weight>& token, u32 leaders, u32 segment) {
      if (token.source == slot_.me && slot_.has(kOwnInPlace)) return;
      bool returns = slot_.writes_to(token.source);
      // In an inbox, a choice that repeats an expert has a row of its own.
      SW_NO_UNROLL for (u32 k = 0; returns && slot_.by_expert() && k < token.choices; ++k) {
        leaders |= u32(token.rows[k] != kNoRow) << k;
      }
      for_each_bit(leaders, [&](u32 k) {
        u32 row = token.rows[k] & ~kRepeat;
        Line from = Line::of(job_.input, row, job_.hidden, bytes_),
            to{returns ? returned(slot_.me, token.source, token.token, k) : result(slot_.me, row), bytes_};
        copy_segment<Keep::target>(slot_, segment, from, 1, [&](u32) { return to; });
      });
    };
    auto note = [&](const Arrival<Weight>& token, u32 k) {
      if (!slot_.has(kWeightGradients) || token.rows[k] == kNoRow) return;
      bool returns = slot_.writes_to(token.source);
      if (!returns && slot_.by_expert() && token.rows[k] & kRepeat) return;
      u32 row = token.rows[k] & ~kRepeat, each = slot_.by_expert() ? 1 : job_.top_k.value;
      *(returns ? returned_weight(slot_.me, token.source, token.token, k) : row_weight(slot_.me, row, k)) =
          read<Weight>(slot_, job_.weights, row, slot_.by_expert() ? 0 : k, each);
    };
    arrivals.sweep(memory, true, move, note);
  }

  // `offers` has the address of each rank's rows, or null for those that are in its slot.
  SW_FN void receive(Call& call, const Steps& steps, DeparturesMemory<Weight>& memory, char* const* offers) const {
    auto locate = [&](Departure choice) -> char* {
      // Several threads may refuse at once, so the numbers share one word.
      if (choice.is_unsent) call.refuse(kUnsent, u64(choice.token) << 32 | choice.k, 0);
      bool is_returned = slot_.writes_to(choice.rank);
      if (choice.leads && slot_.has(kWeightGradients)) {
        Weight gradient = choice.row == kNoRow ? 0
                          : is_returned        ? *returned_weight(choice.rank, slot_.me, choice.token, choice.k)
                                               : *row_weight(choice.rank, choice.row, choice.k);
        write(job_.ids, choice.token, choice.k, job_.top_k, gradient);
      }
      if (choice.row == kNoRow || (choice.repeats && !weighs_)) return nullptr;
      if (choice.rank == slot_.me && slot_.has(kOwnInPlace)) {
        return job_.input.data + choice.row * job_.input.pitch;
      }
      if (kOffers && offers[choice.rank]) return offers[choice.rank] + u64(choice.row) * bytes_;
      return is_returned ? returned(choice.rank, slot_.me, choice.token, choice.k) : result(choice.rank, choice.row);
    };
    auto move = [&](u32 token, u32 segment, char* const* terms, const Weight* weights) {
      if (slot_.lean) return add_up<8, 1, true>(token, segment, terms, weights);
      if (slot_.has(kAligned)) return add_up<4, kSumPacks, true>(token, segment, terms, weights);
      SW_NO_UNROLL for (u32 k = 0; k < kSumPacks; ++k) {
        add_up<1, 1, false>(token, segment * kSumPacks + k, terms, weights);
      }
    };
    sweep_departures(slot_, steps, memory, job_.sum_segments, weighs_ && job_.weights.data, locate, move);
  }

  SW_FN void poison() const {
    Pack ones{~0u, ~0u, ~0u, ~0u};
    SW_NO_UNROLL for (u32 token = warp(); token < job_.tokens; token += warps()) {
      // Only fp8 is combined in parts, so a token has an element for each byte of a dispatched row.
      Line whole = Line::of(job_.scales, token, job_.wire_bytes, job_.wire_bytes * sizeof(T));
      Line line = slot_.has(kAgain) ? whole : output(token);
      SW_NO_UNROLL for (u32 column = lane(); column * sizeof(Pack) < line.bytes; column += arch::kLanes) {
        line.store(column, ones);
      }
      SW_NO_UNROLL for (u32 k = lane(); k < job_.top_k && slot_.has(kWeightGradients); k += arch::kLanes) {
        write(job_.ids, token, k, job_.top_k, bit_cast<rows::Piece<Weight>>(ones).at[0]);
      }
    }
  }

 private:
  static constexpr u32 kWidth = sizeof(Pack) / sizeof(T);

  SW_FN Line output(u32 token) const { return Line::of(job_.output, token, job_.hidden, bytes_); }

  SW_FN char* result(u32 rank, u32 row) const {
    return (slot_.is_remote(rank) ? slot_.remote().returns : slot_.at<char>(rank, map_.results)) + u64(row) * bytes_;
  }

  SW_FN Weight* row_weight(u32 rank, u32 row, u32 k) const {
    char* all = slot_.is_remote(rank) ? slot_.remote().returned_weights : slot_.at<char>(rank, map_.row_weights);
    return (Weight*)all + (slot_.by_expert() ? row : u64(row) * job_.top_k + k);
  }

  // The same two in the inbox of `reader`, for a choice of one of its tokens.
  SW_FN char* returned(u32 writer, u32 reader, u32 token, u32 k) const {
    u64 place = slot_.place_of(writer, token);
    return slot_.at<char>(reader, job_.inboxes.results) + (slot_.by_expert() ? place * job_.top_k + k : place) * bytes_;
  }

  SW_FN Weight* returned_weight(u32 writer, u32 reader, u32 token, u32 k) const {
    return slot_.at<Weight>(reader, job_.inboxes.gradients) + (slot_.place_of(writer, token) * job_.top_k + k);
  }

  // A lane has Packs of each of Terms terms in flight.
  template <u32 Terms, u32 Packs, bool Aligned>
  SW_FN void add_up(u32 token, u32 segment, char* const* terms, const Weight* weights) const {
    Segment<Packs> part(segment, packs_);
    Weight sums[Packs][kWidth] = {};
    SW_NO_UNROLL for (u32 first = 0; first < job_.top_k; first += Terms) {
      Pack held[Terms][Packs] = {};
      u32 present = 0;
      SW_UNROLL for (u32 k = 0; k < Terms; ++k) {
        Line line{terms[least(first + k, job_.top_k - 1)], bytes_};
        bool exists = line.data && first + k < job_.top_k;
        present |= u32(exists) << k;
        part.for_each([&](u32 w, u32 column) {
          if (exists) held[k][w] = Aligned ? arch::load_once(line.packs() + column) : line.load(column);
        });
      }
      SW_UNROLL for (u32 k = 0; k < Terms; ++k) {
        if (!(present >> k & 1)) continue;
        Weight weight = weighs_ ? weights[first + k] : 1;
        part.for_each([&](u32 w, u32) {
          auto piece = bit_cast<rows::Piece<T>>(held[k][w]);
          SW_UNROLL for (u32 i = 0; i < kWidth; ++i) sums[w][i] += weight * widen(piece.at[i]);
        });
      }
    }
    part.for_each([&](u32 w, u32 column) {
      rows::Piece<T> piece;
      SW_UNROLL for (u32 i = 0; i < kWidth; i += 2) {
        if constexpr (sizeof(T) == 2) arch::narrow_two(sums[w] + i, piece.at + i);
        else narrow(sums[w][i], piece.at[i]), narrow(sums[w][i + 1], piece.at[i + 1]);
      }
      if (Aligned) arch::store(output(token).packs() + column, bit_cast<Pack>(piece));
      else output(token).store(column, bit_cast<Pack>(piece));
    });
  }

  const Slot& slot_;
  const ExpertsLaunch& job_;
  const Map& map_;
  u32 bytes_, packs_;
  bool weighs_;
};

}  // namespace sw::experts
