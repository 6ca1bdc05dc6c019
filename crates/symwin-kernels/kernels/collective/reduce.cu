// All-reduce, reduce and reduce-scatter of SW_TYPE with SW_OP over SW_RANKS ranks.
//
// Rank r reduces span r of every rank's input, and a rank's output has a span for each result that
// it wants. The host picks a kernel by size alone, so ranks pick the same whatever memory they pass.
#include <symwin/reduce.cuh>

#include "packet.cuh"

using namespace sw;
using namespace sw::collective;

namespace {

constexpr u32 N = SW_RANKS;
constexpr bool kScaled = Op::SW_OP == Op::scaled_sum;

// About eight loads in flight in each thread.
constexpr u32 kReduceDepth = N > 4 || sizeof(SW_TYPE) == 1 ? 1 : N > 2 ? 2 : 4;

// This rank's factor in a scaled sum, as a note for the headers.
SW_FN u64 own_scale(const Launch& launch) {
  if (!kScaled || !(launch.flags & kScaleOnDevice)) return launch.scale;
  return Reducer<SW_TYPE, Op::SW_OP, N>::encode_scale(*(SW_TYPE*)launch.scale);
}

// Calls use(i, the reduction over ranks of load(rank, i)) for each i of a sweep.
template <u32 Depth, class Index, class Load, class Use>
SW_FN void reduce_sweep(Index first, Index step, Index end, const u64* scales, Load load, Use use) {
  using Reduce = Reducer<SW_TYPE, Op::SW_OP, N, decltype(load(0, first))>;
  using Group = typename Reduce::Group;
  auto fetch = [&](Index i, u32 first_rank) {
    Group group;
    SW_UNROLL for (u32 k = 0; k < Reduce::kGroup; ++k) group.of[k] = load(first_rank + k, i);
    return group;
  };
  sweep<Depth>(
      first, step, end, [&](Index i) { return fetch(i, 0); },
      [&](Index i, const Group& group) {
        use(i, Reduce::reduce(group, [&](u32 rank) { return fetch(i, rank); }, scales));
      });
}

// A one-shot has N threads for each column, which share out its reduction in parts.
constexpr u32 kParts = N >= 4 && sizeof(SW_TYPE) <= 4 ? 4 : N >= 2 ? 2 : 1;
struct alignas(sizeof(Pack) / kParts) Part {
  u32 word[4 / kParts];
};

// The packs of a tile from every rank, in shared memory.
struct Gathered {
  Pack packs[kPacketThreads];
  u64 scales[N];

  SW_FN Pack& at(const Launch& launch, u32 rank, u32 offset) { return packs[rank * launch.tile + offset]; }

