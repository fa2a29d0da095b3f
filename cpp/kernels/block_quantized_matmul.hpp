// The tile of integer_matmul.hpp for activations that were quantized in blocks
// (quantize_blocks.hpp), and 8-bit or 4-bit weights (block_weights.hpp). Each block is summed
// exactly in integers, and the blocks are scaled and added in float.
#pragma once

#include "block_weights.hpp"
#include "integer_matmul.hpp"

namespace gb {
namespace {

// The dense results of `quantize_blocks`. If the weights have an offset and no zero points, a tile's
// sums start from `sums`, which must then have been multiplied so that they cancel that offset.
template <class Level, int kBlock>
struct QuantizedRows {
  const Level* levels;
  const float* scales;
  const int32_t* sums;

  GB_INLINE QuantizedRows from(ptrdiff_t row, int depth) const {
    const ptrdiff_t block = row * (depth / kBlock);
    return {levels + row * depth, scales + block, sums + block};
  }
};

// Adds the products of one block with the first panel to `totals`.
template <int kRows, class Level, int kBlock, class Weights>
GB_INLINE void add_block(QuantizedRows<Level, kBlock> x, Weights w, size_t index, TileWork& work,
                         Vec* totals) {
  using Dot = typename Weights::Dot;
  constexpr int kVectors = Weights::kVectors, kDepth = Weights::kDepth;
  const auto block = [&](int row) GB_INLINED { return row * (kDepth / kBlock) + index; };
  const size_t first = index * kBlock;
  Ints sums[kRows * kVectors];
  GB_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = Weights::kHasOnlyOffset ? splat(x.sums[block(i / kVectors)]) : Ints{};
  }
  GB_NO_UNROLL
  for (size_t k = first; k < first + kBlock; k += kChunk) {
    if constexpr (streams_for<Weights>(kRows) == 1) work.prefetch_chunk(w.data);
    const int8_t* chunk = w.data + k * Weights::kColumns * Weights::kBits / 8;
    for_each_step<kChunk / Dot::kGroup>([&](int step) GB_INLINED {
#if defined(__GNUC__)
      // This makes the high halves load their bytes again, since no register is free to keep them.
      if constexpr (Weights::kBits == 4) __asm__ volatile("" : "+r"(chunk));
#endif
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
  Vec zeros[kVectors], scales[kVectors];
  GB_UNROLL
  for (int v = 0; v < kVectors; ++v) zeros[v] = w.zero(first, v), scales[v] = w.scale(first, v);
  GB_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const float row_scale = x.scales[block(r)];
    GB_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Vec sum = to_float(widen_sums(Dot{}, sums[r * kVectors + v]));
      if constexpr (Weights::kHasZeroPoints) sum -= zeros[v] * to_float(x.sums[block(r)]);
      if constexpr (!Weights::kIsPerChannel) sum *= scales[v];
      totals[r * kVectors + v] += sum * row_scale;
    }
  }
}

// The registers hold the integer sums, so the float `totals` stay in memory. All layers of one
// depth share this function.
template <int kRows, class Level, int kBlock, class Weights>
GB_KERNEL void multiply_panels(Constant<kRows>, QuantizedRows<Level, kBlock> x, Weights w,
                               TileWork work, Vec* GB_RESTRICT totals) {
  constexpr int kCount = kRows * Weights::kVectors, kPanels = streams_for<Weights>(kRows);
  const auto for_each_stream = [&](auto body) GB_INLINED {
    GB_UNROLL
    for (int i = 0; i < kPanels; ++i) {
      if (i == 0 || i < work.streams) body(w.panel(i * work.spacing), totals + i * kCount);
    }
  };
  for_each_stream([&](Weights, Vec* own) GB_INLINED {
    GB_UNROLL
    for (int i = 0; i < kCount; ++i) own[i] = Vec{};
  });
  GB_NO_UNROLL
  for (size_t index = 0; index < Weights::kDepth / kBlock; ++index) {
    for_each_stream([&](Weights panel, Vec* own) GB_INLINED {
      // The scales are too few for the CPU to notice that they are read in order.
      if constexpr (!Weights::kIsPerChannel) {
        prefetch(panel.scales, Weights::place(index * kBlock + Weights::kDepth, 0));
      }
      add_block<kRows>(x, panel, index, work, own);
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
