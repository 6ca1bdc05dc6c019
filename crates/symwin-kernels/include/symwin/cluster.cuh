// Thread-block clusters: blocks that run at the same time and reach each other's shared memory.
//
// A block's shared memory exists only while the block runs. So a cluster must sync before its first
// access to a peer, and again after its last; with_cluster() does both. Blocks are one-dimensional.
// On a GPU without clusters all of this works, with one block in each.
#pragma once

#include <symwin/team.cuh>

namespace sw {

constexpr u32 kMaxClusterSize = 16;

namespace detail {

template <class T>
SW_FN T shuffle(T value, u32 lane) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof value);
  SW_UNROLL for (u32& word : words) word = arch::shuffle(word, lane);
  memcpy(&value, words, sizeof value);
  return value;
}

// Combines the values of a warp's first `count` lanes, neighbours first, for all its lanes.
template <class T, class Combine>
SW_FN T fold_lanes(T value, u32 count, Combine combine) {
  u32 lane = arch::thread_index() % arch::kLanes;
  SW_UNROLL for (u32 step = 1; step < arch::kLanes; step *= 2) {
    if (step >= count) break;
    T other = shuffle(value, lane + step);
    if (lane + step < count) value = combine(value, other);
  }
  return shuffle(value, 0);
}

// The same for `count` values in memory, of which a lane takes Most / kLanes at most.
template <u32 Most, class T, class Combine>
SW_FN T fold(const T (&values)[Most], u32 count, Combine combine) {
  constexpr u32 kEach = (Most + arch::kLanes - 1) / arch::kLanes;
  u32 first = least(arch::thread_index() % arch::kLanes * kEach, count - 1);
  T value = values[first];
  for (u32 i = 1; i < kEach && first + i < count; ++i) value = combine(value, values[first + i]);
  return fold_lanes(value, (count + kEach - 1) / kEach, combine);
}

template <class T>
struct Partials {
  T of_warp[arch::kLanes], of_block[kMaxClusterSize];
};

}  // namespace detail

class Arrivals;

// The blocks of the calling thread's cluster.
struct Cluster {
  // This block's number in the cluster, and the number of blocks in it.
  SW_FN u32 rank() const { return arch::cluster_rank(); }
  SW_FN u32 size() const { return arch::cluster_size(); }
  // This cluster's number in the grid, with x running fastest, and the number of clusters in it.
  SW_FN u32 index() const { return arch::cluster_index(); }
  SW_FN u32 count() const { return arch::cluster_count(); }

  // The two halves of a barrier, which every thread of the cluster calls in turn. What a thread
  // did before arrive() is visible to all after their wait(). arrive_relaxed() publishes nothing.
  SW_FN void arrive() const { arch::cluster_arrive(); }
  SW_FN void arrive_relaxed() const { arch::cluster_arrive_relaxed(); }
  SW_FN void wait() const { arch::cluster_wait(); }
  SW_FN void sync() const {
    if (size() == 1) return arch::block_sync();
    arrive();
    wait();
  }

  // One thread's access to the variable of block `peer` that `at` names in this block's shared
  // memory. It is as unordered as a local access, until a sync().
  template <class T>
  SW_FN void store(u32 peer, T* at, const T& value) const { *(T*)arch::map_shared(at, peer) = value; }
  template <class T>
  SW_FN T load(u32 peer, const T* at) const { return *(const T*)arch::map_shared(at, peer); }

  // Copies `count` elements from this block's shared memory to `to` in that of `peer`, whose
  // `arrivals` count the bytes. The whole block calls it, and what it wrote before is sent. Leave
  // the source alone until a sync() that follows the peer's wait. The copy engine does the work if
  // both addresses and the size are multiples of 16 bytes, and the block's threads if not.
  template <class T>
  SW_FN void put(Block block, u32 peer, T* to, const T* from, u32 count, const Arrivals& arrivals) const;

  // Combines one value from every thread of the cluster, in order of rank and then of thread, and
  // gives all of them the same bits. `combine` is associative, and a block is whole warps. It begins
  // and ends with a sync(), so it needs none around it.
  template <class T, class Combine>
  SW_FN T reduce(T value, Combine combine) const {
    Block block;
    auto& partials = arch::library_shared<detail::Partials<T>>();
    value = detail::fold_lanes(value, arch::kLanes, combine);
    if (block.index() % arch::kLanes == 0) partials.of_warp[block.index() / arch::kLanes] = value;
    sync();
    value = detail::fold(partials.of_warp, block.size() / arch::kLanes, combine);
    SW_NO_UNROLL for (u32 peer = block.index(); peer < size(); peer += block.size()) {
      store(peer, &partials.of_block[rank()], value);
    }
    sync();
    return size() == 1 ? value : detail::fold(partials.of_block, size(), combine);
  }
};

// Calls body(cluster) between two syncs, so a block may return from it while peers use its memory.
template <class Body>
SW_FN void with_cluster(Body body) {
  Cluster cluster;
  cluster.sync();
  body(cluster);
  cluster.sync();
}

// Counts the bytes that asynchronous operations bring to this block: an mbarrier, and its phase.
class Arrivals {
 public:
  // Every thread of the cluster makes one, from the same `word` of shared memory. Ends in a sync().
  SW_FN Arrivals(Cluster cluster, u64& word) : word_(&word) {
    if (arch::thread_index() == 0) arch::meter_init(word_);
    cluster.sync();
  }

