// The Toom-Cook transforms along one axis, for winograd.hpp. `schedule/toom_cook.py` has the same
// weight transform, for use at compile time.
//
// `kOutputs` neighbouring outputs of a window of `kTaps` read `kPoints` inputs. Inputs and weights
// are both transformed to that many points, multiplied point by point, and transformed back. The
// points are 0, each of `kEighths` / 8 followed by its negative, and infinity if one more is
// needed. With a single point the transforms do nothing, so that axis is convolved directly.
#pragma once

#include "vector.hpp"

namespace gb {
namespace {

template <int kTileOutputs, int kPieceTaps, int... kEighths>
struct ToomCook {
  static constexpr int kOutputs = kTileOutputs, kTaps = kPieceTaps;
  static constexpr int kPoints = kOutputs + kTaps - 1, kPairs = sizeof...(kEighths);
  static constexpr float kRoots[] = {(kEighths / 8.0f)..., 0};

  // Applies a filter to every second element of `x`. The filter is the product of (z - root^2) over
  // all pairs of points but `kSkipped`, where z is a shift by two elements.
  template <int kSkipped>
  GB_INLINE static Vec filter(const Vec* x) {
    float factors[kPairs + 1] = {1};
    int degree = 0;
    GB_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      if (pair == kSkipped) continue;
      ++degree;
      GB_UNROLL
      for (int i = kPairs; i > 0; --i) factors[i] -= kRoots[pair] * kRoots[pair] * factors[i - 1];
    }
    Vec sum = x[2 * degree];
    GB_UNROLL
    for (int i = 1; i <= kPairs; ++i) {
      if (i <= degree) sum += factors[i] * x[2 * (degree - i)];
    }
    return sum;
  }

  // The input transform. The two points of a pair share all but their last addition.
  template <int kPair = 0>
  GB_INLINE static void to_points(const Vec (&x)[kPoints], Vec (&points)[kPoints]) {
    if constexpr (kPair < kPairs) {
      const Vec even = filter<kPair>(x + 2), odd = filter<kPair>(x + 1);
      points[2 * kPair + 1] = even + kRoots[kPair] * odd;
      points[2 * kPair + 2] = even - kRoots[kPair] * odd;
      to_points<kPair + 1>(x, points);
    } else {
      points[0] = filter<kPairs>(x);
      if constexpr (kPoints % 2 == 0) points[kPoints - 1] = filter<kPairs>(x + 1);
    }
  }

  // Returns the value of a point that is not infinity.
  GB_INLINE static constexpr float root(int point) {
    return point == 0 ? 0 : point % 2 ? kRoots[point / 2] : -kRoots[point / 2 - 1];
  }

  // The weight transform evaluates the taps as a polynomial. It leaves out a factor for each point,
  // which is cheaper to apply to the sums of the products.
  GB_INLINE static void weights_to_points(const Vec (&taps)[kTaps], Vec (&points)[kPoints]) {
    if constexpr (kPoints % 2 == 0) points[kPoints - 1] = taps[kTaps - 1];
    points[0] = taps[0];
    if constexpr (kPairs > 0) {
      GB_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        Vec sums[2] = {taps[0], taps[1]};  // of the even and the odd taps
        float power = 1;
        GB_UNROLL
        for (int tap = 2; tap < kTaps; ++tap) {
          if (tap % 2 == 0) power *= kRoots[pair] * kRoots[pair];
          sums[tap % 2] += power * taps[tap];
        }
        points[2 * pair + 1] = sums[0] + kRoots[pair] * sums[1];
        points[2 * pair + 2] = sums[0] - kRoots[pair] * sums[1];
      }
    }
  }

  // Those factors: each is one over the product of the point's distances from the other points.
  struct Scales {
    float of[kPoints];
  };
  static constexpr Scales kScales = [] {
    Scales scales{};
    for (int i = 0; i < kPoints; ++i) {
      double product = 1;
      for (int j = 0; i <= 2 * kPairs && j <= 2 * kPairs; ++j) {
        if (j != i) product *= static_cast<double>(root(i) - root(j));
      }
      scales.of[i] = static_cast<float>(1 / product);
    }
    return scales;
  }();

  // The output transform.
  GB_INLINE static void to_outputs(const Vec (&points)[kPoints], Vec (&y)[kOutputs]) {
    GB_UNROLL
    for (int i = 0; i < kOutputs; ++i) y[i] = -Vec{};  // adding to -0 takes no instruction
    if constexpr (kPoints % 2 == 0) y[kOutputs - 1] = points[kPoints - 1];
    y[0] = points[0];
    GB_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const Vec plus = points[2 * pair + 1], minus = points[2 * pair + 2];
      float power = 1;
      GB_UNROLL
      for (int i = 0; i < kOutputs; ++i, power *= kRoots[pair]) {
        y[i] += power * (i % 2 ? plus - minus : plus + minus);
      }
    }
  }
};

}  // namespace
}  // namespace gb
