// Floats of 16 bits as storage types, with conversions to and from float. No arithmetic is done in
// them. The conversions are written out because a compiler's own need a run-time library that not
// every toolchain has.
#pragma once

#include "maths.hpp"

namespace gb {
namespace {

struct Half {
  uint16_t bits;
};

inline float from_half(Half x) {
  const uint32_t sign = (x.bits & 0x8000u) << 16, rest = x.bits & 0x7fffu;
  if (rest < 0x400u) return from_bits(sign | to_bits(static_cast<float>(rest) * 0x1p-24f));
  const uint32_t rebias = rest < 0x7c00u ? 127u - 15u : 255u - 31u;
  return from_bits(sign | ((rest << 13) + (rebias << 23)));
}

// bfloat16, which is the upper half of a float.
struct BrainHalf {
  uint16_t bits;
};

// Loads one vector of 16-bit numbers into the low halves of its lanes.
template <class T>
GB_INLINE Bits load_bits(const T* from) {
#if GB_LANES > 1
  typedef uint16_t Narrow __attribute__((vector_size(2 * GB_LANES)));
  Narrow x;
  GB_COPY_BYTES(&x, from, sizeof x);
  return __builtin_convertvector(x, Bits);
#else
  return from->bits;
#endif
}

// These load one vector of finite numbers as floats.
GB_INLINE Vec widen(const BrainHalf* from) { return from_bits(load_bits(from) << 16); }

GB_INLINE Vec widen(const Half* from) {
#if GB_LANES > 1 && defined(__clang__) && (defined(__F16C__) || defined(__aarch64__))
  typedef __fp16 Narrow __attribute__((vector_size(2 * GB_LANES)));
  Narrow x;
  GB_COPY_BYTES(&x, from, sizeof x);
  return __builtin_convertvector(x, Vec);
#else
  const Bits x = load_bits(from), rest = x & 0x7fffu;
  const Bits normal = (rest << 13) + ((127u - 15u) << 23);
  // A subnormal number has the smallest exponent, and lacks the leading 1 that this subtracts.
  const Bits size =
      rest < 0x400u ? to_bits(from_bits(normal + (1u << 23)) - 0x1p-14f) : normal;
  return from_bits(size | (x & 0x8000u) << 16);
#endif
}

// Rounds to nearest, with ties to even. It takes a double so that doubles are rounded only once.
inline Half to_half(double x) {
  const uint64_t bits = bit_cast<uint64_t>(x), one = 1;
  const int exponent = static_cast<int>(bits >> 52 & 0x7ffu) - 1023;
  uint64_t rest = 0;
  if (exponent > 15) {
    rest = x == x ? 0x7c00u : 0x7e00u;
  } else if (exponent >= -25) {
    const int scale = exponent < -14 ? -14 : exponent, dropped = 42 + scale - exponent;
    const uint64_t digits = (bits & ((one << 52) - 1)) | one << 52;
    const uint64_t nudge = (one << (dropped - 1)) - 1 + (digits >> dropped & 1);
    // The leading digit, and any carry out of the rounding, add to the exponent.
    rest = (static_cast<uint64_t>(scale + 14) << 10) + ((digits + nudge) >> dropped);
  }
  return {static_cast<uint16_t>((bits >> 48 & 0x8000u) | rest)};
}

// Returns the same as `from_half(to_half(x))`, for a float or a Vec.
template <class V>
GB_INLINE V round_to_half(V x) {
  // Adding a power of two 2^13 times as large rounds away the 13 digits that a half lacks.
  const V size = abs(x);
  const V rounder =
      from_bits(to_bits(at_least(size, splat_like(x, 0x1p-14f))) & 0x7f800000u) * 0x1p13f;
  const V rounded = size >= 65520.0f ? splat_like(x, kInfinity) : size + rounder - rounder;
  return from_bits(to_bits(rounded) | (to_bits(x) & 0x80000000u));
}

}  // namespace
}  // namespace gb
