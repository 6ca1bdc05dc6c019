// A caller's buffer as rows of packs, whatever its alignment and strides. src/rows.rs mirrors Matrix.
#pragma once

#include <symwin/float.cuh>
#include <symwin/team.cuh>

#include "layout.cuh"

namespace sw::rows {

// What a row can be accessed in.
enum Access : u32 { kPacks, kElements, kBytes };

struct Matrix {
  char* data;
  // The bytes from one row to the next. For kBytes the dimensions count instead.
  i64 pitch;
  u32 access, dims;
  u64 shape[collective::kMaxDims];
  i64 strides[collective::kMaxDims];
};

// Consecutive elements of a row, which a thread moves in one access.
template <class T, u32 Width = sizeof(Pack) / sizeof(T)>
struct alignas(sizeof(T) * Width) Piece {
  static constexpr u32 kWidth = Width;
  T at[Width];
};

template <class T, u32 Width = Piece<T>::kWidth>
SW_FN Piece<f32, Width> unpack(Pack pack) {
  Piece<T> piece = bit_cast<Piece<T>>(pack);
  Piece<f32, Width> wide;
  SW_UNROLL for (u32 i = 0; i < Width; ++i) wide.at[i] = widen(piece.at[i]);
  return wide;
}

}  // namespace sw::rows

namespace sw::arch {

// The portable forms, which lose to an arch's own overloads.
template <class T>
SW_FN void narrow_two(const f32* wide, T* x) { sw::narrow(wide[0], x[0]), sw::narrow(wide[1], x[1]); }

template <class Word>
SW_FN void open_meter(Word* meter) {
  if (thread_index() == 0) meter_init(meter);
  cluster_arrive();
}

template <class Bits>
SW_FN void store_metered(u32 rank, Bits* at, Bits value, u64* meter) {
  memcpy(map_shared(at, rank), &value, sizeof value);
  meter_add(meter, rank, sizeof value);
}

}  // namespace sw::arch

