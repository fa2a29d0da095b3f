// Kernels that scale each row of a dense matrix by statistics of that row. `x` may be the output.
#pragma once

#include "map.hpp"
#include "reduce.hpp"

namespace gb {
namespace {

template <class Term>
GB_INLINE float sum_run(int count, Term term) {
  const auto add = [](Vec a, Vec b) GB_INLINED { return a + b; };
  return fold_lanes(combine_run(count, 0.0f, add, term), add);
}

template <class Shape>
GB_KERNEL void softmax(Shape shape, const float* x, float* out) {
  const Grid s = *shape;
  // A NaN that this skips still reaches the sum, and so the whole row.
  const auto larger = [](Vec a, Vec b) GB_INLINED { return at_least(a, b); };
  GB_NO_UNROLL
  for (int row = 0; row < s.rows; ++row, x += s.columns, out += s.columns) {
    const auto input = [&](int column, auto lanes) GB_INLINED { return load(x + column, lanes); };
    const float peak = fold_lanes(combine_run(s.columns, -kInfinity, larger, input), larger);
    const float scale = 1.0f / sum_run(s.columns, [&](int column, auto lanes) GB_INLINED {
      const Vec power = exp(input(column, lanes) - peak);
      store(out + column, power, lanes);
      return power;
    });
    for_each_vector(s.columns, [&](int column, auto lanes) GB_INLINED {
      store(out + column, load(out + column, lanes) * scale, lanes);
    });
  }
}

// Gives the epilogue each row with a mean of zero and a variance of one.
template <class Shape, class Epilogue>
GB_KERNEL void standardize(Shape shape, const float* x, float epsilon, Epilogue epilogue) {
  const Grid s = *shape;
  const float count = static_cast<float>(s.columns);
  GB_NO_UNROLL
  for (int row = 0; row < s.rows; ++row, x += s.columns) {
    const auto input = [&](int column, auto lanes) GB_INLINED { return load(x + column, lanes); };
    const float mean = sum_run(s.columns, input) / count;
    const float squares = sum_run(s.columns, [&](int column, auto lanes) GB_INLINED {
      const Vec deviation = input(column, lanes) - mean;
      return deviation * deviation;
    });
    const float scale = 1.0f / sqrt(squares / count + epsilon);
    for_each_vector(s.columns, [&](int column, auto lanes) GB_INLINED {
      epilogue(row, column, lanes, (input(column, lanes) - mean) * scale);
    });
  }
}

}  // namespace
}  // namespace gb
