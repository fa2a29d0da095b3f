// A softmax whose rows arrive a block of columns at a time (Milakov and Gimelshein's online
// softmax), for streaming_attention.hpp.
//
// Each block is normalized by the sum over all blocks so far. So the shares never add up to more
// than 1, and a weighted sum of values can't overflow on the way.
#pragma once

#include "normalize.hpp"

namespace gb {
namespace {

constexpr float kLowest = -0x1.fffffep127f;
// `scaled_exp` is exactly 0 for a score that is this far below the peak.
constexpr float kVanishing = 111.0f;

// A few rows of scores. Each has room for whole vectors.
struct ScoreBlock {
  float* data;
  int pitch, rows, columns;
  int first_row, first_column;  // where the block lies, as `score` counts
};

// What each row carries from block to block. All three arrays have room for whole vectors.
struct RunningSoftmax {
  float* peaks;  // the largest score
  float* sums;   // the sum of `scaled_exp(score - peak)`
  float* kept;   // the factor by which the latest block shrinks the earlier blocks' shares
};

// Applies the epilogue `score` to one row in place, and returns the row's largest score. The lanes
// past its end get a score that has no share.
template <class Score>
GB_INLINE float apply_score(const Score& score, ScoreBlock block, int row) {
  // A NaN that this skips still reaches the sum, and so the whole row.
  const auto larger = [](Vec a, Vec b) GB_INLINED { return at_least(a, b); };
  float* run = block.data + row * block.pitch;
  Vec peak = splat(kLowest);
  const auto take = [&](int i, auto lanes) GB_INLINED {
    Vec x = score(block.first_row + row, block.first_column + i, lanes, load(run + i));
    if (lanes.count < kLanes) x = fill_rest(x, Part{lanes.count}, -kInfinity);
    store(run + i, x);
    return x;
  };
  int i = 0;
  GB_NO_UNROLL
  for (; i + 2 * kLanes <= block.columns; i += 2 * kLanes) {
    peak = larger(peak, larger(take(i, Whole{}), take(i + kLanes, Whole{})));
  }
  if (i + kLanes <= block.columns) peak = larger(peak, take(i, Whole{})), i += kLanes;
  if (i < block.columns) peak = larger(peak, take(i, Part{block.columns - i}));
  return reduce_lanes(peak, larger);
}

// Replaces a row's scores with `scaled_exp(score - peak)`, and returns their sum.
GB_INLINE float exponentiate(float* run, int count, float peak) {
  Vec sum = {};
  GB_UNROLL_4
  for (int i = 0; i < count; i += kLanes) {
    const Vec power = scaled_exp(load(run + i) - peak);
    store(run + i, power);
    sum += power;
  }
  return reduce_lanes(sum, [](Vec a, Vec b) GB_INLINED { return a + b; });
}

// Turns a block of up to `kMostRows` rows of products into shares, and updates `running`.
// It calls `meanwhile(row)` for each row, at a time when the caches are idle.
template <int kMostRows, class Score, class Meanwhile>
GB_INLINE void add_to_softmax(const Score& score, ScoreBlock block, RunningSoftmax running,
                              bool is_first, bool is_last, Meanwhile meanwhile) {
  constexpr int kRoom = (kMostRows + kLanes - 1) / kLanes * kLanes;
  const int padded = (block.columns + kLanes - 1) / kLanes * kLanes;
  float peaks[kRoom] = {}, scales[kRoom] = {};
  GB_NO_UNROLL
  for (int row = 0; row < block.rows; ++row) {
    const float peak = apply_score(score, block, row);
    peaks[row] = is_first ? peak : at_least(peak, running.peaks[row]);
  }
  GB_NO_UNROLL
  for (int row = 0; row < block.rows; ++row) {
    meanwhile(row);
    scales[row] = exponentiate(block.data + row * block.pitch, padded, peaks[row]);
  }
  GB_NO_UNROLL
  for (int row = 0; row < block.rows; row += kLanes) {
    const Vec peak = load(peaks + row);
    Vec earlier = {};
    if (!is_first) {
      const Vec shrink = scaled_exp(load(running.peaks + row) - peak) * 0x1p-32f;
      earlier = load(running.sums + row) * shrink;
    }
    const Vec sum = earlier + load(scales + row);
    // While every score is minus infinity, the sum is 0. That is an error only if it stays so.
    const Vec scale = 1.0f / (is_last ? sum : at_least(sum, splat(1.0f)));
    store(scales + row, scale);
    if (!is_first) store(running.kept + row, earlier * scale);
    if (!is_last) store(running.peaks + row, peak), store(running.sums + row, sum);
  }
  GB_NO_UNROLL
  for (int row = 0; row < block.rows; ++row) {
    float* run = block.data + row * block.pitch;
    const float scale = scales[row];
    GB_UNROLL_4
    for (int i = 0; i < padded; i += kLanes) store(run + i, load(run + i) * scale);
  }
}

// Returns how many columns of a block can have a share, given that no product is larger in
// magnitude than `bound`. The others, at the block's end, are hidden by a mask. `score` must never
// decrease when its product increases. `peaks` is null for the first block.
template <class Score>
GB_INLINE int count_visible(const Score& score, ScoreBlock block, const float* peaks, float bound) {
  int visible = 0;
  // The last rows see most under a causal mask, which leaves little to search in the others.
  for (int row = block.rows - 1; row >= 0 && visible < block.columns; --row) {
    const auto limit = [&](int column, auto lanes, float product) GB_INLINED {
      return score(block.first_row + row, block.first_column + column, lanes, splat(product));
    };
    const float floor = peaks ? peaks[row] : lane(limit(0, Part{1}, -bound), 0);
    // This is 1 in each lane that may have a share, as a NaN does.
    const auto shows = [&](int column, auto lanes) GB_INLINED {
      return limit(column, lanes, bound) - floor < -kVanishing ? Vec{} : splat(1.0f);
    };
    const auto any = [](Vec x) GB_INLINED {
      return reduce_lanes(x, [](Vec a, Vec b) GB_INLINED { return a + b; }) > 0;
    };
    const Part rest{block.columns % kLanes};
    int end = block.columns - rest.count;
    if (rest.count && any(fill_rest(shows(end, rest), rest, 0.0f))) return block.columns;
    Vec seen = {};
    GB_NO_UNROLL
    for (int i = visible; i < end; i += kLanes) seen += shows(i, Whole{});
    if (!any(seen)) continue;
    while (!any(shows(end - kLanes, Whole{}))) end -= kLanes;
    visible = end;
  }
  return visible;
}

}  // namespace
}  // namespace gb
