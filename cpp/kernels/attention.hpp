// Fused attention: softmax(score(queries x keys)) x values, for a block of query rows at a time.
// Only that block's scores are stored. streaming_attention.hpp is faster, but larger.
//
// `queries` is (batch, rows, depth). `keys` and `values` are weight readers (weight_readers.hpp).
// `score` is an epilogue that returns its result, which is where scaling and masking happen.
//
// Both products must have the same batch and rows. `scores` must hold `block_rows` rows of scores.
#pragma once

#include "matmul.hpp"
#include "normalize.hpp"

namespace gb {
namespace {

// The shapes of the product with the keys and of the product with the values.
struct AttentionShape {
  MatMulShape keys, values;
};

// The first product's epilogue. It applies `score` and stores the result in the block's scores.
template <class Score>
struct StoreScores {
  static constexpr bool kCheap = Score::kCheap;
  const Score& score;
  float* scores;
  int first_row, columns;

  template <class Lanes>
  GB_INLINE void operator()(int row, int column, Lanes lanes, Vec sum) const {
    store(scores + row * columns + column, score(first_row + row, column, lanes, sum), lanes);
  }
};

// Keys or values whose layout the tiles can't read. To save RAM, they are copied one head at a
// time, to `rows` that are padded with zeros to whole vectors.
struct CopiedByHead {
  const float* data;
  int depth_pitch, column_pitch;
  float* rows;
};

GB_INLINE FloatWeights batch_item(CopiedByHead b, const MatMulShape& s, int head) {
  const int columns = s.columns, padded = round_up_to_lanes(columns);
  for (int k = 0; k < s.depth; ++k) {
    const float* from = b.data + head * s.b_batch_pitch + k * b.depth_pitch;
    float* to = b.rows + k * s.b_row_pitch;
    for (int i = 0; i < padded; ++i) to[i] = i < columns ? from[i * b.column_pitch] : 0.0f;
  }
  return {b.rows};
}

template <class KeyTiles, class ValueTiles, class Shape, class Keys, class Values, class Score,
          class Epilogue>
GB_KERNEL void attention(Shape shape, const float* queries, Keys keys, Values values, float* scores,
                         Score score, Epilogue epilogue) {
  const AttentionShape& s = *shape;
  MatMulShape scoring = s.keys, weighting = s.values;
  const auto own = task_of(shape).region(s.keys.batch, {s.keys.rows, s.keys.block_rows});
  GB_TASK_LOOP
  for (int head = own.items.first; head < own.items.end(s.keys.batch); ++head) {
    const auto own_keys = batch_item(keys, s.keys, head);
    const auto own_values = batch_item(values, s.values, head);
    GB_TASK_LOOP
    for (int row = own.rows.first; row < own.rows.end(s.keys.rows); row += s.keys.block_rows) {
      const int first = head * s.keys.rows + row, columns = s.keys.columns;
      scoring.rows = weighting.rows = at_most(s.keys.rows - row, s.keys.block_rows);
      multiply<KeyTiles>(scoring, queries + head * s.keys.a_batch_pitch + row * s.keys.a_row_pitch,
                         own_keys, StoreScores<Score>{score, scores, first, columns});
      softmax_rows(scoring.rows, columns, scores, scores);
      multiply<ValueTiles>(weighting, scores, own_values, epilogue, first);
    }
  }
}

}  // namespace
}  // namespace gb
