// The tile of integer_matmul.hpp for int8 weights and exact int32 sums, as in MatMulInteger.
//
// Weights are packed in whole panels, each as in integer_convolution.hpp. `PmaddubswDot` adds two
// groups in 16 bits before it widens them. The few weights with which that could overflow are left
// out of the panels, and `schedule/exact_matmul.py` lists them as outliers.
#pragma once

#include "integer_matmul.hpp"

namespace gb {
namespace {

template <class Input>
struct DenseRows {
  const Input* data;

  GB_INLINE DenseRows from(ptrdiff_t row, int depth) const { return {data + row * depth}; }
};

// The outliers of vector `v` of the columns are those from `starts[v]` to `starts[v + 1]`. Each is
// a vector of weights for the group of rows that starts at its element of `rows`.
struct Outliers {
  const int32_t* starts;
  const int32_t* rows;
  const int8_t* weights;
};

template <class Dot, int kRows, int kVectors>
struct ExactWeights {
  const int8_t* data;
  const int32_t* bias;
  Outliers outliers;

  using Sum = Ints;
  static constexpr int kDepth = kRows, kColumns = kVectors * kLanes;
  static constexpr int kPanelBytes = kDepth * kColumns;
  static constexpr bool kAllowsStreams = false;

  GB_INLINE ExactWeights panel(ptrdiff_t column) const {
    const int32_t* starts = outliers.starts ? outliers.starts + column / kLanes : nullptr;
    return {data + column * kDepth, bias + column, {starts, outliers.rows, outliers.weights}};
  }
};

template <int kRows, class Input, class Dot, int kDepth, int kVectors>
GB_KERNEL void multiply_panels(Constant<kRows>, DenseRows<Input> x,
                               ExactWeights<Dot, kDepth, kVectors> w, TileWork work, Ints* totals) {
  constexpr int kGroup = Dot::kGroup, kVectorBytes = kLanes * kGroup;
  constexpr int kGroups = kHasNarrowSums<Dot> ? 2 : 1;
  Ints sums[kRows * kVectors];
  GB_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = load_integers(w.bias + i % kVectors * kLanes, Whole{});
  }
  GB_NO_UNROLL
  for (ptrdiff_t first = 0; first < kDepth; first += kChunk) {
    work.prefetch_chunk(w.data);
    for_each_step<kChunk / kGroup / kGroups>([&](int step) GB_INLINED {
      const ptrdiff_t k = first + step * kGroup * kGroups;
      decltype(Dot::weights(w.data)) weights[kGroups][kVectors];
      GB_UNROLL
      for (int i = 0; i < kGroups * kVectors; ++i) {
        weights[i / kVectors][i % kVectors] = Dot::weights(w.data + k * w.kColumns + i * kVectorBytes);
      }
      GB_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Input* run = x.data + r * kDepth + k;
        if constexpr (kHasNarrowSums<Dot>) {
          const Ints inputs[] = {Dot::inputs(run), Dot::inputs(run + kGroup)};
          GB_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            Dot::add_two(sums[r * kVectors + v], inputs, weights[0][v], weights[1][v]);
          }
        } else {
          add_row(Dot{}, sums + r * kVectors, Dot::inputs(run), weights[0]);
        }
      }
    });
  }
  if constexpr (kHasNarrowSums<Dot>) {
    GB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      GB_NO_UNROLL
      for (ptrdiff_t i = w.outliers.starts[v]; i < w.outliers.starts[v + 1]; ++i) {
        const Ints weights = Dot::weights(w.outliers.weights + i * kVectorBytes);
        const Input* run = x.data + w.outliers.rows[i];
        GB_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Ints pairs = Dot::add(Ints{}, Dot::inputs(run + r * kDepth), weights);
          sums[r * kVectors + v] = wrapping_add(sums[r * kVectors + v], widen_sums(Dot{}, pairs));
        }
      }
    }
  }
  GB_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) totals[i] = sums[i];
}

}  // namespace
}  // namespace gb
