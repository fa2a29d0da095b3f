// The float32 arithmetic that trees need, done on the numbers' bits. It calls no library of
// floating-point routines, so firmware for a CPU without an FPU links none.
#pragma once

#include "vector.hpp"

namespace gb {
namespace {

constexpr uint32_t kSignBit = 0x80000000u, kInfinityBits = 0x7F800000u;

// The magnitude `mantissa * 2^(exponent - 156)`. A float's leading one is at bit 29, which leaves
// six bits for rounding.
struct Unpacked {
  uint32_t mantissa;
  int exponent;
};

GB_INLINE Unpacked unpack_float(uint32_t bits) {
  const int exponent = static_cast<int>(bits << 1 >> 24);
  const uint32_t fraction = bits << 9 >> 3;
  return exponent ? Unpacked{fraction | 1u << 29, exponent} : Unpacked{fraction, 1};
}

// Rounds to the nearest float, and a tie to the even one.
inline uint32_t pack_float(uint32_t mantissa, int exponent) {
  if (!mantissa) return 0;
  for (; mantissa >> 30 || exponent < 1; ++exponent) mantissa = mantissa >> 1 | (mantissa & 1);
  for (; !(mantissa >> 29) && exponent > 1; --exponent) mantissa <<= 1;
  const uint32_t rounded = (mantissa + 31 + (mantissa >> 6 & 1)) >> 6;
  const uint32_t bits = (static_cast<uint32_t>(exponent - 1) << 23) + rounded;
  return bits < kInfinityBits ? bits : kInfinityBits;
}

// Gives the same sum as an FPU does. At most one of the terms is infinite.
inline uint32_t add_float_bits(uint32_t first, uint32_t second) {
  const bool is_larger = first << 1 >= second << 1;
  const uint32_t large = is_larger ? first : second, small = is_larger ? second : first;
  const Unpacked a = unpack_float(large), b = unpack_float(small);
  const int gap = a.exponent - b.exponent;
  if (gap > 26 || a.exponent == 255) return large;
  const uint32_t aligned = b.mantissa >> gap | ((b.mantissa & ((1u << gap) - 1)) != 0);
  const uint32_t sum = (large ^ small) & kSignBit ? a.mantissa - aligned : a.mantissa + aligned;
  return (large & (sum ? kSignBit : small & kSignBit)) | pack_float(sum, a.exponent);
}

// Divides a number that is not negative by one of at least 1.
inline uint32_t divide_float_bits(uint32_t dividend, uint32_t divisor) {
  const Unpacked a = unpack_float(dividend), b = unpack_float(divisor);
  uint32_t quotient = 0, rest = a.mantissa;
  for (int bit = 0; bit < 30; ++bit, rest <<= 1) {
    quotient <<= 1;
    if (rest >= b.mantissa) rest -= b.mantissa, ++quotient;
  }
  return pack_float(quotient, a.exponent - b.exponent + 127);
}

// Returns exp(-|x|) to about one unit in the last place. It works in fixed point.
inline uint32_t exp_of_negative_bits(uint32_t x) {
  constexpr uint32_t kLargest = 0x42D00000u;  // From 104 on, the result is 0.
  constexpr uint32_t kOne = 1u << 30, kLog2E = 1549082005, kLn2 = 744261118;
  static constexpr uint32_t kSeries[] = {kOne / 40320, kOne / 5040, kOne / 720, kOne / 120,
                                         kOne / 24,    kOne / 6,    kOne / 2,   kOne, kOne};
  const auto times = [](uint32_t a, uint32_t b) {
    return static_cast<uint32_t>(uint64_t{a} * b >> 30);
  };
  if ((x & ~kSignBit) >= kLargest) return 0;
  const Unpacked a = unpack_float(x);
  const int shift = 133 - a.exponent;
  // This is |x| / ln(2), with 24 bits after the point.
  const uint32_t power = shift < 32 ? times(a.mantissa << 1 >> shift, kLog2E) : 0;
  const uint32_t rest = times(power << 8 >> 2, kLn2);
  uint32_t sum = kOne / 362880;
  for (const uint32_t term : kSeries) sum = term - times(rest, sum);
  return pack_float(sum, 126 - static_cast<int>(power >> 24));
}

}  // namespace
}  // namespace gb
