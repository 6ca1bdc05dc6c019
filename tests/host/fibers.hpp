// A fiber for each lane. One runs until it polls or meets a barrier, and then the next one does.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>

class Fibers final : public sw::arch::Scheduler {
 public:
  using Lane = sw::arch::Lane;

  Fibers(HostKernel kernel, std::vector<Lane>& lanes, const void* parameter)
      : kernel_(kernel), lanes_(lanes), parameter_(parameter), fibers_(lanes.size()),
        arrived_(lanes[0].blocks), left_(lanes.size()) {
    for (Lane& lane : lanes) lane.scheduler = this;
  }

  // When a whole round has only polled, it is another rank's turn: sleep, longer as that goes on.
  void run() {
    for (sw::u64 since = 0; left_;) {
      progressed_ = false;
      for (now_ = 0; now_ < fibers_.size(); ++now_) if (!fibers_[now_].parked) resume(fibers_[now_]);
      if (progressed_ || !since) since = sw::arch::clock_ns();
      if (!progressed_) usleep(std::min<sw::u64>((sw::arch::clock_ns() - since) / 8000, 2000));
    }
  }

  void sync(const Lane& lane) override {
    progressed_ = fibers_[now_].parked = true;
    if (++arrived_[lane.block] == lane.threads) {
      arrived_[lane.block] = 0;
      for (unsigned i = 0; i < lane.threads; ++i) fibers_[lane.block * lane.threads + i].parked = false;
    }
    relax(lane);
  }

  void relax(const Lane&) override { jump(fibers_[now_].place, home_); }

 private:
  static constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;
  using Place = void* [5];
  struct Fiber {
    Place place;
    char* stack;
    bool parked, ended;
  };

  // swapcontext would make a system call each time.
  [[noreturn, gnu::noinline]] static void go(Place to) { __builtin_longjmp(to, 1); }
  [[gnu::noinline]] static void jump(Place from, Place to) { if (!__builtin_setjmp(from)) go(to); }

  [[gnu::noinline]] void start(Fiber& fiber) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {fiber.stack = take_stack(), 0, kStackBytes};
    makecontext(&context, [] { starting_->play(); }, 0);
    starting_ = this;
    if (!__builtin_setjmp(home_)) setcontext(&context);
  }

  void play() {
    kernel_(&lanes_[now_], parameter_);
    fibers_[now_].ended = true;
    go(home_);
  }

  void resume(Fiber& fiber) {
    fiber.stack ? jump(home_, fiber.place) : start(fiber);
    if (!fiber.ended) return;
    progressed_ = fiber.parked = true, --left_;
    std::lock_guard lock(spare_.mutex);
    spare_.stacks.push_back(fiber.stack);
  }

  static char* take_stack() {
    std::lock_guard lock(spare_.mutex);
    if (spare_.stacks.empty()) {
      void* pages = mmap(0, kGuardBytes + kStackBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      char* stack = (char*)pages + kGuardBytes;
      if (mprotect(stack, kStackBytes, PROT_READ | PROT_WRITE)) abort();
      return stack;
    }
    char* stack = spare_.stacks.back();
    return spare_.stacks.pop_back(), stack;
  }

  // Never destroyed, since kernels may still run at exit.
  struct Spare { std::mutex mutex; std::vector<char*> stacks; };
  static inline Spare& spare_ = *new Spare;
  static inline thread_local Fibers* starting_;

  HostKernel kernel_;
  std::vector<Lane>& lanes_;
  const void* parameter_;
  std::vector<Fiber> fibers_;
  std::vector<unsigned> arrived_;
  size_t left_, now_ = 0;
  bool progressed_ = false;
  Place home_;
};

inline void run_lanes(HostKernel kernel, std::vector<sw::arch::Lane>& lanes, const void* parameter) {
  Fibers(kernel, lanes, parameter).run();
}
