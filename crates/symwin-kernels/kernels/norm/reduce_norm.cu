// All-reduce of SW_TYPE over SW_RANKS ranks, residual add and RMSNorm, in one kernel.
//
// A cluster takes some rows in each round, and each of its blocks a share of their columns. A block
// all-reduces its packs with the same block of every rank, adds the residual, and tells its cluster
// the squares of each warp's packs. Squares add up in one tree over the row, neighbours first, so
// the bits depend neither on the geometry nor on the batch.
//
// While a peer is late, whole clusters leave their turns to one, as blocks do in deputy.cuh.
//
// On several hosts the input is a sum already. SW_RANKS is then 1, whatever the launch's size.
#include <symwin/cluster.cuh>
#include <symwin/reduce.cuh>

#include "matrix.cuh"
#include "packet.cuh"

using namespace sw;
using namespace sw::collective;

// src/rows.rs mirrors these.
constexpr u32 kMaxHidden = 32768, kSegments = 4096;
constexpr f32 kLeastPeak = 1e-4f, kLargestFp8 = 448;

struct NormLaunch {
  Launch launch;
  // The signatures of `eps` and of the output's scale, which travel as the headers' notes.
  u64 options[2];
  u32 tokens, hidden;
  // The packs of a row and of a block's share of it, and a cluster's rows in a round.
  u32 packs, share, batch;
  // 2^31 over the warps of a share, rounded up.
  u32 reciprocal;
  // The protocol, whether the output is fp8, and whether one is added to each weight.
  u8 packets, two_shot, quantizes, unit_offset;
  // What the output is multiplied by.
  f32 factor, eps;
  // `added` gets the new residual. `token_scales` has an address only for norm_any.
  rows::Matrix input, residual, added, weight, output, token_scales;
};

namespace {

using T = SW_TYPE;
constexpr u32 N = SW_RANKS, kWidth = sizeof(Pack) / sizeof(T);
using Reduce = Reducer<T, Op::sum, N>;
using Wide = rows::Piece<f32, kWidth>;
using rows::Fit;
template <class Element, Fit fit>
using Row = rows::Row<Element, fit, kWidth>;

// The tree over the first `count` of Most values, a power of two.
template <u32 Most>
SW_FN f32 tree(const f32* values, u32 count) {
  if constexpr (Most == 1) return count ? *values : 0;
  else if (count <= Most / 2) return tree<Most / 2>(values, count);
  else return tree<Most / 2>(values, Most / 2) + tree<Most / 2>(values + Most / 2, count - Most / 2);
}

// The tree over a warp's values, for all its lanes.
SW_FN f32 add_lanes(f32 value) {
  u32 lane = arch::thread_index() % arch::kLanes;
  SW_UNROLL for (u32 step = 1; step < arch::kLanes; step *= 2) value += detail::shuffle(value, lane ^ step);
  return value;
}

// One pack of a block's work in a round. A warp's items are in one row.
struct Spot {
  u32 token, column;
  // The row's number in the round.
  u32 line;
  bool exists;
};

// What a kernel is made for. Ranks agree on the protocol, but each has its own alignment.
template <bool kPackets, bool kTwoShot>
struct Aligned {
  static constexpr Fit kFit = Fit::aligned;
  static constexpr bool packets = kPackets, two_shot = kTwoShot;
  // Each instruction runs only a few times, so longer code soon costs more than deeper loads gain.
  static constexpr u32 kDepth = kPackets ? 1 : 2;
  static constexpr bool kMayScaleTokens = false, kKeepsFront = kPackets;
};

struct Any {
  static constexpr Fit kFit = Fit::seldom_unaligned;
  static constexpr u32 kDepth = 1;
  static constexpr bool kMayScaleTokens = true, kKeepsFront = false;
  bool packets, two_shot;
};

// The sum of the squares of each warp's packs, for each row of a round. Their peaks may follow.
template <class Form>
struct Shared {
  f32 squares[(1 + Form::kMayScaleTokens) * kSegments];
  // A byte for each block of the cluster, which sets it if it has not met every rank's.
  u32 breaks_off;
};

struct ClusterCrew : Cluster {
  template <class Decide>
  SW_FN u32 follow(Decide decide) const { return from_first(rank() == 0 ? decide() : 0); }

