// Batched float matrix products: (batch, rows, depth) times (batch, depth, columns).
//
// `a` may have any strides. `b` is a weight reader (weight_readers.hpp), whose data must be packed
// for the same tiling. The epilogue's rows run through the whole batch.
#pragma once

#include "int8_weights.hpp"
#include "narrow_weights.hpp"

namespace gb {
namespace {

struct MatMulShape {
  int rows, columns, depth, block_rows;         // `for_each_tile` explains `block_rows`
  int a_row_pitch, a_depth_pitch, b_row_pitch;  // `b_row_pitch` is 0 if `b` is packed
  int batch, a_batch_pitch, b_batch_pitch;
};

template <class T, class Weights>
GB_SHARED T multiply_tile(const MatMulShape& s, const float* a, Weights b, int row, int column,
                          int tile_index, int tile_count) {
  const float* runs[T::kRows];
  GB_UNROLL
  for (int r = 0; r < T::kRows; ++r) runs[r] = a + row * s.a_row_pitch + r * s.a_row_pitch;
  T tile;
  b.accumulate(tile, runs,
               Panel{column, s.depth, s.a_depth_pitch, s.b_row_pitch, tile_index, tile_count, 0,
                     s.depth, column + T::kColumns, 0, 0, 1});
  return T(tile);  // Without this copy, the sums would live in the caller's memory.
}

// Returns the `tile_count` of a block of `rows`. A reader may round otherwise for a lone tile, so
// that depends on the whole product, and not on where its blocks and tasks happen to end.
template <class Tiles>
GB_INLINE int tiles_sharing(const MatMulShape& s, int rows) {
  const int fewest = at_most(s.rows, s.block_rows) > Tiles::kRows ? 2 : 1;
  return at_least(unravel(rows + Tiles::kRows - 1, Tiles::kRows), fewest);
}

// Computes one product of the batch. The epilogue sees its rows numbered from `first_row`.
template <class Tiles, class Weights, class Epilogue, class Own = Region<>>
GB_SHARED void multiply(const MatMulShape& s, const float* a, Weights b, const Epilogue& epilogue,
                        int first_row = 0, bool backward = false, Own own = {}) {
  const auto body = [&](auto tile, int row, int column) GB_INLINED {
    const int in_block = unravel(row - own.rows.first, 1, s.block_rows);
    const int tile_index = kFavourSize ? 0 : unravel(in_block, Tiles::kRows);
    const int block = at_most(own.rows.end(s.rows) - row + tile_index * Tiles::kRows, s.block_rows);
    const int tile_count = kFavourSize ? 0 : tiles_sharing<Tiles>(s, block);
    multiply_tile<decltype(tile)>(s, a, b, row, column, tile_index, tile_count)
        .template finish<Tiles::kRagged>(epilogue, first_row + row, column, s.columns);
  };
  for_each_tile<Tiles>(s.rows, s.columns, s.block_rows, body, backward, own);
}

template <class Weights>
GB_INLINE Weights batch_item(Weights b, const MatMulShape& s, int index) {
  b.data += index * s.b_batch_pitch;
  return b;
}

// Narrow weights are a single matrix, which the whole batch shares.
template <class Stored, bool kWidenOnce>
GB_INLINE auto batch_item(NarrowWeights<Stored, kWidenOnce> b, const MatMulShape&, int) {
  return b;
}

template <class Tiles, class Shape, class Weights, class Epilogue>
GB_KERNEL void matmul(Shape shape, const float* a, Weights b, Epilogue epilogue) {
  const MatMulShape& s = *shape;
  const auto own = own_tiles<Tiles>(shape, s.batch, s.rows, s.columns);
  GB_NO_UNROLL
  for (int i = 0; i < s.batch; ++i) {
    if (!own.items.contains(i)) continue;
    multiply<Tiles>(s, a + i * s.a_batch_pitch, batch_item(b, s, i), epilogue, i * s.rows, false,
                    own);
  }
}

// A weight reader together with its tiling, for kernels that compute several different products.
template <class Tiles, class Weights>
struct Matrix {
  Weights weights;

  template <class Epilogue>
  GB_INLINE void apply(const MatMulShape& s, const float* a, const Epilogue& epilogue,
                       bool backward = false) const {
    multiply<Tiles>(s, a, weights, epilogue, 0, backward && !kFavourSize);
  }
};

}  // namespace
}  // namespace gb
