// Loops over generated element-wise code.
//
// Generated functors see a tensor as rows and columns. They are called as `f(row, column, lanes)`,
// or as an epilogue `f(row, column, lanes, result)`, and do their own loads and stores.
// `kVectorized` says whether `lanes` is Whole and Part, or One.
#pragma once

#include "shape.hpp"

namespace gb {
namespace {

struct Grid {
  int rows, columns;
};

// Runs in order, so a scatter's body may read what it stored before.
template <class Shape, class Body>
GB_KERNEL void map(Shape shape, Body body) {
  const Grid grid = *shape;
  GB_NO_UNROLL
  for (int row = 0; row < grid.rows; ++row) {
    if constexpr (Body::kVectorized) {
      for_each_vector(grid.columns, [&](int column, auto lanes) GB_INLINED {
        body(row, column, lanes);
      });
    } else {
      for (int column = 0; column < grid.columns; ++column) body(row, column, One{});
    }
  }
}

// 0 if `test` is true everywhere, and otherwise `status`.
template <class Shape, class Test>
GB_KERNEL int require(Shape shape, Test test, int status) {
  const Grid grid = *shape;
  for (int row = 0; row < grid.rows; ++row) {
    for (int column = 0; column < grid.columns; ++column) {
      if (!test(row, column, One{})) return status;
    }
  }
  return 0;
}

}  // namespace
}  // namespace gb
