// Batched float matrix products of few rows, in which `b` is contiguous along the depth, as a cache
// of keys is. Each result is one dot product, so `b` is read in place and never transposed.
//
// `a` is dense (batch, rows, depth). The epilogue's rows run through the whole batch.
#pragma once

#include "maths.hpp"
#include "transpose.hpp"

namespace gb {
namespace {

struct DotMatMulShape {
  int batch, rows, columns, depth;
  int b_batch_pitch, b_column_pitch;
};

// Returns the dot products of `a` with `count` runs of `b`, one in each lane.
GB_INLINE Vec dot_products(const float* a, const float* b, int pitch, int count, int depth) {
  Vec sums[kLanes] = {};
  for_each_vector(depth, [&](int k, auto lanes) GB_INLINED {
    const Vec x = load(a + k, lanes);
    GB_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      sums[i] += x * load(b + at_most(i, count - 1) * pitch + k, lanes);
    }
  });
#if GB_LANES > 1
  transpose_tile(sums);
  GB_UNROLL
  for (int i = 1; i < kLanes; ++i) sums[0] += sums[i];
#endif
  return sums[0];
}

template <class Shape, class Epilogue>
GB_KERNEL void dot_matmul(Shape shape, const float* a, const float* b, Epilogue epilogue) {
  const DotMatMulShape s = *shape;
  const auto own = own_items(shape, s.batch, s.columns);
  GB_TASK_LOOP
  for (int item = own.items.first; item < own.items.end(s.batch); ++item) {
    for_each_vector(own.columns, s.columns, [&](int column, auto lanes) GB_INLINED {
      const float* runs = b + item * s.b_batch_pitch + column * s.b_column_pitch;
      GB_NO_UNROLL
      for (int row = item * s.rows; row < (item + 1) * s.rows; ++row) {
        epilogue(row, column, lanes,
                 dot_products(a + row * s.depth, runs, s.b_column_pitch, lanes.count, s.depth));
      }
    });
  }
}

}  // namespace
}  // namespace gb
