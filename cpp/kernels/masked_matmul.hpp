// Batched matrix products in which `b` counts as zero wherever `mask` is false, and is not read
// there. Attention uses them to skip the empty entries of a key-value cache.
//
// `a` is dense (batch, rows, depth) and `out` is dense (batch, rows, columns). `mask` has one bool
// for each position, and `b` must be contiguous within one position of one batch item. Positions
// are the outer loop, because a key-value cache is stored in that order.
#pragma once

#include "normalize.hpp"

namespace gb {
namespace {

struct MaskedShape {
  int batch, rows, depth, columns;
  int b_batch_pitch, b_position_pitch;
};

// Returns the dot product of a row of `a` with zeros, which is NaN if the row isn't finite.
GB_INLINE float times_zeros(const float* a, int count) {
  return sum_run(count, [&](int k, auto lanes) GB_INLINED { return load(a + k, lanes) * 0.0f; });
}

GB_INLINE void fill(float* out, int count, float value) {
  for_each_vector(count, [&](int i, auto lanes) GB_INLINED { store(out + i, splat(value), lanes); });
}

// The mask selects columns, as in attention's product with the keys.
template <class Shape>
GB_KERNEL void masked_columns(Shape shape, const float* a, const float* b, const bool* mask,
                              float* out) {
  const MaskedShape s = *shape;
  GB_NO_UNROLL
  for (int row = 0; row < s.batch * s.rows; ++row) {
    fill(out + row * s.columns, s.columns, times_zeros(a + row * s.depth, s.depth));
  }
  GB_NO_UNROLL
  for (int position = 0; position < s.columns; ++position) {
    if (!mask[position]) continue;
    GB_NO_UNROLL
    for (int row = 0; row < s.batch * s.rows; ++row) {
      const float* run = b + position * s.b_position_pitch + unravel(row, s.rows) * s.b_batch_pitch;
      out[row * s.columns + position] = sum_run(s.depth, [&](int k, auto lanes) GB_INLINED {
        return load(a + row * s.depth + k, lanes) * load(run + k, lanes);
      });
    }
  }
}

// The mask selects along the depth, as in attention's product with the values.
template <class Shape>
GB_KERNEL void masked_depth(Shape shape, const float* a, const float* b, const bool* mask,
                            float* out) {
  const MaskedShape s = *shape;
  GB_NO_UNROLL
  for (int row = 0; row < s.batch * s.rows; ++row) {
    // Only the skipped positions are multiplied by zero, so that an infinite weight at a position
    // that is read stays infinite.
    const float skipped = sum_run(s.depth, [&](int k, auto lanes) GB_INLINED {
      return load(mask + k, lanes) ? Vec{} : load(a + row * s.depth + k, lanes) * 0.0f;
    });
    fill(out + row * s.columns, s.columns, skipped);
  }
  GB_NO_UNROLL
  for (int position = 0; position < s.depth; ++position) {
    if (!mask[position]) continue;
    GB_NO_UNROLL
    for (int row = 0; row < s.batch * s.rows; ++row) {
      const float* run = b + position * s.b_position_pitch + unravel(row, s.rows) * s.b_batch_pitch;
      const Vec weight = splat(a[row * s.depth + position]);
      float* sums = out + row * s.columns;
      for_each_vector(s.columns, [&](int i, auto lanes) GB_INLINED {
        store(sums + i, load(sums + i, lanes) + weight * load(run + i, lanes), lanes);
      });
    }
  }
}

}  // namespace
}  // namespace gb
