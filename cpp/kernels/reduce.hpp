// Reductions. The elements come from a generated functor `term` (see map.hpp), and are combined by
// a generated `combine(a, b)`, starting from `identity`.
//
// Elements are combined in blocks, and then the blocks with each other. So the rounding error of a
// long sum grows with the length of a block, not with that of the sum.
#pragma once

#include "integer_vector.hpp"
#include "tasks.hpp"

namespace gb {
namespace {

constexpr int kReduceBlock = 256;

// The term has `rows * depth` rows of `columns`; each run of `depth` rows gives one row of results.
struct ReduceShape {
  int rows, depth, columns;
};

// Combines `term(0) .. term(count - 1)`, in four chains to hide the latency of `combine`.
template <class T, class Combine, class Term>
GB_INLINE T combine_all(int count, T identity, Combine combine, Term term) {
  T total = identity;
  GB_NO_UNROLL
  for (int first = 0; first < count; first += kReduceBlock) {
    const int end = at_most(first + kReduceBlock, count);
    T chains[4] = {identity, identity, identity, identity};
    int i = first;
    if constexpr (kLanes > 1) {
      GB_NO_UNROLL
      for (; i + 4 <= end; i += 4) {
        GB_UNROLL
        for (int c = 0; c < 4; ++c) chains[c] = combine(chains[c], term(i + c));
      }
      chains[0] = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
    }
    for (; i < end; ++i) chains[0] = combine(chains[0], term(i));
    total = combine(total, chains[0]);
  }
  return total;
}

// Combines `count` floats lane by lane. `term(first, lanes)` loads them.
template <class Combine, class Term>
GB_INLINE Vec combine_run(int count, float identity, Combine combine, Term term) {
  Vec total = combine_all(count / kLanes, splat(identity), combine,
                          [&](int i) GB_INLINED { return term(i * kLanes, Whole{}); });
  if constexpr (kLanes > 1) {
    const Part rest{count % kLanes};
    if (rest.count) {
      total = combine(total, fill_rest(term(count - rest.count, rest), rest, identity));
    }
  }
  return total;
}

// Does what `combine_all` does in one chain, for terms that are long computations themselves.
template <class T, class Combine, class Term>
GB_INLINE T combine_serially(int count, T identity, Combine combine, Term term) {
  T total = identity, block = identity;
  GB_NO_UNROLL
  for (int i = 0; i < count; ++i) {
    block = combine(block, term(i));
    if (count > kReduceBlock && i % kReduceBlock == 0) {
      total = combine(total, block);
      block = identity;
    }
  }
  return count > kReduceBlock ? combine(total, block) : block;
}

// Reduces over both the depth and the columns, which gives one result for each row.
template <class T, class Shape, class Combine, class Term, class Epilogue>
GB_KERNEL void reduce_rows(Shape shape, T identity, Combine combine, Term term, Epilogue epilogue) {
  const ReduceShape s = *shape;
  const auto own = task_of(shape).part(s.rows);
  GB_TASK_LOOP
  for (int row = own.first; row < own.end(s.rows); ++row) {
    const auto line = [&](int i) GB_INLINED {
      const int at = row * s.depth + i;
      if constexpr (Term::kVectorized) {
        const auto run = [&](int column, auto lanes) GB_INLINED { return term(at, column, lanes); };
        return combine_run(s.columns, identity, combine, run);
      } else {
        const auto one = [&](int column) GB_INLINED { return term(at, column, One{}); };
        return combine_all(s.columns, identity, combine, one);
      }
    };
    if constexpr (Term::kVectorized) {
      const Vec total = combine_serially(s.depth, splat(identity), combine, line);
      epilogue(row, 0, One{}, reduce_lanes(total, combine));
    } else {
      epilogue(row, 0, One{}, combine_serially(s.depth, identity, combine, line));
    }
  }
}

// Passes a vector of results to the epilogue, one at a time if the epilogue is not vectorized.
template <class Epilogue, class Lanes, class V>
GB_INLINE void finish_columns(const Epilogue& epilogue, int row, int column, Lanes lanes, V totals) {
  if constexpr (Epilogue::kVectorized) {
    epilogue(row, column, lanes, totals);
  } else if constexpr (sizeof(V) > sizeof(float)) {
    for (int i = 0; i < lanes.count; ++i) epilogue(row, column + i, One{}, totals[i]);
  } else {
    epilogue(row, column, One{}, totals);
  }
}

// Sets each `totals[v]` to the combination of `term(0, v) .. term(count - 1, v)`.
template <class V, int kWidth, class Combine, class Term>
GB_INLINE void combine_side_by_side(V (&totals)[kWidth], int count, V identity, Combine combine,
                                    Term term) {
  for (V& total : totals) total = identity;
  GB_NO_UNROLL
  for (int first = 0; first < count; first += kReduceBlock) {
    const int end = at_most(first + kReduceBlock, count);
    V block[kWidth];
    GB_UNROLL
    for (int v = 0; v < kWidth; ++v) block[v] = identity;
    GB_NO_UNROLL
    for (int i = first; i < end; ++i) {
      GB_UNROLL
      for (int v = 0; v < kWidth; ++v) block[v] = combine(block[v], term(i, v));
    }
    GB_UNROLL
    for (int v = 0; v < kWidth; ++v) totals[v] = combine(totals[v], block[v]);
  }
}

// Reduces over the depth and keeps the columns. It works on `kWidth` vectors of columns at a time.
template <int kWidth, class T, class Shape, class Combine, class Term, class Epilogue>
GB_KERNEL void reduce_columns(Shape shape, T identity, Combine combine, Term term,
                              Epilogue epilogue) {
  const ReduceShape s = *shape;
  const int wide = kWidth > 1 ? s.columns - s.columns % (kWidth * kLanes) : 0;
  const auto own = task_of(shape).part(s.rows);
  GB_TASK_LOOP
  for (int row = own.first; row < own.end(s.rows); ++row) {
    if constexpr (kWidth > 1) {
      GB_NO_UNROLL
      for (int column = 0; column < wide; column += kWidth * kLanes) {
        const auto one = [&](int i, int v) GB_INLINED {
          return term(row * s.depth + i, column + v * kLanes, Whole{});
        };
        decltype(splat(identity)) totals[kWidth];
        combine_side_by_side(totals, s.depth, splat(identity), combine, one);
        for (int v = 0; v < kWidth; ++v) {
          finish_columns(epilogue, row, column + v * kLanes, Whole{}, totals[v]);
        }
      }
    }
    for_each_vector(s.columns - wide, [&](int past, auto lanes) GB_INLINED {
      const int column = wide + past;
      const auto one = [&](int i) GB_INLINED { return term(row * s.depth + i, column, lanes); };
      const auto totals = combine_all(s.depth, splat(identity), combine, one);
      finish_columns(epilogue, row, column, lanes, totals);
    });
  }
}

}  // namespace
}  // namespace gb
