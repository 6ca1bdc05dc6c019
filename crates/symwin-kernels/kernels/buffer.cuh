// A caller's buffer as a row of packs in logical order, whatever its alignment and strides.
#pragma once

#include <symwin/arch.cuh>

#include "layout.cuh"

namespace sw::collective {

// Moves the first `bytes` bytes of a pack, `unit` at a time, to or from `address(byte)`.
template <bool kStore, class Address>
SW_FN Pack move_in_pieces(Pack pack, u32 bytes, u32 unit, Address address) {
  Pair bits = bit_cast<Pair>(pack);
  SW_NO_UNROLL for (u32 byte = 0; byte < bytes; byte += unit) {
    char* at = address(byte);
    u32 shift = byte % 8 * 8;
    if constexpr (kStore) {
      u64 piece = (byte < 8 ? bits.first : bits.second) >> shift;
      if (unit == 4) *(u32*)at = u32(piece);
      else if (unit == 2) *(u16*)at = u16(piece);
      else *(u8*)at = u8(piece);
    } else {
      u64 piece = u64(unit == 4 ? *(u32*)at : unit == 2 ? *(u16*)at : *(u8*)at) << shift;
      bits = {bits.first | (byte < 8 ? piece : 0), bits.second | (byte < 8 ? 0 : piece)};
    }
  }
  return bit_cast<Pack>(bits);
}

// The slow way, for a pack that is unaligned, strided or cut short by the end of the buffer.
// Loads are from the input and stores to the output, or to a buffer like it at `data`.
template <bool kStore>
SW_COLD Pack move_slowly(const Launch& launch, char* data, u64 index, Pack pack) {
  const Details& layout = kStore ? launch.output_details : launch.input_details;
  u32 width = launch.element_bytes, shift = arch::log2(width);
  u64 start = index * sizeof(Pack), misfit = u64(data) | width;
  SW_NO_UNROLL for (u32 d = 0; d < layout.dims; ++d) misfit |= layout.strides[d];
  u32 bytes = least<u64>(sizeof(Pack), launch.bytes - start);
  u32 unit = misfit & 1 ? 1 : misfit & 2 ? 2 : 4;
  return move_in_pieces<kStore>(pack, bytes, unit, [&](u32 byte) {
    if (layout.dims == 0) return data + start + byte;
    u64 element = (start + byte) >> shift;
    char* at = data + (byte & (width - 1));
    SW_NO_UNROLL for (u32 d = layout.dims; d-- > 0; element /= layout.shape[d]) {
      at += i64(element % layout.shape[d]) * layout.strides[d];
    }
    return at;
  });
}

// Bytes past the end read as zero.
SW_FN Pack load_input(const Launch& launch, u64 index) {
  if (index < launch.input.whole_packs) return arch::load((Pack*)launch.input.data + index);
  return move_slowly<false>(launch, launch.input.data, index, Pack{});
}

// Bytes past the end are not written.
SW_FN void store_output(const Launch& launch, u64 index, Pack pack) {
  if (index < launch.output.whole_packs) arch::store((Pack*)launch.output.data + index, pack);
  else move_slowly<true>(launch, launch.output.data, index, pack);
}

// Whether peers may read this rank's input and write its output where they are.
SW_FN bool offers_windows(const Launch& launch) { return launch.input.place && launch.output.place; }

SW_FN u64 pack_count(const Launch& launch) { return ceil_div(launch.bytes, sizeof(Pack)); }

// Calls use(i, fetch(i)) for i = first, first + step, ... below `end`, with `Depth` fetches in
// flight: a thread must have several to keep the memory busy.
template <u32 Depth, class Index, class Fetch, class Use>
SW_FN void sweep(Index first, Index step, Index end, Fetch fetch, Use use) {
  SW_NO_UNROLL for (Index i = first; i < end; i += Depth * step) {
    decltype(fetch(i)) fetched[Depth];
    SW_UNROLL for (u32 k = 0; k < Depth; ++k) {
      if (i + k * step < end) fetched[k] = fetch(i + k * step);
    }
    SW_UNROLL for (u32 k = 0; k < Depth; ++k) {
      if (i + k * step < end) use(i + k * step, fetched[k]);
    }
  }
}

}  // namespace sw::collective
