// Scalar integer operations that are defined for every input. Their plain C++ forms can trap, or
// are undefined on overflow. Generated element-wise code calls these.
#pragma once

#include "vector.hpp"

namespace gb {
namespace {

template <class T>
constexpr bool kSigned = static_cast<T>(-1) < T{};

// Converts to an unsigned type, in which sums, differences and products wrap around.
template <class T>
GB_INLINE auto wrapping(T x) {
  if constexpr (sizeof(T) > sizeof(uint32_t)) {
    return static_cast<uint64_t>(x);
  } else {
    return static_cast<uint32_t>(x);
  }
}

// Divides, rounding toward zero. Div and Mod report a zero divisor before they get here. It must
// still not trap, because `power` passes one for a base of zero.
template <class T>
GB_INLINE T quotient(T a, T b) {
  if (kSigned<T> && b == static_cast<T>(-1)) return static_cast<T>(0u - wrapping(a));
  return b == 0 ? T{} : static_cast<T>(a / b);
}

// The result has the sign of `a`, as in C.
template <class T>
GB_INLINE T remainder(T a, T b) {
  return b == 0 || (kSigned<T> && b == static_cast<T>(-1)) ? T{} : static_cast<T>(a % b);
}

// A negative exponent gives the reciprocal, rounded toward zero.
template <class T>
GB_INLINE T power(T base, int64_t exponent) {
  auto result = wrapping(T{1}), factor = wrapping(exponent < 0 ? quotient(T{1}, base) : base);
  for (; exponent; exponent /= 2, factor *= factor) {
    if (exponent % 2) result *= factor;
  }
  return static_cast<T>(result);
}

// Returns `2^61 / sqrt(x)` to 30 significant bits, for an `x` from 1 to below 2^62.
GB_INLINE int64_t inverse_root(int64_t x) {
  int doublings = 0;
  for (; x < int64_t{1} << 60; x *= 4) ++doublings;
  int32_t root = 0;
  GB_NO_UNROLL
  for (int32_t bit = 1 << 30; bit; bit >>= 1) {
    if (int64_t{root + bit} * (root + bit) <= x) root += bit;
  }
  return (int64_t{1} << 61) / root << doublings;
}

// A count that is negative or too large shifts every bit out.
template <class T>
GB_INLINE T shift_left(T x, T count) {
  return wrapping(count) < 8 * sizeof(T) ? static_cast<T>(wrapping(x) << count) : T{};
}
template <class T>
GB_INLINE T shift_right(T x, T count) {
  if (wrapping(count) < 8 * sizeof(T)) return static_cast<T>(x >> count);
  return kSigned<T> ? static_cast<T>(x >> (8 * sizeof(T) - 1)) : T{};
}

// Converts to an integer, rounding toward zero and saturating. NaN gives zero.
template <class T, class Real>
GB_INLINE T to_integer(Real x) {
  constexpr T high = static_cast<T>(~uint64_t{} >> (64 - 8 * sizeof(T) + kSigned<T>));
  constexpr T low = static_cast<T>(~high);
  if (x >= static_cast<Real>(high)) return high;
  if (x <= static_cast<Real>(low)) return low;
  return x == x ? static_cast<T>(x) : T{};
}

}  // namespace
}  // namespace gb
