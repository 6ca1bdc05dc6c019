// All-reduce of SW_TYPE with SW_OP over SW_RANKS ranks. The host picks a kernel by size alone,
// so ranks pick the same one whatever memory they pass.
#include <symwin/reduce.cuh>

#include "packet.cuh"

using namespace sw;
using namespace sw::collective;

namespace {

constexpr u32 N = SW_RANKS;
using Reduce = Reducer<SW_TYPE, Op::SW_OP, N>;
using Group = Reduce::Group;

// Copies keep this many packs in flight in each thread, and reductions about as many.
constexpr u32 kCopyDepth = 8;
constexpr u32 kReduceDepth = N > 4 || sizeof(SW_TYPE) == 1 ? 1 : N > 2 ? 2 : 4;

// Calls visit(peer) for every other rank, starting after this one so that links share the load.
template <class Visit>
SW_FN void for_each_peer(u32 me, Visit visit) {
  auto next = [&](u32 hop) { visit(me + hop < N ? me + hop : me + hop - N); };
  if constexpr (Reduce::kGroup == N) {
    SW_UNROLL for (u32 hop = 1; hop < N; ++hop) next(hop);
  } else {
    SW_NO_UNROLL for (u32 hop = 1; hop < N; ++hop) next(hop);
  }
}

// The packs of a tile from every rank, in shared memory.
struct Gathered {
  Pack packs[kPacketThreads];

  SW_FN Pack& at(const Launch& launch, u32 rank, u32 offset) { return packs[rank * launch.tile + offset]; }

  SW_FN Pack reduce(const Launch& launch, u32 offset) {
    auto fetch = [&](u32 first) {
      Group group;
      SW_UNROLL for (u32 k = 0; k < Reduce::kGroup; ++k) group.of[k] = at(launch, first + k, offset);
      return group;
    };
    return Reduce::reduce(fetch(0), fetch);
  }
};

// Sends each peer what it is to reduce, and gathers what this rank is to: `count(rank)` packs of
// the input, from `first(rank)` on. Then calls `use(mailbox, tile, gathered)`.
template <class First, class Count, class Use>
SW_FN void gather_packets(const Launch& launch, First first, Count count, Use use) {
  Gathered& gathered = arch::block_shared<Gathered>();
  u32 me = launch.rank;
  exchange_packets(
      launch,
      [&](Item item) {
        bool inside = item.column < count(item.peer);
        return inside ? load_input(launch, first(item.peer) + item.column) : Pack{};
      },
      [&](Mailbox& mailbox, Item item, Pack pack) {
        if (item.peer == me) gathered.at(launch, me, item.offset) = pack;
        else if (item.column < count(item.peer)) mailbox.send(item.peer, me, item.column, pack);
      },
      [&](Call& call, Mailbox& mailbox, const Tile& tile) {
        tile.for_each(Block(), [&](Item item) {
          if (item.peer == me || item.column >= count(me)) return;
          Pack pack = mailbox.receive(item.peer, item.peer, item.column);
          gathered.at(launch, item.peer, item.offset) = pack;
        });
        if (call.settle(Block())) use(mailbox, tile, gathered);
      });
}

// Calls use(i, the reduction over ranks of load(rank, i)) for each i of a sweep.
template <class Index, class Load, class Use>
SW_FN void reduce_sweep(Index first, Index step, Index end, Load load, Use use) {
  auto fetch = [&](Index i, u32 first_rank) {
    Group group;
    SW_UNROLL for (u32 k = 0; k < Reduce::kGroup; ++k) group.of[k] = load(first_rank + k, i);
    return group;
  };
  sweep<kReduceDepth>(
      first, step, end, [&](Index i) { return fetch(i, 0); },
      [&](Index i, const Group& group) {
        use(i, Reduce::reduce(group, [&](u32 rank) { return fetch(i, rank); }));
      });
}

struct Pointers {
  Pack* input[N];
  Pack* output[N];
};

// Checks the headers, and tells whether every rank's buffers are in the same windows as this one's.
SW_FN bool agree_on_windows(Block block, Call& call, Pointers& pointers) {
  const Launch& launch = call.launch;
  bool shared = true;
  auto locate = [&](const Buffer& own, Symmetric window, u64 place, u32 peer) {
    shared &= place >> 40 == own.place >> 40;
    return (Pack*)(window.base + peer * window.stride) + (place & ((1ull << 40) - 1));
  };
  SW_NO_UNROLL for (u32 peer = block.index(); peer < N; peer += block.size()) {
    shared &= call.check_header(peer);
    if (!shared) continue;
    Pair places = call.places(peer);
    pointers.input[peer] = locate(launch.input, launch.input_details.window, places.first, peer);
    pointers.output[peer] = locate(launch.output, launch.output_details.window, places.second, peer);
  }
  return block.all(shared && call.ok());
}

SW_COLD void store_last_pack(const Launch& launch, const Pointers& at, u64 index, Pack pack) {
  SW_NO_UNROLL for (Pack* to : at.output) move_slowly<true>(launch, (char*)to, index, pack);
}

// On windows: each rank reads its slice of every input and writes it to every output. The headers
// said that the inputs are ready; the barrier says that the outputs are. Windows are padded, so a
// last pack that is cut short can still be read whole.
SW_FN void reduce_in_windows(Block block, Call& call, const Pointers& at) {
  const Launch& launch = call.launch;
  u64 packs = pack_count(launch), slice = ceil_div(packs, N * 32) * 32, start = launch.rank * slice;
  reduce_sweep<u64>(
      start + arch::block_index() * block.size() + block.index(),
      arch::block_count() * block.size(), least(start + slice, packs),
      [&](u32 rank, u64 i) { return arch::load(at.input[rank] + i); },
      [&](u64 i, Pack pack) {
        if (i >= launch.output.whole_packs) return store_last_pack(launch, at, i, pack);
        arch::store((Pack*)launch.output.data + i, pack);
        for_each_peer(launch.rank, [&](u32 peer) { arch::store(at.output[peer] + i, pack); });
      });
  call.barrier(block, 1);
}

// On any memory: a pipeline through scratch. Each block takes chunks of N slices, and rank r owns
// slice r. In round k a block pushes chunk k's slices to their owners, reduces its slice of chunk
// k - 1, and pulls the results of chunk k - 2. A barrier ends the round, so a row that is written
// in one round is read in the next and free in the third.
class Chunk {
 public:
  SW_FN Chunk(const Call& call, u32 number) : launch_(call.launch), slice_(launch_.slice) {
    u64 packs = pack_count(launch_), index = arch::block_index();
    start_ = least((u64(number) * arch::block_count() + index) * (N * slice_), packs);
    packs_ = least<u64>(N * slice_, packs - start_);
    rows_ = call.half(0).staging + (index * 2 + number % 2) * ((N + 1) * slice_);
  }

