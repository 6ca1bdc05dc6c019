// Dispatch and combine for a mixture of experts, with tokens of SW_TYPE.
//
// A rank writes bulk data into its own slot, and readers fetch what is theirs. So a token crosses a
// link once for each rank, the output may be any memory, and a late rank can spoil nothing. A launch
// runs a call's sending half, its receiving half, or both. With both, and without masking, it is
// also a collective, whose header every rank checks.
#ifdef SW_TRACE
struct Trace { long long t[12]; };
#define SW_MARK(n) if (threadIdx.x == 0) sw::arch::block_shared<Trace>().t[n] = clock64()
#endif
#include "experts_combine.cuh"
#include "experts_dispatch.cuh"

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
};

// Runs one launch, which leaves the slot in one of two phases.
template <class Send, class Receive, class Poison>
SW_FN void run(const Slot& slot, Phase sent, Phase received, Send send, Receive receive, Poison poison) {
  Block block;
#ifndef SW_COLDPARAM
  // Each line of the parameter would be a miss on the longest path. Warps fetch them all meanwhile.
  u32 fetched = 0;
  for (u32 word = 16 * warp(); word < sizeof slot.job / 4; word += 16 * warps()) fetched ^= ((const u32*)&slot.job)[word];
  if (lane() == 0) arch::block_shared<Shared>().router.words[warp()] = fetched;
#endif
  SW_MARK(0);
  Steps steps(slot, arch::block_shared<Shared>().lengths);
  SW_MARK(1);
  Call call(slot.job.launch);
  bool in_step = collective::kind_of(call.launch) == 0, expelled = false;
  if (in_step) call.send_headers(block);
  if (slot.has(kSends)) { send(call, steps); SW_MARK(2); steps.publish(call, slot.job.stagers); }
  else steps.expect(call, sent);
  SW_MARK(3);
  if (in_step) call.check_headers(block);
  if (slot.has(kReceives) && steps.await(call)) { SW_MARK(4); receive(call, steps), expelled = steps.was_expelled(); }
  SW_MARK(8);
  bool cleans = call.finish(block);
  steps.save(slot.has(kReceives) ? received : sent);
  SW_MARK(9);
#ifdef SW_TRACE
  if (arch::thread_index() == 0 && slot.me == 0 && arch::block_index() == 0 && (received == kIdle ? slot.job.serial == 8 : slot.job.serial == 4) && 
      slot.control(0).progress[0].step / (slot.has(experts::kPushSteps) || (!slot.by_expert() && slot.job.tokens > 128) ? 4 : 2) / (slot.job.tokens > 1 ? 10 : 100) == 5) {
    long long* t = arch::block_shared<Trace>().t;
    printf("T%u L%u %s:", slot.job.tokens, slot.job.layout, received == kIdle ? "comb" : "disp");
    for (int i = 0; i < 10; ++i) printf(" %d=%.1f", i, (t[i] - t[1]) / 1755.0 > -999 && (t[i] - t[1]) / 1755.0 < 9999 ? (t[i] - t[1]) / 1755.0 : -0.0);
    printf("\n");
  }
#endif
  if (slot.has(kReceives) && (cleans || expelled)) poison(steps);
}

}  // namespace

// Makes a routing for later dispatches. It involves no other rank.
SW_KERNEL(experts_route, kThreads, ExpertsLaunch, job) {
  Slot slot(job);
  Call call(job.launch);
  u32* tallies = (u32*)(job.routing + job.max_tokens * job.top_k);
  Router<Weight> router(slot, arch::block_shared<Shared>().router, job.routing, nullptr);
  if (call.settle(Block())) router.run(call, [&](u32 bin, u32 tally) { tallies[bin] = tally; });
  call.finish(Block());
}

SW_KERNEL(experts_dispatch, kThreads, ExpertsLaunch, job) {
  Slot slot(job);
  Shared& shared = arch::block_shared<Shared>();
  Dispatch<T> halves(slot);
  run(slot, kDispatchSent, kDispatched,
      [&](Call& call, Steps& steps) {
        steps.begin_dispatch(call);
        if (call.settle(Block())) halves.send(call, steps, shared.router);
      },
      [&](Call& call, Steps& steps) {
        halves.receive(call, steps, Arrivals(slot, shared.lengths), shared.arrivals, shared.departures);
      },
      [&](const Steps& steps) {
        steps.await_pushes();
        halves.poison();
      });
}

SW_KERNEL(experts_combine, kThreads, ExpertsLaunch, job) {
  Slot slot(job);
  Shared& shared = arch::block_shared<Shared>();
  Combine<T> halves(slot);
  run(slot, kCombineSent, kIdle,
      [&](Call& call, Steps& steps) {
        steps.begin_combine(call);
        if (job.stagers == 0) return;
        SW_NO_UNROLL for (u32 source = arch::thread_index(); source < slot.ranks; source += arch::thread_count()) {
          shared.lengths[source] = slot.control(slot.me).lengths[source];
        }
        if (call.settle(Block())) halves.send(Arrivals(slot, shared.lengths), shared.arrivals);
      },
      [&](Call&, Steps& steps) { halves.receive(steps, shared.departures); },
      [&](const Steps&) { halves.poison(); });
}