  // Waits for a round of exactly `bytes` bytes, fewer than 2^20, and makes them visible to the whole
  // block, which calls it. No byte of the next round may be sent before it returns. It gives false
  // after `timeout_ns`, and then this object is of no further use.
  [[nodiscard]] SW_FN bool wait(Block block, u32 bytes, u64 timeout_ns = 600'000'000'000) {
    if (block.index() == 0) arch::meter_expect(word_, bytes);
    total_ += bytes;
    bool reached;
    for (u64 start = arch::clock_ns();; arch::relax()) {
      reached = arch::meter_reached(word_, round_, total_);
      if (reached || arch::clock_ns() - start >= timeout_ns) break;
    }
    ++round_;
    return block.all(reached);
  }

  // The mbarrier, for other instructions that complete on one.
  SW_FN u64* word() const { return word_; }

 private:
  u64* word_;
  u32 round_ = 0, total_ = 0;
};

template <class T>
SW_FN void Cluster::put(Block block, u32 peer, T* to, const T* from, u32 count,
                        const Arrivals& arrivals) const {
  u32 bytes = count * sizeof(T);
  if (bytes == 0) return;
  arch::fence_async();
  block.sync();
  // The engine only copies between different blocks.
  if ((u64(to) | u64(from) | bytes) % sizeof(Pack) == 0 && peer != rank()) {
    if (block.index() == 0) arch::bulk_copy(peer, to, from, bytes, arrivals.word());
    return;
  }
  for (u32 i = block.index(); i < count; i += block.size()) store(peer, to + i, from[i]);
  block.sync();
  if (block.index() == 0) arch::meter_add(arrivals.word(), peer, bytes);
}

#ifdef SW_LAUNCH_CONTROL

// Cluster launch control, from sm_100a on: a running cluster takes over one that has not started.
// An object of this type lives in shared memory, and receives the answer.
class Cancellation {
 public:
  // What `arrivals` counts for an answer.
  static constexpr u32 kBytes = sizeof(Pair);

  // One thread asks, and its block gets the answer. Never ask again after a refusal.
  SW_FN void try_cancel(const Arrivals& arrivals) { arch::try_cancel(&answer_, arrivals.word()); }
  // One thread asks, and every block of the cluster gets the answer. All must still be running.
  SW_FN void try_cancel_multicast(const Arrivals& arrivals) {
    arch::try_cancel_multicast(&answer_, arrivals.word());
  }

  // Whether a cluster was canceled, whose work is now this one's.
  SW_FN bool is_canceled() const { return arch::is_canceled(read()); }
  // The block index of the canceled cluster's first block.
  SW_FN u32 first_block_x() const { return arch::first_block_x(read()); }
  SW_FN u32 first_block_y() const { return arch::first_block_y(read()); }
  SW_FN u32 first_block_z() const { return arch::first_block_z(read()); }

 private:
  // The fence lets a request that follows a sync overwrite the answer.
  SW_FN Pair read() const {
    Pair answer = answer_;
    arch::fence_async();
    return answer;
  }

  Pair answer_;
};

#endif

namespace detail {

struct Tickets { u32 of_round[2]; };

// Every cluster draws until it gets a ticket past the tiles. So there are tiles + clusters draws in
// all, and the last of them wraps the counter to zero. A slot is written again two rounds later,
// after a sync that its readers have passed.
template <class Visit>
SW_FN void draw_tiles(Cluster cluster, u32* counter, u32 tiles, Visit visit) {
  Tickets& tickets = arch::library_shared<Tickets>();
  cluster.sync();
  for (u32 round = 0;; round ^= 1) {
    if (cluster.rank() == 0 && arch::thread_index() == 0) {
      u32 ticket = arch::increment(counter, tiles + cluster.count() - 1);
      SW_NO_UNROLL for (u32 peer = 0; peer < cluster.size(); ++peer) {
        cluster.store(peer, &tickets.of_round[round], ticket);
      }
    }
    cluster.sync();
    u32 tile = tickets.of_round[round];
    if (tile >= tiles) return;
    visit(tile);
  }
}

#ifdef SW_LAUNCH_CONTROL

struct Theft {
  Cancellation answer;
  u64 word;
};

// The sync before a request says that every block has read the answer before.
template <class Visit>
SW_FN void steal_tiles(Cluster cluster, Visit visit) {
  auto& [answer, word] = arch::library_shared<Theft>();
  Arrivals arrivals(cluster, word);
  for (u32 tile = cluster.index();;) {
    visit(tile);
    cluster.sync();
    if (cluster.rank() == 0 && arch::thread_index() == 0) {
      if (cluster.size() == 1) answer.try_cancel(arrivals);
      else answer.try_cancel_multicast(arrivals);
    }
    // The hardware always answers, and to give up would lose a tile.
    if (!arrivals.wait(Block(), Cancellation::kBytes, ~0ull) || !answer.is_canceled()) break;
    tile = arch::cluster_of_block(answer.first_block_x(), answer.first_block_y(), answer.first_block_z());
  }
  cluster.sync();
}

#endif

}  // namespace detail

// Calls visit(tile) for each tile below `tiles`, on every thread of exactly one cluster: whichever
// is free. Every thread of the grid calls this, once. A sync() comes before and after each visit.
//
// Any grid works. With a cluster for each tile, sm_100a uses cluster launch control. Otherwise
// tiles are drawn from `counter`, a zero in global memory that is zero again when the kernel ends,
// so a graph replays. Kernels that run at the same time need a counter each. Tiles and clusters
// are fewer than 2^31.
template <class Visit>
SW_FN void for_each_tile(u32* counter, u32 tiles, Visit visit) {
  Cluster cluster;
#ifdef SW_LAUNCH_CONTROL
  if (cluster.count() == tiles) return detail::steal_tiles(cluster, visit);
#endif
  detail::draw_tiles(cluster, counter, tiles, visit);
}

}  // namespace sw
