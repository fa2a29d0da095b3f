// Matrix products whose `b` counts as zero wherever `mask` is false, and is not read there.
//
// `b` is a contiguous run for each position of the mask and each member of the batch. `a` and `out`
// are dense. Positions are the outer loop, because that is the order in which a cache holds them.
#pragma once

#include "normalize.hpp"

namespace gb {
namespace {

struct MaskedShape {
  int batch, rows, depth, columns;
  int b_batch, b_position;
};

// The product of a row of `a` with zeros: a NaN if the row isn't finite.
GB_INLINE float times_zeros(const float* a, int count) {
  return sum_run(count, [&](int k, auto lanes) GB_INLINED { return load(a + k, lanes) * 0.0f; });
}

GB_INLINE void fill(float* out, int count, float value) {
  for_each_vector(count, [&](int i, auto lanes) GB_INLINED { store(out + i, splat(value), lanes); });
}

// The positions are the columns, as with attention's keys.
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
      const float* run = b + position * s.b_position + digit(row, s.rows) * s.b_batch;
      out[row * s.columns + position] = sum_run(s.depth, [&](int k, auto lanes) GB_INLINED {
        return load(a + row * s.depth + k, lanes) * load(run + k, lanes);
      });
    }
  }
}

// The positions are summed over, as with attention's values.
template <class Shape>
GB_KERNEL void masked_depth(Shape shape, const float* a, const float* b, const bool* mask,
                            float* out) {
  const MaskedShape s = *shape;
  GB_NO_UNROLL
  for (int row = 0; row < s.batch * s.rows; ++row) {
    // An infinite weight at a position that is read has to stay infinite.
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
      const float* run = b + position * s.b_position + digit(row, s.rows) * s.b_batch;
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