  SW_FN void push(Block block) const {
    auto row = [&](u32 i) { return staged(i, launch_.rank); };
    if (Pack* input = in_place(launch_.input)) {
      copy_others(block, [&](u32 i) { return input + i; }, row);
    } else {
      SW_NO_UNROLL for (u32 i = block.index(); i < packs_; i += block.size()) {
        arch::store(row(i), load_input(launch_, start_ + i));
      }
    }
  }

  SW_FN void reduce(Block block) const {
    u32 me = launch_.rank, first = me * slice_;
    Pack *input = in_place(launch_.input), *output = in_place(launch_.output);
    Pack *rows = staged(first, 0), *own = input ? input + first : rows + first;
    reduce_sweep<u32>(
        block.index(), block.size(), least(slice_, packs_ - least(first, packs_)),
        [&](u32 rank, u32 i) { return arch::load((rank == me ? own : rows + rank * slice_) + i); },
        [&](u32 i, Pack pack) {
          arch::store(rows + N * slice_ + i, pack);
          if (output) arch::store(output + first + i, pack);
        });
  }

  SW_FN void pull(Block block) const {
    auto row = [&](u32 i) { return staged(i, N); };
    if (Pack* output = in_place(launch_.output)) {
      copy_others(block, row, [&](u32 i) { return output + i; });
    } else {
      SW_NO_UNROLL for (u32 i = block.index(); i < packs_; i += block.size()) {
        store_output(launch_, start_ + i, arch::load(row(i)));
      }
    }
  }

 private:
  // The chunk's packs in `buffer`, if they are contiguous and aligned. If not, this rank's own
  // slice goes through its rows like the others.
  SW_FN Pack* in_place(const Buffer& buffer) const {
    return start_ + packs_ <= buffer.whole_packs ? (Pack*)buffer.data + start_ : nullptr;
  }

