// Scalar kernels that go through each row in order: a scan (CumSum and the like) and a partial sort
// (TopK). They read their input through a generated functor (see map.hpp), so it may have any
// strides.
#pragma once

#include "map.hpp"

namespace gb {
namespace {

// Passes the epilogue each element combined with all before it. Rows must not be empty.
template <class Shape, class Combine, class Term, class Epilogue>
GB_KERNEL void scan(Shape shape, Combine combine, Term term, Epilogue epilogue) {
  const LoopShape s = *shape;
  for (int row = 0; row < s.rows; ++row) {
    auto total = term(row, 0, One{});
    epilogue(row, 0, One{}, total);
    for (int column = 1; column < s.columns; ++column) {
      total = combine(total, term(row, column, One{}));
      epilogue(row, column, One{}, total);
    }
  }
}

struct SortShape {
  int rows, columns, kept;
};

// NaN counts as larger than any number.
template <bool kDescending, class T>
GB_INLINE bool precedes(T a, T b) {
  const T low = kDescending ? b : a, high = kDescending ? a : b;
  return low < high || (high != high && low == low);
}

// Puts `item` at `heap[at]`, then moves it down until no child sorts after it.
template <class Before>
inline void sift_down(int64_t* heap, int size, int at, int64_t item, Before before) {
  for (int child = 2 * at + 1; child < size; at = child, child = 2 * at + 1) {
    if (child + 1 < size && before(heap[child], heap[child + 1])) ++child;
    if (!before(item, heap[child])) break;
    heap[at] = heap[child];
  }
  heap[at] = item;
}

// Writes the column indices of each row's first `kept` keys in sorted order, to a dense `out`.
// `kept` is from 1 to `columns`, and the sort is stable. `out` doubles as a heap of the best keys
// so far, so a row takes O(columns * log(kept)) time.
template <bool kDescending, class Shape, class Key>
GB_KERNEL void sort(Shape shape, Key key, int64_t* out) {
  const SortShape s = *shape;
  for (int row = 0; row < s.rows; ++row, out += s.kept) {
    const auto key_at = [&](int64_t i) GB_INLINED { return key(row, static_cast<int>(i), One{}); };
    const auto before = [&](int64_t a, int64_t b) GB_INLINED {
      return a < b ? !precedes<kDescending>(key_at(b), key_at(a))
                   : precedes<kDescending>(key_at(a), key_at(b));
    };
    for (int i = s.kept - 1; i >= 0; --i) sift_down(out, s.kept, i, i, before);
    auto worst = key_at(out[0]);
    for (int column = s.kept; column < s.columns; ++column) {
      if (precedes<kDescending>(key_at(column), worst)) {
        sift_down(out, s.kept, 0, column, before);
        worst = key_at(out[0]);
      }
    }
    for (int size = s.kept - 1; size > 0; --size) {
      const int64_t displaced = out[size];
      out[size] = out[0];
      sift_down(out, size, 0, displaced, before);
    }
  }
}

}  // namespace
}  // namespace gb