  static SW_COLD u32 from_first(u32 value) { return Cluster().reduce(value, [](u32 first, u32) { return first; }); }
};

// The items of a block in one round.
template <class Form>
class Items {
 public:
  SW_FN Items(const NormLaunch& norm, u32 block, u32 round)
      : norm_(norm), items_(norm.batch * norm.share),
        first_token_((block >> arch::log2(Cluster().size())) + round * norm.batch * Cluster().count()) {}

  SW_FN bool exists() const { return first_token_ < norm_.tokens; }

  SW_FN Spot place(u32 item) const {
    Cluster cluster;
    u32 line = u64(item / arch::kLanes) * norm_.reciprocal >> 31;
    u32 column = cluster.rank() * norm_.share + (item - line * norm_.share);
    u32 token = first_token_ + line * cluster.count();
    return {token, column, line, item < items_ && token < norm_.tokens && column < norm_.packs};
  }

  SW_FN Pack load(const rows::Matrix& matrix, Spot at) const {
    return at.exists ? Row<T, Form::kFit>(matrix, at.token, norm_.hidden).load(at.column) : Pack{};
  }
  SW_FN Pack load_weight(Spot at) const { return load(norm_.weight, {0, at.column, 0, at.exists}); }

  // Calls use(item, fetch(item)) with every thread, whether its item exists or not.
  template <class Fetch, class Use>
  SW_FN void sweep_items(Fetch fetch, Use use) const {
    Block block;
    u32 end = (items_ + block.size() - 1) / block.size() * block.size();
    sweep<Form::kDepth>(block.index(), block.size(), end, fetch, use);
  }

 protected:
  const NormLaunch& norm_;

 private:
  u32 items_, first_token_;
};

// In a short call most threads have one item. Its packs are loaded together at the start and stay in
// registers, so that no step waits for memory but the trip.
template <class Form>
struct Front {
  Pack input, residual, weight;

  static SW_FN bool has(u32 item) { return Form::kKeepsFront && item == Block().index(); }

  SW_FN void load(const NormLaunch& norm, u32 block) {
    if (!Form::kKeepsFront) return;
    Items<Form> items(norm, block, 0);
    Spot at = items.place(Block().index());
    input = items.load(norm.input, at), residual = items.load(norm.residual, at), weight = items.load_weight(at);
  }
};

// The all-reduce of a round's items. Every rank sends each item to the ranks that
// reduce it: to all in a one-shot, and to its owner in a two-shot, who then publishes the sum.
// Packets take one round. Plain data waits for barriers, and alternates between two areas.
template <class Form>
class Round : public Items<Form> {
 public:
  using Items<Form>::place;
  Front<Form> front;

  SW_FN Round(Form form, Call& call, const NormLaunch& norm, u32 number, const Front<Form>& front)
      : Items<Form>(norm, call.index(), number), front(front), form_(form), call_(call), number_(number),
        slice_(call.launch.slice), me_(N == 1 ? 0 : call.launch.rank) {
    u32 area = form_.packets ? call.index() : 2 * call.index() + number % 2;
    start_ = area * (form_.two_shot ? 2 : 1) * N * slice_;
  }

  SW_FN bool has_broken_off() const { return has_broken_off_; }

