// Element-wise float functions. Each is a template that takes a float or a Vec.
//
// NaN stays NaN, and infinities give the function's limits. The polynomials are minimax fits of
// relative error. In float arithmetic, exp, log, tanh, erf and sigmoid are within 5e-7 of the true
// value.
#pragma once

#include "vector.hpp"

namespace gb {
namespace {

constexpr float kInfinity = GB_INFINITY;
constexpr float kNan = GB_NAN;

// Doubles are never vectors, and go to the C library.
GB_INLINE double abs(double x) { return GB_LIBRARY(fabs)(x); }
GB_INLINE double sqrt(double x) { return GB_LIBRARY(sqrt)(x); }
GB_INLINE double exp(double x) { return GB_LIBRARY(exp)(x); }
GB_INLINE double log(double x) { return GB_LIBRARY(log)(x); }
GB_INLINE double tanh(double x) { return GB_LIBRARY(tanh)(x); }
GB_INLINE double erf(double x) { return GB_LIBRARY(erf)(x); }
GB_INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// Returns `value` in the type of the first argument.
template <class V>
GB_INLINE V splat_like(V, float value) {
  return value - V{};
}

// The bound of these two must not be NaN. They are then one instruction on most CPUs.
template <class V>
GB_INLINE V at_least(V x, V low) {
  return x < low ? low : x;
}
template <class V>
GB_INLINE V at_most(V x, V high) {
  return x > high ? high : x;
}

// These two return NaN if either operand is NaN.
template <class V>
GB_INLINE V max(V a, V b) {
  return b != b ? b : at_least(a, b);
}
template <class V>
GB_INLINE V min(V a, V b) {
  return b != b ? b : at_most(a, b);
}

template <class V>
GB_INLINE V abs(V x) {
  return from_bits(to_bits(x) & 0x7fffffffu);
}

template <class V>
GB_INLINE V clamp_magnitude(V x, float bound) {
  return at_most(at_least(x, splat_like(x, -bound)), splat_like(x, bound));
}

// Evaluates a polynomial whose coefficients are listed from the constant term up.
template <class V, class... Higher>
GB_INLINE V polynomial(V x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat_like(x, constant);
  } else {
    return polynomial(x, higher...) * x + constant;
  }
}

// Adding this rounds a small float to an integer, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;
// ln 2 is split in two parts. The first is so short that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62e4p-1f;
constexpr float kLn2Low = 1.428606820e-6f;

// The range reduction of exp: e^x is `power` times 2^n, and the low bits of `exponent` hold n + 127
// + `raise`.
template <class V>
struct ExpReduction {
  V power;
  decltype(to_bits(V{})) exponent;

