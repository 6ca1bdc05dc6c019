// A caller's buffer as rows of packs in logical order, whatever its alignment and strides.
#pragma once

#include <symwin/team.cuh>

#include "layout.cuh"

namespace sw::collective {

// A range of a buffer's bytes, in logical order.
struct Span {
  u64 start, bytes;
  SW_FN u64 packs() const { return ceil_div(bytes, sizeof(Pack)); }
};

// The span of `buffer` that concerns `peer`.
SW_FN Span span_of(const Buffer& buffer, u32 peer) {
  u64 start = least(peer * buffer.stride, buffer.bytes);
  return {start, peer - buffer.first_peer < buffer.peers ? least(buffer.part, buffer.bytes - start) : 0};
}

// The slow way, for a pack that is unaligned, strided or cut short: `bytes` bytes from `start`.
template <bool kStore>
SW_COLD Pack move_slowly(const Layout& layout, char* data, u64 start, u32 bytes, Pack pack) {
  u32 width = layout.element_bytes, shift = arch::log2(width);
  u64 misfit = u64(data) | width;
  if (layout.dims == 0 && bytes == sizeof(Pack) && u64(data + start) % 4 == 0) {
    u32* words = (u32*)(data + start);
    SW_UNROLL for (u32 i = 0; i < 4; ++i) (kStore ? words[i] : pack.word[i]) = kStore ? pack.word[i] : words[i];
    return pack;
  }
  SW_NO_UNROLL for (u32 d = 0; d < layout.dims; ++d) misfit |= layout.strides[d];
  u32 unit = misfit & 1 ? 1 : misfit & 2 ? 2 : 4;
  Pair bits = bit_cast<Pair>(pack);
  SW_NO_UNROLL for (u32 byte = 0; byte < bytes; byte += unit) {
    u64 element = (start + byte) >> shift;
    char* at = data + (layout.dims ? byte & (width - 1) : start + byte);
    SW_NO_UNROLL for (u32 d = layout.dims; d-- > 0; element /= layout.shape[d]) {
      at += i64(element % layout.shape[d]) * layout.strides[d];
    }
    if constexpr (kStore) {
      u64 piece = (byte < 8 ? bits.first : bits.second) >> byte % 8 * 8;
      if (unit == 4) *(u32*)at = u32(piece);
      else if (unit == 2) *(u16*)at = u16(piece);
      else *(u8*)at = u8(piece);
    } else {
      u64 piece = u64(unit == 4 ? *(u32*)at : unit == 2 ? *(u16*)at : *(u8*)at) << byte % 8 * 8;
      bits = {bits.first | (byte < 8 ? piece : 0), bits.second | (byte < 8 ? 0 : piece)};
    }
  }
  return bit_cast<Pack>(bits);
}

// The packs of one span. Bytes past its end read as zero, and are never written.
struct Packs {
  char* data;
  u32 misfit;
  const Layout& layout;
  Span span;

  SW_FN u64 count() const { return span.packs(); }

  // How many of the `most` packs from `first` on it has.
  SW_FN u32 count(u64 first, u32 most) const { return least<u64>(most, count() - least(first, count())); }

  SW_FN Pack load(u64 index) const {
    if (is_whole(index)) return arch::load(at(index));
    return move_slowly<false>(layout, data, span.start + index * sizeof(Pack), length(index), Pack{});
  }

  SW_FN void store(u64 index, Pack pack) const {
    if (is_whole(index)) arch::store(at(index), pack);
    else move_slowly<true>(layout, data, span.start + index * sizeof(Pack), length(index), pack);
  }

  // The same for a Part of a pack, with `index` counting those.
  template <class Part>
  SW_FN void store_part(u64 index, Part part) const {
    u64 start = index * sizeof(Part);
    if (is_whole(start / sizeof(Pack))) {
      *(Part*)(data + span.start + start) = part;
    } else if (start < span.bytes) {
      Pack pack{};
      SW_UNROLL for (u32 k = 0; k < sizeof(Part) / sizeof(u32); ++k) pack.word[k] = part.word[k];
      move_slowly<true>(layout, data, span.start + start, least<u64>(sizeof(Part), span.bytes - start), pack);
    }
  }

  // Only for a pack that is whole.
  SW_FN Pack* at(u64 index) const { return (Pack*)(data + span.start) + index; }
  SW_FN bool is_whole(u64 index) const { return misfit % 16 == 0 && index < span.bytes / sizeof(Pack); }
  SW_FN u32 length(u64 index) const { return least<u64>(sizeof(Pack), span.bytes - index * sizeof(Pack)); }

