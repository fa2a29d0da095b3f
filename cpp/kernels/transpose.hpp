// A tiled transpose with fused element-wise code, for a map whose input and output are contiguous
// along different axes. It exists only for CPUs with vectors.
//
// Square tiles of floats are read along one axis by the functor `term`, transposed in registers,
// and written along the other axis by the epilogue.
#pragma once

#include "tasks.hpp"

namespace gb {
namespace {

#if GB_LANES > 1

// The term has `count * height` rows of `width`, and the epilogue `count * width` rows of `height`.
struct TransposeShape {
  int count, height, width;
};

// Tiles are visited in bands this many elements wide, so that cache lines are used up once fetched.
constexpr int kTransposeBand = 16;

// Lane `i` of the result is lane `Pattern::source(i)` of the concatenation of `a` and `b`.
template <class Pattern, int... kSources, class V>
GB_INLINE V shuffled(V a, V b) {
  if constexpr (sizeof...(kSources) < kLanes) {
    return shuffled<Pattern, kSources..., Pattern::source(sizeof...(kSources))>(a, b);
  } else {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, kSources...);
#else
    return __builtin_shuffle(a, b, Mask{kSources...});
#endif
  }
}

// A shuffle pattern. From each pair of runs of `kRun` lanes it takes the first run, or the second,
// first from `a` and then from `b`.
template <int kRun, bool kSecond>
struct AlternateRuns {
  static constexpr int source(int i) {
    return (i & ~kRun) + (kSecond ? kRun : 0) + (i & kRun ? kLanes : 0);
  }
};

// Transposes a tile by swapping the off-diagonal blocks of every square of `2 * kRun` lanes, and
// then those of ever larger squares.
template <int kRun = 1, class V>
GB_INLINE void transpose_tile(V (&tile)[kLanes]) {
  if constexpr (kRun < kLanes) {
    GB_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      if (row & kRun) continue;
      const V upper = tile[row], lower = tile[row + kRun];
      tile[row] = shuffled<AlternateRuns<kRun, false>>(upper, lower);
      tile[row + kRun] = shuffled<AlternateRuns<kRun, true>>(upper, lower);
    }
    transpose_tile<2 * kRun>(tile);
  }
}

// Calls `body(i)` for each lane. The loop is unrolled if the body is cheap.
template <bool kCheap, class Lanes, class Body>
GB_INLINE void for_each_lane(Lanes lanes, Body body) {
  if constexpr (kCheap) {
    GB_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i < lanes.count) body(i);
    }
  } else {
    GB_NO_UNROLL
    for (int i = 0; i < lanes.count; ++i) body(i);
  }
}

template <class Shape, class Term, class Epilogue>
GB_KERNEL void transpose(Shape shape, Term term, Epilogue epilogue) {
  const TransposeShape s = *shape;
  const auto own = own_items(shape, s.count, s.height);
  GB_TASK_LOOP
  for (int n = own.items.first; n < own.items.end(s.count); ++n) {
    const auto move_tile = [&](int y, auto down, int x, auto across) GB_INLINED {
      Vec tile[kLanes] = {};
      for_each_lane<Term::kCheap>(
          down, [&](int i) GB_INLINED { tile[i] = term(n * s.height + y + i, x, across); });
      transpose_tile(tile);
      for_each_lane<Epilogue::kCheap>(
          across, [&](int i) GB_INLINED { epilogue(n * s.width + x + i, y, down, tile[i]); });
    };
    const auto band = [&](int first, int end, auto across) GB_INLINED {
      for_each_vector(own.columns, s.height, [&](int y, auto down) GB_INLINED {
        GB_NO_UNROLL
        for (int x = first; x < end; x += kLanes) move_tile(y, down, x, across);
      });
    };
    const int whole = s.width - s.width % kLanes;
    GB_NO_UNROLL
    for (int x = 0; x < whole; x += kTransposeBand) {
      band(x, x + kTransposeBand < whole ? x + kTransposeBand : whole, Whole{});
    }
    if (whole < s.width) band(whole, s.width, Part{s.width - whole});
  }
}

#endif

}  // namespace
}  // namespace gb
