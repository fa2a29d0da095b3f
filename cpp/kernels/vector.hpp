// The portable SIMD layer that all kernels are written over: the vector type Vec, its loads and
// stores, and the compiler-specific macros.
//
// The including file must define GB_LANES, the number of floats in a Vec. Above 1, Vec is a vector
// extension type of GCC and Clang. At 1 it is a plain float, for any C++17 compiler. Nothing here
// reads or writes past the lanes asked for, and nothing needs alignment. All kernels have internal
// linkage, so that bundles built for different CPUs can be linked into one program.
#pragma once

#include <stddef.h>
#include <stdint.h>

#if defined(__GNUC__)
#define GB_INLINED __attribute__((always_inline))
#define GB_KERNEL __attribute__((noinline))
#define GB_RESTRICT __restrict
#define GB_LIBRARY(function) __builtin_##function
#define GB_INFINITY __builtin_inff()
#define GB_NAN __builtin_nanf("")
#define GB_UNROLL _Pragma("GCC unroll 64")
#define GB_UNROLL_4 _Pragma("GCC unroll 4")
#define GB_NO_UNROLL _Pragma("GCC unroll 1")
#else
#include <math.h>
#include <string.h>

#include <limits>
#define GB_INLINED
#define GB_KERNEL
#define GB_RESTRICT
#define GB_LIBRARY(function) ::function
#define GB_INFINITY std::numeric_limits<float>::infinity()
#define GB_NAN std::numeric_limits<float>::quiet_NaN()
#define GB_UNROLL
#define GB_UNROLL_4
#define GB_NO_UNROLL
#endif
#define GB_INLINE GB_INLINED inline
#define GB_COPY_BYTES GB_LIBRARY(memcpy)

namespace gb {
namespace {

constexpr int kLanes = GB_LANES;

// These tags say how many lanes an access covers: a whole Vec, its first `count`, or one scalar.
struct Whole {
  static constexpr int count = kLanes;
};
struct Part {
  int count;
};
struct One {};

template <class To, class From>
GB_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  GB_COPY_BYTES(&to, &from, sizeof to);
  return to;
}

// These overloads let the same template work on scalars and on vectors.
GB_INLINE uint32_t to_bits(float x) { return bit_cast<uint32_t>(x); }
GB_INLINE float from_bits(uint32_t x) { return bit_cast<float>(x); }
template <class Function, class... Rest>
GB_INLINE float per_lane(Function function, float x, Rest... rest) {
  return function(x, rest...);
}

#if GB_LANES > 1

typedef float Vec __attribute__((vector_size(4 * GB_LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * GB_LANES)));
using Mask = decltype(Vec{} < Vec{});

GB_INLINE Bits to_bits(Vec x) { return bit_cast<Bits>(x); }
GB_INLINE Vec from_bits(Bits x) { return bit_cast<Vec>(x); }
GB_INLINE Vec splat(float x) { return x - Vec{}; }  // unlike x + 0, this keeps -0
GB_INLINE Mask splat(bool x) { return Mask{} - int32_t{x}; }
GB_INLINE float lane(Vec x, int i) { return x[i]; }
GB_INLINE bool lane(Mask x, int i) { return x[i] != 0; }
GB_INLINE void set_lane(Vec& x, int i, float value) { x[i] = value; }
GB_INLINE void set_lane(Mask& x, int i, bool value) { x[i] = -int32_t{value}; }

template <class Function, class... Rest>
GB_INLINE Vec per_lane(Function function, Vec x, Rest... rest) {
  GB_UNROLL
  for (int i = 0; i < kLanes; ++i) x[i] = function(x[i], rest[i]...);
  return x;
}

#else

using Vec = float;
using Bits = uint32_t;
using Mask = bool;

GB_INLINE Vec splat(float x) { return x; }
GB_INLINE Mask splat(bool x) { return x; }
template <class T>
GB_INLINE T lane(T x, int) {
  return x;
}
template <class T>
GB_INLINE void set_lane(T& x, int, T value) {
  x = value;
}

#endif

// Loads floats as a Vec or bools as a Mask, from elements that are `stride` apart. The other lanes
// are zero.
template <class T, class Lanes>
GB_INLINE auto load(const T* from, Lanes lanes, int stride = 1) {
  auto x = splat(T{});
  GB_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < lanes.count) set_lane(x, i, from[i * stride]);
  }
  return x;
}

GB_INLINE Vec load(const float* from, Whole = {}) {
  Vec x;
  GB_COPY_BYTES(&x, from, sizeof x);
  return x;
}

template <class T, class V, class Lanes>
GB_INLINE void store(T* to, V x, Lanes lanes, int stride = 1) {
  GB_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i < lanes.count) to[i * stride] = lane(x, i);
  }
}

GB_INLINE void store(float* to, Vec x, Whole = {}) { GB_COPY_BYTES(to, &x, sizeof x); }

// Returns `x` with `fill` in the lanes that are not covered.
GB_INLINE Vec fill_rest(Vec x, Part lanes, float fill) {
  Vec index = {};
  GB_UNROLL
  for (int i = 0; i < kLanes; ++i) set_lane(index, i, static_cast<float>(i));
  return index < static_cast<float>(lanes.count) ? x : splat(fill);
}

// Reduces the lanes to one float, pairwise.
template <class Combine>
GB_INLINE float reduce_lanes(Vec x, Combine combine) {
  GB_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    Vec swapped = x;
    GB_UNROLL
    for (int i = 0; i < kLanes; ++i) set_lane(swapped, i, lane(x, i ^ half));
    x = combine(x, swapped);
  }
  return lane(x, 0);
}

// Calls `body(first, lanes)` for each vector of a run of `count` floats.
template <class Body>
GB_INLINE void for_each_vector(int count, Body body) {
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, Whole{});
  if constexpr (kLanes > 1) {
    if (first < count) body(first, Part{count - first});
  }
}

}  // namespace
}  // namespace gb
