// Softmax, and the standardization inside layer normalization. Both scale each row of a matrix by
// statistics of that row.
//
// `x` is dense (rows, columns), unless run-time lengths leave gaps between its rows. The generated
// functor `start` then gives each row's offset. The output may be the same memory as `x`.
#pragma once

#include "map.hpp"
#include "reduce.hpp"

namespace gb {
namespace {

template <class Term>
GB_INLINE float sum_run(int count, Term term) {
  const auto add = [](Vec a, Vec b) GB_INLINED { return a + b; };
  return reduce_lanes(combine_run(count, 0.0f, add, term), add);
}

// Each pass over a row depends on the one before. Taking a few rows through each pass together
// hides that latency.
constexpr int kRowsTogether = kLanes > 1 ? 8 : 1;

// Calls each `pass(row, centre, scale)` in turn for the rows from `first` to `rows`. The two floats
// carry a row's statistics from one pass to the next.
template <class... Passes>
GB_INLINE void for_each_row(int first, int rows, Passes... passes) {
  GB_NO_UNROLL
  for (; first < rows; first += kRowsTogether) {
    const int count = at_most(rows - first, kRowsTogether);
    struct {
      float centre, scale;
    } statistics[kRowsTogether];
    const auto take = [&](auto pass) GB_INLINED {
      GB_NO_UNROLL
      for (int i = 0; i < count; ++i) pass(first + i, statistics[i].centre, statistics[i].scale);
    };
    (take(passes), ...);
  }
}

GB_INLINE void softmax_rows(int rows, int columns, const float* x, float* out) {
  // A NaN that this skips still reaches the sum, and so the whole row.
  const auto larger = [](Vec a, Vec b) GB_INLINED { return at_least(a, b); };
  const auto find_peak = [&](int row, float& peak, float&) GB_INLINED {
    const float* run = x + row * columns;
    const auto input = [&](int i, auto lanes) GB_INLINED { return load(run + i, lanes); };
    peak = reduce_lanes(combine_run(columns, -kInfinity, larger, input), larger);
  };
  const auto sum_powers = [&](int row, float peak, float& scale) GB_INLINED {
    scale = 1.0f / sum_run(columns, [&](int i, auto lanes) GB_INLINED {
      const Vec power = scaled_exp(load(x + row * columns + i, lanes) - peak);
      store(out + row * columns + i, power, lanes);
      return power;
    });
  };
  const auto divide = [&](int row, float, float scale) GB_INLINED {
    float* powers = out + row * columns;
    for_each_vector(columns, [&](int i, auto lanes) GB_INLINED {
      store(powers + i, load(powers + i, lanes) * scale, lanes);
    });
  };
  for_each_row(0, rows, find_peak, sum_powers, divide);
}

template <class Shape>
GB_KERNEL void softmax(Shape shape, const float* x, float* out) {
  const LoopShape s = *shape;
  const auto own = task_of(shape).part(s.rows);
  const int skipped = own.first * s.columns;
  softmax_rows(own.end(s.rows) - own.first, s.columns, x + skipped, out + skipped);
}

template <class Shape, class Start>
GB_KERNEL void softmax_with_gaps(Shape shape, Start start, const float* x, float* out) {
  const LoopShape s = *shape;
  const auto own = task_of(shape).part(s.rows);
  GB_TASK_LOOP
  for (int row = own.first; row < own.end(s.rows); ++row) {
    const int first = start(row, 0, One{});
    softmax_rows(1, s.columns, x + first, out + first);
  }
}

// Passes each row to the epilogue, shifted and scaled to a mean of zero and a variance of one.
template <class Rows, class Start, class Epilogue>
GB_INLINE void standardize_rows(const LoopShape& s, Rows own, Start start, const float* x,
                                float epsilon, const Epilogue& epilogue) {
  const float count = static_cast<float>(s.columns);
  const auto input = [&](int row, int i, auto lanes) GB_INLINED {
    return load(x + start(row, 0, One{}) + i, lanes);
  };
  const auto find_mean = [&](int row, float& mean, float&) GB_INLINED {
    mean = sum_run(s.columns, [&](int i, auto lanes) GB_INLINED { return input(row, i, lanes); });
    mean /= count;
  };
  const auto find_scale = [&](int row, float mean, float& scale) GB_INLINED {
    const float squares = sum_run(s.columns, [&](int i, auto lanes) GB_INLINED {
      const Vec deviation = input(row, i, lanes) - mean;
      return deviation * deviation;
    });
    scale = 1.0f / sqrt(squares / count + epsilon);
  };
  const auto finish = [&](int row, float mean, float scale) GB_INLINED {
    for_each_vector(s.columns, [&](int i, auto lanes) GB_INLINED {
      epilogue(row, i, lanes, (input(row, i, lanes) - mean) * scale);
    });
  };
  for_each_row(own.first, own.end(s.rows), find_mean, find_scale, finish);
}

template <class Shape, class Epilogue>
GB_KERNEL void standardize(Shape shape, const float* x, float epsilon, Epilogue epilogue) {
  const LoopShape s = *shape;
  const auto start = [&](int row, int, One) GB_INLINED { return row * s.columns; };
  standardize_rows(s, task_of(shape).part(s.rows), start, x, epsilon, epilogue);
}

template <class Shape, class Start, class Epilogue>
GB_KERNEL void standardize_with_gaps(Shape shape, Start start, const float* x, float epsilon,
                                     Epilogue epilogue) {
  const LoopShape& s = *shape;
  standardize_rows(s, task_of(shape).part(s.rows), start, x, epsilon, epilogue);
}

}  // namespace
}  // namespace gb
