// The two halves of a dispatch. The sender fills its outbox. The receiver reads each token that is
// for it once, and writes it to every one of its rows.
//
// For a batch that is larger than the cache, the outbox is a copy too many. So a large dispatch sends
// its routing first, hears where the rows are, and pushes each token to its first row on each rank.
// The receiver copies it from there to its other rows.
//
// With kInboxes, a sender fills a copy of its outbox in each receiver's slot instead.
#pragma once

#include "moe/arrivals.cuh"
#include "moe/departures.cuh"
#include "moe/route.cuh"

namespace sw::experts {

template <class T>
class Dispatch {
 public:
  using Weight = decltype(widen(T{}));

  SW_FN Dispatch(const Slot& slot) : slot_(slot), job_(slot.job), map_(job_.map), me_(slot.me) {}

  // Block 0 only stages if it is alone.
  SW_FN void send(Call& call, const Steps& steps, RouterMemory& memory) const {
    if (arch::block_index() >= job_.stagers) return;
    u32 first = job_.stagers > 1;
    bool stages = arch::block_index() >= first && !slot_.has(kBackward) && !slot_.has(kPushSteps);
    bool routes = arch::block_index() < job_.routers;
    // Routers come first, since block 0 waits for them. Alone, its first warp routes meanwhile.
    SW_NO_UNROLL for (u32 turn = 0; turn < 2; ++turn) {
      if (turn == first && stages && slot_.has(kQuantizes))
        quantize(steps, arch::block_index() - first, job_.stagers - first);
      else if (turn == first && stages) stage(steps, arch::block_index() - first, job_.stagers - first);
      else if (turn != first && routes) route(call, steps, memory);
    }
    if (kInboxes && arch::block_index() == 0 && call.settle(Block())) send_routing(steps);
  }

  // Comes after the signals of each `step`, of which only a push has more than one.
  SW_FN void receive(Call& call, Steps& steps, u32 step, const Arrivals& arrivals, ArrivalsMemory<Weight>& incoming,
                     DeparturesMemory<Weight>& outgoing) const {
    if (step == 0) {
      u32 rows = arrivals.lay_out(incoming.rows);
      if (!slot_.lean && (slot_.has(kExact) ? rows != job_.capacity : rows > job_.capacity)) {
        return call.refuse(slot_.has(kExact) ? kOtherRouting : kOverCapacity, rows, job_.capacity);
      }
      // A lean kernel delivers first, and its last warps report while the first still copy.
      if (slot_.lean) deliver(arrivals, incoming);
      report(arrivals, rows);
      if (slot_.has(kBackward)) return;
      fill_gaps(arrivals, rows);
    }
    if (step == 1) push(steps, outgoing);
    if (slot_.has(kPushSteps) && step + 1 < kStepsOfPush) steps.pass_on(call);
    else if (!slot_.lean) deliver(arrivals, incoming);
  }

  // Counts and offsets become zero, so that no queued kernel is led out of bounds.
  SW_FN void poison() const {
    Pack ones{~0u, ~0u, ~0u, ~0u};
    u32 each = slot_.by_expert() ? 1 : job_.top_k.value, packs = slot_.wire_packs();
    SW_NO_UNROLL for (u32 row = warp(); row < job_.capacity && !slot_.has(kBackward); row += warps()) {
      SW_NO_UNROLL for (u32 column = lane(); column < packs; column += arch::kLanes) {
        output(row).store(column, ones);
      }
    }
    auto fill = [&](u64 offset, u64 words, u32 value) {
      SW_NO_UNROLL for (u64 i = arch::thread_index(); i < words; i += arch::thread_count()) {
        own<u32>(offset)[i] = value;
      }
    };
    fill(map_.counts, (map_.row_ids - map_.counts) / 4, 0);
    fill(map_.row_ids, slot_.by_expert() ? 0 : u64(job_.capacity) * each, ~0u);
    fill(map_.row_weights, u64(job_.capacity) * each * sizeof(Weight) / 4, ~0u);
    fill(map_.row_scales, u64(job_.capacity) * job_.groups, ~0u);
  }