  // Where pack `i` is staged, at its owner: row r comes from rank r, and row N is the result.
  // A slice's length is a power of two.
  SW_FN Pack* staged(u32 i, u32 row) const {
    u32 owner = i >> arch::log2(slice_), stride = launch_.scratch.stride / sizeof(Pack);
    return rows_ + (owner * stride + row * slice_ + (i & (slice_ - 1)));
  }

  // Copies the slices that other ranks own, starting with the next rank's.
  template <class From, class To>
  SW_FN void copy_others(Block block, From from, To to) const {
    auto rotate = [&](u32 i) { return least(i, i - N * slice_); };
    u32 first = (launch_.rank + 1) * slice_;
    sweep<kCopyDepth, u32>(
        first + block.index(), block.size(), first + (N - 1) * slice_,
        [&](u32 i) { return rotate(i) < packs_ ? arch::load(from(rotate(i))) : Pack{}; },
        [&](u32 i, Pack pack) {
          if (rotate(i) < packs_) arch::store(to(rotate(i)), pack);
        });
  }

  const Launch& launch_;
  u32 slice_, packs_;
  u64 start_;
  Pack* rows_;
};

SW_FN void reduce_through_scratch(Block block, Call& call) {
  const Launch& launch = call.launch;
  u32 chunks = ceil_div(pack_count(launch), N * launch.slice * arch::block_count());
  SW_NO_UNROLL for (u32 k = 0;; ++k) {
    if (k < chunks) Chunk(call, k).push(block);
    if (k - 1 < chunks) Chunk(call, k - 1).reduce(block);
    if (k - 2 < chunks) Chunk(call, k - 2).pull(block);
    if (k == 0) call.check_headers(block);
    if (k > chunks || !call.barrier(block, k + 1)) return;
  }
}

}  // namespace

// Every rank sends its whole input to every peer, and reduces for itself: one trip.
SW_KERNEL(all_reduce_one_shot, kPacketThreads, Launch, launch) {
  u32 packs = pack_count(launch);
  gather_packets(launch, [](u32) { return 0u; }, [&](u32) { return packs; },
                 [&](Mailbox&, const Tile& tile, Gathered& gathered) {
                   tile.for_each(Block(), [&](Item item) {
                     if (item.peer != launch.rank || item.column >= packs) return;
                     store_output(launch, item.column, gathered.reduce(launch, item.offset));
                   });
                 });
}

// Each rank reduces one slice and sends the result round: two trips, and 2/N of the traffic.
// Rows 0 to N - 1 of the mailbox take inputs, and the next N take results.
SW_KERNEL(all_reduce_two_shot, kPacketThreads, Launch, launch) {
  u32 me = launch.rank, packs = pack_count(launch);
  auto first = [&](u32 rank) { return least(rank * launch.slice, packs); };
  auto count = [&](u32 rank) { return least(launch.slice, packs - first(rank)); };
  gather_packets(launch, first, count, [&](Mailbox& mailbox, const Tile& tile, Gathered& gathered) {
    tile.for_each(Block(), [&](Item item) {
      if (item.column >= count(me)) return;
      Pack result = gathered.reduce(launch, item.offset);
      if (item.peer == me) store_output(launch, first(me) + item.column, result);
      else mailbox.send(item.peer, N + me, item.column, result);
    });
    tile.for_each(Block(), [&](Item item) {
      if (item.peer == me || item.column >= count(item.peer)) return;
      Pack result = mailbox.receive(item.peer, N + item.peer, item.column);
      store_output(launch, first(item.peer) + item.column, result);
    });
  });
}

// Two-shot at full bandwidth: in the windows if every rank's buffers are there, else staged.
SW_KERNEL(all_reduce_bulk, kBulkThreads, Launch, launch) {
  Block block;
  Call call(launch);
  call.send_headers(block);

  Pointers& pointers = arch::block_shared<Pointers>();
  if (offers_windows(launch) && agree_on_windows(block, call, pointers)) {
    reduce_in_windows(block, call, pointers);
  } else if (call.settle(block)) {
    reduce_through_scratch(block, call);
  }
  call.finish(block);
}
