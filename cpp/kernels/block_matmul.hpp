// The tile of integer_matmul.hpp for activations that were quantized in blocks
// (quantize_blocks.hpp), and 8-bit or 4-bit weights (block_weights.hpp). Each block is summed
// exactly in integers, and the blocks are scaled and added in float.
#pragma once

#include "block_weights.hpp"
#include "integer_matmul.hpp"

namespace gb {
namespace {

// The dense results of `quantize_blocks`.
template <class Level, int kBlock>
struct QuantizedRows {
  const Level* levels;
  const float* scales;
  const float* sums;

  GB_INLINE QuantizedRows from(ptrdiff_t row, int depth) const {
    const ptrdiff_t block = row * (depth / kBlock);
    return {levels + row * depth, scales + block, sums + block};
  }
};

// Adds the products of the block that starts at row `first` of the first panel to `totals`.
template <int kRows, class Level, int kBlock, class Weights>
GB_INLINE void add_block(QuantizedRows<Level, kBlock> x, Weights w, ptrdiff_t first, TileWork& work,
                         Vec* totals) {
  using Dot = typename Weights::Dot;
  constexpr int kVectors = Weights::kVectors, kDepth = Weights::kDepth;
  Ints sums[kRows * kVectors];
  GB_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) sums[i] = Ints{};
  GB_NO_UNROLL
  for (ptrdiff_t k = first; k < first + kBlock; k += kChunk) {
    work.prefetch_chunk(w.data);
    const int8_t* chunk = w.data + k * Weights::kColumns * Weights::kBits / 8;
    for_each_step<kChunk / Dot::kGroup>([&](int step) GB_INLINED {
      decltype(Dot::weights(chunk)) weights[kVectors];
      GB_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = Weights::group(chunk, step, v);
      GB_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto inputs = Dot::inputs(x.levels + r * kDepth + k + step * Dot::kGroup);
        add_row(Dot{}, sums + r * kVectors, inputs, weights);
      }
    });
  }
  GB_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Vec zero = w.zero(first, v), scale = w.scale(first, v);
    GB_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const size_t block = r * (kDepth / kBlock) + static_cast<size_t>(first) / kBlock;
      Vec sum = to_float(widen_sums(Dot{}, sums[r * kVectors + v]));
      if constexpr (!Weights::kIsCentred) sum -= zero * x.sums[block];
      if constexpr (!Weights::kIsPerChannel) sum *= scale;
      totals[r * kVectors + v] += sum * x.scales[block];
    }
  }
}

// The registers hold the integer sums, so the float `totals` stay in memory. All layers of one
// depth share this function.
template <int kRows, class Level, int kBlock, class Weights>
GB_KERNEL void multiply_panels(Constant<kRows>, QuantizedRows<Level, kBlock> x, Weights w,
                               TileWork work, Vec* totals) {
  constexpr int kCount = kRows * Weights::kVectors;
  const auto for_each_stream = [&](auto body) GB_INLINED {
    GB_NO_UNROLL
    for (int i = 0; i < work.streams; ++i) body(w.panel(i * work.spacing), totals + i * kCount);
  };
  for_each_stream([&](Weights, Vec* own) GB_INLINED {
    GB_UNROLL
    for (int i = 0; i < kCount; ++i) own[i] = Vec{};
  });
  GB_NO_UNROLL
  for (ptrdiff_t first = 0; first < Weights::kDepth; first += kBlock) {
    for_each_stream([&](Weights panel, Vec* own) GB_INLINED {
      // The scales are too few for the CPU to notice that they are read in order.
      if constexpr (!Weights::kIsPerChannel) {
        prefetch(panel.scales, Weights::place(first + Weights::kDepth, 0));
      }
      add_block<kRows>(x, panel, first, work, own);
    });
  }
  if constexpr (Weights::kIsPerChannel) {
    for_each_stream([&](Weights panel, Vec* own) GB_INLINED {
      GB_UNROLL
      for (int i = 0; i < kCount; ++i) own[i] *= panel.scale(0, i % Weights::kVectors);
    });
  }
}

}  // namespace
}  // namespace gb
