// Dispatch and combine for a mixture of experts, with tokens of SW_TYPE.
//
// A rank writes bulk data into its own slot, and readers fetch what is theirs. So a token crosses a
// link once for each rank, the output may be any memory, and a late rank can spoil nothing. A launch
// runs a call's sending half, its receiving half, or both. With both, and without masking, it is
// also a collective, whose header every rank checks.
//
// A late peer must not keep a launch's SMs. A collective leaves its receiving half to a deputy, and a large
// one also has a gate. Other calls run as two launches, and `experts_await` waits between them with one warp.
#include "moe/combine.cuh"
#include "moe/dispatch.cuh"
#include "moe/turns.cuh"

using namespace sw;
using namespace sw::experts;

namespace {

using T = SW_TYPE;
using Weight = decltype(widen(T{}));

struct Shared {
  union {
    RouterMemory router;
    ArrivalsMemory<Weight> arrivals;
    DeparturesMemory<Weight> departures;
  };
  u32 lengths[kMaxRanks];
  // Where each rank's own results are, if it has offered them.
  char* offers[kMaxRanks];
};

SW_FN Shared& shared() { return arch::block_shared<Shared>(); }

// The note that tells `peer` where this rank's own results are, or zero.
SW_FN u64 offer(const Slot& slot, const Call& call, u32 peer) {
  return kOffers && !slot.lean ? call.offer(call.launch.input_place, peer) : 0;
}

// Runs one launch, which leaves the slot in one of two phases, and whose receiving half has `count` steps.
template <bool kCombining, class Send, class Receive, class Poison>
SW_FN void run(Slot& slot, Phase sent, Phase received, u32 count, Send send, Receive receive, Poison poison) {
  // Its headers have a note if it may offer its input.
  constexpr bool kMayOffer = kCombining && kOffers;
  Block block;
  // Each line of the parameter would be a miss on the longest path. Warps fetch them all meanwhile.
  u32 fetched = 0;
  SW_NO_UNROLL for (u32 word = 16 * warp(); word < sizeof slot.job / 4; word += 16 * warps()) {
    fetched ^= ((const u32*)&slot.job)[word];
  }
  if (lane() == 0) shared().router.words[warp()] = fetched;

  Steps steps(slot, shared().lengths);
  Call call(slot.job.launch);
  bool in_step = slot.lean || collective::kind_of(call.launch) == 0;
  using Offer = collective::Notes<kMayOffer>;
  if (in_step) call.send_headers(block, [&](u32 peer) { return Offer{{kMayOffer ? offer(slot, call, peer) : 0}}; });
  SW_NO_UNROLL for (u32 peer = block.index(); kMayOffer && !in_step && peer < slot.ranks; peer += block.size()) {
    shared().offers[peer] = nullptr;
  }
  if (slot.has(kSends)) send(call, steps);
  else steps.expect(call, sent);
  if (in_step) call.begin_turns();
  Turns turns(slot, steps, count);
  Call::Next next;
  SW_NO_UNROLL do {
    if (!turns.is_due(call)) continue;
    slot.turn = call.index();
    bool is_offered = false;
    auto note = [&](u32 peer, Offer theirs) {
      if (kMayOffer) shared().offers[peer] = (char*)(theirs.at[0] * sizeof(Pack)), is_offered |= theirs.at[0] != 0;
    };
    if (in_step && turns.step() == 0) call.check_headers<kMayOffer>(block, note);
    if (!slot.has(kReceives) || !steps.await(call)) continue;
    receive(call, steps, turns.step());
    // Once a launch has ended, its caller may overwrite what it has offered.
    if (kCombining && !block.all(!is_offered)) call.leave_buffers(block, false);
    else if (kCombining) call.confirm_reads(block);
  } while ((next = turns.advance(call)) == Call::Next::kTurn);
  bool expelled = slot.has(kReceives) && call.ok() && steps.was_expelled();
  bool cleans = next == Call::Next::kConclude && call.conclude(block);
  if (block.index() == 0) steps.save(slot.has(kReceives) ? received : sent, arch::block_index());
  if (slot.has(kReceives) && (cleans || expelled)) poison(steps);
}

SW_COLD void poison_batch(const ExpertsLaunch& job) { Dispatch<T>(Slot(job, false)).poison(); }
SW_COLD void poison_sums(const ExpertsLaunch& job) { Combine<T>(Slot(job, false)).poison(); }

SW_FN void dispatch(Slot slot) {
  Dispatch<T> halves(slot);
  run<false>(slot, kDispatchSent, kDispatched, slot.has(kPushSteps) ? kStepsOfPush : 1,
      [&](Call& call, Steps& steps) {
        steps.begin_dispatch(call);
        if (call.settle(Block())) halves.send(call, steps, shared().router);
        steps.publish(call, slot.job.stagers);
      },
      [&](Call& call, Steps& steps, u32 step) {
        halves.receive(call, steps, step, Arrivals(slot, shared().lengths), shared().arrivals, shared().departures);
      },
      [&](const Steps& steps) { steps.await_pushes(), poison_batch(slot.job); });
}

SW_FN void combine(Slot slot) {
  Combine<T> halves(slot);
  run<true>(slot, kCombineSent, kIdle, 1,
      [&](Call& call, Steps& steps) {
        steps.begin_combine(call);
        u32 stagers = slot.lean || offer(slot, call, slot.me) ? 0 : slot.job.stagers;
        SW_NO_UNROLL for (u32 source = arch::thread_index(); stagers && source < slot.ranks;
                          source += arch::thread_count()) {
          shared().lengths[source] = slot.control(slot.me).lengths[source];
        }
        if (stagers && call.settle(Block())) halves.send(Arrivals(slot, shared().lengths), shared().arrivals);
        steps.publish(call, stagers);
      },
      [&](Call& call, Steps& steps, u32) { halves.receive(call, steps, shared().departures, shared().offers); },
      [&](const Steps&) { poison_sums(slot.job); });
}

}  // namespace

