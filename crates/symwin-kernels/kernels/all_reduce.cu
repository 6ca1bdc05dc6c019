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

// Reduces `own` with the packs that the peers send to `column` of their rows.
SW_FN Pack reduce_column(Mailbox& mailbox, u32 column, Pack own) {
  auto fetch = [&](u32 first) {
    Group group{};
    mailbox.receive(first, first, column, own, group.of);
    return group;
  };
  return Reduce::reduce(fetch(0), fetch);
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
  auto locate = [&](const Buffer& own, u64 place, u32 peer) {
    shared &= place >> 40 == own.place >> 40;
    return (Pack*)(own.window.base + peer * own.window.stride) + (place & ((1ull << 40) - 1));
  };
  SW_NO_UNROLL for (u32 peer = block.index(); peer < N; peer += block.size()) {
    shared &= call.check_header(peer);
    if (!shared) continue;
    Pair places = call.places(peer);
    pointers.input[peer] = locate(launch.input, places.first, peer);
    pointers.output[peer] = locate(launch.output, places.second, peer);
  }
  return block.all(shared && call.ok());
}

SW_COLD void store_last_pack(const Launch& launch, const Pointers& at, u64 index, Pack pack) {
  SW_NO_UNROLL for (Pack* to : at.output) store(launch, launch.output, (char*)to, index, pack);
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
    SW_NO_UNROLL for (u32 peer = block.index(); k == 0 && peer < N; peer += block.size()) {
      call.check_header(peer);
    }
    if (k > chunks || !call.barrier(block, k + 1)) return;
  }
}

}  // namespace

// Every rank sends its whole input to every peer, and reduces for itself: one trip.
SW_KERNEL(all_reduce_one_shot, kMaxThreads, Launch, launch) {
  Call call(launch);
  with_carriers(call, [&](Carriers carriers) {
    u32 me = launch.rank, packs = pack_count(launch);
    Mailbox mailbox(call, launch.slice);
    SW_NO_UNROLL for (u32 i = carriers.index(); i < packs; i += carriers.size()) {
      Pack own = load_input(launch, i);
      for_each_peer(me, [&](u32 peer) { mailbox.send(peer, me, i, own); });
    }
    SW_NO_UNROLL for (u32 i = carriers.index(); i < packs; i += carriers.size()) {
      store_output(launch, i, reduce_column(mailbox, i, load_input(launch, i)));
    }
  });
}

// Each rank reduces one slice and sends the result round: two trips, and 2/N of the traffic.
// Rows 0 to N - 1 of the mailbox take inputs, and the next N take results.
SW_KERNEL(all_reduce_two_shot, kMaxThreads, Launch, launch) {
  Call call(launch);
  with_carriers(call, [&](Carriers carriers) {
    u32 me = launch.rank, packs = pack_count(launch), slice = launch.slice, start = me * slice;
    Mailbox mailbox(call, slice);
    sweep<2, u32>(carriers.index(), carriers.size(), packs,
                  [&](u32 i) { return i - start < slice ? Pack{} : load_input(launch, i); },
                  [&](u32 i, Pack pack) {
                    if (i - start >= slice) mailbox.send(i / slice, me, i % slice, pack);
                  });
    SW_NO_UNROLL for (u32 i = start + carriers.index(); i < least(start + slice, packs);
                      i += carriers.size()) {
      Pack result = reduce_column(mailbox, i - start, load_input(launch, i));
      for_each_peer(me, [&](u32 peer) { mailbox.send(peer, N + me, i - start, result); });
      store_output(launch, i, result);
    }
    SW_NO_UNROLL for (u32 i = carriers.index(); i < packs; i += carriers.size()) {
      if (i - start < slice) continue;
      Pack result[1]{};
      mailbox.receive(i / slice, N + i / slice, i % slice, Pack{}, result);
      store_output(launch, i, result[0]);
    }
  });
}

// Two-shot at full bandwidth: in the windows if every rank's buffers are there, else staged.
SW_KERNEL(all_reduce_bulk, kMaxThreads, Launch, launch) {
  Block block;
  Call call(launch);
  SW_NO_UNROLL for (u32 peer = block.index(); peer < N; peer += block.size()) call.send_header(peer);

  Pointers& pointers = arch::block_shared<Pointers>();
  if (offers_windows(launch) && agree_on_windows(block, call, pointers)) {
    reduce_in_windows(block, call, pointers);
  } else if (call.settle(block)) {
    reduce_through_scratch(block, call);
  }
  call.finish(block);
}
