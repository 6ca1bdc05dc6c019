// Sends and receives. All the messages of a launch progress together, so no order of calls can
// deadlock; those with the same peer and direction keep their order.
//
// Each block has a channel with the same block of every rank, with two slots at the receiver. A
// chunk goes into a slot once the receiver has taken the chunk two before it. Its signature follows
// with a release, or goes beside it where the chunk is in packets.
//
// The host launches only blocks that have a chunk of some message. One with none would never end.
#include "packet.cuh"

using namespace sw;
using namespace sw::collective;

namespace {

// A block's progress with one message.
struct Progress {
  // The next chunk of the message, and its number in the channel, counting from 1.
  u64 chunk, number;
  bool ready;
};

template <u32 Capacity>
class Transfer {
  struct Shared { Progress of[Capacity]; };

 public:
  explicit SW_FN Transfer(const TransferLaunch<Capacity>& all)
      : all_(all), launch_(all.launch), call_(launch_), progress_(arch::block_shared<Shared>().of) {}

  SW_FN void run() {
    if (!try_at_once()) keep_turning();
    if (!call_.finish(block_)) return;
    SW_NO_UNROLL for (u32 m = 0; m < all_.count; ++m) {
      if (!all_.messages[m].sends) packs(all_.messages[m]).poison(block_);
    }
  }

 private:
  // Short messages, each with a channel to itself, need one turn. Once every send has a free slot,
  // nothing waits for this block, so it can poll the packets without first polling their headers.
  SW_FN bool try_at_once() {
    bool able = true;
    for_own([&](u32 m) {
      const Message& message = all_.messages[m];
      progress_[m].chunk = arch::block_index();
      progress_[m].ready = !is_done(m);
      able &= message.in_packets && !message.after && (poll(m, false) || is_done(m));
      able &= packs(message).count() <= u64(message.chunk) * launch_.tile;
    });
    if (!block_.all(able && call_.ok())) return false;
    take_turn();
    return true;
  }

  SW_FN void keep_turning() {
    Vigil vigil{};
    u32 polls = 0;
    for (bool done = false; call_.settle(block_) && !done;) {
      u32 awaited = kMaxRanks;
      bool idle = true;
      for_own([&](u32 m) {
        bool active = is_active(m);
        idle &= !(progress_[m].ready = active && poll(m, true));
        if (active && awaited == kMaxRanks) awaited = all_.messages[m].peer;
      });
      if (!idle) polls = 0, vigil = {};
      else if (awaited != kMaxRanks) call_.idle(awaited, ++polls, vigil);
      if (block_.all(idle) || !call_.settle(block_)) continue;
      take_turn();
      done = true;
      for_own([&](u32 m) { done &= is_done(m); });
      done = block_.all(done);
    }
  }

  // Moves a chunk of every message that is ready. Sends come first, since a peer waits for them.
  SW_FN void take_turn() {
    SW_NO_UNROLL for (u32 i = 0; i < 2 * all_.count; ++i) {
      u32 m = least<u32>(i, i - all_.count);
      if (progress_[m].ready && all_.messages[m].sends == (i == m)) move(m);
    }
    if (!call_.settle(block_)) return;
    for_own([&](u32 m) {
      if (progress_[m].ready) post(m);
    });
  }

  template <class Visit>
  SW_FN void for_own(Visit visit) {
    SW_NO_UNROLL for (u32 m = block_.index(); m < all_.count; m += block_.size()) visit(m);
  }

  static SW_FN Packs packs(const Message& message) {
    return {message.data, message.misfit, message.layout, {0, message.bytes}};
  }

  // Even an empty message has one chunk, for its signature.
  SW_FN bool is_done(u32 m) const {
    const Message& message = all_.messages[m];
    return progress_[m].chunk && progress_[m].chunk * message.chunk >= packs(message).count();
  }

  SW_FN bool is_active(u32 m) const {
    if (is_done(m)) return false;
    SW_NO_UNROLL while (all_.messages[m].after) {
      m = all_.messages[m].after - 1;
      if (!is_done(m)) return false;
    }
    return true;
  }

  // A slot of plain data holds `launch.slice` packs, and one of packets an eighth of that.
  SW_FN u32 packet_gap() const { return launch_.slice / 8; }

  SW_FN Channel& channel(u32 at, u32 with) const {
    u64 bytes = sizeof(Channel) + (2 * launch_.slice + 4 * packet_gap()) * sizeof(Pack);
    u32 index = with * launch_.tile + arch::block_index();
    return *(Channel*)(all_.channels.base + at * all_.channels.stride + index * bytes);
  }

