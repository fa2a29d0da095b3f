// Ring buffers, which hold a stream's past: the last `size` positions before the current block.
//
// A position is `width` adjacent elements. A ring's cursor says where the oldest position is, which
// is the next to be replaced. It runs from 0 to `size` on the first lap, and from `size` to twice
// that on every later one. A place that the first lap has not reached yet reads as its initial
// value, so a cursor of zero resets the ring whatever it holds.
#pragma once

#include "shape.hpp"

namespace gb {
namespace {

struct RingShape {
  int size, width;
};

// `runs` runs of `count` positions. They start `spacing` positions apart, from the `first` oldest.
struct RingRuns {
  RingShape ring;
  int first, runs, spacing, count, out_run_pitch;
  int initial_position_pitch, initial_element_pitch;  // 0 where the initial values repeat
};

struct RingPicks {
  RingShape ring;
  int count, initial_position_pitch, initial_element_pitch;
};

struct RingBlock {
  RingShape ring;
  int count;
};

// Returns the place in the ring of a position that may be up to one lap further.
GB_INLINE int wrapped(int position, int size) {
  return position < size ? position : position - size;
}

// A cursor that was never reset counts as zero, so that no access leaves the ring.
GB_INLINE int checked_cursor(int32_t cursor, int size) {
  return cursor >= 0 && cursor - size < size ? cursor : 0;
}

template <class T>
GB_INLINE void copy_elements(T* to, const T* from, int count) {
  constexpr int kChunk = sizeof(Vec) > sizeof(T) ? sizeof(Vec) / sizeof(T) : 1;
  for (; count >= kChunk; count -= kChunk, to += kChunk, from += kChunk) {
    GB_COPY_BYTES(to, from, kChunk * sizeof(T));
  }
  for (int i = 0; i < count; ++i) to[i] = from[i];
}

template <class Shape, class T>
GB_KERNEL void read_history(Shape shape, const T* ring, const int32_t* cursor, const T* initial,
                            T* out) {
  const RingRuns& s = *shape;
  const int size = s.ring.size, width = s.ring.width, lap = checked_cursor(*cursor, size);
  GB_NO_UNROLL
  for (int run = 0; run < s.runs; ++run, out += s.out_run_pitch) {
    const int start = wrapped(lap, size) + s.first + run * s.spacing;
    // These positions lie between the cursor and the ring's end. The rest follow from its start.
    const int older = max_size(min_size(size - start, s.count), 0);
    if (lap < size) {
      GB_NO_UNROLL
      for (int i = 0; i < older; ++i) {
        const T* values = initial + (start + i) * s.initial_position_pitch;
        for (int j = 0; j < width; ++j) out[i * width + j] = values[j * s.initial_element_pitch];
      }
    } else {
      copy_elements(out, ring + min_size(start, size) * width, older * width);
    }
    copy_elements(out + older * width, ring + max_size(start - size, 0) * width,
                  (s.count - older) * width);
  }
}

// Copies single positions, which count from the oldest and go on into the block.
template <class Shape, class T>
GB_KERNEL void gather_history(Shape shape, const T* ring, const int32_t* cursor, const T* initial,
                              const T* block, const int32_t* positions, T* out) {
  const RingPicks& s = *shape;
  const int size = s.ring.size, width = s.ring.width, lap = checked_cursor(*cursor, size);
  GB_NO_UNROLL
  for (int i = 0; i < s.count; ++i, out += width) {
    const int position = positions[i], place = wrapped(lap, size) + position;
    if (position >= size) {
      copy_elements(out, block + (position - size) * width, width);
    } else if (lap < size && place < size) {
      const T* values = initial + place * s.initial_position_pitch;
      for (int j = 0; j < width; ++j) out[j] = values[j * s.initial_element_pitch];
    } else {
      copy_elements(out, ring + wrapped(place, size) * width, width);
    }
  }
}

// Replaces the oldest positions with the block, or with its end if it is longer than the ring.
template <class Shape, class T>
GB_KERNEL void append_history(Shape shape, const T* block, T* ring, int32_t* cursor) {
  const RingBlock& s = *shape;
  const int size = s.ring.size, width = s.ring.width, lap = checked_cursor(*cursor, size);
  const int count = min_size(s.count, size), start = count < size ? wrapped(lap, size) : 0;
  const int before_end = min_size(size - start, count);
  block += (s.count - count) * width;
  copy_elements(ring + start * width, block, before_end * width);
  copy_elements(ring, block + before_end * width, (count - before_end) * width);
  *cursor = lap < size - count ? lap + count : size + wrapped(start + count, size);
}

}  // namespace
}  // namespace gb
