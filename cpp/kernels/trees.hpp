// Tree ensembles: walks each tree, combines the leaves' weights, and chooses a class.
//
// Floats are compared by their keys, which are integers in the same order. Weights are added in the
// order of the trees, with IEEE rounding whether or not there is an FPU. So ties between classes
// fall the same way on every target.
#pragma once

#include "integer_floats.hpp"

// Trees that are written as branches gain nothing from the copies that optimizing for speed makes.
#if defined(__clang__)
#define GB_COMPACT __attribute__((cold, noinline))
#else
#define GB_COMPACT
#endif
// This makes Thumb code load each integer threshold in one short instruction, and not two long ones.
#if defined(__clang__) && defined(__thumb__)
#define GB_SMALLEST GB_COMPACT __attribute__((minsize))
#else
#define GB_SMALLEST GB_COMPACT
#endif

namespace gb {
namespace {

enum TreeAggregate { kTreeSum, kTreeMin, kTreeMax };
enum TreeTransform { kNoTransform, kSoftmaxTransform, kLogisticTransform };
// A classifier of two classes may have only the second's score, which is summed in the first place.
enum TreeOneScore { kScoreForEach, kOneMargin, kOneProbability };
// The code that combines the weights returns this, or else the position of the largest sum.
struct UnknownBest {};

// The offset of each table in bytes, or -1 for one that is not needed.
struct TreeOffsets {
  int labels;         // for each class, if that differs from its position
  int thresholds;     // for each split, the first key that goes right
  int weights, base;  // The base has a term for each target.
  int roots;          // for each tree, its first split
  int first_leaves;   // for each tree, unless all share their leaves
  int first_weights;  // for each leaf and one more, unless every leaf has one weight
  int features;       // for each split
  int targets;        // for each weight
  int links;          // for each split, the left one and the right one
  int missing_left;   // for each split, a bit that sends NaN to the left
};

// A link is the distance to the next split. From `first_leaf_link` on, it counts its tree's leaves.
struct TreesShape {
  int rows, row_pitch, trees, targets, first_leaf_link, aggregate, transform, one_score;
  TreeOffsets at;
};

template <class Real>
struct FloatFormat {
  using Word = uint32_t;
  static constexpr Word kInfinite = kInfinityBits;
};
template <>
struct FloatFormat<double> {
  using Word = uint64_t;
  static constexpr Word kInfinite = uint64_t{0x7FF} << 52;
};

// Returns a float's position among all floats in order, from 0 for minus infinity. -0 comes just
// before +0, and NaNs of both signs come last.
template <class Real>
GB_INLINE auto order_key(Real x) {
  using Word = typename FloatFormat<Real>::Word;
  constexpr int kTop = 8 * sizeof(Word) - 1;
  constexpr Word kSign = Word{1} << kTop, kNansOfOneSign = kSign - FloatFormat<Real>::kInfinite - 1;
  const Word bits = bit_cast<Word>(x);
  return (bits ^ ((Word{0} - (bits >> kTop)) | kSign)) - kNansOfOneSign;
}

template <bool kHasFpu, class Score>
GB_INLINE Score add_scores(Score a, Score b) {
  if constexpr (kHasFpu || sizeof(Score) != sizeof(float)) {
    return a + b;
  } else {
    return from_bits(add_float_bits(to_bits(a), to_bits(b)));
  }
}

GB_INLINE float negated(float x) { return from_bits(to_bits(x) ^ kSignBit); }

// Copies features, with these bits in place of each NaN.
GB_INLINE const float* with_nans_as(uint32_t bits, const float* x, int count, float* copy) {
  GB_NO_UNROLL
  for (int i = 0; i < count; ++i) {
    copy[i] = from_bits(to_bits(x[i]) << 1 > kInfinityBits << 1 ? bits : to_bits(x[i]));
  }
  return copy;
}

// Returns the position of the first of the largest scores.
GB_INLINE int best_score(const float* scores, int count) {
  int best = 0;
  uint32_t largest = order_key(scores[0]);
  for (int i = 1; i < count; ++i) {
    if (const uint32_t key = order_key(scores[i]); key > largest) largest = key, best = i;
  }
  return best;
}

GB_INLINE int best_of(int known, const float*, int) { return known; }
GB_INLINE int best_of(UnknownBest, const float* scores, int count) {
  return best_score(scores, count);
}

template <bool kHasFpu>
void softmax_of_scores(float* scores, int count) {
  const float shift = negated(scores[best_score(scores, count)]);
  float total = 0;
  for (int i = 0; i < count; ++i) {
    scores[i] = from_bits(exp_of_negative_bits(to_bits(add_scores<kHasFpu>(scores[i], shift))));
    total = add_scores<kHasFpu>(total, scores[i]);
  }
  for (int i = 0; i < count; ++i) {
    if constexpr (kHasFpu) {
      scores[i] /= total;
    } else {
      scores[i] = from_bits(divide_float_bits(to_bits(scores[i]), to_bits(total)));
    }
  }
}

// Turns the sums into the model's scores, and returns the position of the class that they choose.
template <bool kHasFpu, class Known>
GB_INLINE int finish_scores(const TreesShape& s, float* scores, Known known) {
  int best;
  if (s.one_score) {
    const bool is_margin = s.one_score == kOneMargin;
    scores[1] = scores[0];
    best = bit_cast<int32_t>(scores[1]) > bit_cast<int32_t>(is_margin ? 0.0f : 0.5f);
    scores[0] = negated(scores[1]);
    if (!is_margin && !s.transform) scores[0] = add_scores<kHasFpu>(1.0f, scores[0]);
  } else {
    best = best_of(known, scores, s.targets);
  }
  if (s.transform == kSoftmaxTransform) softmax_of_scores<kHasFpu>(scores, s.targets);
  for (int i = 0; s.transform == kLogisticTransform && i < s.targets; ++i) {
    float pair[] = {scores[i], 0};
    softmax_of_scores<kHasFpu>(pair, 2);
    scores[i] = pair[0];
  }
  return best;
}

template <class T>
GB_INLINE const T* tree_table(const uint8_t* tables, int offset) {
  return reinterpret_cast<const T*>(tables + offset);
}

// Combines the weights of the leaves that a row reaches. The types are those of the tables.
template <class Index, class Feature, class Link, bool kHasFpu>
struct WalkTables {
  template <class Real>
  GB_INLINE static int leaf_from(int split, const TreesShape& s, const uint8_t* tables,
                                 const Real* x) {
    using Word = typename FloatFormat<Real>::Word;
    for (;;) {
      const Word key = order_key(x[tree_table<Feature>(tables, s.at.features)[split]]);
      bool is_right = key >= tree_table<Word>(tables, s.at.thresholds)[split];
      if (s.at.missing_left >= 0 && key > 2 * FloatFormat<Real>::kInfinite + 1) {
        is_right = !(tables[s.at.missing_left + (split >> 3)] >> (split & 7) & 1);
      }
      const Link* links = tree_table<Link>(tables, s.at.links);
      const int link = static_cast<int>(links[2 * split + is_right]);
      if (link >= s.first_leaf_link) return link - s.first_leaf_link;
      split += link;
    }
  }

