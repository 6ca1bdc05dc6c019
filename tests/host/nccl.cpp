// A mock of NCCL, for the mock of the driver. Ranks trade through shared memory.
//
// It bites where the real one does. It has only nonblocking communicators, which refuse a call until
// the last is on its stream, and a first use of a peer waits for that peer. Work is ordered on its
// stream, and waits for ever. Collectives that differ hang or give garbage. A receive that is too
// long hangs, and one too short is an asynchronous error. A group takes its operations for each peer
// in rounds. What a rank has sent is lost when it aborts. Two ranks may not share a GPU of a host.
// Sums go from the last rank to the first, and round at each step. A captured reduction refuses
// memory that NCCL would register, and so open to its peers' stores. In a graph, each group has a host
// function, which waits for ever once a communicator that has failed has been given too many.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <symwin/float.cuh>
#include <thread>
#include <utility>
#include <vector>

using namespace sw;

enum Result { kOk, kSystemError = 2, kInvalidArgument = 4, kInvalidUsage, kRemoteError, kInProgress };
constexpr int kRanks = 65, kProxyOperations = 8;
constexpr size_t kWidths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct Pipe {
  std::atomic<u64> written, read, has_writer, has_reader;
  char bytes[256 << 10];
};

struct Board {
  std::atomic<u64> places[kRanks], aborted[kRanks];
  // Those of messages, and those of collectives.
  Pipe pipes[2][kRanks][kRanks];
};

struct Id { int pid, fd; char unused[120]; };
struct Config { size_t size; unsigned magic, version; int blocking; };

// Bytes for a peer or from it. A message begins with its length.
struct Leg {
  char* data;
  u64 bytes;
  int peer;
  bool sends, is_collective;
  u64 length = bytes, head = is_collective ? 0 : sizeof length, done = 0;
};

struct State {
  Board* board;
  int rank, size, gpu;
  std::atomic<int> error = kInProgress, running = 0, unserved = 0;
  std::atomic<bool> stop = false;
  std::thread thread;

  ~State() { munmap(board, sizeof *board); }

  Pipe& pipe(const Leg& leg) {
    return leg.sends ? board->pipes[leg.is_collective][rank][leg.peer] : board->pipes[leg.is_collective][leg.peer][rank];
  }

  // False if it was aborted. `step` gives 1 when it is done, 0 after progress, and -1 after none.
  bool poll(std::function<int()> step) {
    for (int idle = 0, state; !stop; idle = state ? idle + 1 : 0) {
      if ((state = step()) == 1) return true;
      if (state) usleep(std::min(20 + 10 * idle, 2000));
    }
    return false;
  }

  bool advance(Leg& leg) {
    if (board->aborted[leg.peer]) error = kRemoteError;
    if (error != kOk && error != kInProgress) return false;
    Pipe& p = pipe(leg);
    bool in_head = leg.done < leg.head;
    char* own = in_head ? (char*)&leg.length + leg.done : leg.data + leg.done - leg.head;
    u64 at = (leg.sends ? p.written : p.read) % sizeof p.bytes, full = p.written - p.read;
    u64 count = std::min({(in_head ? leg.head : leg.head + leg.bytes) - leg.done, sizeof p.bytes - at,
                          leg.sends ? sizeof p.bytes - full : full});
    leg.sends ? memcpy(p.bytes + at, own, count) : memcpy(own, p.bytes + at, count);
    (leg.sends ? p.written : p.read) += count, leg.done += count;
    if (leg.done == leg.head && leg.length > leg.bytes) error = kInvalidUsage;
    return count;
  }

  bool move(std::vector<Leg> legs) {
    return poll([&] {
      bool moved = false, all = true;
      for (Leg& leg : legs) {
        if (leg.done < leg.head + leg.bytes) moved |= advance(leg), all = false;
      }
      return all ? 1 : moved ? 0 : -1;
    });
  }
};

using Comm = std::shared_ptr<State>;

template <class T>
static void combine(char* into, const char* from, size_t count, int op, int divisor) {
  for (size_t i = 0; i < count; ++i) {
    T &to = ((T*)into)[i], other = ((const T*)from)[i];
    auto apply = [&](auto a, auto b) -> decltype(a) {
      return op == 1 ? a * b : op == 2 ? std::max(a, b) : op == 3 ? std::min(a, b) : (a + b) / divisor;
    };
    if constexpr (std::is_integral_v<T>) to = apply(to, other);
    else narrow(apply(widen(to), widen(other)), to);
  }
}

