// Integer operations whose plain C++ forms can trap or are undefined on some inputs.
#pragma once

#include "vector.hpp"

namespace gb {
namespace {

template <class T>
constexpr bool kSigned = static_cast<T>(-1) < T{};

// Sums, differences and products are formed on this, so that they wrap around.
template <class T>
GB_INLINE auto wrapping(T x) {
  if constexpr (sizeof(T) > sizeof(uint32_t)) {
    return static_cast<uint64_t>(x);
  } else {
    return static_cast<uint32_t>(x);
  }
}

// ONNX leaves division by zero open; here it gives zero.
template <class T>
GB_INLINE T quotient(T a, T b) {
  if (kSigned<T> && b == static_cast<T>(-1)) return static_cast<T>(0u - wrapping(a));
  return b == 0 ? T{} : static_cast<T>(a / b);
}

// Has the sign of `a`.
template <class T>
GB_INLINE T remainder(T a, T b) {
  return b == 0 || (kSigned<T> && b == static_cast<T>(-1)) ? T{} : static_cast<T>(a % b);
}

// Rounds toward zero and saturates; NaN gives zero.
template <class T>
GB_INLINE T to_integer(float x) {
  constexpr T high = static_cast<T>(~uint64_t{} >> (64 - 8 * sizeof(T) + kSigned<T>));
  constexpr T low = static_cast<T>(~high);
  if (x >= static_cast<float>(high)) return high;
  if (x <= static_cast<float>(low)) return low;
  return x == x ? static_cast<T>(x) : T{};
}

}  // namespace
}  // namespace gb