  template <class Real, class Score>
  GB_INLINE UnknownBest operator()(const TreesShape& s, const uint8_t* tables, const Real* x,
                                   Score* scores) const {
    using Word = typename FloatFormat<Score>::Word;
    const auto index = [&](int offset, int i) GB_INLINED {
      return static_cast<int>(tree_table<Index>(tables, offset)[i]);
    };
    // Under a minimum or a maximum, this NaN marks a target that has no weight yet.
    const Word unset = s.aggregate == kTreeSum ? 0 : ~Word{0};
    const bool has_one_weight = s.at.first_weights < 0;
    const bool has_one_target = s.targets == 1 || s.one_score;
    for (int i = 0; i < s.targets; ++i) scores[i] = bit_cast<Score>(unset);
    GB_NO_UNROLL
    for (int tree = 0; tree < s.trees; ++tree) {
      int leaf = leaf_from(index(s.at.roots, tree), s, tables, x);
      if (s.at.first_leaves >= 0) leaf += index(s.at.first_leaves, tree);
      const int end = has_one_weight ? leaf + 1 : index(s.at.first_weights, leaf + 1);
      for (int i = has_one_weight ? leaf : index(s.at.first_weights, leaf); i < end; ++i) {
        const Score weight = tree_table<Score>(tables, s.at.weights)[i];
        Score& score = scores[has_one_target ? 0 : tree_table<Feature>(tables, s.at.targets)[i]];
        if (s.aggregate == kTreeSum) {
          score = add_scores<kHasFpu>(score, weight);
        } else if (bit_cast<Word>(score) == unset ||
                   (order_key(weight) < order_key(score)) == (s.aggregate == kTreeMin)) {
          score = weight;
        }
      }
    }
    for (int i = 0; unset && i < s.targets; ++i) {
      if (bit_cast<Word>(scores[i]) == unset) scores[i] = 0;
    }
    return {};
  }
};

// Computes `targets` scores for each row of `x`. `combine` is WalkTables, or the same trees written
// as branches. `labels` is null unless the model is a classifier. The compiler is free to inline
// this, so a model's only ensemble pays for no option that it doesn't use.
template <bool kHasFpu, class Shape, class Combine, class Real, class Score>
void tree_ensemble(Shape shape, Combine combine, const Real* x, const uint8_t* tables,
                   Score* scores, [[maybe_unused]] int64_t* labels) {
  const TreesShape s = *shape;
  for (int row = 0; row < s.rows; ++row, x += s.row_pitch, scores += s.targets) {
    [[maybe_unused]] const auto known = combine(s, tables, x, scores);
    for (int i = 0; s.at.base >= 0 && i < s.targets; ++i) {
      scores[i] = add_scores<kHasFpu>(scores[i], tree_table<Score>(tables, s.at.base)[i]);
    }
    if constexpr (sizeof(Score) == sizeof(float)) {
      const int best = finish_scores<kHasFpu>(s, scores, known);
      if (!labels) continue;
      labels[row] = s.at.labels < 0 ? best : tree_table<int64_t>(tables, s.at.labels)[best];
    }
  }
}

}  // namespace
}  // namespace gb