  SW_FN void exchange(Block block) {
    this->sweep_items([&](u32 item) { return input(item); }, [&](u32 item, Pack pack) {
      if (!place(item).exists) return;
      if (form_.two_shot && owner(item) != me_) send(owner(item), me_ * slice_ + offset(item), pack);
      SW_UNROLL_8 for (u32 hop = 1; hop < N && !form_.two_shot; ++hop) {
        send(after(me_, hop, N), me_ * slice_ + item, pack);
      }
    });
    if (number_ == 0) {
      call_.check_headers<2>(block, [&](u32 peer, Notes<2> notes) {
        SW_UNROLL for (u32 k = 0; k < 2; ++k) call_.expect(peer, notes.at[k], this->norm_.options[k]);
      });
    }
    // The cluster's blocks have started, or are done with the squares of the round before.
    Cluster().wait();
    if (!form_.packets && number_ == 0 && !commit(block)) return;
    if (!form_.packets) call_.barrier(block, 2 * number_ + 1);
    if (form_.two_shot) {
      auto item = [&](u32 i) { return (i / arch::kLanes * N + me_) * arch::kLanes + i % arch::kLanes; };
      sweep<(N > 4 ? 1 : Form::kDepth)>(
          block.index(), block.size(), slice_,
          [&](u32 i) { return place(item(i)).exists ? reduce(item(i), i) : Pack{}; },
          [&](u32 i, Pack pack) {
            if (!place(item(i)).exists) return;
            SW_UNROLL_8 for (u32 hop = 0; hop < (publishes_to_all() ? N : 1); ++hop) {
              send(after(me_, hop, N), N * slice_ + item(i), pack);
            }
          });
      if (!form_.packets) call_.barrier(block, 2 * number_ + 2);
    }
  }

  // Whether the sum of an item may be used. Packets commit only now, so that they are polled beside the headers.
  SW_FN bool may_use(Block block, u32 item) {
    return form_.packets && item == block.index() ? commit(block) : !has_broken_off_;
  }

  // The sum over the ranks of an item that exists.
  SW_FN Pack sum(u32 item) {
    if (!form_.two_shot) return reduce(item, item);
    else if (!form_.packets) return arch::load(staged(publishes_to_all() ? me_ : owner(item), N * slice_ + item));
    else return receive(owner(item), N * slice_ + item);
  }

 private:
  // Before its first write that could not be repeated, a cluster goes on or breaks off as one.
  SW_FN bool commit(Block block) {
    Cluster cluster;
    bool has_met = call_.commit(block);
    u32& breaks_off = arch::block_shared<Shared<Form>>().breaks_off;
    if (cluster.size() > 1) {
      // Only bad news needs a fence.
      SW_NO_UNROLL for (u32 peer = block.index(); !has_met && peer < cluster.size(); peer += block.size()) {
        cluster.store(peer, (u8*)&breaks_off + cluster.rank(), u8(1));
      }
      has_met ? cluster.arrive_relaxed() : cluster.arrive();
      cluster.wait();
      has_met = breaks_off == 0;
    }
    if (!has_met) call_.break_off();
    return has_broken_off_ = !has_met, has_met;
  }

  // Otherwise the others read a sum in its owner's scratch.
  SW_FN bool publishes_to_all() const { return form_.packets || call_.launch.flags & kOnlyWrites; }

  // In a two-shot, the ranks take a warp's items in turn.
  static SW_FN u32 owner(u32 item) { return item / arch::kLanes % N; }
  static SW_FN u32 offset(u32 item) { return item / arch::kLanes / N * arch::kLanes + item % arch::kLanes; }

  SW_FN Pack input(u32 item) const { return front.has(item) ? front.input : this->load(this->norm_.input, place(item)); }

  SW_FN Pack* staged(u32 rank, u32 slot) const { return call_.half(rank).staging + (start_ + slot); }

  // The two halves of a packet are a warp apart.
  SW_FN Pair* packet(u32 rank, u32 slot) const {
    return call_.half(rank).packets + (2 * (start_ + slot) - slot % arch::kLanes);
  }

  SW_FN void send(u32 rank, u32 slot, Pack pack) const {
    if (!call_.ok()) return;
    if (form_.packets) send_packet(packet(rank, slot), arch::kLanes, call_.tag(), pack);
    else arch::store(staged(rank, slot), pack);
  }