 private:
  template <class Element>
  SW_FN Element* own(u64 offset) const { return slot_.at<Element>(me_, offset); }
  SW_FN Line input(u32 token) const { return Line::of(job_.input, token, job_.hidden, job_.wire_bytes); }
  SW_FN Line outbox(u32 writer, u32 reader, u32 token) const {
    return {(char*)slot_.row_of(slot_.sent<Pack>(writer, reader, map_.outbox), token), job_.wire_bytes};
  }
  SW_FN f32* scales(u32 writer, u32 reader) const { return slot_.sent<f32>(writer, reader, map_.outbox_scales); }
  SW_FN Line output(u32 row) const { return Line::of(job_.output, row, job_.hidden, job_.wire_bytes); }

  // The rank whose copy of the outbox a choice needs. The routing is not ready yet, so it looks at the id.
  SW_FN u32 reader_of(const Steps& steps, u32 token, u32 k) const {
    u64 id = !kInboxes ? ~0ull : job_.routing ? job_.routing[token * job_.top_k + k].id : id_of(slot_, token, k);
    u32 rank = kInboxes && id < job_.experts ? u32(id) / job_.share : me_;
    return slot_.writes_to(rank) && !steps.is_masked(rank) ? rank : me_;
  }

  // A bit for each choice of a token that is the first with its reader.
  SW_FN u32 leaders_of(const Steps& steps, u32 token) const {
    u32 leaders = 1;
    u64 readers = 0;
    SW_NO_UNROLL for (u32 k = 0; kInboxes && k < job_.top_k; ++k) {
      u64 reader = 1ull << reader_of(steps, token, k);
      leaders |= u32(!(readers & reader)) << k, readers |= reader;
    }
    return leaders;
  }

  template <class Visit>
  SW_FN void for_each_reader(const Steps& steps, u32 token, Visit visit) const {
    if constexpr (kInboxes) for_each_bit(leaders_of(steps, token), [&](u32 k) { visit(reader_of(steps, token, k)); });
    else visit(me_);
  }

  SW_FN void stage(const Steps& steps, u32 index, u32 blocks) const {
    SW_NO_UNROLL for (u32 unit = index * warps() + warp_from_last();
                      unit < job_.tokens * job_.segments; unit += blocks * warps()) {
      u32 token = unit / job_.segments;
      copy_segment<Keep::target>(slot_, unit % job_.segments, input(token), leaders_of(steps, token),
          [&](u32 k) { return outbox(me_, reader_of(steps, token, k), token); });
    }
    SW_NO_UNROLL for (u32 i = index * arch::thread_count() + arch::thread_index(); i < job_.tokens * job_.groups;
                      i += blocks * arch::thread_count()) {
      f32 scale = read<f32>(slot_, job_.scales, i / job_.groups, i % job_.groups, job_.groups);
      for_each_reader(steps, i / job_.groups, [&](u32 reader) { scales(me_, reader)[i] = scale; });
    }
  }

  // Block 0 copies the entries and the weights to the inboxes.
  SW_FN void send_routing(const Steps& steps) const {
    auto copy = [&](u32 rank, u64 offset, u32 bytes) {
      Pack *from = own<Pack>(offset), *to = slot_.sent<Pack>(me_, rank, offset);
      collective::sweep<4, u32>(arch::thread_index(), arch::thread_count(), ceil_div(bytes, sizeof(Pack)),
                                [&](u32 i) { return arch::load(from + i); }, [&](u32 i, Pack pack) { arch::store(to + i, pack); });
    };
    SW_NO_UNROLL for (u32 rank = 0; rank < slot_.ranks; ++rank) {
      if (!slot_.writes_to(rank) || steps.is_masked(rank)) continue;
      copy(rank, map_.entries, job_.tokens * job_.top_k * sizeof(Entry));
      copy(rank, map_.weights, job_.tokens * job_.top_k * sizeof(Weight));
    }
  }