// What the calling thread has put in its group: messages, or one collective.
static thread_local struct Group {
  Comm* comm;
  void* stream;
  std::vector<Leg> legs;
  std::function<void(State&)> collective;
  int depth;
} group;

template <class F>
static F* driver(const char* name) {
  static void* library = dlopen(getenv("SYMWIN_HIP_LIBRARY") ?: getenv("SYMWIN_CUDA_LIBRARY"), RTLD_NOW);
  return (F*)dlsym(library, name);
}

// Whether sends and receives stand still.
static std::atomic<bool> is_stalled;
// The communicators that this process has begun to make, and those that it has aborted.
static std::atomic<int> made, aborted;

static bool is_capturing(void* stream) {
  u64 status = 0, id;
  driver<int(void*, void*, u64*, void*, void*, void*)>("cuStreamGetCaptureInfo_v2")(stream, &status, &id, 0, 0, 0);
  return status;
}

static void post_to_proxy(State* state) {
  if (!state->stop && (state->error == kOk || state->error == kInProgress)) return;
  for (++state->unserved; state->unserved > kProxyOperations;) sleep(1);
}

static void run(State& state, const Group& work) {
  if (getenv("MOCK_NCCL_FAILS")) state.error = kSystemError;
  if (work.collective) return work.collective(state);
  state.poll([] { return is_stalled ? -1 : 1; });
  std::map<std::pair<int, bool>, size_t> seen;
  std::map<size_t, std::vector<Leg>> rounds;
  for (const Leg& leg : work.legs) rounds[seen[{leg.peer, leg.sends}]++].push_back(leg);
  for (auto& [_, legs] : rounds) state.move(legs);
}

static int add(Comm* comm, void* stream, std::function<void()> change) {
  if (int error = (*comm)->error) return error == kInProgress ? kInvalidArgument : error;
  if (!group.depth || u64(stream) == 2 || group.collective || (group.comm && group.comm != comm)) return kInvalidUsage;
  return group.comm = comm, group.stream = stream, change(), kOk;
}

// Each rank gets `bytes` from each, or with `root` only from it, at `stride` times its own number.
static std::vector<char> trade(State& state, const char* from, size_t bytes, size_t stride, int root = -1) {
  std::vector<char> all(state.size * bytes, 0x5a);
  std::vector<Leg> legs;
  for (int peer = 0; peer < state.size; ++peer) {
    if (root < 0 || root == state.rank) legs.push_back({(char*)from + peer * stride, bytes, peer, true, true});
    if (root < 0 || root == peer) legs.push_back({all.data() + peer * bytes, bytes, peer, false, true});
  }
  return state.move(legs), all;
}

static bool would_register(void* at, void* stream) {
  constexpr int kIsLegacy = 10, kPool = 17;
  u64 is_legacy = 1, pool = 0;
  auto attribute = driver<int(void*, int, void*)>("cuPointerGetAttribute");
  attribute(&is_legacy, kIsLegacy, at), attribute(&pool, kPool, at);
  return is_capturing(stream) && !is_legacy && !pool;
}

static int reduce(char* from, char* to, size_t count, int type, int op, bool scatters, Comm* comm, void* stream) {
  constexpr decltype(&combine<u8>) kCombine[] = {combine<i8>,  combine<u8>,  combine<i32>, combine<u32>, combine<i64>,
                                                 combine<u64>, combine<f16>, combine<f32>, combine<f64>, combine<bf16>};
  if (type > 9 || (u64(from) | u64(to)) % kWidths[type]) return kInvalidArgument;
  if (would_register(from, stream) || would_register(to, stream)) return kInvalidUsage;
  size_t bytes = count * kWidths[type];
  return add(comm, stream, [=] {
    group.collective = [=](State& state) {
      std::vector<char> all = trade(state, from, bytes, scatters ? bytes : 0);
      char* last = all.data() + (state.size - 1) * bytes;
      for (int rank = state.size - 1; rank--;) {
        kCombine[type](last, all.data() + rank * bytes, count, op, op == 4 && !rank ? state.size : 1);
      }
      if (to) memcpy(to, last, bytes);
    };
  });
}

