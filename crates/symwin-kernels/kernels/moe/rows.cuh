// Reading and writing the caller's rows, whatever their alignment and strides, and sharing rows
// out among blocks and warps.
#pragma once

#include <symwin/team.cuh>

#include "moe/slot.cuh"

namespace sw::experts {

using rows::Matrix;

SW_FN u32 lane() { return arch::thread_index() % arch::kLanes; }
SW_FN u32 warp() { return arch::thread_index() / arch::kLanes; }
// For work that should fall to other threads than the first, which have a short call's longest path.
SW_FN u32 thread_from_last() { return arch::thread_count() - 1 - arch::thread_index(); }
SW_FN u32 warp_from_last() { return thread_from_last() / arch::kLanes; }
SW_FN u32 warps() { return arch::thread_count() / arch::kLanes; }

// Element number `column` of a row, in a matrix with rows of `length`. A lean kernel's are aligned.
template <class T>
SW_FN T read(const Slot& slot, const Matrix& matrix, u32 row, u32 column, u32 length) {
  if (slot.lean || matrix.access != rows::kBytes) return ((const T*)(matrix.data + row * matrix.pitch))[column];
  T value;
  return memcpy(&value, rows::locate(matrix, u64(row) * length + column), sizeof value), value;
}

template <class T>
SW_FN void write(const Matrix& matrix, u32 row, u32 column, u32 length, T value) {
  if (matrix.access != rows::kBytes) ((T*)(matrix.data + row * matrix.pitch))[column] = value;
  else memcpy(rows::locate(matrix, u64(row) * length + column), &value, sizeof value);
}

// A row of `bytes`, in packs. Past its end it reads as zero, and is not written.
struct Line {
  char* data;
  u32 bytes;
  // Only for a row whose elements do not follow one another.
  const Matrix* scattered = nullptr;
  u32 row = 0, length = 0;

  static SW_FN Line of(const Matrix& matrix, u32 row, u32 length, u32 bytes) {
    return {matrix.data + row * matrix.pitch, bytes, matrix.access == rows::kBytes ? &matrix : nullptr,
        row, length};
  }

  // These take any row, and are slow. That of a launch with kAligned is an array of packs.
  SW_FN Pack load(u32 index) const { return move<false>(*this, index, {}); }
  SW_FN void store(u32 index, Pack pack) const { move<true>(*this, index, pack); }
  SW_FN Pack* packs() const { return (Pack*)data; }

 private:
  template <bool kStore>
  static SW_COLD Pack move(Line line, u32 index, Pack pack) {
    u32 first = index * sizeof(Pack), count = least<u32>(line.bytes - first, sizeof(Pack));
    char* at = line.data + first;
    if (!line.scattered && count == sizeof(Pack) && u64(at) % sizeof(Pack) == 0) {
      return kStore ? (arch::store((Pack*)at, pack), pack) : arch::load((const Pack*)at);
    }
    u32 size = line.scattered ? line.bytes / line.length : sizeof(Pack);
    Pair words = bit_cast<Pair>(pack);
    SW_NO_UNROLL for (u32 i = 0; i < count; ++i, ++at) {
      if (line.scattered && i % size == 0) {
        at = rows::locate(*line.scattered, u64(line.row) * line.length + (first + i) / size);
      }
      u64 byte = kStore ? 0 : u64(u8(*at)) << i % 8 * 8;
      if (kStore) *at = char((i < 8 ? words.first : words.second) >> i % 8 * 8);
      words.first |= i < 8 ? byte : 0, words.second |= i < 8 ? 0 : byte;
    }
    return bit_cast<Pack>(words);
  }
};

// What a warp takes of a row at one time: Depth packs for each lane.
template <u32 Depth>
class Segment {
 public:
  // Segment number `index` of a row of `packs`.
  SW_FN Segment(u32 index, u32 packs) : first_(index * Depth * arch::kLanes + lane()), packs_(packs) {}

  // Calls visit(number, column) for this lane's packs.
  template <class Visit>
  SW_FN void for_each(Visit visit) const {
    SW_UNROLL for (u32 k = 0; k < Depth; ++k) {
      if (first_ + k * arch::kLanes < packs_) visit(k, first_ + k * arch::kLanes);
    }
  }

 private:
  u32 first_, packs_;
};

template <class Visit>
SW_FN void for_each_bit(u32 bits, Visit visit) {
  SW_NO_UNROLL for (; bits; bits ^= 1u << arch::log2(bits)) visit(arch::log2(bits));
}

// Which side of a copy other ranks are about to read. The rest should not push it out of the cache.
enum class Keep { neither, source, target };

// A warp copies a segment of `from` to target(k), for each bit k of `targets`.
template <Keep keep, class Target>
SW_FN void copy_segment(const Slot& slot, u32 segment, Line from, u32 targets, Target target) {
  u32 packs = (from.bytes + sizeof(Pack) - 1) / sizeof(Pack);
  if (!slot.has(kAligned)) {
    u32 end = least((segment + 1) * kCopyPacks * arch::kLanes, packs);
    SW_NO_UNROLL for (u32 column = segment * kCopyPacks * arch::kLanes + lane(); column < end;
                      column += arch::kLanes) {
      Pack pack = from.load(column);
      for_each_bit(targets, [&](u32 k) { target(k).store(column, pack); });
    }
    return;
  }
  Segment<kCopyPacks> part(segment, packs);
  Pack held[kCopyPacks] = {};
  part.for_each([&](u32 k, u32 column) {
    held[k] = keep == Keep::source ? arch::load(from.packs() + column) : arch::load_once(from.packs() + column);
  });
  for_each_bit(targets, [&](u32 number) {
    Pack* to = target(number).packs();
    part.for_each([&](u32 k, u32 column) {
      keep == Keep::target ? arch::store(to + column, held[k]) : arch::store_once(to + column, held[k]);
    });
  });
}

// A block's part of some rows, or *items*. It takes every so-manyth *piece*, which is a row, or a
// segment of one where rows are too few to even out the blocks' work.
class Share {
 public:
  SW_FN Share(const Slot& slot, u32 items, Divisor segments) : turn_(slot.turn) {
    const ExpertsLaunch& job = slot.job;
    constexpr Divisor kOne{1, ~0u};
    bool splits = items < kEnough * job.blocks;
    parts_ = splits ? segments : kOne, span = splits ? kOne : segments;
    pieces = (items * parts_ + job.blocks - 1 - turn_) / job.blocks;
  }

  SW_FN u32 item(u32 piece) const { return number(piece) / parts_; }
  SW_FN u32 first_segment(u32 piece) const { return number(piece) % parts_; }

  // This block's pieces, and the segments of each.
  u32 pieces;
  Divisor span;

 private:
  static constexpr u32 kEnough = 16;
  SW_FN u32 number(u32 piece) const { return turn_ + piece * arch::block_count(); }
  u32 turn_;
  Divisor parts_;
};

}  // namespace sw::experts
