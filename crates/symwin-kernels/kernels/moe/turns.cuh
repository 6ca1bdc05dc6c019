// The order in which a block takes the steps of its turn, and a deputy those of the turns left to it.
//
// A push has three steps, and no step's signal comes before every turn has taken the step before. So a
// block that breaks off leaves word of its step, and the deputy makes one pass over the turns for each step.
#pragma once

#include "moe/signal.cuh"

namespace sw::experts {

class Turns {
 public:
  SW_FN Turns(const Slot& slot, Steps& steps, u32 count) : own_(slot.control(slot.me)), steps_(steps), count_(count) {}

  // Counts from zero.
  SW_FN u32 step() const { return count_ == 1 ? 0 : step_; }

  // False if the turn's own block has taken this step.
  SW_FN bool is_due(const Call& call) const {
    return count_ == 1 || !call.is_deputy() || arch::load_relaxed(&own_.broken_at[call.index()]) <= step_;
  }

  // Comes after each step. Unless the block has another, it leaves `steps` at the last.
  SW_FN Call::Next advance(Call& call) {
    Block block;
    bool ok = call.settle(block), was_deputy = call.is_deputy(), is_last = step() + 1 == count_;
    if (count_ > 1 && !was_deputy) {
      if (ok && !is_last) return go_to(step_ + 1), Call::Next::kTurn;
      if (!ok && block.index() == 0) arch::store_relaxed(&own_.broken_at[call.index()], step_);
    }
    Call::Next next = call.after_turn(block, collective::Alone(), !ok, is_last);
    if (count_ == 1) return next;
    if (next != Call::Next::kTurn) go_to(count_ - 1);
    else if (call.is_deputy() && call.index() == arch::block_index()) go_to(was_deputy ? step_ + 1 : 0);
    return next;
  }

 private:
  SW_FN void go_to(u32 step) { steps_.move_by(i64(step) - step_), step_ = step; }

  Control& own_;
  Steps& steps_;
  u32 count_, step_ = 0;
};

}  // namespace sw::experts
