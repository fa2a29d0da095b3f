// The register tile behind matrix products, convolutions and recurrent cells.
//
// Packed weights (`packing.py` writes them) are the matrix's columns, padded with zeros to whole
// vectors and cut into panels: as many of `kVectors` vectors as fit, then of `kTailVectors`. A
// panel holds its rows one after the other, so the panel of column `c` starts at `c * depth`.
#pragma once

#include "maths.hpp"
#include "shape.hpp"

namespace gb {
namespace {

// The main tile and the one that repeats over what is left; 0 where nothing is.
// `kRagged` says that the last vector of columns may be a partial one.
template <int kTileRows, int kTileVectors, int kRestRows, int kRestVectors, bool kIsRagged>
struct Tiling {
  static constexpr int kRows = kTileRows, kVectors = kTileVectors;
  static constexpr int kTailRows = kRestRows, kTailVectors = kRestVectors;
  static constexpr bool kRagged = kIsRagged;
};

GB_INLINE constexpr int whole_vectors(int floats) {
  return (floats + kLanes - 1) / kLanes * kLanes;
}

template <int kTileRows, int kVectors, bool kRagged>
struct Tile {
  static constexpr int kRows = kTileRows, kColumns = kVectors * kLanes;
  Vec sums[kRows][kVectors] = {};

  // Adds the product of `kRows` runs of `a` with `depth` rows of `b`.
  GB_INLINE void accumulate(const float* const (&a)[kRows], int a_step, const float* b, int b_step,
                            int depth) {
    for (ptrdiff_t k = 0; k < depth; ++k) {
      GB_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec factor = splat(a[r][k * a_step]);
        GB_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * load(b + k * b_step + v * kLanes);
      }
    }
  }

  // Hands the sums to the epilogue, up to the column `end`.
  template <class Epilogue>
  GB_INLINE void finish(const Epilogue& epilogue, int row, int column, int end) const {
    if constexpr (Epilogue::kShort) {
      if (!kRagged || column + kColumns <= end) {
        GB_UNROLL
        for (int r = 0; r < kRows; ++r) {
          GB_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            epilogue(row + r, column + v * kLanes, Whole{}, sums[r][v]);
          }
        }
        return;
      }
    }
    // A loop keeps long code small; it runs on a copy so that the sums can stay in registers.
    Vec spilled[kRows][kVectors];
    GB_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      spilled[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
    }
    const int count = kRagged ? at_most(end - column, kColumns) : kColumns;
    GB_NO_UNROLL
    for (int r = 0; r < kRows; ++r) {
      for_each_vector(count, [&](int first, auto lanes) GB_INLINED {
        epilogue(row + r, column + first, lanes, spilled[r][first / kLanes]);
      });
    }
  }
};

template <class Tiles, int kVectors, bool kRagged, class Body>
GB_INLINE void down_panel(int row, int end, int column, Body body) {
  GB_NO_UNROLL
  for (; row + Tiles::kRows <= end; row += Tiles::kRows) {
    body(Tile<Tiles::kRows, kVectors, kRagged>{}, row, column);
  }
  if constexpr (Tiles::kTailRows > 0) {
    GB_NO_UNROLL
    for (; row < end; row += Tiles::kTailRows) {
      body(Tile<Tiles::kTailRows, kVectors, kRagged>{}, row, column);
    }
  }
}

// Calls `body(tile, row, column)` with a zeroed tile for each part of the result. Every panel is
// applied to `block_rows` rows, a multiple of the tile's, before the next rows are touched.
template <class Tiles, class Body>
GB_INLINE void for_each_tile(int rows, int columns, int block_rows, Body body) {
  constexpr int kPanel = Tiles::kVectors * kLanes;
  const int padded = whole_vectors(columns);
  GB_NO_UNROLL
  for (int row = 0; row < rows; row += block_rows) {
    const int end = at_most(row + block_rows, rows);
    int column = 0;
    GB_NO_UNROLL
    for (; column + kPanel <= padded; column += kPanel) {
      down_panel<Tiles, Tiles::kVectors, Tiles::kRagged>(row, end, column, body);
    }
    if constexpr (Tiles::kTailVectors > 0) {
      GB_NO_UNROLL
      for (; column < columns; column += Tiles::kTailVectors * kLanes) {
        down_panel<Tiles, Tiles::kTailVectors, Tiles::kRagged>(row, end, column, body);
      }
    }
  }
}

}  // namespace
}  // namespace gb
