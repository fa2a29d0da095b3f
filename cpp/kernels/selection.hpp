// Kernels whose number of results depends on the data: NonZero and NonMaxSuppression.
//
// Each has room for `capacity` results and stores their number in `count`. If there would be more,
// it stops and stores `capacity + 1`, so that the check of that length ends the run.
#pragma once

#include "maths.hpp"
#include "scan_sort.hpp"

namespace gb {
namespace {

struct FindShape {
  int rows, columns, capacity;
};

// Lists the row-major positions at which `test` is true.
template <class Shape, class Test>
GB_KERNEL void find_true(Shape shape, Test test, int32_t* positions, int32_t* count) {
  const FindShape s = *shape;
  *count = 0;
  for (int row = 0; row < s.rows; ++row) {
    for (int column = 0; column < s.columns; ++column) {
      if (!test(row, column, One{})) continue;
      if (++*count > s.capacity) return;
      positions[*count - 1] = row * s.columns + column;
    }
  }
}

struct SuppressionShape {
  int batch, classes, boxes, capacity;
  int boxes_batch_pitch, scores_batch_pitch, class_pitch, score_pitch;
};

// Returns whether the intersection over union of two boxes exceeds `threshold`. A box is its lowest
// two coordinates and then its highest two.
GB_INLINE bool overlaps(const float* a, const float* b, float threshold) {
  const float height = at_most(a[2], b[2]) - at_least(a[0], b[0]);
  const float width = at_most(a[3], b[3]) - at_least(a[1], b[1]);
  if (!(height > 0 && width > 0)) return false;
  const float shared = height * width;
  const float area_a = (a[2] - a[0]) * (a[3] - a[1]), area_b = (b[2] - b[0]) * (b[3] - b[1]);
  return shared / (area_a + area_b - shared) > threshold;
}

// Takes each class's boxes from the best score down, and keeps up to `*most` that overlap no box
// kept before. Of equal scores the lower index goes first, as in ONNX Runtime. `min_score` may be
// null. `heap` is scratch for the indices of one class, and `out` gets rows of (image, class, box).
template <class Shape>
GB_KERNEL void non_max_suppression(Shape shape, const float* boxes, const float* scores,
                                   const int64_t* most, const float* max_overlap,
                                   const float* min_score, int64_t* heap, int64_t* out,
                                   int32_t* count) {
  const SuppressionShape s = *shape;
  *count = 0;
  for (int image = 0; image < s.batch; ++image, boxes += s.boxes_batch_pitch) {
    for (int label = 0; label < s.classes; ++label) {
      const float* own = scores + image * s.scores_batch_pitch + label * s.class_pitch;
      const auto is_worse = [&](int64_t a, int64_t b) GB_INLINED {
        const float score_a = own[a * s.score_pitch], score_b = own[b * s.score_pitch];
        return a > b ? !precedes<true>(score_a, score_b) : precedes<true>(score_b, score_a);
      };
      int size = 0;
      for (int box = 0; box < s.boxes; ++box) {
        if (!min_score || own[box * s.score_pitch] > *min_score) heap[size++] = box;
      }
      for (int i = size / 2 - 1; i >= 0; --i) sift_down(heap, size, i, heap[i], is_worse);

      for (const int first = *count; size > 0 && *count - first < *most;) {
        const int64_t best = heap[0];
        --size;
        sift_down(heap, size, 0, heap[size], is_worse);
        int kept = first;
        for (; kept < *count; ++kept) {
          if (overlaps(boxes + 4 * out[3 * kept + 2], boxes + 4 * best, *max_overlap)) break;
        }
        if (kept < *count) continue;
        if (++*count > s.capacity) return;
        out[3 * kept] = image, out[3 * kept + 1] = label, out[3 * kept + 2] = best;
      }
    }
  }
}

}  // namespace
}  // namespace gb
