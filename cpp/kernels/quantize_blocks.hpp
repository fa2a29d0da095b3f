// Quantizes floats to -127..127 at run time, with one scale for each block of consecutive elements.
// `graph/block_quantization.py` defines the arithmetic, and block_quantized_matmul.hpp reads the
// result.
#pragma once

#include "integer_vector.hpp"
#include "map.hpp"
#include "tasks.hpp"

namespace gb {
namespace {

// Does what `reduce_lanes` does, for integers.
template <class Combine>
GB_INLINE int32_t reduce_integer_lanes(Ints x, Combine combine) {
  const auto on_bits = [&](Vec a, Vec b) GB_INLINED {
    return bit_cast<Vec>(combine(bit_cast<Ints>(a), bit_cast<Ints>(b)));
  };
  return bit_cast<int32_t>(reduce_lanes(bit_cast<Vec>(x), on_bits));
}

// Returns the scale of a block. Magnitudes are compared by their bits, by which a NaN is the
// largest. So a NaN or an infinity reaches the scale, and through it every result of its row.
template <int kBlock>
GB_INLINE float scale_of_block(const float* x) {
  const auto larger = [](Ints a, Ints b) GB_INLINED { return at_least(a, b); };
  Ints peak = {};
  for (int i = 0; i < kBlock; i += kLanes) peak = larger(peak, bit_cast<Ints>(abs(load(x + i))));
  return at_least(bit_cast<float>(reduce_integer_lanes(peak, larger)) * (1.0f / 127), 0x1p-100f);
}

// `x` is dense. Each of the shape's rows has `columns` blocks, and each block gets its scale and
// the sum of its levels.
template <int kBlock, class Shape, class Level>
GB_KERNEL void quantize_blocks(Shape shape, const float* x, Level* levels, float* scales,
                               int32_t* sums) {
  const LoopShape s = *shape;
  const auto add = [](Ints a, Ints b) GB_INLINED { return wrapping_add(a, b); };
  const auto own = task_of(shape).part(s.rows);
  const int end_row = own.end(s.rows);
  GB_NO_UNROLL
  for (int row = own.first; row < end_row; ++row) {
    const int first = row * s.columns, end = first + s.columns;
    // Two passes over a row keep the chains of dependent instructions short.
    GB_NO_UNROLL
    for (ptrdiff_t b = first; b < end; ++b) scales[b] = scale_of_block<kBlock>(x + b * kBlock);
    GB_NO_UNROLL
    for (ptrdiff_t b = first; b < end; ++b) {
      const float factor = 1.0f / scales[b];
      Ints sum = {};
      for (int i = 0; i < kBlock; i += kLanes) {
        const Ints level = rounded_integer(load(x + b * kBlock + i) * factor + kRounder);
        store_integers(levels + b * kBlock + i, level, Whole{});
        sum = add(sum, level);
      }
      sums[b] = reduce_integer_lanes(sum, add);
    }
  }
}

}  // namespace
}  // namespace gb
