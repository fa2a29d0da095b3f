// Kernels that work through each row of a generated term in order, one element at a time.
#pragma once

#include "map.hpp"

namespace gb {
namespace {

// Gives the epilogue each element combined with all before it. Rows are not empty.
template <class Shape, class Combine, class Term, class Epilogue>
GB_KERNEL void scan(Shape shape, Combine combine, Term term, Epilogue epilogue) {
  const Grid s = *shape;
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

// Puts `item` in the place of `heap[at]`, then lower until no child comes after it.
template <class Before>
inline void sift(int64_t* heap, int size, int at, int64_t item, Before before) {
  for (int child = 2 * at + 1; child < size; at = child, child = 2 * at + 1) {
    if (child + 1 < size && before(heap[child], heap[child + 1])) ++child;
    if (!before(item, heap[child])) break;
    heap[at] = heap[child];
  }
  heap[at] = item;
}

// The columns of each row's first `kept` keys, from 1 to all; of equal keys, the earlier first.
// The result doubles as a heap of the best so far, so a row takes `columns * log(kept)` steps.
template <bool kDescending, class Shape, class Key>
GB_KERNEL void sort(Shape shape, Key key, int64_t* out) {
  const SortShape s = *shape;
  for (int row = 0; row < s.rows; ++row, out += s.kept) {
    const auto key_at = [&](int64_t i) GB_INLINED { return key(row, static_cast<int>(i), One{}); };
    const auto before = [&](int64_t a, int64_t b) GB_INLINED {
      return a < b ? !precedes<kDescending>(key_at(b), key_at(a))
                   : precedes<kDescending>(key_at(a), key_at(b));
    };
    for (int i = s.kept - 1; i >= 0; --i) sift(out, s.kept, i, i, before);
    auto worst = key_at(out[0]);
    for (int column = s.kept; column < s.columns; ++column) {
      if (precedes<kDescending>(key_at(column), worst)) {
        sift(out, s.kept, 0, column, before);
        worst = key_at(out[0]);
      }
    }
    for (int size = s.kept - 1; size > 0; --size) {
      const int64_t displaced = out[size];
      out[size] = out[0];
      sift(out, size, 0, displaced, before);
    }
  }
}

}  // namespace
}  // namespace gb
