// From a rank's ids to its routing: each choice's position in its bin, and each bin's tally.
//
// For a chunk of tokens, a block sets a bit for each token in each of its bins, and a position is
// then a count of bits. So the order of rows does not depend on which thread came first. Several
// blocks may each take some of the tokens, and block 0 then adds the tallies of those before.
#pragma once

#include "call.cuh"
#include "moe/rows.cuh"

namespace sw::experts {

using collective::Call;

struct RouterMemory {
  static constexpr u32 kIds = 128 * kScale, kWords = 128 * kScale;
  i32 ids[kIds];
  // For each bin, its tokens in earlier chunks, and then its bits for this one.
  u32 words[kWords];
};

template <class Weight>
SW_FN Weight weight_of(const Slot& slot, u32 choice) {
  const ExpertsLaunch& job = slot.job;
  return job.weights.data ? read<Weight>(slot, job.weights, choice / job.top_k, choice % job.top_k,
      job.top_k) : 1;
}

SW_FN i64 id_of(const Slot& slot, u32 token, u32 k) {
  const ExpertsLaunch& job = slot.job;
  return slot.has(kWideIds) ? read<i64>(slot, job.ids, token, k, job.top_k) : read<i32>(slot, job.ids, token, k, job.top_k);
}

template <class Weight>
class Router {
 public:
  // Experts come first among the bins. Ranks follow them where rows are for each token and rank.
  SW_FN Router(const Slot& slot, RouterMemory& memory, Entry* entries, Weight* weights)
      : slot_(slot), job_(slot.job), memory_(memory), entries_(entries), weights_(weights),
        bins_(job_.experts + (slot.by_expert() ? 0 : slot.ranks)) {
    chunk_ = least(job_.routed, RouterMemory::kIds / job_.top_k);
    width_ = (chunk_ + 31) / 32 + 1, room_ = bins_;
    if (bins_ * width_ <= RouterMemory::kWords) return;
    width_ = bins_ > RouterMemory::kWords / 2 ? 2 : RouterMemory::kWords / bins_;
    chunk_ = least(chunk_, 32 * (width_ - 1)), room_ = least(bins_, RouterMemory::kWords / 2);
  }

  // Run by the first `routers` blocks. It writes the entries, copies the weights if there is a
  // place for them, and in block 0 calls tell(bin, tally) for each bin.
  template <class Tell>
  SW_FN void run(Call& call, Tell tell) {
    Block block;
    if (slot_.lean && job_.tokens == 1) return run_for_one_token(call, tell);
    u32 start = least(arch::block_index() * job_.routed, job_.tokens),
        end = least(start + job_.routed, job_.tokens);
    for (first_bin_ = 0; first_bin_ < bins_; first_bin_ += held_) {
      held_ = least(bins_ - first_bin_, room_);
      if (first_bin_) block.sync();
      SW_NO_UNROLL for (u32 i = thread_from_last(); i < held_ * width_; i += block.size()) memory_.words[i] = 0;
      if (start == end) block.sync();
      SW_NO_UNROLL for (u32 first = start; first < end; first += chunk_) {
        u32 choices = least(chunk_, end - first) * job_.top_k;
        if (first != start) block.sync(), carry();
        if (!block.all(load(first * job_.top_k, choices))) return refuse(call, (first * job_.top_k) + choices);
        mark(choices);
        block.sync();
        place(entries_ + first * job_.top_k, choices);
      }
      SW_NO_UNROLL for (u32 bin = thread_from_last(); bin < held_; bin += block.size()) {
        u32 tally = before(memory_.words + bin * width_, 32 * (width_ - 1));
        if (is_alone()) tell(first_bin_ + bin, tally);
        else partial(arch::block_index(), first_bin_ + bin) = tally;
      }
    }
    if (!is_alone()) join(call, tell);
  }

 private:
  SW_FN bool is_alone() const { return slot_.lean || job_.routers == 1; }

  SW_FN i64 id_of(u32 choice) const { return experts::id_of(slot_, choice / job_.top_k, choice % job_.top_k); }

  SW_FN bool is_valid(i64 id) const { return id >= -1 && id < i64(job_.experts); }

  SW_FN bool load(u32 first, u32 choices) const {
    bool valid = true;
    SW_NO_UNROLL for (u32 choice = first + arch::thread_index(); choice < first + choices;
                      choice += arch::thread_count()) {
      Weight weight = weight_of<Weight>(slot_, choice);
      i64 id = id_of(choice);
      valid &= is_valid(id), memory_.ids[choice - first] = i32(id);
      if (weights_) weights_[choice] = weight;
    }
    return valid;
  }

  // Every position is zero, and every tally zero or one.
  template <class Tell>
  SW_FN void run_for_one_token(Call& call, Tell tell) const {
    Block block;
    if (!block.all(load(0, job_.top_k))) return refuse(call, job_.top_k);
    SW_NO_UNROLL for (u32 i = block.index(); i < job_.top_k + bins_; i += block.size()) {
      // The first threads each look for an earlier choice in a choice's bin, and the rest for any in a bin.
      bool places = i < job_.top_k;
      i32 id = memory_.ids[places ? i : 0];
      u32 bin = places ? bin_of(id) : i - job_.top_k;
      bool found = is_chosen(bin, 0, places ? i : job_.top_k.value);
      if (places) entries_[i] = {id, found ? kRepeat : 0};
      else tell(bin, found);
    }
  }