  SW_FN Pair* packet_slot(Channel& channel, u64 number) const {
    return (Pair*)(&channel + 1) + number % 2 * 2 * packet_gap();
  }

  SW_FN Pack* data_slot(Channel& channel, u64 number) const {
    return (Pack*)(&channel + 1) + 4 * packet_gap() + number % 2 * launch_.slice;
  }

  // Whether the message's next chunk has a free slot, or has arrived if `arrival` is asked for.
  SW_FN bool poll(u32 m, bool arrival) {
    const Message& message = all_.messages[m];
    const Channel& own = channel(launch_.rank, message.peer);
    u64 number = arch::load_relaxed(message.sends ? &own.sent : &own.received) + 1;
    if (message.sends) {
      u64 taken = arch::load_acquire(&own.taken);
      return (progress_[m].number = number) - taken <= 2;
    }
    progress_[m].number = number;
    if (!arrival) return true;
    Pair even = arch::load_relaxed(&own.arrived[0]), odd = arch::load_relaxed(&own.arrived[1]);
    Pair header = number % 2 ? odd : even;
    if (!has_tag(header, tag_of(number))) return false;
    if (!message.in_packets) arch::load_acquire(&own.arrived[number % 2]);
    call_.expect(message.peer, joined(header), message.signature);
    return true;
  }

  SW_FN void move(u32 m) {
    const Message& message = all_.messages[m];
    Packs buffer = packs(message);
    u64 number = progress_[m].number, first = progress_[m].chunk * message.chunk;
    u32 count = least<u64>(message.chunk, buffer.count() - first), tag = tag_of(number);
    u32 me = launch_.rank, peer = message.peer;
    Channel& far = message.sends ? channel(peer, me) : channel(me, peer);
    Pair* packets = packet_slot(far, number);
    Pack* slot = data_slot(far, number);
    if (message.in_packets && block_.index() == block_.size() - 1) {
      Pair *at = &far.arrived[number % 2], header = split(tag, message.signature);
      if (message.sends) arch::store_relaxed(at, header);
      else call_.wait(peer, [&] { return has_tag(header = arch::load_relaxed(at), tag); });
      call_.expect(peer, joined(header), message.signature);
    }
    if (!message.in_packets && count && buffer.is_whole(first + count - 1)) {
      Pack *from = message.sends ? buffer.at(first) : slot, *to = message.sends ? slot : buffer.at(first);
      sweep<kCopyDepth, u32>(block_.index(), block_.size(), count, [&](u32 i) { return arch::load(from + i); },
                             [&](u32 i, Pack pack) { arch::store(to + i, pack); });
    } else {
      SW_NO_UNROLL for (u32 i = block_.index(); i < count; i += block_.size()) {
        if (!message.sends) {
          buffer.store(first + i, message.in_packets ? receive_packet(call_, peer, packets + i, packet_gap(), tag)
                                                     : arch::load(slot + i));
        } else if (message.in_packets) {
          send_packet(packets + i, packet_gap(), tag, buffer.load(first + i));
        } else {
          arch::store(slot + i, buffer.load(first + i));
        }
      }
    }
    if (!message.sends && is_time_to_scrub(number)) {
      block_.sync();
      clear(block_, packets, packets + 2 * packet_gap());
      arch::let_stores_land();
    }
  }

  SW_FN void post(u32 m) {
    const Message& message = all_.messages[m];
    Channel &own = channel(launch_.rank, message.peer), &theirs = channel(message.peer, launch_.rank);
    u64 number = progress_[m].number;
    if (!message.sends) {
      arch::store_finished(&theirs.taken, number);
    } else if (!message.in_packets) {
      arch::store_release(&theirs.arrived[number % 2], split(tag_of(number), message.signature));
    }
    arch::store_relaxed(message.sends ? &own.sent : &own.received, number);
    progress_[m].chunk += launch_.tile;
  }

  const TransferLaunch<Capacity>& all_;
  const Launch& launch_;
  Block block_;
  Call call_;
  Progress* progress_;
};

}  // namespace

// A launch takes time for each byte of its parameter, so there are three sizes.
SW_KERNEL(transfer_2, kBulkThreads, TransferLaunch<2>, all) { Transfer<2>(all).run(); }
SW_KERNEL(transfer_16, kBulkThreads, TransferLaunch<16>, all) { Transfer<16>(all).run(); }
SW_KERNEL(transfer_128, kBulkThreads, TransferLaunch<128>, all) { Transfer<128>(all).run(); }
