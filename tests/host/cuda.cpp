// A mock of the CUDA driver, with four small GPUs, or MOCK_GPUS, that run kernels on the host.
//
// It is strict where one real card is lenient: streams, events and kernels only work with their
// own GPU current; GPU 3 has no peer access, multicast, clusters or RDMA; only GPUs 0 and 1 have atomics
// between them; and loading or freeing waits for the GPU to go idle while it holds up all other work
// of its context, as the real driver does. After mock_limit_sms(true), kernels also wait for each other's
// SMs, and after mock_limit_queues(true) the primary context's streams share one hardware queue.
// After mock_limit_streams(true), a new stream waits as a load does, which on a GPU only some do.
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "launch.hpp"
#ifdef COUNT_LINKS
#include "links.hpp"
#define COUNT(what) links::what
#else
#define COUNT(what)
#endif

using Work = std::function<void()>;
using Lock = std::unique_lock<std::mutex>;
using sw::u64;

enum Code { kOk, kInvalid, kNoMemory, kNoContext = 201, kNoPeer = 217, kWrongGpu = 400, kNotFound = 500,
            kBusy = 600, kEnabled = 704, kNotEnabled, kSpoiled = 901 };
constexpr int kMostGpus = 9, kSms = 10, kThreads = 2 * sw::arch::kLanes;
constexpr size_t kMemory = 16ull << 30, kGranule = 1 << 16;

#ifndef FIRST_GPU
#define FIRST_GPU -1
#endif
thread_local int current = FIRST_GPU;
// Whether the thread's context is not that GPU's primary one.
thread_local bool in_secondary;
constexpr u64 kSecondary = 1 << 8;

struct Stream;

struct Event;
// When an event was reached, or zero.
using Time = std::shared_ptr<std::atomic<u64>>;

struct HostNode { void (*function)(void*); void* data; };

// The work of each stream of a capture. A point in that is a flag, and each replay has its own. A
// node is one more than the index of a flag, or for a record of an event, of that record. That of
// a host function is its address.
struct Graph {
  struct Record { Event* event; std::set<size_t> after; };
  // What one launch of the graph has: its flags, and the times that it awaits and sets.
  struct Replay { std::vector<std::atomic<bool>> flags; std::vector<Time> awaited, recorded; };

  u64 id;
  bool is_spoiled = false, allocates = false;
  std::map<Stream*, std::vector<Work>> branches;
  size_t flags = 0;
  std::vector<Event*> awaited;
  std::vector<Record> records;
  std::vector<std::shared_ptr<HostNode>> host_nodes;
  std::vector<std::shared_ptr<void>> user_objects;
  static inline thread_local Replay* replay;

  void run(Replay& own) const {
    std::vector<std::jthread> threads;
    for (auto& branch : branches) {
      threads.emplace_back([&] { replay = &own; for (const Work& work : branch.second) work(); });
    }
    for (size_t i = 0; i < records.size(); ++i) {
      threads.emplace_back([&, i] {
        for (size_t node : records[i].after) while (!own.flags[node - 1]) usleep(50);
        *own.recorded[i] = sw::arch::clock_ns();
      });
    }
  }
};

struct Stream {
  int gpu;
  bool is_secondary = in_secondary;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Work> queue;
  Graph* capture = nullptr;

  // A thread lives while there is work, which stays in the queue until it has run.
  int push(Work work) {
    if (gpu != current || is_secondary != in_secondary) return kWrongGpu;
    Lock lock(mutex);
    if (capture) return capture->branches[this].push_back(work), kOk;
    queue.push_back(work);
    if (queue.size() == 1) std::thread([this] { serve(); }).detach();
    return kOk;
  }
  void serve() {
    for (Lock lock(mutex); !queue.empty(); queue.pop_front(), changed.notify_all()) {
      Work work = queue.front();
      lock.unlock(), work(), lock.lock();
    }
  }
  int drain() {
    Lock lock(mutex);
    return changed.wait(lock, [&] { return queue.empty(); }), kOk;
  }
};

// Memory that another process can map, for as long as its owner holds the file open.
struct Shared {
  int pid, fd, gpu;
  u64 inode, bytes, unused[4];