  // A squad of lanes takes the values of one scale. Every thread makes every shuffle.
  SW_FN void quantize(const Steps& steps, u32 index, u32 blocks) const {
    if constexpr (sizeof(T) <= sizeof(f32)) {
      constexpr u32 kSquad = arch::kLanes < 8 ? 1 : 8, kEach = kScaleGroup / kSquad,
          kWidth = sizeof(Pack) / sizeof(T);
      u32 squads = arch::thread_count() / kSquad, end = job_.tokens * job_.groups,
          bytes = job_.hidden * sizeof(T);
      SW_NO_UNROLL for (u32 first = index * squads; first < end; first += blocks * squads) {
        u32 group = first + arch::thread_index() / kSquad, token = group / job_.groups;
        u32 start = group % job_.groups * kScaleGroup + lane() % kSquad * kEach;
        auto line = Line::of(job_.input, token, job_.hidden, bytes);
        Pack held[kEach / kWidth] = {};
        SW_UNROLL for (u32 k = 0; k < kEach / kWidth; ++k) {
          bool exists = group < end && start + k * kWidth < job_.hidden;
          if (exists && slot_.has(kAligned)) held[k] = arch::load(line.packs() + start / kWidth + k);
        }
        SW_UNROLL for (u32 k = 0; k < kEach / kWidth; ++k) {
          bool exists = group < end && start + k * kWidth < job_.hidden;
          if (exists && !slot_.has(kAligned)) held[k] = line.load(start / kWidth + k);
        }
        auto value = [&](u32 i) { return widen(bit_cast<rows::Piece<T>>(held[i / kWidth]).at[i % kWidth]); };
        f32 greatest = 1e-4f;
        SW_UNROLL for (u32 i = 0; i < kEach; ++i) {
          greatest = arch::max(greatest, bit_cast<f32>(bit_cast<u32>(value(i)) << 1 >> 1));
        }
        SW_UNROLL for (u32 gap = 1; gap < kSquad; gap *= 2) {
          greatest = arch::max(greatest, bit_cast<f32>(arch::shuffle(bit_cast<u32>(greatest), lane() ^ gap)));
        }
        f32 scale = greatest / 448;
        if (slot_.has(kRoundsScales)) scale = bit_cast<f32>((bit_cast<u32>(scale) + 0x7fffff) & 0x7f800000);
        f32 factor = 1 / scale;
        if (group < end && lane() % kSquad == 0) {
          for_each_reader(steps, token, [&](u32 reader) { scales(me_, reader)[group] = scale; });
        }
        SW_UNROLL for (u32 i = 0; i < kEach; i += sizeof(Pack)) {
          rows::Piece<f32, sizeof(Pack)> wide;
          SW_UNROLL for (u32 k = 0; k < sizeof(Pack); ++k) wide.at[k] = value(i + k) * factor;
          if (group >= end || start + i >= job_.hidden) continue;
          Pack pack = bit_cast<Pack>(rows::narrow<f8e4m3>(wide));
          for_each_reader(steps, token, [&](u32 reader) {
            arch::store(outbox(me_, reader, token).packs() + (start + i) / sizeof(Pack), pack);
          });
        }
      }
    }
  }

  SW_FN void route(Call& call, const Steps& steps, RouterMemory& memory) const {
    Block block;
    Entry* entries = own<Entry>(map_.entries);
    Weight* weights = own<Weight>(map_.weights);
    auto tell = [&](u32 bin, u32 tally) {
      u32 rank = bin < job_.experts ? bin / job_.share : bin - job_.experts;
      if (!steps.is_masked(rank)) {
        slot_.tally(rank, me_, bin < job_.experts ? bin % job_.share : job_.share.value) = tally;
      }
    };
    if (slot_.lean || !job_.routing) return Router<Weight>(slot_, memory, entries, weights).run(call, tell);
    // Block 0 cannot send on what the others have yet to write.
    u32 routers = kInboxes ? 1 : job_.routers;
    if (arch::block_index() >= routers) return;
    u32 step = routers * block.size(), first = arch::block_index() * block.size() + block.index();
    SW_NO_UNROLL for (u32 choice = first; choice < job_.tokens * job_.top_k; choice += step) {
      Entry entry = job_.routing[choice];
      weights[choice] = weight_of<Weight>(slot_, choice), entries[choice] = entry;
    }
    const u32* tallies = (const u32*)(job_.routing + job_.max_tokens * job_.top_k);
    SW_NO_UNROLL for (u32 bin = first; bin < job_.experts + slot_.ranks; bin += step) tell(bin, tallies[bin]);
  }

