// Finds the minimum and the maximum of a tensor together.
#pragma once

#include "map.hpp"
#include "maths.hpp"

namespace gb {
namespace {

// `x` has the shape's `columns` floats. If one of them is NaN, so are `range[0]` and `range[1]`.
template <class Shape>
GB_KERNEL void find_range(Shape shape, const float* x, float* range) {
  constexpr int kChains = 4;
  const int count = (*shape).columns, whole = count - count % (kChains * kLanes);
  Vec low[kChains], high[kChains];
  GB_UNROLL
  for (int c = 0; c < kChains; ++c) low[c] = splat(kInfinity), high[c] = splat(-kInfinity);
  // The comparisons skip a NaN. One test of two vectors at a time notices it instead.
  Mask has_nan = {};
  GB_NO_UNROLL
  for (int i = 0; i < whole; i += kChains * kLanes) {
    Vec values[kChains];
    GB_UNROLL
    for (int c = 0; c < kChains; ++c) {
      values[c] = load(x + i + c * kLanes);
      low[c] = at_most(low[c], values[c]), high[c] = at_least(high[c], values[c]);
      if (c % 2) has_nan |= (values[c] != values[c]) | (values[c - 1] != values[c - 1]);
    }
  }
  const auto smaller = [](auto a, auto b) GB_INLINED { return min(a, b); };
  const auto larger = [](auto a, auto b) GB_INLINED { return max(a, b); };
  Vec lowest = has_nan ? splat(kNan) : low[0], highest = has_nan ? splat(kNan) : high[0];
  GB_UNROLL
  for (int c = 1; c < kChains; ++c) lowest = min(lowest, low[c]), highest = max(highest, high[c]);
  float least = reduce_lanes(lowest, smaller), most = reduce_lanes(highest, larger);
  for (int i = whole; i < count; ++i) least = min(least, x[i]), most = max(most, x[i]);
  range[0] = least, range[1] = most;
}

}  // namespace
}  // namespace gb
