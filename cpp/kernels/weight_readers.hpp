// Weight readers: the ways in which a matrix product reads its right operand. int8_weights.hpp has
// one more, and `schedule/weights.py` chooses among them.
//
// A reader has a `data` pointer and a function `accumulate(tile, a, panel)`, which computes the
// sums of a zeroed tile. `a` points to each of the tile's rows of the left operand.
#pragma once

#include "prefetch.hpp"

namespace gb {
namespace {

template <class T>
using Runs = const float* const[T::kRows];

// The panel of weights that a tile is to be multiplied by.
struct Panel {
  int column, depth;
  int a_depth_pitch, b_row_pitch;  // as in MatMulShape
  int tile_index;                  // how many tiles in a row have already used this panel
  int tile_count;                  // how many use it in all
};

// Reads packed floats (see tile.hpp). If `b_row_pitch` is not zero, it reads an unpacked matrix
// instead, whose rows must be contiguous and fill whole vectors.
struct FloatWeights {
  const float* data;

  template <class T>
  GB_INLINE void accumulate(T& tile, const Runs<T>& a, Panel p) const {
    const float* first = data + p.column * (p.b_row_pitch ? 1 : p.depth);
    tile.accumulate(a, p.a_depth_pitch, first, p.b_row_pitch ? p.b_row_pitch : T::kColumns,
                    p.depth);
  }
};

// Reads packed floats that are too large for the cache. `kShares` tiles use each panel, and
// prefetch the next.
template <int kShares>
struct PrefetchedWeights {
  const float* data;

  template <class T>
  GB_INLINE void accumulate(T& tile, const Runs<T>& a, Panel p) const {
    PanelPrefetcher<T, kShares>(data + p.column * p.depth, p.depth, p.tile_index)
        .accumulate(tile, a, p.a_depth_pitch, p.depth);
  }
};

// Reads packed floats for a product with one row, and splits the depth (split-K). A tile of few
// vectors reads several parts of its panel at once. That hides the latency of its few sums, and
// gets more bandwidth from memory than one stream does.
struct SplitKWeights {
  const float* data;

  template <int kVectors>
  GB_INLINE void accumulate(Tile<1, kVectors>& tile, const float* const (&a)[1], Panel p) const {
    constexpr int kParts = kVectors <= 3 ? 4 : kVectors <= 7 ? 2 : 1, kColumns = kVectors * kLanes;
    const float* first = data + p.column * p.depth;
    const int length = p.depth / kParts, done = length * kParts;
    Tile<1, kVectors> parts[kParts];
    for (ptrdiff_t k = 0; k < length; ++k) {
      GB_UNROLL
      for (int i = 0; i < kParts; ++i) {
        const ptrdiff_t row = k + i * length;
        parts[i].accumulate({a[0] + row * p.a_depth_pitch}, 0, first + row * kColumns, 0, 1);
      }
    }
    tile = parts[0];
    if (done < p.depth) {
      tile.accumulate({a[0] + done * p.a_depth_pitch}, p.a_depth_pitch, first + done * kColumns,
                      kColumns, p.depth - done);
    }
    GB_UNROLL
    for (int i = kVectors; i < kParts * kVectors; ++i) {
      tile.sums[i % kVectors] += parts[i / kVectors].sums[i % kVectors];
    }
  }
};

// Reads packed floats for a number of rows that is known only at run time. One row is split along
// its depth. With `kPrefetches`, several tiles prefetch as `PrefetchedWeights` does.
template <bool kPrefetches>
struct AnyRowsWeights {
  const float* data;

  template <class T>
  GB_INLINE void accumulate(T& tile, const Runs<T>& a, Panel p) const {
    const float* panel = data + p.column * p.depth;
    if constexpr (T::kRows == 1) {
      SplitKWeights{data}.accumulate(tile, a, p);
    } else if constexpr (kPrefetches) {
      PanelPrefetcher<T, kAnyShares>(panel, p.depth, p.tile_index, p.tile_count)
          .accumulate(tile, a, p.a_depth_pitch, p.depth);
    } else {
      tile.accumulate(a, p.a_depth_pitch, panel, T::kColumns, p.depth);
    }
  }
};

}  // namespace
}  // namespace gb
