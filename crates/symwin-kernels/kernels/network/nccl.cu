// The kernels around NCCL's calls, which give them symwin's promises.
//
// NCCL hangs or gives garbage when ranks disagree, and its kernels have no time limit. So a
// collective is: `begin` writes this rank's record; NCCL gathers everyone's, in a call that is
// always the same; `gate` compares them; the data moves; and `end` poisons the output after a fault.
// Each tells the host how far the rank is, and a thread there aborts NCCL when that takes too long.
// After a fault a gate holds the stream until then, so NCCL never sends what a failed rank has.
#include "network/nccl.cuh"
#include "stamp.cuh"

using namespace sw;
using namespace sw::collective;

namespace {

// The longest that a gate holds. Only a host that has stopped lets it come to that.
constexpr u64 kHoldNs = 60'000'000'000;

SW_FN Pair* fault_of(const Step& step) { return &step.launch.state->fault; }

SW_FN bool has_failed(const Step& step) {
  Pair fault = arch::load_relaxed(fault_of(step));
  return fault.first | fault.second;
}

// Ends the waits of the rank's other kernels. The first to do so gets true, and reports.
SW_FN bool stop(const Step& step) { return arch::claim(&fault_of(step)->first, kStopped) == 0; }

template <class Team>
SW_FN void hold_after_fault(Team team, const Step& step) {
  team.sync();
  if (team.index() != 0 || !has_failed(step)) return;
  for (u64 since = arch::clock_ns(); arch::clock_ns() - since < kHoldNs; arch::relax()) {
    if (arch::load_acquire(&step.progress->released)) return;
  }
}

SW_FN void announce(const Step& step, u64 number) {
  Track& track = step.progress->tracks[step.track];
  step.counts[step.track] = number;
  arch::store_relaxed(&track.label, step.label);
  arch::store_release(&track.begun, number);
}

SW_FN void compare_records(Block block, const Step& step) {
  SW_NO_UNROLL for (u32 k = 0; k < 3; ++k) {
    bool same = true;
    SW_NO_UNROLL for (u32 rank = block.index(); rank < step.size; rank += block.size()) {
      same &= step.records[rank].signatures[k] == step.own->signatures[k];
    }
    if (block.all(same) || block.index() != 0 || !stop(step)) continue;
    SW_NO_UNROLL for (u32 rank = 0; rank < step.size; ++rank) {
      arch::store_relaxed(&step.progress->signatures[rank], step.records[rank].signatures[k]);
    }
    arch::store_release(&step.progress->reason, kMismatch);
  }
}

// What follows a wrong message may be garbage too, so the first is the one to report.
SW_FN void compare_notes(Block block, const Step& step) {
  auto is_wrong = [&](u32 i) { return step.notes[i].landed != step.notes[i].expected; };
  bool same = true;
  SW_NO_UNROLL for (u32 i = block.index(); i < step.note_count; i += block.size()) same &= !is_wrong(i);
  if (block.all(same) || block.index() != 0 || !stop(step)) return;
  const Note* note = step.notes;
  while (!is_wrong(note - step.notes)) ++note;
  arch::store_relaxed(&step.progress->disputed.expected, note->expected);
  arch::store_relaxed(&step.progress->disputed.landed, note->landed);
  arch::store_relaxed(&step.progress->disputed.peer, note->peer);
  arch::store_release(&step.progress->reason, kDispute);
}

template <class Move>
SW_FN void shuffle_rows(const Shuffle& shuffle, Move move) {
  arch::await_earlier_kernels();
  Block block;
  const Buffer& buffer = shuffle.buffer;
  SW_NO_UNROLL for (u32 item = arch::block_index(); item < shuffle.rows.count * shuffle.parts;
                    item += arch::block_count()) {
    u32 row = item / shuffle.parts;
    u64 start = least(shuffle.start + row * shuffle.stride, buffer.bytes);
    Span span{start, least(shuffle.width, buffer.bytes - start)};
    move(Packs{buffer.data, buffer.misfit | u32(start % sizeof(Pack)), shuffle.layout, span}, shuffle.rows.at(row),
         u64(item % shuffle.parts * block.size() + block.index()), u64(shuffle.parts * block.size()));
  }
}

}  // namespace