  GB_INLINE explicit ExpReduction(V x, float raise = 0.0f) {
    const float rounder = kRounder + 127.0f + raise;
    const V rounded = x * 1.442695041f + rounder;
    const V n = rounded - rounder;
    const V r = x - n * kLn2High - n * kLn2Low;
    power = polynomial(r, 1.0f, 9.999997070e-1f, 4.999914904e-1f, 1.666763666e-1f, 4.189799656e-2f,
                       8.290311219e-3f);
    exponent = to_bits(rounded);
  }
};

template <class V>
inline V exp(V x) {
  // Masked attention scores would otherwise underflow, which some CPUs do very slowly.
  const auto vanishes = x < -104.0f;
  const ExpReduction<V> t(vanishes ? V{} : at_most(x, splat_like(x, 89.0f)));
  // 2^n is applied as two factors, since it may be outside the normal range when the result is not.
  const auto exponents = t.exponent - (to_bits(kRounder) - 127u);
  const auto half = exponents >> 1;
  return vanishes ? V{} : t.power * from_bits(half << 23) * from_bits((exponents - half) << 23);
}

// Returns e^x times 2^32, for an `x` of at most zero. It is zero only where e^x itself rounds to
// zero.
template <class V>
GB_INLINE V scaled_exp(V x) {
  const ExpReduction<V> t(at_least(x, splat_like(x, -110.2f)), 32.0f);
  return t.power * from_bits(t.exponent << 23);
}

template <class V>
inline V log(V x) {
  // x = m * 2^n with m between the square roots of 1/2 and 2, and log m = 2 atanh s.
  const auto subnormal = x < 0x1p-126f;
  const uint32_t root_half = to_bits(0.70710678f);
  const auto bits = to_bits(subnormal ? x * 0x1p23f : x) + (to_bits(1.0f) - root_half);
  const V m = from_bits((bits & 0x7fffffu) + root_half);
  const V biased = from_bits((bits >> 23) + to_bits(kRounder)) - kRounder;
  const V n = biased - (subnormal ? splat_like(x, 150.0f) : splat_like(x, 127.0f));
  const V s = (m - 1.0f) / (m + 1.0f);
  const V series = polynomial(s * s, 1.0f, 3.333338824e-1f, 1.998876348e-1f, 1.493607771e-1f);
  const V result = n * kLn2High + ((s + s) * series + n * kLn2Low);
  const V not_positive = x == 0.0f ? splat_like(x, -kInfinity) : splat_like(x, kNan);
  return x > 0.0f ? (x < kInfinity ? result : x) : not_positive;
}

// The rational functions of tanh and erf pass 1 before their input's bound, so they saturate
// exactly.
template <class V>
inline V tanh(V x) {
  x = clamp_magnitude(x, 11.0f);
  const V z = x * x;
  const V p = polynomial(z, 1.0f, 1.338102806e-1f, 3.495590923e-3f, 2.060912514e-5f,
                         1.335471468e-8f);
  const V q = polynomial(z, 1.0f, 4.671434366e-1f, 2.587699303e-2f, 3.285639254e-4f,
                         7.776581376e-7f);
  return clamp_magnitude(x * p / q, 1.0f);
}

template <class V>
inline V erf(V x) {
  x = clamp_magnitude(x, 4.5f);
  const V z = x * x;
  const V p = polynomial(z, 1.128379146f, 1.904067470e-1f, 5.274876460e-2f, 3.765630044e-3f,
                         2.848831981e-4f, 2.050087512e-6f);
  const V q = polynomial(z, 1.0f, 5.020763269e-1f, 1.141092315e-1f, 1.496924285e-2f,
                         1.162539006e-3f, 3.809174205e-5f);
  return clamp_magnitude(x * p / q, 1.0f);
}

// Returns x times the normal distribution's function, which is within 3e-7 of its true value.
template <class V>
inline V gelu(V x) {
  // Only the polynomials need a bound. Beyond it the quotient grows with x, and so saturates.
  const V z = at_most(x * x, splat_like(x, 31.36f));
  const V p = polynomial(z, 3.989422719e-1f, 3.392919583e-2f, 4.677361378e-3f, 1.689310237e-4f,
                         6.289796220e-6f, 2.229733108e-8f);
  const V q = polynomial(z, 1.0f, 2.517142082e-1f, 2.867765385e-2f, 1.885502001e-3f,
                         7.334479535e-5f, 1.179655924e-6f);
  return x * (clamp_magnitude(x * p / q, 0.5f) + 0.5f);
}

template <class V>
inline V sigmoid(V x) {
  // 2^n needs only one factor here: beyond these bounds it is lost in the sum, or infinite.
  const ExpReduction<V> t(at_most(at_least(-x, splat_like(x, -87.0f)), splat_like(x, 89.0f)));
  return 1.0f / (t.power * from_bits(t.exponent << 23) + 1.0f);
}

template <class V>
GB_INLINE V sqrt(V x) {
  return per_lane([](float value) GB_INLINED { return GB_LIBRARY(sqrtf)(value); }, x);
}

}  // namespace
}  // namespace gb