  // A token for a rank that takes no pushes goes into the outbox after all.
  SW_FN void push(const Steps& steps, DeparturesMemory<Weight>& memory) const {
    auto locate = [&](Departure choice) -> char* {
      if (choice.row == kNoRow || choice.repeats) return nullptr;
      const Entry* entries = own<Entry>(map_.entries) + choice.token * job_.top_k;
      SW_NO_UNROLL for (u32 k = 0; k < choice.k && slot_.by_expert(); ++k) {
        if (entries[k].id - choice.rank * job_.share < job_.share) return nullptr;
      }
      if (!choice.pushed) return outbox(me_, choice.rank, choice.token).data;
      return slot_.at<char>(choice.rank, map_.results) + u64(choice.row) * job_.wire_bytes;
    };
    auto move = [&](u32 token, u32 segment, char* const* rows, const Weight*) {
      u32 targets = 0;
      bool staged = false;
      SW_NO_UNROLL for (u32 k = 0; k < job_.top_k; ++k) {
        bool stages = rows[k] == outbox(me_, me_, token).data;
        targets |= u32(rows[k] && !(stages && staged)) << k, staged |= stages;
      }
      copy_segment<Keep::neither>(slot_, segment, input(token), targets,
          [&](u32 k) { return Line{rows[k], job_.wire_bytes}; });
    };
    sweep_departures(slot_, steps, memory, job_.segments, false, locate, move);
  }

  // `row` counts from the start of the batch. A column of exponents holds those of four groups.
  SW_FN void store_scale(u32 expert, u64 row, u32 group, f32 scale) const {
    auto by_column = [&](u32 columns, u32 column) {
      return row + (u64(expert) * (columns - 1) + column) * (slot_.ranks * job_.max_tokens);
    };
    if (job_.options & kScaleExponents) {
      u32 bits;
      memcpy(&bits, &scale, sizeof bits);
      own<u8>(map_.row_scales)[4 * by_column((job_.groups + 3) / 4, group / 4) + group % 4] = u8(bits >> 23);
    } else {
      u64 at = job_.options & kScalesByColumn ? by_column(job_.groups, group) : row * job_.groups + group;
      own<f32>(map_.row_scales)[at] = scale;
    }
  }

  SW_FN void deliver(const Arrivals& arrivals, ArrivalsMemory<Weight>& memory) const {
    auto move = [&](const Arrival<Weight>& token, u32 leaders, u32 segment) {
      Line from = outbox(token.source, me_, token.token);
      if (slot_.has(kTakesPushes)) {
        from = output(token.rows[arch::log2(leaders & -leaders)]);
        if (!(leaders &= leaders - 1)) return;
      }
      copy_segment<Keep::source>(slot_, segment, from, leaders, [&](u32 k) { return output(token.rows[k]); });
      SW_NO_UNROLL for (u32 group = segment * arch::kLanes + lane(); group < job_.groups;
                        group += job_.segments * arch::kLanes) {
        f32 scale = scales(token.source, me_)[token.token * job_.groups + group];
        for_each_bit(leaders, [&](u32 k) { store_scale(token.experts[k], token.rows[k], group, scale); });
      }
    };
    auto note = [&](const Arrival<Weight>& token, u32 k) {
      u32 leaders = token.leaders() & (slot_.by_expert() ? 1u << k : ~0u);
      if (!leaders) return;
      u32 row = token.rows[arch::log2(leaders)];
      if (slot_.by_expert()) {
        Weight sum = token.weights[k];
        SW_NO_UNROLL for (u32 later = k + 1; later < token.choices; ++later) {
          if (token.experts[later] == token.experts[k]) sum += token.weights[later];
        }
        own<Weight>(map_.row_weights)[row] = sum;
      } else {
        own<i32>(map_.row_ids)[u64(row) * token.choices + k] = token.experts[k];
        own<Weight>(map_.row_weights)[u64(row) * token.choices + k] = token.experts[k] < 0 ? 0 : token.weights[k];
      }
    };
    arrivals.sweep(memory, slot_.by_expert() || !slot_.has(kTakesPushes), move, note);
  }