  // The reduction of the tile's Unit number `index`.
  template <class Unit>
  SW_FN Unit reduce(const Launch& launch, u32 index) {
    Unit result;
    reduce_sweep<1, u32>(0, 1, 1, scales, [&](u32 rank, u32) { return ((Unit*)&at(launch, rank, 0))[index]; },
                         [&](u32, Unit unit) { result = unit; });
    return result;
  }
};

// Gathers what this rank is to reduce, a tile at a time, and calls `use(mailbox, tile, gathered)`.
template <class Use>
SW_FN void gather_packets(Call& call, const Preload& first, Use use) {
  const Launch& launch = call.launch;
  Gathered& gathered = arch::block_shared<Gathered>();
  exchange_packets(
      call, first, [&](u32) { return Notes<kScaled>{{own_scale(launch)}}; },
      [&](u32 peer, Notes<kScaled> notes) {
        if (kScaled) gathered.scales[peer] = notes.at[0];
      },
      [&](Item item, Pack pack) { gathered.at(launch, item.peer, item.offset) = pack; },
      [&](Mailbox& mailbox, const Tile& tile) {
        tile.for_each(Block(), [&](Item item) {
          if (item.peer == launch.rank || item.column >= input_for(launch, launch.rank).count()) return;
          Pack pack = mailbox.receive(item.peer, item.peer, item.column);
          gathered.at(launch, item.peer, item.offset) = pack;
        });
        if (call.commit(Block())) use(mailbox, tile, gathered);
      });
}

// What the headers of a bulk call say.
struct Peers {
  Pack* input[N];
  Pack* output[N];
  u64 scales[N];
};

using BulkNotes = Notes<2 + kScaled>;

// Checks the headers, and tells whether every rank's buffers are in the same windows as this one's.
// Only an all-reduce writes to peers, so only it needs the outputs there.
SW_FN bool meet(Block block, Call& call, Peers& peers) {
  const Launch& launch = call.launch;
  bool direct = true;
  call.check_headers<BulkNotes::kCount>(block, [&](u32 peer, BulkNotes notes) {
    direct &= locate(launch.input_place, peer, notes.at[0], peers.input[peer]);
    direct &= locate(launch.output_place, peer, notes.at[1], peers.output[peer]) || !(launch.flags & kCommon);
    if constexpr (kScaled) peers.scales[peer] = notes.at[BulkNotes::kCount - 1];
  });
  return block.all(direct && call.ok());
}

SW_COLD void store_ragged(const Launch& launch, const Peers& peers, Span span, u64 index, Pack pack) {
  Packs output = output_in(launch, span);
  SW_NO_UNROLL for (u32 rank = 0; rank < N; ++rank) {
    if (launch.flags & kCommon) output.data = (char*)peers.output[rank];
    if (launch.flags & kCommon || rank == 0) output.store(index, pack);
  }
}

// On windows. In an all-reduce, a rank reads its span of every input and writes it to every
// output; otherwise it reads the spans that it wants. The headers said that the inputs are ready,
// and the barrier says that all are done with them. Windows are padded, so a last pack that is cut
// short can still be read whole.
SW_FN void reduce_in_windows(Block block, Call& call, const Peers& peers) {
  const Launch& launch = call.launch;
  bool common = launch.flags & kCommon;
  u32 me = launch.rank, first = common ? me : launch.output.first_peer;
  SW_NO_UNROLL for (u32 owner = first; owner < first + (common ? 1 : launch.output.peers); ++owner) {
    Packs output = output_for(launch, owner);
    u64 start = span_of(launch.input, owner).start / sizeof(Pack);
    u64 own = call.index() * block.size() + block.index(), step = arch::block_count() * block.size();
    u64 whole = output.is_whole(0) ? output.span.bytes / sizeof(Pack) : 0;
    auto load = [&](u32 rank, u64 i) { return arch::load(peers.input[rank] + start + i); };
    reduce_sweep<kReduceDepth, u64>(own, step, whole, peers.scales, load, [&](u64 i, Pack pack) {
      arch::store(output.at(i), pack);
      // Each rank starts with its successor, so that the links share the load.
      SW_UNROLL_8 for (u32 hop = 1; hop < N && common; ++hop) {
        arch::store(peers.output[after(me, hop, N)] + start + i, pack);
      }
    });
    // Apart, since a call in that loop would make it spill registers.
    reduce_sweep<1, u64>(whole + own, step, output.count(), peers.scales, load,
                         [&](u64 i, Pack pack) { store_ragged(launch, peers, output.span, i, pack); });
  }
  call.leave_buffers(block, common);
}

// On any memory: a pipeline through scratch. A chunk is the same `slice` packs of every span. A block
// pushes it to the spans' owners, reduces its own part kLag rounds later, and after as many more pulls the
// results. With kOnlyWrites, an owner writes its results to the ranks that want them, who then pull from
// their own scratch.
class Chunk {
 public:
  SW_FN Chunk(const Call& call, u32 number) : launch_(call.launch), slice_(launch_.slice) {
    start_ = (u64(number) * arch::block_count() + call.index()) * slice_;
    u32 area = call.index() * 2 * kLag + number % (2 * kLag);
    rows_ = call.half(0).staging + area * ((!forwards() ? N : only_writes() ? 2 * N : N + 1) * slice_);
  }

  SW_FN void push(Movers movers) const {
    auto row = [&](u32 owner, u32 i) { return staged(owner, launch_.rank) + i; };
    if (is_plain(launch_.input)) {
      copy_runs<kToScratch>(movers, N - 1, slice_, [&](u32 hop) {
        u32 owner = after(launch_.rank, hop + 1, N);
        Packs input = input_of(owner);
        return Run{input.at(start_), row(owner, 0), input.count(start_, slice_)};
      });
    } else {
      visit_rows(movers, N, slice_, [&](u32 owner, u32 i) {
        Packs input = input_of(owner);
        if (start_ + i < input.count()) arch::store(row(owner, i), input.load(start_ + i));
      });
    }
  }

  SW_FN void reduce(Movers movers, const u64* scales) const {
    u32 me = launch_.rank;
    Pack *rows = staged(me, 0), *results = result(me, me);
    Pack* own = is_plain(launch_.input) ? input_of(me).at(start_) : rows + me * slice_;
    Pack* output = is_plain(launch_.output) && launch_.output.peers ? output_of(me).at(start_) : nullptr;
    bool keeps = !output || forwards();
    reduce_sweep<kReduceDepth, u32>(
        movers.index(), movers.size(), input_of(me).count(start_, slice_), scales,
        [&](u32 rank, u32 i) { return rank == me ? arch::load_once(own + i) : arch::load(rows + rank * slice_ + i); },
        [&](u32 i, Pack pack) {
          if (keeps) arch::store(results + i, pack);
          if (output) arch::store_once(output + i, pack);
        });
    if (only_writes() && forwards()) forward(movers);
  }

