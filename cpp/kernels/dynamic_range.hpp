// The dynamic-range guard of winograd.hpp. Winograd's rounding error is relative to the largest
// input of a whole tile, not of an output's own window. So the method is used only on an image in
// which no window is much smaller than the largest value.
//
// The image must be row-major (y, x, channels). Magnitudes are compared as integer bits, which
// orders NaN above infinity and is not slowed by subnormals.
#pragma once

#include "integer_vector.hpp"
#include "shape.hpp"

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

// Returns whether all magnitudes are below 2^60, and every window holds one that is at least 2^-8
// times the largest.
GB_INLINE bool has_small_dynamic_range(const Axis& y, const Axis& x, const float* image,
                                       int channels) {
  constexpr int32_t kLimit = (127 + 60) << 23, kRange = 8 << 23;
  const int line = x.inputs * channels;
  int32_t peak = 0;
  if (y.inputs == 1 || y.pitch == line) {
    peak = max_abs_bits(image, y.inputs * line);
  } else {  // A run-time width leaves a gap after each line.
    for (int i = 0; i < y.inputs; ++i) {
      peak = at_least(peak, max_abs_bits(image + i * y.pitch, line));
    }
  }
  if (peak >= kLimit) return false;
  GB_NO_UNROLL
  for (int out_y = 0; out_y < y.outputs; ++out_y) {
    for (int out_x = 0; out_x < x.outputs; ++out_x) {
      const int tap = last_large_tap(y, x, image, channels, out_y, out_x, peak - kRange);
      if (tap < 0) return false;
      if (x.dilation == 1) out_x += tap / x.stride;  // The next windows hold that pixel too.
    }
  }
  return true;
}

}  // namespace
}  // namespace gb
