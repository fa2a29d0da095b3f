// The product of activations that were quantized in blocks (quantize_blocks.hpp) with 8-bit or
// 4-bit weights (block_weights.hpp). Each block is summed exactly in integers, and the blocks are
// scaled and added in float. One layout of the weights serves every number of rows.
#pragma once

#include "block_weights.hpp"
#include "prefetch.hpp"

namespace gb {
namespace {

struct BlockMatMulShape {
  int rows, columns;
  int block_rows;  // how many rows get all the weights before the next are touched
};

// The dense results of `quantize_blocks`.
template <class Level, int kBlockSize>
struct QuantizedRows {
  const Level* levels;
  const float* scales;
  const float* sums;

  static constexpr int kBlock = kBlockSize;

  GB_INLINE QuantizedRows from(ptrdiff_t row, int depth) const {
    const ptrdiff_t block = row * (depth / kBlock);
    return {levels + row * depth, scales + block, sums + block};
  }
};

constexpr int kChunk = 32;  // The loop along the depth is unrolled this far.

// The tiles that use a panel share the prefetching of the next one. A tile prefetches `lines` cache
// lines for each chunk, starting `ahead` bytes from its own panel.
struct PrefetchShare {
  int ahead, lines;
};

// Adds one chunk of products to the sums of a tile.
template <class Weights, int kRows, class Level>
GB_INLINE void add_chunk(Ints* sums, const Level* x, const int8_t* panel) {
  using Dot = typename Weights::Dot;
  const auto add_group = [&](int step) GB_INLINED {
    decltype(Dot::weights(panel)) weights[Weights::kVectors];
    GB_UNROLL
    for (int v = 0; v < Weights::kVectors; ++v) weights[v] = Weights::group(panel, step, v);
    GB_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto inputs = Dot::inputs(x + r * Weights::kDepth + step * Dot::kGroup);
      add_row(Dot{}, sums + r * Weights::kVectors, inputs, weights);
    }
  };
  if constexpr (kFavourSize || Dot::kGroup == 1) {
    GB_NO_UNROLL
    for (int step = 0; step < kChunk / Dot::kGroup; ++step) add_group(step);
  } else {
    GB_UNROLL
    for (int step = 0; step < kChunk / Dot::kGroup; ++step) add_group(step);
  }
}

// Multiplies `kRows` rows by one panel. The registers hold the integer sums, so the float `totals`
// stay in memory. All layers of one depth share this function.
template <int kRows, class Rows, class Weights>
GB_KERNEL void multiply_blocks(Rows x, Weights w, PrefetchShare share, Vec* totals) {
  constexpr int kVectors = Weights::kVectors, kBlocks = Weights::kDepth / Rows::kBlock;
  constexpr int kChunkBytes = Weights::kPanelBytes / (Weights::kDepth / kChunk);
  GB_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i) totals[i] = Vec{};
  const int8_t* panel = w.data;
  ptrdiff_t ahead = share.ahead;
  GB_NO_UNROLL
  for (int block = 0; block < kBlocks; ++block) {
    const int first = block * Rows::kBlock;
    Ints sums[kRows * kVectors];
    GB_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = Ints{};
    GB_NO_UNROLL
    for (int k = first; k < first + Rows::kBlock; k += kChunk, panel += kChunkBytes) {
      GB_NO_UNROLL
      for (int i = 0; i < share.lines; ++i, ahead += 64) prefetch(w.data, ahead);
      add_chunk<Weights, kRows>(sums, x.levels + k, panel);
    }
    if constexpr (!Weights::kIsPerChannel) prefetch(w.scales, w.place(first, 0) + w.place(Weights::kDepth, 0));
    GB_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int own = i / kVectors * kBlocks + block, v = i % kVectors;
      Vec sum = to_float(widen_sums(typename Weights::Dot{}, sums[i]));
      if constexpr (!Weights::kIsCentred) sum -= w.zero(first, v) * x.sums[own];
      if constexpr (!Weights::kIsPerChannel) sum *= w.scale(first, v);
      totals[i] += sum * x.scales[own];
    }
  }
  if constexpr (Weights::kIsPerChannel) {
    GB_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) totals[i] *= w.scale(0, i % kVectors);
  }
}

// Calls `multiply_blocks` for a tile of `rows` rows, which is from 1 to `kMost`.
template <int kMost, class Rows, class Weights>
GB_INLINE void multiply_any_rows(int rows, Rows x, Weights w, PrefetchShare share, Vec* totals) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return multiply_any_rows<kMost - 1>(rows, x, w, share, totals);
  }
  multiply_blocks<kMost>(x, w, share, totals);
}

template <int kTileRows, bool kRagged, class Shape, class Rows, class Weights, class Epilogue>
GB_KERNEL void block_matmul(Shape shape, Rows x, Weights weights, Epilogue epilogue) {
  const BlockMatMulShape s = *shape;
  constexpr int kChunks = Weights::kDepth / kChunk, kLines = Weights::kPanelBytes / kChunks / 64;
  Vec totals[kTileRows * Weights::kVectors];
  GB_NO_UNROLL
  for (int first = 0; first < s.rows; first += s.block_rows) {
    const int count = at_most(s.rows - first, s.block_rows);
    // The tiles differ by at most one row, since a very short one is slow.
    const int tiles = (count + kTileRows - 1) / kTileRows, height = count / tiles;
    const int taller = count % tiles, lines = (kLines + tiles - 1) / tiles;
    GB_NO_UNROLL
    for (int column = 0; column < s.columns; column += Weights::kColumns) {
      GB_NO_UNROLL
      for (int tile = 0, row = first; tile < tiles; ++tile) {
        const int rows = height + (tile < taller);
        const int ahead = tiles > 1 ? Weights::kPanelBytes + tile * lines * kChunks * 64 : 2048;
        const PrefetchShare share{ahead, tile * lines < kLines ? lines : 0};
        multiply_any_rows<kTileRows>(rows, x.from(row, Weights::kDepth), weights.panel(column),
                                     share, totals);
        finish_rows<kRagged>(epilogue, totals, Weights::kVectors, row, rows, column,
                             at_most(s.columns - column, Weights::kColumns));
        row += rows;
      }
    }
  }
}

}  // namespace
}  // namespace gb