  static Shared make(size_t bytes, int gpu) {
    int fd = memfd_create("mock", MFD_CLOEXEC);
    struct stat file;
    if (ftruncate(fd, bytes) || fstat(fd, &file)) abort();
    return {getpid(), fd, gpu, file.st_ino, bytes};
  }
  // Null if it is gone.
  void* map(void* at = nullptr) const {
    int own = open(("/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd)).c_str(), O_RDWR);
    struct stat file;
    bool same = !fstat(own, &file) && file.st_ino == inode;
    at = same ? mmap(at, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (at ? MAP_FIXED : 0), own, 0) : 0;
    return close(own), at;
  }
};
static_assert(sizeof(Shared) == 64);

enum Kind { kPlain, kMapped, kPooled, kManaged, kOpened, kPinned };
struct Range { size_t bytes; int gpu; Kind kind; u64 id; Shared shared; bool rdma; };

// The records of an event that processes share.
struct Records { std::atomic<u64> made, reached; };

struct Event {
  int gpu;
  Shared shared;
  Records* records;
  std::mutex mutex;
  Time time = std::make_shared<std::atomic<u64>>(1);
  // Where it was last recorded in a capture.
  Graph* graph;
  size_t flag;
  Time latest() { return Lock(mutex), time; }
  Time renew() { return Lock(mutex), time = std::make_shared<std::atomic<u64>>(0); }
};

struct Function { int gpu; HostKernel kernel; unsigned parameter_bytes; std::string name; bool is_secondary = in_secondary; };
struct Physical { int fd, gpu; bool rdma; };
struct Attribute { int id; alignas(8) unsigned value[16]; };
struct Config {
  unsigned grid[3], block[3], shared;
  Stream* stream;
  Attribute* attributes;
  unsigned attribute_count;
  unsigned cluster() const { return attribute_count && attributes->id == 4 ? attributes->value[0] : 1; }
  unsigned domain() const {
    for (unsigned i = 0; i < attribute_count; ++i) if (attributes[i].id == 10) return attributes[i].value[0];
    return 0;
  }
};
constexpr unsigned kDynamicBytes = sizeof sw::arch::Multiprocessor::dynamic, kLargestCluster = 4;

// Never destroyed, since streams may still run at exit.
static struct State {
  std::mutex contexts[2], tables;
  std::vector<Stream*> streams;
  std::map<u64, Range> ranges;
  std::set<std::pair<int, int>> enabled;
  std::map<std::string, u64> runs, remote_runs;
  u64 allocations = 0;
  std::atomic<u64> captures;
  // The SMs of each GPU that this process leaves free, if kernels wait for them.
  std::atomic<int> free_sms[kMostGpus];
  std::atomic<bool> limits_sms, limits_queues, limits_streams;
  // Set once the last work in the one hardware queue has left it.
  Time issued;
  std::atomic<int> secondaries;
  State() { for (int gpu = 0; gpu < kMostGpus; ++gpu) streams.push_back(new Stream{gpu}), free_sms[gpu] = kSms; }
}& state = *new State;

static Stream* resolve(Stream* stream) {
  return u64(stream) > 2 ? stream : (Lock(state.tables), state.streams[std::max(current, 0)]);
}

// Keeps the other threads from the current context.
static Lock exclusive() { return Lock(state.contexts[in_secondary]); }

// Queues work, with the context held. In one hardware queue it begins only once all earlier work has,
// and a wait for an event has ended.
static int issue(Stream* stream, Work work, bool is_wait = false) {
  if (!state.limits_queues || in_secondary || stream->capture) return stream->push(work);
  Time own = std::make_shared<std::atomic<u64>>(0), before = std::exchange(state.issued, own);
  return stream->push([=] {
    while (before && !*before) usleep(50);
    *own = !is_wait, work(), *own = true;
  });
}

// Gives a flag that each replay sets at the present end of a stream that is capturing.
static size_t mark(Stream* stream) {
  size_t flag = stream->capture->flags++;
  return stream->push([=] { Graph::replay->flags[flag] = true; }), flag;
}

static int idle() {
  if (current < 0) return kNoContext;
  auto streams = (Lock(state.tables), std::vector(state.streams));
  for (Stream* stream : streams) if (stream->gpu == current && stream->is_secondary == in_secondary) stream->drain();
  return kOk;
}

static bool reaches(int from, int to) { return from == to || (from != 3 && to != 3); }

static int remember(u64 address, size_t bytes, Kind kind) {
  return Lock(state.tables), state.ranges[address] = {bytes, current, kind, ++state.allocations}, kOk;
}

// Calls `use` with the start and the record of the range that holds `address`.
static int with_range(u64 address, std::function<int(u64, Range&)> use) {
  Lock lock(state.tables);
  auto range = state.ranges.upper_bound(address);
  if (range == state.ranges.begin()) return kInvalid;
  if (--range; address >= range->first + range->second.bytes) return kInvalid;
  return use(range->first, range->second);
}

static int forget(u64 address) {
  Lock lock(state.tables);
  Range& range = state.ranges.at(address);
  munmap((void*)address, range.bytes);
  if (range.shared.pid) close(range.shared.fd);
  return state.ranges.erase(address), kOk;
}

static int reserve(u64* address, size_t bytes, int access) {
  *address = u64(mmap(0, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  return *address == u64(MAP_FAILED) ? kNoMemory : kOk;
}

static int allocate(u64* address, size_t bytes, Kind kind) {
  if (bytes > kMemory || reserve(address, bytes, PROT_READ | PROT_WRITE)) return kNoMemory;
  // Most of a large test's time would otherwise go to page faults.
  madvise((void*)*address, bytes, MADV_HUGEPAGE);
  return remember(*address, bytes, kind);
}

extern "C" {

// For the mock of NCCL. The real one has a stream of its own wait for each kernel, which holds a hardware queue.
int mock_launch(Stream* stream, Work work) { return exclusive(), issue(resolve(stream), work, true); }

// As another job would, under MPS. A negative count gives them back.
int mock_take_sms(int count) { return state.free_sms[current] -= count, kOk; }
int mock_limit_sms(bool limit) { return state.limits_sms = limit, kOk; }
int mock_limit_queues(bool limit) { return state.limits_queues = limit, kOk; }
int mock_limit_streams(bool limit) { return state.limits_streams = limit, kOk; }
int mock_secondary_contexts() { return state.secondaries; }

// How often a kernel has run to its end.
int mock_runs(u64* count, const char* kernel) { return Lock(state.tables), *count = state.runs[kernel], kOk; }
// How often in the remote memory-sync domain.
int mock_remote_runs(u64* count, const char* kernel) { return Lock(state.tables), *count = state.remote_runs[kernel], kOk; }

// The blocks of this thread's last launch, and its memory-sync domain.
static thread_local int last_blocks, last_domain;
int mock_last_domain() { return last_domain; }
int mock_last_blocks() { return last_blocks; }

// The host memory that this thread last pinned.
static thread_local void* last_pinned;
int mock_last_pinned(void** host) { return *host = last_pinned, kOk; }

int cuInit(unsigned) { return kOk; }
int cuDriverGetVersion(int* version) {
  return *version = atoi(getenv("MOCK_DRIVER_VERSION") ?: "13000"), kOk;
}
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_MOCK", kOk; }
int cuGetErrorString(int, const char** text) { return *text = "refused by the mock", kOk; }
int cuDeviceGetCount(int* count) { return *count = std::min(atoi(getenv("MOCK_GPUS") ?: "4"), kMostGpus), kOk; }
int cuDeviceGet(int* gpu, int ordinal) { return *gpu = ordinal, kOk; }
int cuDeviceGetName(char* name, int, int) { return strcpy(name, "Mock"), kOk; }
int cuDeviceGetUuid_v2(char* uuid, int gpu) { return memset(uuid, gpu, 16), kOk; }
int cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = kMemory, kOk; }
int cuDeviceCanAccessPeer(int* can, int from, int to) {
  return *can = from != to && (reaches(from, to) || getenv("MOCK_CLAIMS_ACCESS")), kOk;
}
int cuDeviceGetP2PAttribute(int* value, int id, int from, int to) {
  int values[] = {from + to > 1, reaches(from, to), from + to == 1, reaches(from, to) && from < to};
  return from == to ? kInvalid : (*value = values[id - 1], kOk);
}
int cuDeviceGetAttribute(int* value, int id, int gpu) {
  std::map<int, int> values{{1, kThreads}, {10, sw::arch::kLanes}, {16, kSms}, {75, 9}, {76, 0}, {133, 0}};
  values.insert({{97, kDynamicBytes}, {110, gpu != 3}, {120, gpu != 3}, {132, gpu != 3}});
  return values.count(id) ? *value = values[id], kOk : kInvalid;
}

// NVML. NVLink joins the first MOCK_NVLINKED GPUs, by default all, and PCIe the others.
int nvmlInit_v2() { return kOk; }
int nvmlDeviceGetHandleByUUID(const char* uuid, u64* gpu) {
  int end = 0;
  return sscanf(uuid, "GPU-%2lx%*6x-%*4x-%*4x-%*4x-%*12x%n", (size_t*)gpu, &end), end == 40 ? kOk : kInvalid;
}
int nvmlDeviceGetP2PStatus(u64 from, u64 to, int index, int* status) {
  constexpr int kNvLink = 2, kAtomics = 3, kNotSupported = 5;
  if (index == kAtomics) return *status = from + to == 1 ? kOk : kNotSupported, kOk;
  bool linked = reaches(from, to) && int(std::max(from, to)) < atoi(getenv("MOCK_NVLINKED") ?: "99");
  return *status = linked ? kOk : kNotSupported, index == kNvLink && from != to ? kOk : kInvalid;
}

int cuDevicePrimaryCtxRetain(u64* context, int gpu) {
  if (getenv("MOCK_DIES")) raise(SIGKILL);
  return *context = gpu + 1, kOk;
}
int cuCtxGetCurrent(u64* context) { return *context = current + 1 + kSecondary * in_secondary, kOk; }
int cuCtxGetDevice(int* gpu) { return *gpu = current, kOk; }
int cuCtxSetCurrent(u64 context) { return current = context % kSecondary - 1, in_secondary = context >= kSecondary, kOk; }
static thread_local u64 under_new_context;
int cuCtxCreate_v2(u64* context, unsigned, int gpu) {
  if (getenv("MOCK_ONE_CONTEXT")) return kNoMemory;
  return ++state.secondaries, cuCtxGetCurrent(&under_new_context), cuCtxSetCurrent(*context = gpu + 1 + kSecondary);
}
int cuCtxPopCurrent_v2(u64* context) { return cuCtxGetCurrent(context), cuCtxSetCurrent(under_new_context); }
int cuCtxDestroy_v2(u64) { return exclusive(), idle(), --state.secondaries, kOk; }
int cuCtxSynchronize() {
  // On a GPU it also spoils the capture.
  for (Stream* stream : (Lock(state.tables), std::vector(state.streams))) {
    if (stream->gpu == current && stream->capture) stream->capture->is_spoiled = true;
  }
  return idle();
}
int cuCtxEnablePeerAccess(u64 context, unsigned) {
  if (!reaches(current, context - 1)) return kNoPeer;
  return Lock(state.tables), state.enabled.insert({current, context - 1}).second ? kOk : kEnabled;
}
int cuCtxDisablePeerAccess(u64 context) {
  return Lock(state.tables), state.enabled.erase({current, context - 1}) ? kOk : kNotEnabled;
}

int cuPointerGetAttribute(void* value, int id, u64 address) {
  return with_range(address, [&](u64, Range& range) {
    std::map<int, u64> values{{7, range.id}, {8, range.kind == kManaged}, {9, range.gpu},
                              {10, range.kind == kPlain}, {15, range.rdma}, {17, range.kind == kPooled}};
    return values.count(id) ? memcpy(value, &values[id], id == 7 || id == 17 ? 8 : 4), kOk : kInvalid;
  });
}
int cuMemGetAddressRange_v2(u64* start, size_t* bytes, u64 address) {
  if (current < 0) return kNoContext;
  return with_range(address, [&](u64 base, Range& range) { return *start = base, *bytes = range.bytes, kOk; });
}
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = kMemory, kOk; }
int cuMemAlloc_v2(u64* address, size_t bytes) { return allocate(address, bytes, kPlain); }
int cuMemAllocAsync(u64* address, size_t bytes, Stream* stream) {
  if (Graph* graph = resolve(stream)->capture) graph->allocates = true;
  return allocate(address, bytes, kPooled);
}
int cuMemAllocManaged(u64* address, size_t bytes, unsigned) { return allocate(address, bytes, kManaged); }
int cuMemFree_v2(u64 address) { return exclusive(), idle(), forget(address); }
int cuMemFreeAsync(u64 address, Stream* stream) {
  // A graph needs its memory again for each replay.
  return resolve(stream)->capture ? kOk : resolve(stream)->push([=] { forget(address); });
}
int cuMemGetAllocationGranularity(size_t* bytes, void*, int) { return *bytes = kGranule, kOk; }
int cuMemCreate(Physical** memory, size_t bytes, int* properties, u64) {
  if (bytes > kMemory) return kNoMemory;
  bool rdma = ((char*)properties)[25];
  if (rdma && properties[3] == 3) return kInvalid;
  *memory = new Physical{memfd_create("mock", MFD_CLOEXEC), properties[3], rdma};
  // New memory is not zeroed, and the byte after it tells an importer whose it is.
  std::string dirt(kGranule, 0x5a);
  return pwrite((*memory)->fd, dirt.data(), kGranule, 0) < 0 ||
         pwrite((*memory)->fd, &(*memory)->gpu, 1, bytes) < 0;
}
int cuMemRelease(Physical* memory) { return close(memory->fd), delete memory, kOk; }
int cuMemExportToShareableHandle(int* fd, Physical* memory, int, u64) { return *fd = dup(memory->fd), kOk; }
int cuMemImportFromShareableHandle(Physical** memory, u64 fd, int) {
  *memory = new Physical{dup(fd), 0};
  return pread(fd, &(*memory)->gpu, 1, lseek(fd, 0, SEEK_END) - 1) != 1;
}
int cuMemAddressReserve(u64* address, size_t bytes, size_t, u64, u64) {
  return reserve(address, bytes, PROT_NONE) ?: remember(*address, bytes, kMapped);
}
int cuMemAddressFree(u64 address, size_t) { return forget(address); }
int cuMemMap(void* address, size_t bytes, size_t, Physical* memory, u64) {
  if (!reaches(current, memory->gpu)) return kNoPeer;
  // As on a faulty board, what GPU 1 stores in a peer never arrives.
  int sharing = current == 1 && memory->gpu != 1 && getenv("MOCK_LOSES_STORES") ? MAP_PRIVATE : MAP_SHARED;
  with_range(u64(address), [&](u64, Range& range) { return range.rdma |= memory->rdma, kOk; });
  COUNT(place(u64(address), bytes, memory->gpu));
  return mmap(address, bytes, PROT_NONE, sharing | MAP_FIXED, memory->fd, 0) == MAP_FAILED;
}
int cuMemUnmap(void* address, size_t bytes) {
  COUNT(place(u64(address), bytes, -1));
  return mprotect(address, bytes, PROT_NONE);
}
int cuMemSetAccess(void* address, size_t bytes, int* access, size_t) {
  return access[1] == current ? mprotect(address, bytes, PROT_READ | PROT_WRITE) : kWrongGpu;
}
int cuMemHostRegister_v2(void* host, size_t bytes, unsigned) {
  if (current < 0) return kNoContext;
  if (bytes > strtoull(getenv("MOCK_PINNABLE") ?: "-1", 0, 10)) return kNoMemory;
  return last_pinned = host, remember(u64(host), bytes, kPinned);
}
int cuMemHostUnregister(void* host) {
  return exclusive(), idle(), Lock(state.tables), state.ranges.erase(u64(host)) ? kOk : kInvalid;
}
int cuMemHostGetDevicePointer_v2(void** device, void* host, unsigned) { return *device = host, kOk; }
int cuMemsetD8Async(void* to, unsigned char byte, size_t bytes, Stream* stream) {
  // A hole in shared memory reads as zeros, and most of a communicator's is never touched again.
  bool whole = !byte && (u64(to) | bytes) % getpagesize() == 0;
  return exclusive(), resolve(stream)->push([=] { if (!whole || madvise(to, bytes, MADV_REMOVE)) memset(to, byte, bytes); });
}
int cuMemcpyAsync(void* to, void* from, size_t bytes, Stream* stream) {
  return exclusive(), issue(resolve(stream), [=] { memcpy(to, from, bytes); });
}
// While batches are held, they do not run. After mock_refuse_batches, each queues its first copy and fails.
static std::atomic<bool> holds_batches, refuses_batches;
static std::atomic<int> batches;
int mock_hold_batches(bool hold) { return holds_batches = hold, kOk; }
int mock_refuse_batches(bool refuse) { return refuses_batches = refuse, kOk; }
int mock_batches() { return batches; }
int cuMemcpyBatchAsync(u64* to, u64* from, size_t* bytes, size_t count, int* attributes, size_t* first, size_t sets,
                       size_t* failed, Stream* stream) {
  if (u64(stream) < 2 || !count || sets != 1 || *first || *attributes != 1) return *failed = -1, kInvalid;
  ++batches, stream->push([] { while (holds_batches) usleep(50); });
  for (size_t i = count; i--;) {
    auto holds = [&](u64 at) {
      return !with_range(at, [&](u64 base, Range& range) { return at + bytes[i] > base + range.bytes; });
    };
    if (!holds(to[i]) || !holds(from[i])) return *failed = i, kInvalid;
    if (int code = cuMemcpyAsync((void*)to[i], (void*)from[i], bytes[i], stream) ?: int(refuses_batches)) return *failed = i, code;
  }
  return kOk;
}

// The first export moves the memory to a file, and loses what a kernel writes to it meanwhile.
int cuIpcGetMemHandle(Shared* handle, u64 address) {
  return with_range(address, [&](u64 base, Range& range) {
    if (range.kind != kPlain) return kInvalid;
    if (!range.shared.pid) {
      range.shared = Shared::make(range.bytes, range.gpu);
      if (write(range.shared.fd, (void*)base, range.bytes) < 0 || !range.shared.map((void*)base)) abort();
    }
    return *handle = range.shared, kOk;
  });
}
int cuIpcOpenMemHandle_v2(u64* address, Shared handle, unsigned lazy_peer_access) {
  if (current < 0 || handle.pid == getpid()) return kNoContext;
  if (handle.gpu != current && !(lazy_peer_access && reaches(current, handle.gpu))) return kNoPeer;
  if (!(*address = u64(handle.map()))) return kInvalid;
  if (handle.gpu != current) cuCtxEnablePeerAccess(handle.gpu + 1, 0);
  return remember(*address, handle.bytes, kOpened);
}
int cuIpcCloseMemHandle(u64 address) {
  auto check = [](u64, Range& range) { return range.gpu == current ? kOk : kWrongGpu; };
  return with_range(address, check) ?: cuMemFree_v2(address);
}
int cuIpcGetEventHandle(Shared* handle, Event* event) {
  return *handle = event->shared, event->records ? kOk : kInvalid;
}
int cuIpcOpenEventHandle(Event** event, Shared handle) {
  if (current < 0 || handle.pid == getpid()) return kNoContext;
  auto records = (Records*)handle.map();
  return records ? *event = new Event{current, {}, records}, kOk : kInvalid;
}

int cuModuleLoadData(void** module, const size_t* image) {
  Lock lock = exclusive();
  idle();
  int fd = memfd_create("mock", MFD_CLOEXEC);
  if (write(fd, image + 1, *image) < 0) return kInvalid;
  return !(*module = dlopen(("/proc/self/fd/" + std::to_string(fd)).c_str(), RTLD_NOW));
}
int cuModuleGetFunction(Function** function, void* module, const char* name) {
  auto bytes = (unsigned*)dlsym(module, (std::string(name) + "_parameter_bytes").c_str());
  if (!bytes) return kNotFound;
  return *function = new Function{current, (HostKernel)dlsym(module, name), *bytes, name}, kOk;
}
int cuFuncGetAttribute(int* value, int id, Function*) { return *value = id == 0 ? kThreads : 0, kOk; }
int cuFuncSetAttribute(Function*, int, int) { return kOk; }
int cuFuncGetParamInfo(Function* function, size_t index, size_t*, size_t* bytes) {
  return *bytes = function->parameter_bytes, index ? kInvalid : kOk;
}
int cuOccupancyMaxPotentialClusterSize(int* blocks, Function* function, Config*) {
  return *blocks = kLargestCluster, function->gpu == 3 ? kInvalid : kOk;
}
int cuLaunchKernelEx(Config* launch, Function* function, char** parameters, void*) {
  Lock lock = exclusive();
  if (function->gpu != current || function->is_secondary != in_secondary) return kWrongGpu;
  unsigned cluster = launch->cluster(), largest = current == 3 ? 1 : kLargestCluster;
  if (launch->block[0] > kThreads) return kInvalid;
  if (cluster > largest || launch->grid[0] % cluster || launch->shared > kDynamicBytes) return kInvalid;
  last_blocks = launch->grid[0], last_domain = launch->domain();
  std::string parameter(*parameters, function->parameter_bytes);
  return issue(resolve(launch->stream), [=, config = *launch, domain = last_domain] {
    // One warp finds room beside any block.
    bool waits = state.limits_sms && !function->is_secondary && config.grid[0] * config.block[0] > sw::arch::kLanes;
    Fibers::free_sms = waits ? &state.free_sms[function->gpu] : nullptr;
    COUNT(running = function->gpu);
    run_kernel(function->kernel, config.grid[0], config.block[0], parameter.data(), cluster);
    Lock(state.tables), ++state.runs[function->name], state.remote_runs[function->name] += domain;
  });
}

int cuStreamCreate(Stream** stream, unsigned) {
  if (state.limits_streams) exclusive(), idle();
  return Lock(state.tables), state.streams.push_back(*stream = new Stream{current}), kOk;
}
int cuStreamCreateWithPriority(Stream** stream, unsigned flags, int) { return cuStreamCreate(stream, flags); }
int cuStreamDestroy_v2(Stream*) { return kOk; }
int cuStreamSynchronize(Stream* stream) { return resolve(stream)->drain(); }
int cuStreamWaitEvent(Stream* stream, Event* event, unsigned is_external) {
  if (is_external) {
    Graph* graph = resolve(stream)->capture;
    if (!graph) return kInvalid;
    graph->awaited.push_back(event);
    return resolve(stream)->push([i = graph->awaited.size() - 1] { while (!*Graph::replay->awaited[i]) usleep(50); });
  }
  if (event->graph) {
    resolve(stream)->capture = event->graph;
    return resolve(stream)->push([flag = event->flag] { while (!Graph::replay->flags[flag]) usleep(50); });
  }
  if (Records* records = event->records) {
    return resolve(stream)->push([=, due = u64(records->made)] { while (records->reached < due) usleep(50); });
  }
  return exclusive(), issue(resolve(stream), [time = event->latest()] { while (!*time) usleep(50); }, true);
}
int cuStreamGetCaptureInfo_v2(Stream* stream, int* status, u64* id, Graph** graph, size_t** nodes, size_t* count) {
  static thread_local size_t end;
  Graph* capture = resolve(stream)->capture;
  if (capture && graph) end = mark(resolve(stream)) + 1, *graph = capture, *nodes = &end, *count = 1;
  return *id = capture ? capture->id : 0, *status = *id != 0, kOk;
}
int cuStreamBeginCapture_v2(Stream* stream, int) { return stream->capture = new Graph{++state.captures}, kOk; }
int cuStreamEndCapture(Stream* stream, Graph** graph) {
  *graph = std::exchange(stream->capture, nullptr);
  for (auto& [branch, _] : (*graph)->branches) branch->capture = nullptr;
  return (*graph)->is_spoiled ? kSpoiled : kOk;
}
int cuThreadExchangeStreamCaptureMode(int*) { return kOk; }
int cuGraphAddEventRecordNode(size_t* node, Graph* graph, size_t* after, size_t count, Event* event) {
  return graph->records.push_back({event, {after, after + count}}), *node = graph->records.size(), kOk;
}
int cuGraphAddDependencies(Graph* graph, size_t* from, size_t* to, size_t count) {
  return count == 1 && graph->records.at(*to - 1).after.insert(*from).second ? kOk : kInvalid;
}
int cuGraphRemoveDependencies(Graph* graph, size_t* from, size_t* to, size_t count) {
  if (graph->allocates) return 801;  // CUDA_ERROR_NOT_SUPPORTED
  return count == 1 && graph->records.at(*to - 1).after.erase(*from) ? kOk : kInvalid;
}
int cuLaunchHostFunc(Stream* stream, void (*function)(void*), void* data) {
  auto node = std::make_shared<HostNode>(HostNode{function, data});
  if (Graph* graph = resolve(stream)->capture) graph->host_nodes.push_back(node);
  return resolve(stream)->push([=] { node->function(node->data); });
}
int cuGraphGetNodes(Graph* graph, size_t* nodes, size_t* count) {
  size_t hosts = graph->host_nodes.size();
  if (!nodes) return *count = hosts + graph->flags, kOk;
  for (size_t i = 0; i < *count; ++i) nodes[i] = i < hosts ? size_t(graph->host_nodes[i].get()) : i - hosts + 1;
  return kOk;
}
int cuGraphNodeGetType(size_t node, int* type) { return *type = node >> 24 ? 3 : 0, kOk; }
int cuGraphHostNodeGetParams(HostNode* node, HostNode* found) { return *found = *node, kOk; }
int cuGraphHostNodeSetParams(HostNode* node, HostNode* wanted) { return *node = *wanted, kOk; }
int cuUserObjectCreate(std::shared_ptr<void>** object, void* data, void (*destroy)(void*), unsigned, unsigned) {
  return *object = new std::shared_ptr<void>(data, destroy), kOk;
}
int cuGraphRetainUserObject(Graph* graph, std::shared_ptr<void>* object, unsigned, unsigned) {
  return graph->user_objects.push_back(*object), delete object, kOk;
}
int cuGraphInstantiateWithFlags(Graph** copy, Graph* graph, u64) { return *copy = new Graph(*graph), kOk; }
int cuGraphLaunch(Graph* graph, Stream* stream) {
  auto replay = std::make_shared<Graph::Replay>(Graph::Replay{std::vector<std::atomic<bool>>(graph->flags)});
  for (Event* event : graph->awaited) replay->awaited.push_back(event->latest());
  for (auto& record : graph->records) replay->recorded.push_back(record.event->renew());
  return exclusive(), issue(resolve(stream), [=, copy = *graph] { copy.run(*replay); });
}
int cuGraphDestroy(Graph* graph) { return delete graph, kOk; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, kOk; }

int cuEventCreate(Event** event, unsigned flags) {
  constexpr unsigned kUntimed = 2, kInterprocess = 4;
  if (!(flags & kInterprocess)) return *event = new Event{current}, kOk;
  if (!(flags & kUntimed)) return kInvalid;
  Shared shared = Shared::make(sizeof(Records), current);
  return *event = new Event{current, shared, (Records*)shared.map()}, kOk;
}
int cuEventDestroy_v2(Event* event) {
  exclusive();
  if (event->shared.pid) close(event->shared.fd);
  return delete event, kOk;
}
int cuEventRecord(Event* event, Stream* stream) {
  if (event->gpu != current) return kWrongGpu;
  if ((event->graph = resolve(stream)->capture)) return event->flag = mark(resolve(stream)), kOk;
  if (Records* records = event->records) {
    return resolve(stream)->push([=, number = ++records->made] { records->reached = number; });
  }
  return exclusive(), resolve(stream)->push([time = event->renew()] { *time = sw::arch::clock_ns(); });
}
int cuEventQuery(Event* event) {
  return (event->records ? event->records->reached >= event->records->made : *event->latest() != 0) ? kOk : kBusy;
}
int cuEventElapsedTime(float* ms, Event* start, Event* end) {
  return *ms = (*end->latest() - *start->latest()) / 1e6, kOk;
}
}
