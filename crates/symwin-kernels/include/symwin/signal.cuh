// Signals: 64-bit counters that peers add to. One that is seen means that the data is there.
#pragma once

#include <symwin/watch.cuh>

namespace sw {

// An independent stream of puts, from Comm::context(). Order holds only within one.
struct Context {
  u32 index = 0;
};

namespace detail {

constexpr u64 kSignalBytes = 128;
// A signal's cursor is this many words after its count.
constexpr u32 kCursor = 8;

// Adds with loads and stores alone, under a lock of the peer's. A rank's first word admits one of
// its threads, and the others hold each rank's claim. The lowest rank that claims wins (Burns).
SW_FN void add_under_lock(const symwin_handle& handle, u32 peer, u64* word, u64 amount) {
  u64 locks = arch::load_relaxed(&watch_of(handle).locks), stride = arch::load_relaxed(&watch_of(handle).lock_stride);
  u64 *turn = (u64*)(locks + handle.rank * stride), *claims = (u64*)(locks + peer * stride) + 1;
  bool has_turn = false, claiming = true;
  // The lock is taken and released within one poll, since the lanes of a warp may move as one.
  auto try_to_add = [&] {
    has_turn = has_turn || arch::claim(turn, 1) == 0;
    if (!has_turn) return false;
    arch::store_ordered(&claims[handle.rank], claiming);
    bool alone = claiming;
    claiming = true;
    SW_NO_UNROLL for (u32 other = handle.first_mapped; is_mapped(handle, other); ++other) {
      if (other != handle.rank && arch::load_ordered(&claims[other])) alone = false, claiming &= other > handle.rank;
    }
    if (!alone) return false;
    arch::store_release(word, arch::load_acquire(word) + amount);
    arch::store_release(&claims[handle.rank], 0);
    arch::store_release(turn, 0);
    return true;
  };
  auto warn = [&] { write(watch_of(handle).stall, kLateLock, peer, 0); };
  Fault fault = await(handle, handle.rank, kLateLock, [&] { return arch::rejoin(try_to_add()); }, warn);
  if (fault) give_up(handle, fault, peer);
}

// One thread's part in a wait.
SW_FN bool await_count(const symwin_handle& handle, const u64* word, u64 target) {
  u64 seen;
  Fault fault = await(
      handle, handle.rank, kLateSignal, [&] { return has_reached(seen = arch::load_acquire(word), target); },
      [&] { write(watch_of(handle).stall, kLateSignal, target, seen); });
  return !fault || give_up(handle, fault, target, seen);
}

}  // namespace detail

struct Addition;
template <class T>
struct Remote;

// A counter in the memory of every rank: a Signal, or a word of a window. Every member of a team
// makes a call with the same arguments, and it takes effect once.
struct Word {
  symwin_handle handle;

  // Adds `amount` to the count of `peer`. Whoever sees that also sees what the team wrote before,
  // and its earlier puts to that peer on this context.
  template <class Team>
  SW_FN void add(Team team, u32 peer, u64 amount = 1, Context = {}) const {
    if (!detail::is_valid(handle)) return;
    team.sync();
    if (team.index() != 0 || !detail::check_peer(handle, peer) || !exists()) return;
    u64* word = (u64*)detail::address(handle, peer);
    if (handle.flags & SYMWIN_HANDLE_ATOMICS) arch::add_release(word, amount);
    else detail::add_under_lock(handle, peer, word, amount);
  }

  // For a put: adds `amount` in place of one.
  SW_FN Addition by(u64 amount) const;

  // One thread's look at this rank's count, which acquires.
  SW_FN u64 read() const { return exists() ? arch::load_acquire(own()) : 0; }

  // Waits until this rank's count has reached `value`, modulo 2^64. False means that the
  // communicator has failed, as at its timeout. The host gets the error; the kernel should end.
  template <class Team>
  [[nodiscard]] SW_FN bool wait_until(Team team, u64 value) const {
    return team.all(team.index() != 0 || (exists() && detail::await_count(handle, own(), value)));
  }

  // Sets this rank's count to zero. No add may be under way.
  template <class Team>
  SW_FN void reset(Team team) const { clear(team, 0); }

 protected:
  SW_FN bool exists(u64 bytes = sizeof(u64)) const {
    return detail::is_valid(handle) && detail::check_range(handle, 0, 1, bytes);
  }
  SW_FN u64* own() const { return (u64*)detail::address(handle, handle.rank); }

  template <class Team>
  SW_FN void clear(Team team, u32 other_word) const {
    team.sync();
    if (team.index() == 0 && exists((other_word + 1) * sizeof(u64))) {
      arch::store_relaxed(own(), 0);
      arch::store_relaxed(own() + other_word, 0);
    }
    team.sync();
  }
};

struct Addition {
  Word word;
  u64 amount;
};

SW_FN Addition Word::by(u64 amount) const { return {*this, amount}; }

// A row of signals from `signals(count)` on the host. Its own methods concern the first.
struct Signal : Word {
  SW_FN u64 count() const { return handle.bytes / detail::kSignalBytes; }
  SW_FN Signal operator[](u64 index) const { return {{detail::narrow(handle, index, 1, detail::kSignalBytes)}}; }

  // Waits for `arrivals` more than earlier waits have consumed, and otherwise like wait_until().
  // The cursor is beside the signal, so a kernel that waits can be relaunched or replayed.
  template <class Team>
  [[nodiscard]] SW_FN bool wait(Team team, u64 arrivals = 1) const {
    auto consume = [&] { return arch::fetch_add_relaxed(own() + detail::kCursor, arrivals) + arrivals; };
    return team.all(team.index() != 0 ||
                    (exists(detail::kSignalBytes) && detail::await_count(handle, own(), consume())));
  }

  // Sets this rank's count and cursor to zero. No add may be under way.
  template <class Team>
  SW_FN void reset(Team team) const { clear(team, detail::kCursor); }
};

// From Comm::counter(). It counts this rank's puts whose source may be written again.
struct Counter : Signal {
 private:
  template <class T>
  friend struct Remote;

  // Only this GPU adds to it, so it needs no lock anywhere.
  template <class Team>
  SW_FN void count_one(Team team) const {
    if (!detail::is_valid(handle)) return;
    team.sync();
    if (team.index() == 0 && exists()) arch::add_release(own(), 1);
  }
};

}  // namespace sw