namespace sw::rows {

template <class T, u32 Width>
SW_FN Piece<T, Width> narrow(const Piece<f32, Width>& wide) {
  Piece<T, Width> piece;
  SW_UNROLL for (u32 i = 0; i < Width; i += 2) arch::narrow_two(wide.at + i, piece.at + i);
  return piece;
}

// Where element number `element` of a whole matrix is.
SW_COLD char* locate(const Matrix& matrix, u64 element) {
  char* at = matrix.data;
  SW_NO_UNROLL for (u32 d = matrix.dims; d-- > 0; element /= matrix.shape[d]) {
    at += i64(element % matrix.shape[d]) * matrix.strides[d];
  }
  return at;
}

// The 16 bytes that start `bytes` into two consecutive packs.
SW_FN Pack shifted(Pack low, Pack high, u32 bytes) {
  u32 words[8];
  SW_UNROLL for (u32 i = 0; i < 4; ++i) words[i] = low.word[i], words[4 + i] = high.word[i];
  SW_UNROLL for (u32 i = 0; i < 6; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
  SW_UNROLL for (u32 i = 0; i < 5; ++i) words[i] = bytes & 4 ? words[i + 1] : words[i];
  Pack pack;
  SW_UNROLL for (u32 i = 0; i < 4; ++i) pack.word[i] = (u64(words[i + 1]) << 32 | words[i]) >> bytes % 4 * 8;
  return pack;
}

// A range of elements that is whole packs of some matrix.
struct Middle {
  u32 first, end;

  // Shares out the other elements below `count`.
  template <class Visit>
  SW_FN void for_each_other(Block block, u32 count, Visit visit) const {
    SW_NO_UNROLL for (u32 i = block.index(); i < count - (end - first); i += block.size()) {
      visit(i < first ? i : i + (end - first));
    }
  }
};

// The elements of one row of T, counted from number `origin`.
template <class T>
class Elements {
 public:
  static constexpr u32 kWidth = Piece<T>::kWidth;

  SW_FN Elements(const Matrix& matrix, u64 row, u64 length, u64 origin)
      : matrix_(matrix), data_((T*)(matrix.data + i64(row) * matrix.pitch) + origin),
        number_(row * length + origin) {}

  // It may be followed only in a Middle.
  SW_FN T* at(u32 i) const { return data_ + i; }

  SW_FN T get(u32 i) const {
    if (is_dense()) return data_[i];
    T value;
    memcpy(&value, locate(matrix_, number_ + i), sizeof value);
    return value;
  }

  SW_FN void set(u32 i, T value) const {
    if (is_dense()) data_[i] = value;
    else memcpy(locate(matrix_, number_ + i), &value, sizeof value);
  }

  // The elements by which the first is past a pack's start.
  SW_FN u32 skew() const { return is_dense() ? u64(data_) % sizeof(Pack) / sizeof(T) : 0; }

  // The aligned packs among the first `count` elements.
  SW_FN Middle middle(u32 count) const {
    u32 first = least((kWidth - skew()) % kWidth, count);
    return {first, is_dense() ? count - (count - first) % kWidth : first};
  }

  // Drops the ends of another matrix's Middle, so that this one's packs around the rest are inside it.
  SW_FN Middle readable(Middle other) const {
    if (!is_dense() || other.end - other.first < 2 * kWidth) return {};
    return {other.first + kWidth, other.end - kWidth};
  }

 private:
  SW_FN bool is_dense() const { return matrix_.access != kBytes; }

  const Matrix& matrix_;
  T* data_;
  u64 number_;
};

// What a kernel expects of its matrices, and so which accesses it has inline.
enum class Fit { aligned, seldom_unaligned, any };

// One row of T, in pieces of Width.
template <class T, Fit fit, u32 Width = Piece<T>::kWidth>
class Row {
 public:
  using Piece = rows::Piece<T, Width>;

  SW_FN Row(const Matrix& matrix, u64 row, u64 length)
      : matrix_(matrix), data_(matrix.data + i64(row) * matrix.pitch), row_(row), length_(length) {}

  // Elements past the end of the row read as `padding`. It gives a Pack, since to take that apart
  // would wait for the load.
  SW_FN Pack load(u32 index, T padding = {}) const {
    if (is_aligned()) return arch::load((const Pack*)data_ + index);
    Piece piece = filled(padding);
    if (is_awkward()) return bit_cast<Pack>(move_bytes<false>(*this, index, piece));
    u64 first = u64(index) * Width;
    SW_UNROLL for (u32 i = 0; i < Width; ++i) {
      if (first + i < length_) piece.at[i] = ((const T*)data_)[first + i];
    }
    return bit_cast<Pack>(piece);
  }

  // Elements past the end of the row are not written.
  SW_FN void store(u32 index, Piece piece) const {
    u64 first = u64(index) * Width;
    if (is_aligned()) {
      if constexpr (sizeof(Piece) == sizeof(Pack)) arch::store((Pack*)data_ + index, bit_cast<Pack>(piece));
      else ((Piece*)data_)[index] = piece;
    } else if (is_awkward()) {
      move_bytes<true>(*this, index, piece);
    } else {
      SW_UNROLL for (u32 i = 0; i < Width; ++i) {
        if (first + i < length_) ((T*)data_)[first + i] = piece.at[i];
      }
    }
  }

 private:
  SW_FN bool is_aligned() const { return fit == Fit::aligned || matrix_.access == kPacks; }
  SW_FN bool is_awkward() const { return fit != Fit::any || matrix_.access == kBytes; }

  static SW_FN Piece filled(T value) {
    Piece piece;
    SW_UNROLL for (T& element : piece.at) element = value;
    return piece;
  }

  template <bool kStore>
  static SW_COLD Piece move_bytes(Row row, u32 index, Piece piece) {
    u64 first = u64(index) * Width;
    SW_UNROLL for (u32 i = 0; i < Width; ++i) {
      if (first + i >= row.length_) break;
      char* at = locate(row.matrix_, row.row_ * row.length_ + first + i);
      if constexpr (kStore) memcpy(at, &piece.at[i], sizeof(T));
      else memcpy(&piece.at[i], at, sizeof(T));
    }
    return piece;
  }

  const Matrix& matrix_;
  char* data_;
  u64 row_, length_;
};

}  // namespace sw::rows
