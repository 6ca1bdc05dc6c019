// The host's put, get and signal calls, which are those of symwin/device.cuh in a kernel each.
//
// After a fault a put sends nothing and signals nothing, and a get sets every bit of its output. A
// failed get or wait holds the stream, as a failed collective does.
#include <symwin/device.cuh>

#include "fault.cuh"

using namespace sw;
using namespace sw::collective;

struct OneSided {
  // The range that is put to or got from, and the signal, which a put may lack.
  symwin_handle window, signal;
  State* state;
  Status* status;
  u64 amount;
  u32 peer, misfit;
  // The caller's buffer, with as many bytes as the range.
  char* data;
  Layout layout;
};

// Every thread of the launch.
struct Grid {
  SW_FN u32 index() const { return arch::block_index() * arch::thread_count() + arch::thread_index(); }
  SW_FN u32 size() const { return arch::block_count() * arch::thread_count(); }
};

SW_FN bool begin(const OneSided& call, const symwin_handle& handle) {
  arch::await_earlier_kernels();
  Pair alarm = arch::load_relaxed(&call.state->fault);
  return Block().all(!(alarm.first | alarm.second)) || detail::give_up(handle, detail::kStopped);
}

// The host is told once and for all, so only the first block ever to fail has to hold.
SW_FN void hold(const OneSided& call) {
  if (Block().index() == 0 && !arch::exchange(&call.state->holder, 1)) hold_until_told(*call.status);
}

// The caller's buffer and the peer's range, for when the first is strided.
SW_FN Packs own_packs(const OneSided& call) { return {call.data, call.misfit, call.layout, {0, call.window.bytes}}; }

template <bool kPut>
SW_FN void move(const OneSided& call) {
  char* remote = detail::address(call.window, call.peer);
  if (call.layout.dims == 0) {
    char *to = kPut ? remote : call.data, *from = kPut ? call.data : remote;
    u64 tile = kCopyDepth * sizeof(Pack) * arch::thread_count(), bytes = call.window.bytes;
    SW_NO_UNROLL for (u64 at = arch::block_index() * tile; at < bytes; at += arch::block_count() * tile) {
      detail::copy<kCopyDepth>(Block(), to + at, from + at, least(tile, bytes - at));
    }
    return;
  }
  Packs own = own_packs(call);
  SW_NO_UNROLL for (u64 i = Grid().index(); i < own.count(); i += Grid().size()) {
    Pack pack = kPut ? own.load(i) : Pack{};
    char* at = remote + i * sizeof(Pack);
    detail::copy(Thread(), kPut ? at : (char*)&pack, kPut ? (char*)&pack : at, own.length(i));
    if (!kPut) own.store(i, pack);
  }
}

// Only a launch of one block has a signal. After a larger one, the host launches `signal_add`.
SW_KERNEL(put, kBulkThreads, OneSided, call) {
  if (!begin(call, call.window)) return;
  move<true>(call);
  Word{call.signal}.add(Block(), call.peer, call.amount);
}

SW_KERNEL(get, kBulkThreads, OneSided, call) {
  if (begin(call, call.window)) return move<false>(call);
  Packs own = own_packs(call);
  SW_NO_UNROLL for (u64 i = Grid().index(); i < own.count(); i += Grid().size()) {
    own.store(i, Pack{{~0u, ~0u, ~0u, ~0u}});
  }
  hold(call);
}

SW_KERNEL(signal_add, kBulkThreads, OneSided, call) {
  if (begin(call, call.signal)) Word{call.signal}.add(Block(), call.peer, call.amount);
}

SW_KERNEL(signal_wait, kBulkThreads, OneSided, call) {
  if (!begin(call, call.signal) || !Signal{{call.signal}}.wait(Block(), call.amount)) hold(call);
}

SW_KERNEL(signal_wait_until, kBulkThreads, OneSided, call) {
  if (!begin(call, call.signal) || !Word{call.signal}.wait_until(Block(), call.amount)) hold(call);
}

SW_KERNEL(signal_reset, kBulkThreads, OneSided, call) {
  if (begin(call, call.signal)) Signal{{call.signal}}.reset(Block());
}