  // Sets every bit.
  SW_FN void poison(Block block) const {
    SW_NO_UNROLL for (u64 i = block.index(); i < count(); i += block.size()) {
      store(i, Pack{{~0u, ~0u, ~0u, ~0u}});
    }
  }
};

SW_FN Packs input_in(const Launch& launch, Span span) {
  return {launch.input.data, launch.input.misfit, launch.input_layout, span};
}

SW_FN Packs output_in(const Launch& launch, Span span) {
  return {launch.output.data, launch.output.misfit, launch.output_layout, span};
}

// What this rank has for `peer`, and where what comes from `peer` goes.
SW_FN Packs input_for(const Launch& launch, u32 peer) { return input_in(launch, span_of(launch.input, peer)); }
SW_FN Packs output_for(const Launch& launch, u32 peer) { return output_in(launch, span_of(launch.output, peer)); }

// Whether `count` packs from `first` on are whole in every span of `buffer` that has them. Where
// spans are aligned, only the buffer's very last pack can be cut short.
SW_FN bool are_whole(const Buffer& buffer, u64 first, u32 count) {
  if (buffer.misfit % 16) return false;
  if (buffer.bytes % sizeof(Pack) == 0) return true;
  return (buffer.stride ? buffer.bytes % buffer.stride : buffer.bytes) / sizeof(Pack) - first >= count;
}

// The address of what `peer` has at `word`, and whether that is in the same window as `own`, or both
// are registered.
SW_FN bool locate(const Place& own, u32 peer, u64 word, Pack*& address) {
  if (own.word & kRegistered) return address = (Pack*)(word * sizeof(Pack)), word & kRegistered;
  bool listed = own.word != 0 && own.window.stride == 0;
  address = (Pack*)(listed ? ((char**)own.window.base)[peer] : own.window.base + peer * own.window.stride);
  address += word & ((1ull << 40) - 1);
  return own.word != 0 && word >> 40 == own.word >> 40;
}

// Calls use(i, fetch(i)) for i = first, first + step, ... below `end`, with `Depth` fetches in
// flight: a thread must have several to keep the memory busy.
template <i32 Depth, class Index, class Fetch, class Use>
SW_FN void sweep(Index first, Index step, Index end, Fetch fetch, Use use) {
  SW_NO_UNROLL for (Index i = first; i < end; i += Depth * step) {
    // Left unset, their registers would count as in use throughout any enclosing loop.
    decltype(fetch(i)) fetched[Depth] = {};
    SW_UNROLL for (i32 k = 0; k < Depth; ++k) {
      if (i + k * step < end) fetched[k] = fetch(i + k * step);
    }
    SW_UNROLL for (i32 k = 0; k < Depth; ++k) {
      if (i + k * step < end) use(i + k * step, fetched[k]);
    }
  }
}

constexpr u32 kCopyDepth = 8;

// Whole packs to copy.
struct Run {
  const Pack* from;
  Pack* to;
  u32 packs;
};

// Scratch is used again and should stay in the cache, where the caller's buffer only passes through.
enum Way { kToScratch, kFromScratch };

// A warp copies the `packs` of a run from `first` on, or those before its end.
template <Way kWay>
SW_FN void copy_piece(Run run, u32 first, u32 packs) {
  sweep<kCopyDepth, i32>(
      first + Warp().index(), arch::kLanes, least(first + packs, run.packs),
      [&](i32 i) { return kWay == kToScratch ? arch::load_once(run.from + i) : arch::load(run.from + i); },
      [&](i32 i, Pack pack) {
        kWay == kToScratch ? arch::store(run.to + i, pack) : arch::store_once(run.to + i, pack);
      });
}

// The threads that move a bulk call's data: all but the block's last warp, which sees to the barriers meanwhile.
struct Movers {
  SW_FN u32 index() const { return arch::thread_index(); }
  SW_FN u32 size() const { return arch::thread_count() - arch::kLanes; }
  SW_FN u32 warp() const { return index() / arch::kLanes; }
  SW_FN u32 warps() const { return size() / arch::kLanes; }
};

// Copies `describe(row)` for each of `rows` rows, none longer than `width`, a power of two. A warp takes a
// piece of one row at a time, so short rows are in flight together. The two ways begin at opposite ends of
// the block, since a round has both, and each may have too few pieces for every warp.
template <Way kWay, class Describe>
SW_FN void copy_runs(Movers movers, u32 rows, u32 width, Describe describe) {
  u32 piece = least(width, kCopyDepth * arch::kLanes);
  u32 warp = kWay == kToScratch ? movers.warp() : movers.warps() - 1 - movers.warp();
  SW_NO_UNROLL for (u32 at = warp * piece; at < rows * width; at += movers.warps() * piece) {
    copy_piece<kWay>(describe(at >> arch::log2(width)), at & (width - 1), piece);
  }
}

// The same for rows of any lengths, so that one long row keeps as many warps busy as many short ones.
template <Way kWay, class Describe>
SW_FN void copy_uneven_runs(Movers movers, u32 rows, Describe describe) {
  constexpr u32 kPiece = kCopyDepth * arch::kLanes;
  SW_NO_UNROLL for (u32 row = 0, piece = movers.warp(); row < rows; ++row) {
    Run run = describe(row);
    u32 pieces = (run.packs + kPiece - 1) / kPiece;
    SW_NO_UNROLL for (; piece < pieces; piece += movers.warps()) copy_piece<kWay>(run, piece * kPiece, kPiece);
    piece -= pieces;
  }
}

// Calls `visit(row, column)` for such rows, one pack at a time: for packs that are not whole.
template <class Visit>
SW_FN void visit_rows(Movers movers, u32 rows, u32 width, Visit visit) {
  SW_NO_UNROLL for (u32 i = movers.index(); i < rows * width; i += movers.size()) {
    visit(i >> arch::log2(width), i & (width - 1));
  }
}

// The rank `hops` after `rank`, round the ring.
SW_FN u32 after(u32 rank, u32 hops, u32 size) { return least(rank + hops, rank + hops - size); }

// Which share of a bulk call's work is `rank`'s. That of a root that is spared is the last, and empty.
SW_FN u32 share_of(const Launch& launch, u32 rank, u32 size) { return after(rank, size - launch.spared_root, size); }

}  // namespace sw::collective