  // Whether any of a range of the chunk's choices is in a bin.
  SW_FN bool is_chosen(u32 bin, u32 first, u32 end) const {
    u32 lowest = bin < job_.experts ? bin : (bin - job_.experts) * job_.share,
        ids = bin < job_.experts ? 1 : job_.share.value;
    bool chosen = false;
    SW_NO_UNROLL for (; first < end; first += 4) {
      SW_UNROLL for (u32 k = 0; k < 4; ++k) chosen |= memory_.ids[least(first + k, end - 1)] - lowest < ids;
    }
    return chosen;
  }

  // Every block that has found a bad id names the first of all.
  SW_FN void refuse(Call& call, u32 end) const {
    SW_NO_UNROLL for (u32 choice = 0; choice < end && call.ok() && arch::thread_index() == 0; ++choice) {
      i64 id = id_of(choice);
      if (!is_valid(id)) call.refuse(kBadId, u64(choice / job_.top_k) << 32 | job_.experts, id);
    }
  }

  SW_FN u32& partial(u32 router, u32 bin) const { return ((u32*)(job_.partials + 1))[router * bins_ + bin]; }
  SW_FN u32 bin_of(u32 id) const { return slot_.by_expert() ? id : job_.experts + id / job_.share; }

  // Block 0 awaits the other routers, and turns their tallies and positions into the rank's.
  template <class Tell>
  SW_FN void join(Call& call, Tell tell) const {
    Block block;
    block.sync();
    if (block.index() == 0 && arch::block_index() != 0) arch::check_in(job_.partials);
    if (arch::block_index() != 0) return;
    if (block.index() == 0) {
      call.wait(slot_.seat(slot_.me), [&] { return arch::load_acquire(job_.partials) == job_.routers - 1; });
      arch::store_relaxed(job_.partials, 0);
    }
    if (!call.settle(block)) return;
    SW_NO_UNROLL for (u32 bin = block.index(); bin < bins_; bin += block.size()) {
      u32 sum = 0;
      collective::sweep<8>(0u, 1u, job_.routers, [&](u32 router) { return partial(router, bin); },
                           [&](u32 router, u32 tally) { partial(router, bin) = sum, sum += tally; });
      tell(bin, sum);
    }
    block.sync();
    // A warp takes a router's entries, and has many loads in flight.
    SW_NO_UNROLL for (u32 router = 1 + warp(); router < job_.routers; router += warps()) {
      u32 end = least((router + 1) * job_.routed, job_.tokens) * job_.top_k;
      SW_NO_UNROLL for (u32 first = router * job_.routed * job_.top_k + lane(); first < end;
                        first += 16 * arch::kLanes) {
        Entry held[16];
        SW_UNROLL for (u32 k = 0; k < 16; ++k) {
          held[k] = entries_[first + k * arch::kLanes < end ? first + k * arch::kLanes : first];
        }
        SW_UNROLL for (Entry& entry : held) {
          entry.position += partial(router, bin_of(entry.id < 0 ? 0 : entry.id));
        }
        SW_UNROLL for (u32 k = 0; k < 16; ++k) {
          if (first + k * arch::kLanes < end) entries_[first + k * arch::kLanes] = held[k];
        }
      }
    }
  }

  // Null for a bin that is not held now.
  SW_FN u32* words_of(u32 bin) const {
    return bin - first_bin_ < held_ ? memory_.words + (bin - first_bin_) * width_ : nullptr;
  }

  SW_FN void mark(u32 choices) const {
    SW_NO_UNROLL for (u32 choice = arch::thread_index(); choice < choices; choice += arch::thread_count()) {
      i32 id = memory_.ids[choice];
      auto set = [token = choice / job_.top_k](u32* words) {
        if (words) arch::set_bits(words + 1 + token / 32, 1u << token % 32);
      };
      if (id >= 0) set(words_of(id));
      if (id >= 0 && !slot_.by_expert()) set(words_of(bin_of(id)));
    }
  }

  // A bin's tokens before number `token` of the chunk.
  static SW_FN u32 before(const u32* words, u32 token) {
    u32 count = words[0];
    SW_NO_UNROLL for (u32 word = 0; word < token / 32; ++word) count += arch::count_bits(words[1 + word]);
    return token % 32 ? count + arch::count_bits(words[1 + token / 32] << (32 - token % 32)) : count;
  }

  SW_FN void place(Entry* entries, u32 choices) const {
    SW_NO_UNROLL for (u32 choice = arch::thread_index(); choice < choices; choice += arch::thread_count()) {
      i32 id = memory_.ids[choice];
      if (id < 0) {
        if (first_bin_ == 0) entries[choice] = {-1, 0};
        continue;
      }
      u32 token = choice / job_.top_k, bin = bin_of(id);
      if (const u32* words = words_of(bin)) {
        entries[choice] = {id, before(words,
            token) | (is_chosen(bin, token * job_.top_k, choice) ? kRepeat : 0)};
      }
    }
  }

  SW_FN void carry() const {
    SW_NO_UNROLL for (u32 bin = arch::thread_index(); bin < held_; bin += arch::thread_count()) {
      u32* words = memory_.words + bin * width_;
      words[0] = before(words, 32 * (width_ - 1));
      SW_NO_UNROLL for (u32 word = 1; word < width_; ++word) words[word] = 0;
    }
  }

  const Slot& slot_;
  const ExpertsLaunch& job_;
  RouterMemory& memory_;
  Entry* entries_;
  Weight* weights_;
  // The tokens of a chunk, the words of a bin, the bins that fit, and those that are held now.
  u32 bins_, chunk_, width_, room_, first_bin_, held_;
};

}  // namespace sw::experts
