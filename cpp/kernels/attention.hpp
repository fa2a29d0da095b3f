// Fused attention: softmax(score(queries x keys)) x values, for a block of query rows at a time.
// Only that block's scores are stored, so they stay in the cache.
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

template <class KeyTiles, class ValueTiles, class Shape, class Keys, class Values, class Score,
          class Epilogue>
GB_KERNEL void attention(Shape shape, const float* queries, Keys keys, Values values, float* scores,
                         Score score, Epilogue epilogue) {
  const AttentionShape& s = *shape;
  MatMulShape scoring = s.keys, weighting = s.values;
  const auto own = task_of(shape).region(s.keys.batch, {s.keys.rows, s.keys.block_rows});
  GB_TASK_LOOP
  for (int head = own.items.first; head < own.items.end(s.keys.batch); ++head) {
    GB_TASK_LOOP
    for (int row = own.rows.first; row < own.rows.end(s.keys.rows); row += s.keys.block_rows) {
      const int first = head * s.keys.rows + row, columns = s.keys.columns;
      scoring.rows = weighting.rows = at_most(s.keys.rows - row, s.keys.block_rows);
      multiply<KeyTiles>(scoring, queries + head * s.keys.a_batch_pitch + row * s.keys.a_row_pitch,
                         batch_item(keys, s.keys, head),
                         StoreScores<Score>{score, scores, first, columns});
      softmax_rows(scoring.rows, columns, scores, scores);
      multiply<ValueTiles>(weighting, scores, batch_item(values, s.values, head), epilogue, first);
    }
  }
}

}  // namespace
}  // namespace gb