// Makes a routing for later dispatches. It involves no other rank.
SW_KERNEL(experts_route, kThreads, Parameter, job) {
  Slot slot(job, false);
  Call call(job.launch);
  u32* tallies = (u32*)(job.routing + job.max_tokens * job.top_k);
  Router<Weight> router(slot, shared().router, job.routing, nullptr);
  if (call.settle(Block())) router.run(call, [&](u32 bin, u32 tally) { tallies[bin] = tally; });
  SW_NO_UNROLL for (u32 e = arch::thread_index(); job.scales.data && arch::block_index() == job.routers - 1 && e < job.experts;
                    e += arch::thread_count()) {
    tallies[job.experts + slot.ranks + e] = read<u32>(slot, job.scales, 0, e, job.experts);
  }
  call.finish(Block());
}

// Takes the wait of the launch that follows it with the same parameter: a dispatch's for its slot to be
// free, or that of a receiving half. A fault is left to that launch.
SW_KERNEL(experts_await, kThreads, Parameter, job) {
  Slot slot(job, false);
  Block block;
  Steps steps(slot, shared().lengths);
  Call call(job.launch, Call::kAside);
  if (block.index() == 0 && !(job.launch.flags & collective::kGated)) call.note_beginning();
  if (!slot.has(kSends)) {
    steps.expect(call, slot.has(kCombines) ? kCombineSent : kDispatchSent);
    if (call.settle(block)) steps.await(call);
    return;
  }
  if (collective::kind_of(call.launch) == 0) call.meet_all(block);
  steps.make_idle(call);
  block.sync();
  SW_NO_UNROLL for (u32 other = block.index(); other < job.blocks; other += block.size()) steps.save(kIdle, other);
}

SW_KERNEL(experts_dispatch, kThreads, Parameter, job) { dispatch(Slot(job, false)); }
SW_KERNEL(experts_combine, kThreads, Parameter, job) { combine(Slot(job, false)); }

#ifdef SW_MULTINODE
SW_KERNEL(experts_send_remote, kThreads, Parameter, job) {
  Slot slot(job, false);
  Steps steps(slot, nullptr);
  Call call(job.launch);
  if (call.settle(Block())) steps.send_remote<T>();
  call.finish(Block());
}
#elif !defined(SW_INBOXES)
SW_KERNEL(experts_dispatch_lean, kThreads, Parameter, job) { dispatch(Slot(job, true)); }
SW_KERNEL(experts_combine_lean, kThreads, Parameter, job) { combine(Slot(job, true)); }
#endif