  SW_FN Pack receive(u32 sender, u32 slot) {
    return receive_packet(call_, sender, packet(me_, slot), arch::kLanes, call_.tag());
  }

  // All packets are polled together, and those that have not come are then awaited.
  SW_FN Pack reduce(u32 item, u32 offset) {
    Pack own = input(item);
    auto fetch = [&](u32 first) {
      Reduce::Group group;
      for (u32 polls = 1;; ++polls) {
        u32 late = N;
        SW_UNROLL for (u32 k = 0; k < Reduce::kGroup; ++k) {
          u32 rank = first + k, slot = rank * slice_ + offset;
          if (form_.packets) {
            Pair low = arch::load_relaxed(packet(me_, slot));
            Pair high = arch::load_relaxed(packet(me_, slot) + arch::kLanes);
            if (rank != me_ && !(has_tag(low, call_.tag()) & has_tag(high, call_.tag()))) late = rank;
            group.of[k] = rank == me_ ? own : bit_cast<Pack>(Pair{joined(low), joined(high)});
          } else {
            group.of[k] = rank == me_ ? own : arch::load(staged(me_, slot));
          }
        }
        if (late == N || !call_.ok()) return group;
        if (polls > kEagerPolls) receive(late, late * slice_ + offset);
      }
    };
    return Reduce::reduce(fetch(0), fetch);
  }

  static constexpr u32 kEagerPolls = 16;

