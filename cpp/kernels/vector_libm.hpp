// Vector versions of the C library's sinf, cosf, atanf and powf, for generated element-wise code.
//
// Scalars go to the C library. So does a vector in which any lane is outside the usual range, so
// the library decides what huge angles, infinities and negative bases give.
#pragma once

#include "maths.hpp"

namespace gb {
namespace {

GB_INLINE float sin(float x) { return GB_LIBRARY(sinf)(x); }
GB_INLINE float cos(float x) { return GB_LIBRARY(cosf)(x); }
GB_INLINE float atan(float x) { return GB_LIBRARY(atanf)(x); }
GB_INLINE float pow(float x, float y) { return GB_LIBRARY(powf)(x, y); }

#if GB_LANES > 1

GB_INLINE bool all_lanes(Mask mask) {
  int32_t all = -1;
  GB_UNROLL
  for (int i = 0; i < kLanes; ++i) all &= mask[i];
  return all < 0;
}

// Calls a scalar function on each lane. It is not inlined, so that the usual path doesn't have to
// save its registers.
template <class Function, class... Vectors>
GB_KERNEL Vec call_per_lane(Function function, Vectors... operands) {
  return per_lane(function, operands...);
}

// Returns the sine of `x` plus `kQuarters` quarter turns (0 or 1), to within 3e-7.
template <int kQuarters>
GB_INLINE Vec shifted_sine(Vec x) {
  if (!all_lanes(abs(x) < 8192.0f)) {
    return call_per_lane([](float angle) { return kQuarters ? cos(angle) : sin(angle); }, x);
  }
  const Vec half_turns = x * 0.318309886f + 0.5f * kQuarters + kRounder;
  const Vec n = (half_turns - kRounder) * 2.0f - float{kQuarters};
  // Pi/2 is split in four parts. The first three are so short that their products with n are exact.
  const Vec r = x - n * 0x1.92p0f - n * 0x1.fb4p-12f - n * 0x1.444p-24f - n * 0x1.68c234p-39f;
  const Vec y = r * polynomial(r * r, 1.0f, -1.666665939e-1f, 8.333061852e-3f, -1.980925947e-4f,
                               2.604979328e-6f);
  return from_bits(to_bits(clamp_magnitude(y, 1.0f)) ^ to_bits(half_turns) << 31);
}

inline Vec sin(Vec x) { return shifted_sine<0>(x); }
inline Vec cos(Vec x) { return shifted_sine<1>(x); }

// The result is within 3e-7 of the true value.
inline Vec atan(Vec x) {
  const Mask steep = abs(x) > 1.0f;
  const Vec t = steep ? 1.0f / abs(x) : abs(x);
  const Vec angle = t * polynomial(t * t, 1.0f, -3.333315274e-1f, 1.999377281e-1f, -1.421105509e-1f,
                                   1.066600371e-1f, -7.552212174e-2f, 4.321183433e-2f,
                                   -1.636791078e-2f, 2.920687694e-3f);
  return from_bits(to_bits(steep ? 1.570796327f - angle : angle) | (to_bits(x) & 0x80000000u));
}

#if defined(__x86_64__) || defined(__aarch64__)

// This is computed in doubles to 1e-10, so that a power which a float can hold comes out exactly.
inline Vec pow(Vec x, Vec y) {
  const Mask zero = (to_bits(x) == 0u) & (y > 0.0f);
  if (!all_lanes(zero | ((x > 0.0f) & (x < kInfinity) & (abs(y) < kInfinity)))) {
    return call_per_lane([](float base, float exponent) { return pow(base, exponent); }, x, y);
  }
  typedef double Wide __attribute__((vector_size(8 * GB_LANES)));
  typedef uint64_t WideBits __attribute__((vector_size(8 * GB_LANES)));
  constexpr double kWideRounder = 0x1.8p52, kLn2 = 0.693147180559945309;

  // x = m * 2^n with m between the square roots of 1/2 and 2, and log m = 2 atanh s.
  constexpr uint64_t kRootHalf = 0x3fe6a09e667f3bcd, kOne = uint64_t{1023} << 52;
  const WideBits bits = WideBits(__builtin_convertvector(x, Wide)) + (kOne - kRootHalf);
  const Wide m = Wide((bits & ((uint64_t{1} << 52) - 1)) + kRootHalf);
  const Wide n = Wide((bits >> 52) + bit_cast<uint64_t>(kWideRounder)) - (kWideRounder + 1023);
  const Wide s = (m - 1.0) / (m + 1.0), z = s * s;
  Wide series = {};
  GB_UNROLL
  for (int odd = 15; odd > 0; odd -= 2) series = series * z + 2 / kLn2 / odd;
  const Wide twos = (n + s * series) * __builtin_convertvector(y, Wide);

  const Wide rounded = twos + kWideRounder, r = (twos - (rounded - kWideRounder)) * kLn2;
  Wide power = {};
  double factorial = 362880;
  GB_UNROLL
  for (int k = 9; k > 0; factorial /= k--) power = (power + 1 / factorial) * r;
  const Wide scaled = Wide(WideBits(power + 1.0) + (WideBits(rounded) << 52));
  const Vec size = __builtin_convertvector(twos, Vec);
  const Vec result = size > 200.0f ? splat(kInfinity) : __builtin_convertvector(scaled, Vec);
  return (zero | (size < -200.0f)) ? Vec{} : result;
}

#else

// Without vectors of doubles, the library is faster.
inline Vec pow(Vec x, Vec y) {
  return call_per_lane([](float base, float exponent) { return pow(base, exponent); }, x, y);
}

#endif
#endif

}  // namespace
}  // namespace gb
