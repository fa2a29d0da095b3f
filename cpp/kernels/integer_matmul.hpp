// The loops of an integer matrix product with constant weights, for any number of rows.
//
// block_quantized_matmul.hpp, exact_matmul.hpp and pmaddubsw_matmul.hpp each have weights in panels
// of `kColumns` columns, and `multiply_panels(rows, x, weights, work, totals)` for one tile.
#pragma once

#include "dot_product.hpp"
#include "prefetch.hpp"
#include "tasks.hpp"

namespace gb {
namespace {

struct IntegerMatMulShape {
  int rows, columns;
  int block_rows;  // how many rows get all the weights before the next are touched
};

constexpr int kChunk = 32;  // The depth is a multiple of this, and its loop is unrolled this far.
constexpr int kLineBytes = 64;

// What one tile does beside its arithmetic. It takes `streams` panels, `spacing` columns apart.
// For each chunk it prefetches `lines` cache lines, starting `ahead` bytes from its first panel.
struct TileWork {
  int streams, spacing, ahead, lines;

  GB_INLINE void prefetch_chunk(const int8_t* panel) {
    GB_NO_UNROLL
    for (int i = 0; i < lines; ++i, ahead += kLineBytes) prefetch(panel, ahead);
  }
};

// Few rows wait for memory, which is fastest for several distant streams without prefetching.
template <class Weights>
GB_INLINE constexpr int streams_for(int rows) {
  const bool is_allowed = Weights::kAllowsStreams && !kFavourSize && kLanes > 1;
  return !is_allowed || rows > 3 ? 1 : rows == 3 ? 2 : 4;
}

// Calls `body(step)` for each of `kSteps` steps, unrolled if that pays.
template <int kSteps, class Body>
GB_INLINE void for_each_step(Body body) {
  if constexpr (kFavourSize || kSteps == kChunk) {
    GB_NO_UNROLL
    for (int step = 0; step < kSteps; ++step) body(step);
  } else {
    GB_UNROLL
    for (int step = 0; step < kSteps; ++step) body(step);
  }
}

// Computes a tile of `rows` rows, which is from 1 to `kMost`.
template <int kMost, class Rows, class Weights, class Sum>
GB_INLINE void multiply_any_rows(int rows, Rows x, Weights w, TileWork work, Sum* totals) {
  if constexpr (kMost > 1) {
    if (rows < kMost) return multiply_any_rows<kMost - 1>(rows, x, w, work, totals);
  }
  multiply_panels(Constant<kMost>{}, x, w, work, totals);
}

template <int kTileRows, bool kRagged, class Shape, class Rows, class Weights, class Epilogue>
GB_KERNEL void integer_matmul(Shape shape, Rows x, Weights weights, Epilogue epilogue) {
  const IntegerMatMulShape s = *shape;
  constexpr int kColumns = Weights::kColumns, kVectors = kColumns / kLanes;
  constexpr int kChunks = Weights::kDepth / kChunk;
  constexpr int kLines = (Weights::kPanelBytes / kChunks + kLineBytes - 1) / kLineBytes;
  constexpr int kRoom = max_size(kTileRows, min_size(kTileRows, 2) * streams_for<Weights>(2));
  typename Weights::Sum totals[kRoom * kVectors];
  const auto own = task_of(shape).region(1, {s.rows, kTileRows}, {s.columns, kColumns});
  const int panels = (own.columns.end(s.columns) - own.columns.first + kColumns - 1) / kColumns;
  const int end = own.rows.end(s.rows);
  GB_NO_UNROLL
  for (int first = own.rows.first; first < end; first += s.block_rows) {
    const int count = at_most(end - first, s.block_rows);
    // The tiles differ by at most one row, since a very short one is slow.
    const int tiles = (count + kTileRows - 1) / kTileRows;
    const int height = count / tiles, taller = count % tiles;
    const int streams = tiles == 1 ? streams_for<Weights>(count) : 1;
    // The tiles share the prefetching of the next panel.
    const int lines = kLanes == 1 ? 0 : (kLines + tiles - 1) / tiles;
    const int each = (panels + streams - 1) / streams;
    GB_NO_UNROLL
    for (int panel = 0; panel < each; ++panel) {
      const int column = own.columns.first + panel * kColumns;
      GB_NO_UNROLL
      for (int tile = 0, row = first; tile < tiles; ++tile) {
        const int rows = height + (tile < taller), done = tile * lines;
        const TileWork work{streams > 1 ? (panels - panel + each - 1) / each : 1, each * kColumns,
                            Weights::kPanelBytes + done * kChunks * kLineBytes,
                            done < kLines ? lines : 0};
        multiply_any_rows<kTileRows>(rows, x.from(row, Weights::kDepth), weights.panel(column),
                                     work, totals);
        GB_NO_UNROLL
        for (int i = 0; i < work.streams; ++i) {
          const int start = column + i * work.spacing;
          finish_rows<kRagged>(epilogue, totals + i * rows * kVectors, kVectors, row, rows, start,
                               at_most(s.columns - start, kColumns));
        }
        row += rows;
      }
    }
  }
}

}  // namespace
}  // namespace gb
