// The loops that run generated element-wise code, and the calling convention of that code.
//
// A generated functor (see `schedule/functors.py`) sees a tensor as rows and columns, and does its
// own loads and stores. It is called as `f(row, column, lanes)`. An epilogue is a functor that also
// takes a kernel's result: `f(row, column, lanes, result)`. If the functor is `kVectorized`,
// `lanes` is Whole or Part; otherwise it is One. `kCheap` says that its code is short enough to
// unroll.
#pragma once

#include "tasks.hpp"

namespace gb {
namespace {

struct LoopShape {
  int rows, columns;
};

// Calls `body` on every element in order, so a scatter's body may read what it stored before.
template <class Shape, class Body>
GB_KERNEL void map(Shape shape, Body body) {
  const LoopShape s = *shape;
  const auto own = own_items(shape, s.rows, s.columns);
  GB_TASK_LOOP
  for (int row = own.items.first; row < own.items.end(s.rows); ++row) {
    if constexpr (Body::kVectorized) {
      for_each_vector(own.columns, s.columns, [&](int column, auto lanes) GB_INLINED {
        body(row, column, lanes);
      });
    } else {
      const int end = own.columns.end(s.columns);
      for (int column = own.columns.first; column < end; ++column) body(row, column, One{});
    }
  }
}

// Returns 0 if `test` is true for every element, and `status` otherwise.
template <class Shape, class Test>
GB_KERNEL int require(Shape shape, Test test, int status) {
  const LoopShape s = *shape;
  for (int row = 0; row < s.rows; ++row) {
    for (int column = 0; column < s.columns; ++column) {
      if (!test(row, column, One{})) return status;
    }
  }
  return 0;
}

}  // namespace
}  // namespace gb
