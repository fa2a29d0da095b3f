// A float matrix product that is blocked for the caches, for weights that come from memory.
//
// The depth is cut into ranges so short that one range of a panel stays in the L1 cache while every
// tile of a block of rows uses it. So each weight is read from memory once for each block of rows,
// however deep the product is. From the outside in, the loops run over:
//
// 1. blocks of rows;
// 2. blocks of columns, whose partial sums stay in the L2 cache;
// 3. ranges of the depth, for which that part of `a` is copied to `slice`, since rows that are a
//    power of two apart would compete for the same cache sets;
// 4. groups of one or a few panels, during which the weight reader prefetches the next group;
// 5. panels, and then tiles.
//
// The rows of `a` must be contiguous, and there is no batch. `slice` holds `block_rows` rows of
// `block_depth` floats, and `sums` that many rows of `block_columns`.
#pragma once

#include "matmul.hpp"

namespace gb {
namespace {

struct BlockedMatMulShape {
  MatMulShape product;
  int block_columns, block_depth;  // `block_columns` is a whole number of groups
};

// The part of a product from each `first` to its `end`.
struct ProductBlock {
  int first_row, end_row, first_column, end_column;
};

// Multiplies a block by the range of the depth that `range` gives. Its `next_column` and
// `next_first` say which group follows the block's last.
template <class Tiles, class Weights, class Epilogue>
GB_INLINE void multiply_range(const BlockedMatMulShape& s, ProductBlock block, Panel range,
                              const float* slice, Weights b, float* sums,
                              const Epilogue& epilogue) {
  constexpr int kPanel = Tiles::kVectors * kLanes;
  const int streams = streams_for(range.tile_count), span = streams * kPanel;
  const int columns = s.product.columns, padded = round_up_to_lanes(block.end_column);
  GB_NO_UNROLL
  for (int column = block.first_column; column < block.end_column;) {
    Panel p = range;
    p.column = column;
    p.place_in_group = unravel(column - block.first_column, kPanel) & (streams - 1);
    const int group = column - p.place_in_group * kPanel;
    p.group_size = at_most(unravel(block.end_column - group - 1, kPanel) + 1, streams);
    if (group + span < block.end_column) p.next_column = group + span, p.next_first = p.first;
    p.next_column += p.place_in_group * kPanel;

    const auto body = [&](auto tile, int row, int) GB_INLINED {
      constexpr int kRows = decltype(tile)::kRows, kSums = sizeof tile.sums / sizeof(Vec);
      const float* runs[kRows];
      GB_UNROLL
      for (int r = 0; r < kRows; ++r) runs[r] = slice + row * s.block_depth + r * s.block_depth;
      b.accumulate(tile, runs, p);
      ++p.tile_index;
      if (p.first > 0) {
        GB_UNROLL
        for (int i = 0; i < kSums; ++i) tile.sums[i] += load(sums + i * kLanes);
      }
      if (p.first + p.depth < p.whole_depth) {
        GB_UNROLL
        for (int i = 0; i < kSums; ++i) store(sums + i * kLanes, tile.sums[i]);
      } else {
        tile.template finish<Tiles::kRagged>(epilogue, block.first_row + row, column, columns);
      }
      if (s.block_depth < p.whole_depth) sums += kSums * kLanes;
    };
    const int rows = block.end_row - block.first_row;
    if (Tiles::kTailVectors == 0 || column + kPanel <= padded) {
      for_each_tile_in_panel<Tiles, Tiles::kVectors>(0, rows, column, body);
      column += kPanel;
    } else if constexpr (Tiles::kTailVectors > 0) {
      for_each_tile_in_panel<Tiles, Tiles::kTailVectors>(0, rows, column, body);
      column += Tiles::kTailVectors * kLanes;
    }
  }
}

// Computes one block. The weights from `next_column` on are needed after it.
template <class Tiles, class Weights, class Epilogue>
GB_INLINE void multiply_block(const BlockedMatMulShape& s, ProductBlock block, int next_column,
                              const float* a, Weights b, float* slice, float* sums,
                              const Epilogue& epilogue) {
  const int depth = s.product.depth, rows = block.end_row - block.first_row;
  GB_NO_UNROLL
  for (int first = 0; first < depth; first += s.block_depth) {
    Panel range{};
    range.depth = depth % s.block_depth ? at_most(depth - first, s.block_depth) : s.block_depth;
    range.a_depth_pitch = 1;
    range.tile_count = tiles_sharing<Tiles>(s.product, rows);
    range.first = first;
    range.whole_depth = depth;
    const bool is_last = first + s.block_depth >= depth;
    range.next_column = is_last ? next_column : block.first_column;
    range.next_first = is_last ? 0 : first + s.block_depth;
    GB_NO_UNROLL
    for (int row = 0; row < rows; ++row) {
      const float* from = a + (block.first_row + row) * s.product.a_row_pitch + first;
      for_each_vector(range.depth, [&](int i, auto lanes) GB_INLINED {
        store(slice + row * s.block_depth + i, load(from + i, lanes), lanes);
      });
    }
    multiply_range<Tiles>(s, block, range, slice, b, sums, epilogue);
  }
}

template <class Tiles, class Shape, class Weights, class Epilogue>
GB_KERNEL void blocked_matmul(Shape shape, const float* a, Weights b, float* slice, float* sums,
                              Epilogue epilogue) {
  const BlockedMatMulShape& s = *shape;
  const auto own = own_tiles<Tiles>(shape, 1, s.product.rows, s.product.columns);
  const ProductBlock all{own.rows.first, own.rows.end(s.product.rows), own.columns.first,
                         own.columns.end(s.product.columns)};
  if (Tiles::kTailRows == kAnyRows && s.product.rows == 1) {
    // A single row uses each weight once, so it gains nothing from blocks.
    MatMulShape one_row = s.product;
    one_row.rows = one_row.block_rows = 1;
    using RowTiles = typename SingleRow<Tiles, Weights>::Type;
    const auto own_columns = own_tiles<RowTiles>(shape, 1, 1, one_row.columns);
    return multiply<RowTiles>(one_row, a, b, epilogue, 0, false, own_columns);
  }
  const int tiles = unravel(all.end_row - all.first_row + Tiles::kRows - 1, Tiles::kRows);
  if (tiles == 0) return;
  // The blocks are made equal, since a short last one would have to wait for its weights.
  const int blocks = unravel(tiles - 1, s.product.block_rows / Tiles::kRows) + 1;
  const int height = (unravel(tiles - 1, blocks) + 1) * Tiles::kRows;
  // A lower block can be wider, and then `a` is copied less often. But if memory is the limit, a
  // block is a single group, so that its panels are read from start to end.
  const int wide = s.block_columns * unravel(s.product.block_rows, height);
  const int width = tiles <= kFewTiles ? kStreams * Tiles::kVectors * kLanes : wide;
  GB_NO_UNROLL
  for (int row = all.first_row; row < all.end_row; row += height) {
    const int end_row = at_most(row + height, all.end_row);
    GB_NO_UNROLL
    for (int column = all.first_column; column < all.end_column; column += width) {
      const ProductBlock block{row, end_row, column, at_most(column + width, all.end_column)};
      // The next layer's weights usually follow the last panel.
      const bool starts_over = block.end_column == all.end_column && end_row < all.end_row;
      const int next_column = starts_over ? all.first_column : block.end_column;
      multiply_block<Tiles>(s, block, next_column, a, b, slice, sums, epilogue);
    }
  }
}

}  // namespace
}  // namespace gb