SW_KERNEL(nccl_begin, kBulkThreads, Step, step) {
  arch::await_earlier_kernels();
  if (Block().index() != 0) return;
  const Launch& launch = step.launch;
  if (!step.records) return announce(step, arch::load_relaxed(counts_of(launch)));
  Record record{{step.label, step.options[0], step.options[1]}, launch.scale, launch.flags & kScaleOnDevice};
  if (record.is_element) {
    record.scale = 0;
    SW_NO_UNROLL for (u32 byte = 0; byte < launch.output_layout.element_bytes; ++byte) {
      record.scale |= u64(((const u8*)launch.scale)[byte]) << 8 * byte;
    }
  }
  *step.own = record;
  stamp_begin(launch, step.counts[step.track] + 1, step.label);
  announce(step, step.counts[step.track] + 1);
  // The record alone would let the others pass a barrier.
  hold_after_fault(Thread(), step);
}

SW_KERNEL(nccl_gate, kBulkThreads, Step, step) {
  arch::await_earlier_kernels();
  Block block;
  if (step.records && block.index() == 0) stamp_arrival(step.launch, step.counts[step.track]);
  if (step.records) compare_records(block, step);
  compare_notes(block, step);
  hold_after_fault(block, step);
}

// Writes notes. On a track of messages, that begins a step.
SW_KERNEL(nccl_note, kBulkThreads, NoteStep, noted) {
  arch::await_earlier_kernels();
  Block block;
  const Step& step = noted.step;
  Track& track = step.progress->tracks[step.track];
  SW_NO_UNROLL for (u32 i = block.index(); i < step.note_count; i += block.size()) {
    step.notes[i] = {noted.words[i][0], noted.words[i][1], 0, noted.words[i][2]};
    if (step.track) arch::store_relaxed(&track.peers[i], noted.words[i][2]);
  }
  block.sync();
  if (step.track && block.index() == 0) {
    arch::store_relaxed(&track.count, noted.total);
    arch::store_relaxed(&track.notes, u64(step.notes));
    stamp_begin(step.launch, step.counts[step.track] + 1, step.launch.signature);
    announce(step, step.counts[step.track] + 1);
  }
  hold_after_fault(block, step);
}

// An aborted kernel of NCCL leaves no trace, but the host sets `failed` before it aborts one.
SW_KERNEL(nccl_end, kBulkThreads, Step, step) {
  arch::await_earlier_kernels();
  Block block;
  Progress& progress = *step.progress;
  if (block.index() == 0 && arch::load_relaxed(&progress.failed)) stop(step);
  compare_notes(block, step);
  bool ok = block.all(block.index() != 0 || !has_failed(step));
  if (!ok) output_in(step.launch, {0, step.launch.output.bytes}).poison(block);
  if (block.index() != 0) return;
  u64 number = step.counts[step.track];
  // NCCL does not tell when a message's peer came, so all of its time counts as waiting.
  if (step.is_last && step.track) stamp_arrival(step.launch, number);
  if (step.is_last) stamp_end(step.launch, number);
  if (!ok) arch::store_relaxed(&progress.spoiled, 1);
  if (step.is_last && step.track == 0 && (ok || !arch::load_relaxed(&progress.first_spoiled))) {
    arch::store_relaxed(ok ? &progress.good : &progress.first_spoiled, number);
  }
  if (step.is_last) arch::store_relaxed(&progress.tracks[step.track].ended, number);
  if (!ok) hold_until_told(*step.launch.status);
}

SW_KERNEL(nccl_pack, kBulkThreads, Shuffle, shuffle) {
  shuffle_rows(shuffle, [](Packs from, Pack* to, u64 first, u64 step) {
    sweep<4, u64>(first, step, from.count(), [&](u64 i) { return from.load(i); },
                  [&](u64 i, Pack pack) { arch::store(to + i, pack); });
  });
}

SW_KERNEL(nccl_unpack, kBulkThreads, Shuffle, shuffle) {
  shuffle_rows(shuffle, [](Packs to, const Pack* from, u64 first, u64 step) {
    sweep<4, u64>(first, step, to.count(), [&](u64 i) { return arch::load(from + i); },
                  [&](u64 i, Pack pack) { to.store(i, pack); });
  });
}
