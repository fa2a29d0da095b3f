// The dynamic-range guard of winograd.hpp. Winograd's rounding error is relative to the largest
// input of a whole tile, not of an output's own window. So the method is used only on an image in
// which no window is much smaller than the largest value.
//
// The image must be row-major (y, x, channels). Magnitudes are compared as integer bits, which
// orders NaN above infinity and is not slowed by subnormals.
#pragma once

#include "integer_vector.hpp"
#include "tasks.hpp"

namespace gb {
namespace {

// Returns the bits of the largest magnitude among `count` floats.
GB_INLINE int32_t max_abs_bits(const float* x, int count) {
  Ints peak = {};
  for_each_vector(count, [&](int first, auto lanes) GB_INLINED {
    peak = at_least(peak, to_signed(to_bits(abs(load(x + first, lanes)))));
  });
  const auto larger = [](Vec a, Vec b) GB_INLINED {
    return from_bits(to_bits(at_least(to_signed(to_bits(a)), to_signed(to_bits(b)))));
  };
  return to_signed(to_bits(reduce_lanes(from_bits(to_bits(peak)), larger)));
}

// Returns the window's last column that holds a magnitude of at least `level`, or -1 if none does.
GB_INLINE int last_large_tap(const Axis& y, const Axis& x, const float* image, int channels,
                             int out_y, int out_x, int32_t level) {
  GB_NO_UNROLL
  for (int tap_x = x.taps - 1; tap_x >= 0; --tap_x) {
    GB_NO_UNROLL
    for (int tap_y = 0; tap_y < y.taps; ++tap_y) {
      const int down = y.start(out_y) + tap_y * y.dilation;
      const int across = x.start(out_x) + tap_x * x.dilation;
      if (!y.contains(down) || !x.contains(across)) continue;
      if (max_abs_bits(image + down * y.pitch + across * x.pitch, channels) >= level) return tap_x;
    }
  }
  return -1;
}

// These are the bits of 2^60, and what a factor of 2^8 adds to a number's bits.
constexpr int32_t kMagnitudeLimit = (127 + 60) << 23, kMagnitudeRange = 8 << 23;

// Returns whether each window of an output line holds a magnitude that is within range of `peak`.
GB_INLINE bool is_line_in_range(const Axis& y, const Axis& x, const float* image, int channels,
                                int out_y, int32_t peak) {
  for (int out_x = 0; out_x < x.outputs; ++out_x) {
    const int tap = last_large_tap(y, x, image, channels, out_y, out_x, peak - kMagnitudeRange);
    if (tap < 0) return false;
    if (x.dilation == 1) out_x += tap / x.stride;  // The next windows hold that pixel too.
  }
  return true;
}

// Returns whether all magnitudes are below 2^60, and every window holds one that is at least 2^-8
// times the largest.
GB_INLINE bool has_small_dynamic_range(const Axis& y, const Axis& x, const float* image,
                                       int channels) {
  const int line = x.inputs * channels;
  int32_t peak = 0;
  if (y.inputs == 1 || y.pitch == line) {
    peak = max_abs_bits(image, y.inputs * line);
  } else {  // A run-time width leaves a gap after each line.
    for (int i = 0; i < y.inputs; ++i) {
      peak = at_least(peak, max_abs_bits(image + i * y.pitch, line));
    }
  }
  if (peak >= kMagnitudeLimit) return false;
  GB_NO_UNROLL
  for (int out_y = 0; out_y < y.outputs; ++out_y) {
    if (!is_line_in_range(y, x, image, channels, out_y, peak)) return false;
  }
  return true;
}

// The next two kernels make the same check ahead of a layer that is divided into tasks, so that
// each task reads only its own lines. They take a `WinogradShape`. This one finds each line's peak.
template <class Shape>
GB_KERNEL void find_line_peaks(Shape shape, const float* input, int32_t* peaks) {
  const auto& s = *shape;
  const auto own = task_of(shape).part(s.batch * s.y.inputs);
  GB_TASK_LOOP
  for (int line = own.first; line < own.end(s.batch * s.y.inputs); ++line) {
    const float* image = input + unravel(line, s.y.inputs) * s.batch_pitch;
    peaks[line] =
        max_abs_bits(image + unravel(line, 1, s.y.inputs) * s.y.pitch, s.x.inputs * s.channels);
  }
}

// Stores whether each output line passes the check.
template <class Shape>
GB_KERNEL void check_line_ranges(Shape shape, const float* input, const int32_t* peaks,
                                 bool* in_range) {
  const auto& s = *shape;
  const auto own = task_of(shape).part(s.batch * s.y.outputs);
  int32_t peak = 0;
  GB_TASK_LOOP
  for (int line = own.first; line < own.end(s.batch * s.y.outputs); ++line) {
    const int image = unravel(line, s.y.outputs), out_y = line - image * s.y.outputs;
    if (line == own.first || out_y == 0) {
      peak = 0;
      for (int i = 0; i < s.y.inputs; ++i) peak = at_least(peak, peaks[image * s.y.inputs + i]);
    }
    const float* pixels = input + image * s.batch_pitch;
    in_range[line] =
        peak < kMagnitudeLimit && is_line_in_range(s.y, s.x, pixels, s.channels, out_y, peak);
  }
}

// Returns whether one image of a batch passes, from `in_range` if the layer has that.
template <class Layer>
GB_INLINE bool is_image_in_range(const Layer& s, const float* input, int image,
                                 decltype(nullptr)) {
  return has_small_dynamic_range(s.y, s.x, input + image * s.batch_pitch, s.channels);
}
template <class Layer>
GB_INLINE bool is_image_in_range(const Layer& s, const float*, int image,
                                 const bool* in_range) {
  bool all = true;
  for (int i = 0; i < s.y.outputs; ++i) all &= in_range[image * s.y.outputs + i];
  return all;
}

}  // namespace
}  // namespace gb