  SW_FN void pull(Movers movers) const {
    auto row = [&](u32 owner, u32 i) { return result(owner, launch_.rank) + i; };
    if (!is_plain(launch_.output)) {
      visit_rows(movers, N, slice_, [&](u32 owner, u32 i) {
        Packs output = output_of(owner);
        if (start_ + i < output.count()) output.store(start_ + i, arch::load(row(owner, i)));
      });
    } else if (launch_.output.peers == N) {
      copy_runs<kFromScratch>(movers, N - 1, slice_, [&](u32 hop) {
        u32 owner = after(launch_.rank, hop + 1, N);
        Packs output = output_of(owner);
        return Run{row(owner, 0), output.at(start_), output.count(start_, slice_)};
      });
    }
  }

 private:
  // Each thread passes on the results that it has just stored.
  SW_FN void forward(Movers movers) const {
    u32 me = launch_.rank;
    sweep<kCopyDepth / 2, u32>(
        movers.index(), movers.size(), input_of(me).count(start_, slice_),
        [&](u32 i) { return arch::load(result(me, me) + i); },
        [&](u32 i, Pack pack) {
          SW_NO_UNROLL for (u32 hop = 1; hop < N; ++hop) {
            u32 to = after(me, hop, N);
            // Of two ranks neither is spared, and the root is the one with an output.
            bool is_root = N > 2 ? to + 1 == launch_.spared_root : !launch_.output.peers;
            if (launch_.flags & kCommon || is_root) arch::store(result(me, to) + i, pack);
          }
        });
  }

  // If the chunk is not plain in a buffer, this rank's own part goes through its rows too.
  SW_FN bool is_plain(const Buffer& buffer) const { return are_whole(buffer, start_, slice_); }

  SW_FN Packs input_of(u32 owner) const { return input_for(launch_, share_of(launch_, owner, N)); }
  SW_FN Packs output_of(u32 owner) const { return output_for(launch_, share_of(launch_, owner, N)); }

  SW_FN bool only_writes() const { return launch_.flags & kOnlyWrites; }
  SW_FN bool forwards() const { return launch_.flags & kForwards; }

  // Where `reader` finds what `owner` has reduced. A result that no peer wants replaces its owner's input.
  SW_FN Pack* result(u32 owner, u32 reader) const {
    return !forwards() ? staged(owner, owner) : only_writes() ? staged(reader, N + owner) : staged(owner, N);
  }

  // At `owner`, row r comes from rank r, and the rows from N on have results.
  SW_FN Pack* staged(u32 owner, u32 row) const {
    return rows_ + (owner * u32(launch_.scratch.stride / sizeof(Pack)) + row * slice_);
  }

  const Launch& launch_;
  u32 slice_;
  u64 start_;
  Pack* rows_;
};

// `met` says that the headers have been checked. If not, the first push goes out before them.
SW_FN void reduce_through_scratch(Block block, Call& call, Peers& peers, bool met) {
  const Launch& launch = call.launch;
  u32 chunks = ceil_div(input_for(launch, 0).count(), launch.slice * arch::block_count());
  // Without forwarding, a rank pulls only from itself, which needs no barrier.
  bool forwards = launch.flags & kForwards;
  u32 pull_lag = forwards ? 2 * kLag : kLag + 1;
  SW_NO_UNROLL for (u32 k = 0; k < chunks + pull_lag; ++k) {
    call.run_round(k, k - 1 < chunks || (forwards && k - 1 - kLag < chunks), [&] {
      if (k < chunks) Chunk(call, k).push(Movers());
      if (k - pull_lag < chunks) Chunk(call, k - pull_lag).pull(Movers());
      if (k - kLag < chunks) Chunk(call, k - kLag).reduce(Movers(), peers.scales);
    });
    if (k == 0 && !met) meet(block, call, peers);
    if (!call.settle(block)) return;
  }
}

// Every rank gets the inputs for what it wants, and reduces for itself: one trip.
SW_FN void one_shot(Call& call, const Preload& first) {
  const Launch& launch = call.launch;
  gather_packets(call, first, [&](Mailbox&, const Tile& tile, Gathered& gathered) {
    Packs output = output_for(launch, launch.rank);
    SW_NO_UNROLL for (u32 i = Block().index(); i < launch.tile * kParts; i += Block().size()) {
      u32 part = tile.item(0).column * kParts + i;
      if (part / kParts < output.count()) output.store_part(part, gathered.reduce<Part>(launch, i));
    }
  });
}

// The same for an all-reduce among a few ranks, which is the shortest call and the most frequent. The
// first warp sees to the headers. Each of the next `launch.tile` threads takes a column from its input to
// its output by itself, so that little but the trip stands between the two.
template <u32 Ranks>
class ColumnTurn {
  const Launch& launch_;
  u32 column_;
  bool has_column_;
  ColumnMailbox<Ranks> mailbox_;