  Form form_;
  Call& call_;
  u32 number_, slice_, me_, start_;
  bool has_broken_off_ = false;
};

// The larger magnitude. A NaN is the largest.
SW_FN f32 peak_of(f32 one, f32 other) {
  u32 first = bit_cast<u32>(one) & ~0u >> 1, second = bit_cast<u32>(other) & ~0u >> 1;
  return bit_cast<f32>(first < second ? second : first);
}

SW_FN f32 peak_of_lanes(f32 peak) {
  u32 lane = arch::thread_index() % arch::kLanes;
  SW_UNROLL for (u32 step = 1; step < arch::kLanes; step *= 2) peak = peak_of(peak, detail::shuffle(peak, lane ^ step));
  return peak;
}

SW_FN Wide weights_of(const NormLaunch& norm, Pack pack) {
  Wide weights = rows::unpack<T>(pack);
  SW_UNROLL for (f32& weight : weights.at) weight = norm.unit_offset ? weight + 1 : weight;
  return weights;
}

SW_FN void store_token_scale(const NormLaunch& norm, u32 token, f32 scale) {
  memcpy(rows::locate(norm.token_scales, token), &scale, sizeof scale);
}

// A warp takes a row, and replaces its first sum with what the row is to be multiplied by.
SW_FN void find_scales(f32* squares, u32 segments, const NormLaunch& norm) {
  constexpr u32 kEach = kMaxHidden / kWidth / arch::kLanes / arch::kLanes;
  Block block;
  u32 lane = block.index() % arch::kLanes, first = least(lane * kEach, segments);
  SW_NO_UNROLL for (u32 done = 0; done < norm.batch; done += block.size() / arch::kLanes) {
    u32 line = done + block.index() / arch::kLanes;
    u32 count = line < norm.batch ? least(kEach, segments - first) : 0;
    f32 total = add_lanes(tree<kEach>(squares + line * segments + first, count));
    if (lane == 0 && count) squares[line * segments] = 1 / arch::sqrt(total / f32(norm.hidden) + norm.eps);
  }
  block.sync();
}

// After that, a warp replaces the first peak of a row with the scale that brings the row into fp8.
SW_FN void find_token_scales(const f32* squares, f32* peaks, u32 segments, const NormLaunch& norm) {
  Block block;
  u32 lane = block.index() % arch::kLanes;
  SW_NO_UNROLL for (u32 done = 0; done < norm.batch; done += block.size() / arch::kLanes) {
    u32 line = done + block.index() / arch::kLanes;
    f32 peak = 0;
    SW_NO_UNROLL for (u32 i = lane; line < norm.batch && i < segments; i += arch::kLanes) {
      peak = peak_of(peak, peaks[line * segments + i]);
    }
    peak = peak_of_lanes(peak);
    if (lane || line >= norm.batch) continue;
    peak *= squares[line * segments];
    sw::narrow((peak < kLeastPeak ? kLeastPeak : peak) / kLargestFp8, peaks[line * segments]);
  }
  block.sync();
}

template <class Form>
SW_FN void add_and_normalize(Round<Form>& round, const NormLaunch& norm) {
  Cluster cluster;
  f32 *squares = arch::block_shared<Shared<Form>>().squares, *peaks = squares + kSegments;
  bool scales_tokens = Form::kMayScaleTokens && norm.token_scales.data;
  u32 lane = arch::thread_index() % arch::kLanes, segments = cluster.size() * norm.share / arch::kLanes;
  struct Two { Pack first, second; };

  round.sweep_items(
      [&](u32 item) {
        Spot at = round.place(item);
        return Two{round.front.has(item) ? round.front.residual : round.load(norm.residual, at),
                   at.exists ? round.sum(item) : Pack{}};
      },
      [&](u32 item, const Two& two) {
        if (!round.may_use(Block(), item)) return;
        Spot at = round.place(item);
        Wide wide = rows::unpack<T>(two.first), sum = rows::unpack<T>(two.second);
        SW_UNROLL for (u32 k = 0; k < kWidth; ++k) wide.at[k] += sum.at[k];
        auto added = rows::narrow<T>(wide);
        // The cluster's fence would wait for that store.
        if (round.front.has(item)) round.front.residual = bit_cast<Pack>(added);
        else if (at.exists) Row<T, Form::kFit>(norm.added, at.token, norm.hidden).store(at.column, added);
        wide = rows::unpack<T>(bit_cast<Pack>(added));
        f32 peak = 0;
        if (scales_tokens) {
          Wide weight = weights_of(norm, round.load_weight(at));
          SW_UNROLL for (u32 k = 0; k < kWidth; ++k) peak = peak_of(peak, wide.at[k] * weight.at[k]);
          peak = peak_of_lanes(peak);
        }
        SW_UNROLL for (f32& value : wide.at) value *= value;
        f32 total = add_lanes(tree<kWidth>(wide.at, kWidth));
        SW_NO_UNROLL for (u32 peer = lane; peer < cluster.size() && at.line < norm.batch; peer += arch::kLanes) {
          u32 segment = at.line * segments + at.column / arch::kLanes;
          cluster.store(peer, &squares[segment], total);
          if (scales_tokens) cluster.store(peer, &peaks[segment], peak);
        }
      });
  if (round.has_broken_off()) return;
  cluster.sync();

  find_scales(squares, segments, norm);
  if (scales_tokens) find_token_scales(squares, peaks, segments, norm);
  round.sweep_items(
      [&](u32 item) {
        if (round.front.has(item)) return Two{round.front.residual, round.front.weight};
        Spot at = round.place(item);
        return Two{round.load(norm.added, at), round.load_weight(at)};
      },
      [&](u32 item, const Two& two) {
        Spot at = round.place(item);
        if (!at.exists) return;
        if (round.front.has(item)) {
          Row<T, Form::kFit>(norm.added, at.token, norm.hidden).store(at.column, bit_cast<rows::Piece<T>>(two.first));
        }
        f32 scale = squares[at.line * segments], factor = scales_tokens ? 1 / peaks[at.line * segments] : norm.factor;
        if (scales_tokens && at.column == 0) store_token_scale(norm, at.token, peaks[at.line * segments]);
        Wide wide = rows::unpack<T>(two.first), weight = weights_of(norm, two.second);
        SW_UNROLL for (u32 k = 0; k < kWidth; ++k) wide.at[k] = wide.at[k] * scale * weight.at[k] * factor;
        if (norm.quantizes) {
          Row<f8e4m3, Form::kFit>(norm.output, at.token, norm.hidden).store(at.column, rows::narrow<f8e4m3>(wide));
        } else {
          Row<T, Form::kFit>(norm.output, at.token, norm.hidden).store(at.column, rows::narrow<T>(wide));
        }
      });
}

template <class Element>
SW_COLD void poison(const NormLaunch& norm, const rows::Matrix& matrix) {
  rows::Piece<Element, kWidth> ones;
  memset(&ones, 0xff, sizeof ones);
  SW_NO_UNROLL for (u64 i = arch::thread_index(); i < u64(norm.tokens) * norm.packs; i += arch::thread_count()) {
    Row<Element, Fit::seldom_unaligned>(matrix, i / norm.packs, norm.hidden).store(i % norm.packs, ones);
  }
}

// Tells the cluster that this block's shared memory is ready. Only the warp that has written there fences.
template <class Form>
SW_FN void begin_turn() {
  Block block;
  if (block.index() == block.size() - 1) arch::block_shared<Shared<Form>>().breaks_off = 0;
  block.index() + arch::kLanes < block.size() ? Cluster().arrive_relaxed() : Cluster().arrive();
}

// A cluster's rounds, after that. False if it breaks off. After a later
// fault no wait waits, and the rounds go on, since the cluster's barriers need every block.
template <class Form>
SW_FN bool take_turn(Form form, Call& call, const NormLaunch& norm, const Front<Form>& front) {
  Block block;
  call.send_headers(block, [&](u32) { return Notes<2>{{norm.options[0], norm.options[1]}}; });
  SW_NO_UNROLL for (u32 number = 0;; ++number) {
    Round round(form, call, norm, number, front);
    if (!round.exists()) return true;
    if (number) Cluster().arrive();
    round.exchange(block);
    if (!round.has_broken_off()) add_and_normalize(round, norm);
    if (form.packets || round.has_broken_off()) return !round.has_broken_off();
  }
}

template <class Form>
SW_FN void run(Form form, const NormLaunch& norm) {
  ClusterCrew cluster;
  Block block;
  begin_turn<Form>();
  Front<Form> front{};
  Call call(norm.launch, Call::kInTurns, [&] { front.load(norm, arch::block_index()); });
  for (;; begin_turn<Form>(), front.load(norm, call.index())) {
    bool is_done = take_turn(form, call, norm, front);
    call.settle(block);
    Call::Next next = call.after_turn(block, cluster, !is_done);
    if (next == Call::Next::kLeave) return;
    if (next == Call::Next::kConclude) break;
  }
  if (!call.conclude(block)) return;
  poison<T>(norm, norm.added);
  SW_NO_UNROLL for (u32 token = block.index(); Form::kMayScaleTokens && norm.token_scales.data && token < norm.tokens;
                    token += block.size()) {
    store_token_scale(norm, token, bit_cast<f32>(~0u));
  }
  if (norm.quantizes) poison<f8e4m3>(norm, norm.output);
  else poison<T>(norm, norm.output);
}

}  // namespace

// With two ranks a two-shot saves nothing.
SW_KERNEL(norm_staged, kBulkThreads, NormLaunch, norm) { run(Aligned<false, (N > 2)>(), norm); }
SW_KERNEL(norm_one_shot, kBulkThreads, NormLaunch, norm) { run(Aligned<true, false>(), norm); }
SW_KERNEL(norm_two_shot, kBulkThreads, NormLaunch, norm) {
  if constexpr (N > 2) run(Aligned<true, true>(), norm);
}
SW_KERNEL(norm_any, kBulkThreads, NormLaunch, norm) { run(Any{norm.packets != 0, N > 2 && norm.two_shot}, norm); }
