// A fiber for each lane. One runs until it polls or meets a barrier, and then the next one does.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

class Fibers final : public sw::arch::Scheduler {
 public:
  using Lane = sw::arch::Lane;

  // If set, the SMs that are free. Blocks start in order, each once it has one, as on a GPU.
  static inline thread_local std::atomic<int>* free_sms;
  // The block of the lane that this thread runs.
  static inline thread_local unsigned running_block;

  Fibers(HostKernel kernel, std::vector<Lane>& lanes, const void* parameter)
      : kernel_(kernel), lanes_(lanes), parameter_(parameter), fibers_(lanes.size()),
        blocks_(lanes[0].blocks, {lanes[0].threads}), left_(lanes.size()) {
    for (Lane& lane : lanes) lane.scheduler = this;
  }

  // Once every block has polled in vain for a few rounds, it is another rank's turn.
  void run() {
    for (round_ = 1; left_; ++round_) {
      place_blocks();
      for (now_ = 0; now_ < placed_ * lanes_[0].threads; ++now_) if (!fibers_[now_].parked) resume(fibers_[now_]);
      auto is_stuck = [](const Block& block) { return !block.left || block.polls >= 4; };
      if (left_ && std::all_of(blocks_.begin(), blocks_.begin() + placed_, is_stuck)) sleep();
    }
  }

  void sync(const Lane& lane) override {
    fibers_[now_].parked = true;
    if (Block& block = blocks_[lane.block]; ++block.arrived == lane.threads) {
      block.arrived = 0;
      for (unsigned i = 0; i < lane.threads; ++i) fibers_[lane.block * lane.threads + i].parked = false;
    }
    jump(fibers_[now_].place, home_);
  }

  void relax(const Lane& lane) override {
    Block& block = blocks_[lane.block];
    block.polls += std::exchange(block.polled_in, round_) != round_;
    jump(fibers_[now_].place, home_);
  }

 private:
  static constexpr size_t kStackBytes = 256 << 10, kGuardBytes = 64 << 10;
  using Place = void* [5];
  struct Fiber {
    Place place;
    char* stack;
    bool parked, ended;
  };

  struct Block {
    unsigned left, arrived = 0, polls = 0;
    size_t polled_in = 0;
  };

  void place_blocks() {
    for (int cluster = lanes_[0].cluster_size; placed_ < blocks_.size(); placed_ += cluster) {
      if (free_sms && (*free_sms -= cluster) < 0) return void(*free_sms += cluster);
    }
  }

  // Sleeps grow with the wait. A stretch that took much longer than the last did some work.
  void sleep() {
    sw::u64 now = sw::arch::clock_ns(), stretch = now - woke_;
    if (stretch > 2 * std::exchange(stretch_, stretch) + 10'000) since_ = now;
    usleep(std::min<sw::u64>((now - since_) / 8000, 2000));
    woke_ = sw::arch::clock_ns();
    for (Block& block : blocks_) block.polls = 0;
  }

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
    running_block = lanes_[now_].block;
    fiber.stack ? jump(home_, fiber.place) : start(fiber);
    if (!fiber.ended) return;
    fiber.parked = true, --left_;
    if (!--blocks_[lanes_[now_].block].left && free_sms) ++*free_sms;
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
  std::vector<Block> blocks_;
  size_t left_, placed_ = 0, now_ = 0, round_ = 0;
  sw::u64 since_ = 0, woke_ = 0, stretch_ = 0;
  Place home_;
};

inline void run_lanes(HostKernel kernel, std::vector<sw::arch::Lane>& lanes, const void* parameter) {
  Fibers(kernel, lanes, parameter).run();
}
