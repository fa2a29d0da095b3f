// Attention for the few query rows of one token, over a key-value cache or an encoder's keys.
//
// `attention` needs a transposed copy of the keys, which would take a single token longer than its
// arithmetic. This kernel reads the keys and values in place. They usually come from main memory,
// where one core gets twice the bandwidth from several streams as from one. So it divides the
// positions into `kParts` runs, and reads those side by side.
#pragma once

#include "normalize.hpp"
#include "tasks.hpp"
#include "transpose.hpp"

namespace gb {
namespace {

struct CacheAttentionShape {
  int heads, positions, depth, width;  // `depth` and `width` are multiples of kLanes
  int query_head_pitch, query_row_pitch;
  int key_head_pitch, key_position_pitch;
  int value_head_pitch, value_position_pitch;
};

template <int kValue>
struct Parts {
  static constexpr int count = kValue;
};

// Calls `body(parts, head, position, spacing)` for all heads and positions, in the order in which
// they lie in memory. Each call takes `parts.count` positions, which are `spacing` apart.
template <int kParts, class Body>
GB_INLINE void for_each_entry(const CacheAttentionShape& s, bool heads_are_outer, Body body) {
  const int spacing = s.positions / kParts, run = heads_are_outer ? spacing : 1;
  GB_NO_UNROLL
  for (int first = 0; first < spacing; first += run) {
    GB_NO_UNROLL
    for (int head = 0; head < s.heads; ++head) {
      GB_NO_UNROLL
      for (int i = 0; i < run; ++i) body(Parts<kParts>{}, head, first + i, spacing);
    }
  }
  GB_NO_UNROLL
  for (int position = spacing * kParts; position < s.positions; ++position) {
    GB_NO_UNROLL
    for (int head = 0; head < s.heads; ++head) body(Parts<1>{}, head, position, 0);
  }
}

// Returns a vector whose lane `i` is the sum of the lanes of `sums[i]`, for `i` below `kCount`.
// Each round adds the halves of two vectors at once. `kCount` is a power of two.
template <int kCount, int kRun = 1>
GB_INLINE Vec sum_each(Vec* sums) {
#if GB_LANES > 1
  if constexpr (kRun < kLanes) {
    GB_UNROLL
    for (int i = 0; i < kCount; i += 2 * kRun) {
      const Vec a = sums[i], b = sums[kRun < kCount ? i + kRun : i];
      sums[i] =
          shuffled<AlternateRuns<kRun, false>>(a, b) + shuffled<AlternateRuns<kRun, true>>(a, b);
    }
    return sum_each<kCount, 2 * kRun>(sums);
  }
#endif
  return sums[0];
}

// Stores queries x keys, as (heads, kRows, positions).
template <int kRows, int kParts>
GB_INLINE void score_in_place(const CacheAttentionShape& s, const float* queries, const float* keys,
                              float* scores) {
  const auto body = [&](auto parts, int head, int position, int spacing) GB_INLINED {
    constexpr int kCount = decltype(parts)::count;
    const float* key = keys + head * s.key_head_pitch + position * s.key_position_pitch;
    const float* query = queries + head * s.query_head_pitch;
    Vec sums[kRows][kCount] = {};
    GB_NO_UNROLL
    for (int k = 0; k < s.depth; k += kLanes) {
      GB_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const Vec entry = load(key + i * spacing * s.key_position_pitch + k);
        GB_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r][i] += load(query + r * s.query_row_pitch + k) * entry;
        }
      }
    }
    GB_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* first = scores + (head * kRows + r) * s.positions + position;
      store(first, sum_each<kCount>(sums[r]), parts, spacing);
    }
  };
  for_each_entry<kParts>(s, s.key_head_pitch > s.key_position_pitch, body);
}

// Adds weights x values to `sums`, which is (heads, kRows, width).
template <int kRows, int kParts>
GB_INLINE void weigh_in_place(const CacheAttentionShape& s, const float* weights,
                              const float* values, float* sums) {
  const auto body = [&](auto parts, int head, int position, int spacing) GB_INLINED {
    constexpr int kCount = decltype(parts)::count;
    const float* value = values + head * s.value_head_pitch + position * s.value_position_pitch;
    Vec factors[kRows * kCount];
    GB_UNROLL
    for (int i = 0; i < kRows * kCount; ++i) {
      const int row = head * kRows + i / kCount;
      factors[i] = splat(weights[row * s.positions + position + i % kCount * spacing]);
    }
    GB_NO_UNROLL
    for (int column = 0; column < s.width; column += kLanes) {
      Vec totals[kRows];
      float* first = sums + head * kRows * s.width + column;
      GB_UNROLL
      for (int r = 0; r < kRows; ++r) totals[r] = load(first + r * s.width);
      GB_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const Vec entry = load(value + i * spacing * s.value_position_pitch + column);
        GB_UNROLL
        for (int r = 0; r < kRows; ++r) totals[r] += factors[r * kCount + i] * entry;
      }
      GB_UNROLL
      for (int r = 0; r < kRows; ++r) store(first + r * s.width, totals[r]);
    }
  };
  for_each_entry<kParts>(s, s.value_head_pitch > s.value_position_pitch, body);
}

// Each head has `kRows` queries. `score` is as for `attention`. The scratch `scores` is
// (heads, kRows, positions), and `sums` is (heads, kRows, width). `kParts` is at most kLanes.
template <int kRows, int kParts, class Shape, class Score, class Epilogue>
GB_KERNEL void cache_attention(Shape shape, const float* queries, const float* keys,
                               const float* values, float* scores, float* sums, Score score,
                               Epilogue epilogue) {
  CacheAttentionShape s = *shape;
  const auto own = task_of(shape).part(s.heads);
  s.heads = own.end(s.heads) - own.first;
  const int first_row = own.first * kRows, rows = s.heads * kRows;
  if (rows == 0) return;
  score_in_place<kRows, kParts>(s, queries + own.first * s.query_head_pitch,
                                keys + own.first * s.key_head_pitch, scores);
  GB_NO_UNROLL
  for (int row = 0; row < rows; ++row) {
    float* run = scores + row * s.positions;
    for_each_vector(s.positions, [&](int i, auto lanes) GB_INLINED {
      store(run + i, score(first_row + row, i, lanes, load(run + i, lanes)), lanes);
    });
  }
  softmax_rows(rows, s.positions, scores, scores);
  for (int i = 0; i < rows * s.width; i += kLanes) store(sums + i, Vec{});
  weigh_in_place<kRows, kParts>(s, scores, values + own.first * s.value_head_pitch, sums);
  GB_NO_UNROLL
  for (int row = 0; row < rows; ++row) {
    GB_NO_UNROLL
    for (int column = 0; column < s.width; column += kLanes) {
      epilogue(first_row + row, column, Whole{}, load(sums + row * s.width + column));
    }
  }
}

}  // namespace
}  // namespace gb