extern "C" {

void mock_stall_messages(bool stall) { is_stalled = stall; }
int mock_made() { return made; }
int mock_aborted() { return aborted; }

int ncclGetVersion(int* version) { return *version = 22800, kOk; }
const char* ncclGetErrorString(int) { return "refused by the mock"; }
const char* ncclGetLastError(Comm*) { return ""; }
int ncclCommGetAsyncError(Comm* comm, int* error) { return *error = (*comm)->error, kOk; }

int ncclGetUniqueId(Id* id) {
  *id = {getpid(), memfd_create("nccl", MFD_CLOEXEC)};
  return ftruncate(id->fd, sizeof(Board)) ? kSystemError : kOk;
}

int ncclCommInitRankConfig(Comm** comm, int size, Id id, int rank, Config* config) {
  if (size > kRanks || config->magic != 0xcafebeef || config->blocking) return kInvalidArgument;
  int fd = open(("/proc/" + std::to_string(id.pid) + "/fd/" + std::to_string(id.fd)).c_str(), O_RDWR), gpu;
  auto board = (Board*)mmap(0, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (close(fd)) return kSystemError;
  driver<int(int*)>("cuCtxGetDevice")(&gpu);
  State* state = (*comm = new Comm(new State{board, rank, size, gpu}))->get();
  ++made;
  auto places = board->places;
  places[rank] = std::hash<std::string>()(getenv("NCCL_HOSTID") ?: "") << 8 | (gpu + 1);
  state->thread = std::thread([=] {
    state->poll([=] { return std::count(places, places + size, 0) ? -1 : 1; });
    if (rank == 0) close(id.fd);
    auto is_shared = [=](u64 place) { return std::count(places, places + size, place) > 1; };
    state->error = std::any_of(places, places + size, is_shared) ? kInvalidUsage : kOk;
  });
  return kInProgress;
}

int ncclCommAbort(Comm* comm) {
  State& state = **comm;
  state.stop = true, state.board->aborted[state.rank] = 1;
  state.thread.join();
  while (state.running) usleep(200);
  return delete comm, ++aborted, kOk;
}

int ncclGroupStart() { return ++group.depth, kOk; }

int ncclGroupEnd() {
  if (--group.depth || !group.comm) return kOk;
  Group work = std::exchange(group, {});
  Comm comm = *work.comm;
  State* state = comm.get();
  state->thread.join();
  if (int ok = kOk; !state->error.compare_exchange_strong(ok, kInProgress)) state->stop = true;
  state->thread = std::thread([=] {
    for (const Leg& leg : work.legs) (leg.sends ? state->pipe(leg).has_writer : state->pipe(leg).has_reader) = 1;
    auto is_connected = [=](const Leg& leg) { return state->pipe(leg).has_writer && state->pipe(leg).has_reader; };
    if (!state->poll([&] { return std::ranges::all_of(work.legs, is_connected) ? 1 : -1; })) return;
    driver<int(u64)>("cuCtxSetCurrent")(state->gpu + 1);
    if (is_capturing(work.stream)) driver<int(void*, void (*)(State*), State*)>("cuLaunchHostFunc")(work.stream, post_to_proxy, state);
    auto launch = [comm, work] { ++comm->running, run(*comm, work), --comm->running; };
    int failed = driver<int(void*, std::function<void()>)>("mock_launch")(work.stream, launch), busy = kInProgress;
    state->error.compare_exchange_strong(busy, failed ? kSystemError : kOk);
  });
  return kInProgress;
}

int ncclSend(char* from, size_t count, int type, int peer, Comm* comm, void* stream) {
  return add(comm, stream, [=] { group.legs.push_back({from, count * kWidths[type], peer, true}); });
}

int ncclRecv(char* to, size_t count, int type, int peer, Comm* comm, void* stream) {
  return add(comm, stream, [=] { group.legs.push_back({to, count * kWidths[type], peer, false}); });
}

int ncclAllGather(char* from, char* to, size_t count, int type, Comm* comm, void* stream) {
  return add(comm, stream, [=] {
    group.collective = [=](State& state) { std::ranges::copy(trade(state, from, count * kWidths[type], 0), to); };
  });
}

int ncclBroadcast(char* from, char* to, size_t count, int type, int root, Comm* comm, void* stream) {
  return add(comm, stream, [=, bytes = count * kWidths[type]] {
    group.collective = [=](State& state) { memcpy(to, trade(state, from, bytes, 0, root).data() + root * bytes, bytes); };
  });
}

int ncclAllReduce(char* from, char* to, size_t count, int type, int op, Comm* comm, void* stream) {
  return reduce(from, to, count, type, op, false, comm, stream);
}

int ncclReduceScatter(char* from, char* to, size_t count, int type, int op, Comm* comm, void* stream) {
  return reduce(from, to, count, type, op, true, comm, stream);
}

int ncclReduce(char* from, char* to, size_t count, int type, int op, int root, Comm* comm, void* stream) {
  return reduce(from, root == (*comm)->rank ? to : nullptr, count, type, op, false, comm, stream);
}
}
