// A caller's buffer as rows of packs, whatever its alignment and strides. src/rows.rs mirrors Matrix.
#pragma once

#include <symwin/float.cuh>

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

// The portable form, which loses to an arch's own overloads.
template <class T>
SW_FN void narrow_two(const f32* wide, T* x) { sw::narrow(wide[0], x[0]), sw::narrow(wide[1], x[1]); }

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

  // Loads into shared memory, by the next arch::await_copies().
  SW_FN void fetch(u32 index, Pack* to, T padding) const {
    if (is_aligned()) arch::start_copy(to, (const Pack*)data_ + index);
    else *to = load(index, padding);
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