 public:
  Preload first;

  SW_FN ColumnTurn(const Launch& launch, u32 block)
      : launch_(launch), column_(block * launch.tile + Block().index() - arch::kLanes),
        has_column_(Block().index() - arch::kLanes < launch.tile && column_ < input().count()),
        mailbox_(launch, column_), first(input(), column_, has_column_) {
    Call::prefetch(launch, block);
    if (has_column_) mailbox_.prefetch();
  }

  SW_FN void take(Call& call) const {
    Block block;
    typename Reduce::Group group{};
    if (has_column_) {
      Pack own = first.or_else(true, [&] { return input().load(column_); });
      if (call.ok()) mailbox_.share(call, 0, own, group.of);
    } else if (block.index() < arch::kLanes) {
      call.send_headers(Warp(), [&](u32) { return Notes<kScaled>{{own_scale(launch_)}}; });
      call.check_headers<kScaled>(Warp(), [&](u32 peer, Notes<kScaled> notes) {
        if (kScaled) scales()[peer] = notes.at[0];
      });
    }
    if (!call.commit(block) || !has_column_) return;
    u32 step = arch::block_count() * launch_.tile;
    SW_NO_UNROLL for (u32 column = column_; call.ok();) {
      output().store(column, Reduce::reduce(group, [&](u32) { return group; }, scales()));
      if ((column += step) >= input().count()) break;
      mailbox_.share(call, column - column_, input().load(column), group.of);
    }
  }

 private:
  using Reduce = Reducer<SW_TYPE, Op::SW_OP, Ranks>;
  struct Scales { u64 of[Ranks]; };

  static SW_FN u64* scales() { return arch::block_shared<Scales>().of; }
  SW_FN Packs input() const { return input_in(launch_, {0, launch_.input.bytes}); }
  SW_FN Packs output() const { return output_in(launch_, {0, launch_.input.bytes}); }
};

// An all-reduce in which each rank reduces one span and sends the result round: two trips, and 2/N
// of the traffic. Rows 0 to N - 1 of the mailbox take inputs, and the next N take results.
SW_FN void two_shot(Call& call, const Preload& first) {
  const Launch& launch = call.launch;
  u32 me = launch.rank;
  gather_packets(call, first, [&](Mailbox& mailbox, const Tile& tile, Gathered& gathered) {
    tile.for_each(Block(), [&](Item item) {
      if (item.column >= output_for(launch, me).count()) return;
      Pack result = gathered.reduce<Pack>(launch, item.offset);
      if (item.peer == me) output_for(launch, me).store(item.column, result);
      else mailbox.send(item.peer, N + me, item.column, result);
    });
    tile.for_each(Block(), [&](Item item) {
      if (item.peer == me || item.column >= output_for(launch, item.peer).count()) return;
      Pack result = mailbox.receive(item.peer, N + item.peer, item.column);
      output_for(launch, item.peer).store(item.column, result);
    });
  });
}

// At full bandwidth: in the windows if every rank's buffers are there, else staged.
SW_FN void bulk(Call& call) {
  const Launch& launch = call.launch;
  Block block;
  Peers& peers = arch::block_shared<Peers>();
  call.send_headers(block, [&](u32 peer) {
    const Place &in = launch.input_place, &out = launch.output_place;
    u64 input = call.offer(in, peer);
    BulkNotes notes{{input, in.word == out.word && in.window.base == out.window.base ? input : call.offer(out, peer)}};
    if constexpr (kScaled) notes.at[BulkNotes::kCount - 1] = own_scale(launch);
    return notes;
  });
  bool offers = launch.input_place.word;
  if (offers && meet(block, call, peers)) reduce_in_windows(block, call, peers);
  else if (call.settle(block)) reduce_through_scratch(block, call, peers, offers);
}

}  // namespace

// The second warp beyond the columns is the spare one that stamps.
SW_KERNEL(all_reduce_one_shot, kColumnThreads + 2 * arch::kLanes, Launch, launch) {
  constexpr u32 kRanks = N <= kColumnRanks ? N : 1;
  if (kRanks == N) run_with_packets<ColumnTurn<kRanks>>(launch);
}

SW_KERNEL(reduce_one_shot, kPacketThreads, Launch, launch) { run_with_packets<TileTurn<one_shot>>(launch); }
SW_KERNEL(reduce_two_shot, kPacketThreads, Launch, launch) { run_with_packets<TileTurn<two_shot>>(launch); }

SW_KERNEL(reduce_bulk, kBulkThreads + arch::kLanes, Launch, launch) {
  Call call(launch, Call::kInTurns);
  do bulk(call);
  while (call.find_turn(Block()));
}