  // Shares indices out over the grid, from the end, where there is the least to deliver.
  template <class Visit>
  SW_FN void spread(u32 count, u32 rotation, Visit visit) const {
    u32 blocks = job_.blocks, block = (blocks - 1 - slot_.turn + rotation * (blocks - 1)) % job_.blocks;
    SW_NO_UNROLL for (u32 i = block * arch::thread_count() + thread_from_last(); i < count;
                      i += blocks * arch::thread_count()) {
      visit(i);
    }
  }

  // Writes the counts and offsets, and tells each rank where its tokens went.
  SW_FN void report(const Arrivals& arrivals, u32 rows) const {
    spread(slot_.ranks * (slot_.by_expert() ? job_.local : 1), 0, [&](u32 i) {
      u32 source = i % job_.ranks, bin = slot_.by_expert() ? i / job_.ranks : job_.share.value;
      if (!arrivals.length(source)) return;
      u32 base = arrivals.base(source, bin) | (slot_.has(kTakesPushes) ? kPush : 0);
      slot_.at<u32>(source, map_.bases)[slot_.by_expert() ? me_ * job_.share + bin : me_] = base;
    });
    spread(job_.local, 1, [&](u32 expert) {
      own<u32>(map_.expert_counts)[expert] = arrivals.total(expert);
      if (slot_.is(kGrouped)) own<u32>(map_.offsets)[expert] = arrivals.zones()[expert];
    });
    spread(slot_.ranks, 2, [&](u32 source) {
      slot_.control(me_).lengths[source] = arrivals.length(source);
      if (!slot_.by_expert()) own<u32>(map_.counts)[source] = arrivals.tally(source, job_.share);
      if (slot_.is(kFlat)) own<u32>(map_.offsets)[source] = arrivals.before(source, job_.share);
      if (source == 0 && !slot_.lean) {
        own<u32>(map_.offsets)[slot_.is(kGrouped) ? job_.local : slot_.ranks] = rows;
      }
    });
  }

  // Rows with no token get no expert and no weight, and a zone's padding is zeroed whole.
  SW_FN void fill_gaps(const Arrivals& arrivals, u32 rows) const {
    if (slot_.is(kGrouped)) {
      u32 most = job_.alignment - 1, packs = slot_.wire_packs();
      SW_NO_UNROLL for (u32 i = warp() * arch::block_count() + slot_.turn;
                        i < job_.local * most; i += warps() * arch::block_count()) {
        u32 expert = i / most, row = arrivals.zones()[expert] + arrivals.total(expert) + i % most;
        if (row >= arrivals.zones()[expert + 1]) continue;
        SW_NO_UNROLL for (u32 column = lane(); column < packs; column += arch::kLanes) {
          slot_.has(kAligned) ? arch::store(output(row).packs() + column, {}) : output(row).store(column, {});
        }
        SW_NO_UNROLL for (u32 group = lane(); group < job_.groups; group += arch::kLanes) {
          own<f32>(map_.row_scales)[u64(row) * job_.groups + group] = 0;
        }
        if (lane() == 0) own<Weight>(map_.row_weights)[row] = 0;
      }
    } else if (!slot_.by_expert()) {
      spread(job_.capacity - rows, 3, [&](u32 i) {
        u32 source = i % job_.ranks,
            row = slot_.is(kFlat) ? rows + i : source * job_.max_tokens + i / job_.ranks;
        if (slot_.is(kRankMajor) && i / job_.ranks < arrivals.tally(source, job_.share)) return;
        SW_NO_UNROLL for (u64 at = u64(row) * job_.top_k; at < u64(row + 1) * job_.top_k; ++at) {
          own<i32>(map_.row_ids)[at] = -1, own<Weight>(map_.row_weights)[at] = 0;
        }
      });
    }
  }

  const Slot& slot_;
  const ExpertsLaunch& job_;
  const Map& map_;
  u32 me_;
};

}  // namespace sw::experts
