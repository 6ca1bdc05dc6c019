// Conversions between f32 and the narrow formats, with the same bits on every device.
// Narrowing rounds to nearest-even and gives one canonical NaN (all bits but the sign).
// f16 and bf16 overflow to infinity; fp8 saturates, and does so for infinity too.
#pragma once

#include <symwin/arch.cuh>

namespace sw {
namespace arch {

// The portable forms. As templates they lose to the plain overloads of an arch that has the
// instruction.

template <class T> struct Format;
template <> struct Format<f16> { static constexpr u32 fraction = 10, bias = 15, limit = 0x7c00; };
template <> struct Format<f8e4m3> { static constexpr u32 fraction = 3, bias = 7, limit = 0x7e; };
template <> struct Format<f8e5m2> { static constexpr u32 fraction = 2, bias = 15, limit = 0x7b; };

template <class T>
SW_FN f32 widen(T x) {
  using F = Format<T>;
  constexpr u32 kSignShift = 8 * sizeof(T) - 1;
  u32 magnitude = x.bits & ((1u << kSignShift) - 1);
  u32 aligned = magnitude << (23 - F::fraction);
  // Scaling by a power of two moves the bias, and normalises a subnormal on the way.
  u32 bits = bit_cast<u32>(bit_cast<f32>(aligned) * bit_cast<f32>((254 - F::bias) << 23));
  bool special = F::bias == 15 ? magnitude >> F::fraction == 31 : magnitude == 0x7f;
  if (special) bits = aligned | 0x7f800000;
  return bit_cast<f32>(bits | u32(x.bits >> kSignShift) << 31);
}

template <>
SW_FN f32 widen(bf16 x) { return bit_cast<f32>(u32(x.bits) << 16); }

// Drops the low `dropped` bits, to nearest-even.
SW_FN u32 round_off(u32 bits, u32 dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

template <class T>
SW_FN void narrow(f32 wide, T& x) {
  using F = Format<T>;
  constexpr u32 kSignShift = 8 * sizeof(T) - 1;
  u32 bits = bit_cast<u32>(wide), magnitude = bits & 0x7fffffff, result;
  if (magnitude < (128 - F::bias) << 23) {
    // Adding a number whose last place is the smallest subnormal makes the adder do the rounding.
    constexpr u32 kAnchor = (151 - F::bias - F::fraction) << 23;
    result = bit_cast<u32>(bit_cast<f32>(magnitude) + bit_cast<f32>(kAnchor)) - kAnchor;
  } else {
    result = least(round_off(magnitude - ((127 - F::bias) << 23), 23 - F::fraction), F::limit);
  }
  x.bits = wide != wide ? (1u << kSignShift) - 1 : result | bits >> 31 << kSignShift;
}

template <>
SW_FN void narrow(f32 wide, bf16& x) {
  x.bits = wide != wide ? 0x7fff : round_off(bit_cast<u32>(wide), 16);
}

}  // namespace arch

// The value of `x` in the type that reductions compute in: f64 for f64, f32 for the rest.
template <class T>
SW_FN f32 widen(T x) { return arch::widen(x); }
SW_FN f32 widen(f32 x) { return x; }
SW_FN f64 widen(f64 x) { return x; }

// Rounds `wide` into `x`.
template <class T>
SW_FN void narrow(f32 wide, T& x) { arch::narrow(wide, x); }
SW_FN void narrow(f32 wide, f32& x) { x = wide != wide ? bit_cast<f32>(~0u >> 1) : wide; }
SW_FN void narrow(f64 wide, f64& x) { x = wide != wide ? bit_cast<f64>(~0ull >> 1) : wide; }

}  // namespace sw
