// Divides a kernel call among tasks, for bundles that are compiled with `--threads`.
//
// Every task makes the same call, but its shape (see shape.hpp) also says which task it is. The
// kernel asks `task_of(shape)` for its part of the outer loops, and skips the rest. Parts are whole
// tiles, so each result is computed exactly as one task would compute it. With a plain shape, the
// part is `Everything`, and all of this compiles to nothing. `schedule/tasks.py` lists the kernels
// that can be divided, and workers.hpp runs the tasks.
#pragma once

#include "shape.hpp"

// This is GB_NO_UNROLL for a loop over a task's part. GCC would warn that it ignores that, because
// the loop's condition calls a function.
#if defined(__clang__)
#define GB_TASK_LOOP GB_NO_UNROLL
#else
#define GB_TASK_LOOP
#endif

namespace gb {
namespace {

// A part of the indices from 0 to `total` runs from `first` to `end(total)`.
struct Everything {
  static constexpr int first = 0;
  GB_INLINE static int end(int total) { return total; }
  GB_INLINE static bool contains(int) { return true; }
};

struct Range {
  int first, limit;
  GB_INLINE int end(int) const { return limit; }
  GB_INLINE bool contains(int index) const { return first <= index && index < limit; }
  GB_INLINE bool is_empty() const { return first == limit; }
};

// A part of a batch of matrices.
template <class Rows = Everything, class Columns = Rows>
struct Region {
  Rows items, rows;
  Columns columns;
};

template <class Columns>
GB_INLINE Region<Everything, Columns> only_columns(Columns columns) {
  return {{}, {}, columns};
}

// An axis that may be cut only at multiples of `unit`.
struct Divisible {
  int total, unit;

  // The parts get equally many units, or one fewer. The last also gets what is left over.
  GB_INLINE Range part(int index, int parts) const {
    const int each = total / unit / parts, larger = total / unit % parts;
    const auto start = [&](int i) GB_INLINED { return (i * each + min_size(i, larger)) * unit; };
    return {start(index), index + 1 == parts ? total : start(index + 1)};
  }
  GB_INLINE int largest_part(int parts) const {
    return max_size(part(0, parts).limit, total - part(parts - 1, parts).first);
  }
};

struct OnlyTask {
  GB_INLINE static Everything part(int, int = 1) { return {}; }
  GB_INLINE static Region<> region(int, Divisible, Divisible = {}, int = 0) { return {}; }
};

struct Task {
  int index, count;

  GB_INLINE Range part(int total, int unit = 1) const {
    return Divisible{total, unit}.part(index, count);
  }

  // Divides either the items, or each one's rows and columns, so that the slowest task ends first.
  // With few rows, a task waits for its weights, so cutting the columns is best. Otherwise it costs
  // extra: every task then reads all the inputs, and no whole row stays in one core's cache.
  // Getting one row's inputs ready takes as long as `input_cost` of its columns.
  // An idle task gets nothing along every axis, so a kernel can ignore an axis of length 1.
  GB_KERNEL Region<Range> region(int items, Divisible rows, Divisible columns = {1, 1},
                                 int input_cost = 8) const {
    constexpr int kRowsToHideWeights = 4 * kLanes;
    const auto cost = [&](int height, int width) GB_INLINED {
      const int64_t work = int64_t{max_size(height, kRowsToHideWeights)} * width;
      return work + (width < columns.total ? work / 8 : 0) + int64_t{height} * input_cost;
    };
    Region<Range> best{part(items), {0, rows.total}, {0, columns.total}};
    int64_t least = Divisible{items, 1}.largest_part(count) * cost(rows.total, columns.total);
    for (int across = 1; across <= count; ++across) {
      if (count % across != 0) continue;
      const int down = count / across;
      const int64_t own = items * cost(rows.largest_part(down), columns.largest_part(across));
      if (own >= least) continue;
      least = own;
      best = {{0, items}, rows.part(index / across, down), columns.part(index % across, across)};
    }
    const bool is_idle = best.items.is_empty() || best.rows.is_empty() || best.columns.is_empty();
    return is_idle ? Region<Range>{} : best;
  }
};

template <class Shape>
struct TaskShape {
  Shape shape;
  Task task;

  GB_INLINE decltype(auto) operator*() const { return *shape; }
};

template <class Shape>
GB_INLINE TaskShape<Shape> for_task(Task task, Shape shape) {
  return {shape, task};
}

template <class Shape>
GB_INLINE OnlyTask task_of(const Shape&) {
  return {};
}
template <class Shape>
GB_INLINE Task task_of(const TaskShape<Shape>& shape) {
  return shape.task;
}

// Returns the task's part of work whose items share no operands, such as the rows of a map. Columns
// are cut only if the items don't divide evenly, and then at whole cache lines.
template <class Shape>
GB_INLINE auto own_items(const Shape& shape, int items, int columns) {
  constexpr int kUnit = 16;
  static_assert(kUnit % kLanes == 0);
  return task_of(shape).region(items, {1, 1}, {columns, kUnit});
}

// Does what `for_each_vector(count, body)` does, within a part that was cut at whole vectors.
template <class Body>
GB_INLINE void for_each_vector(Everything, int count, Body body) {
  for_each_vector(count, body);
}
template <class Body>
GB_INLINE void for_each_vector(Range part, int count, Body body) {
  int first = part.first;
  for (; first + kLanes <= part.limit; first += kLanes) body(first, Whole{});
  if constexpr (kLanes > 1) {
    if (count % kLanes != 0 && first < part.limit) body(first, Part{count % kLanes});
  }
}

}  // namespace
}  // namespace gb
