// Attention over a key-value cache, for a step whose number of tokens is known only at run time.
//
// A block of tokens goes to `attention`, which needs a transposed copy of the keys. That would take
// a single token longer than its arithmetic, so its `kRows` rows read the cache in place instead.
// Positions are then the outer loop, because a cache is stored in that order.
#pragma once

#include "attention.hpp"

namespace gb {
namespace {

// The values of this many positions stay in the CPU's L1 cache while all columns read them.
constexpr int kCachePositions = 16;

// The keys or the values. Those of one head at one position are contiguous.
struct CachedEntries {
  const float* data;
  int head_pitch, position_pitch;
};

// Stores each head's rows of queries x keys.
template <int kRows>
GB_INLINE void score_in_place(const MatMulShape& s, const float* queries, CachedEntries keys,
                              float* scores) {
  const auto add = [](Vec a, Vec b) GB_INLINED { return a + b; };
  GB_NO_UNROLL
  for (int position = 0; position < s.columns; ++position) {
    GB_NO_UNROLL
    for (int head = 0; head < s.batch; ++head) {
      const float* key = keys.data + position * keys.position_pitch + head * keys.head_pitch;
      const float* query = queries + head * s.a_batch_pitch;
      Vec sums[kRows] = {};
      for (int k = 0; k < s.depth; k += kLanes) {
        prefetch(key, k + kCachePositions * keys.position_pitch);
        GB_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r] += load(query + r * s.a_row_pitch + k, Whole{}) * load(key + k, Whole{});
        }
      }
      GB_UNROLL
      for (int r = 0; r < kRows; ++r) {
        scores[(head * kRows + r) * s.columns + position] = reduce_lanes(sums[r], add);
      }
    }
  }
}

// Adds one vector's columns of weights x values, over the positions from `first` to `end`.
template <int kRows>
GB_INLINE void weigh_in_place(const MatMulShape& s, const float* weights, const float* values,
                              int position_pitch, int first, int end, float* out) {
  Vec sums[kRows] = {};
  for (int position = first; position < end; ++position) {
    prefetch(values, (position + kCachePositions) * position_pitch);
    const Vec value = load(values + position * position_pitch, Whole{});
    GB_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r] += splat(weights[r * s.depth + position]) * value;
  }
  GB_UNROLL
  for (int r = 0; r < kRows; ++r) {
    float* total = out + r * s.columns;
    store(total, first == 0 ? sums[r] : load(total, Whole{}) + sums[r], Whole{});
  }
}

// Keys and values must fill whole vectors. `scores` must also hold
// `kRows` rows for every head, and `sums` that many rows of the result.
template <int kRows, class KeyTiles, class ValueTiles, class Shape, class Keys, class Values,
          class Score, class Epilogue>
GB_KERNEL void cache_attention(Shape shape, const float* queries, Keys keys, Values values,
                               float* scores, Score score, Epilogue epilogue,
                               CachedEntries cached_keys, CachedEntries cached_values,
                               float* sums) {
  const AttentionShape& s = *shape;
  if (s.keys.rows != kRows || s.keys.columns == 0) {
    return attention<KeyTiles, ValueTiles>(shape, queries, keys, values, scores, score, epilogue);
  }
  const int rows = s.keys.batch * kRows, positions = s.keys.columns, width = s.values.columns;
  score_in_place<kRows>(s.keys, queries, cached_keys, scores);
  GB_NO_UNROLL
  for (int row = 0; row < rows; ++row) {
    float* run = scores + row * positions;
    for_each_vector(positions, [&](int i, auto lanes) GB_INLINED {
      store(run + i, score(row, i, lanes, load(run + i, lanes)), lanes);
    });
  }
  softmax_rows(rows, positions, scores, scores);
  GB_NO_UNROLL
  for (int first = 0; first < positions; first += kCachePositions) {
    GB_NO_UNROLL
    for (int head = 0; head < s.keys.batch; ++head) {
      GB_NO_UNROLL
      for (int column = 0; column < width; column += kLanes) {
        weigh_in_place<kRows>(s.values, scores + head * kRows * positions,
                              cached_values.data + head * cached_values.head_pitch + column,
                              cached_values.position_pitch, first,
                              at_most(first + kCachePositions, positions),
                              sums + head * kRows * width + column);
      }
    }
  }
  GB_NO_UNROLL
  for (int row = 0; row < rows; ++row) {
    GB_NO_UNROLL
    for (int column = 0; column < width; column += kLanes) {
      epilogue(row, column, Whole{}, load(sums + row * width + column, Whole{}));
    }
  }
}

}  // namespace
}  // namespace gb
