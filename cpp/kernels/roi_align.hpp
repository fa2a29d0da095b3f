// RoiAlign: pools bilinear samples from a grid of bins inside each region of an image.
//
// The input is (batch, y, x, channels), and its channels must be contiguous. The epilogue's rows
// are the bins of all regions, and its columns the channels.
#pragma once

#include "maths.hpp"
#include "shape.hpp"

namespace gb {
namespace {

struct RoiAxis {
  int inputs, bins, pitch;
};

struct RoiAlignShape {
  int regions, batch_pitch;
  RoiAxis y, x;
  int channels;
  int samples;  // along each axis of a bin, or 0 for about one in each pixel
};

// The evenly spaced samples of one bin along one axis.
class BinSamples {
 public:
  // The two pixels around a sample along one axis, and their weights.
  struct Neighbours {
    int offsets[2];
    float weights[2];
  };

  BinSamples(const RoiAxis& axis, float start, float size, int bin, int samples)
      : axis_(axis), width_(size / static_cast<float>(axis.bins)) {
    start_ = start + static_cast<float>(bin) * width_;
    // Beyond this count a float can't tell the samples apart. A NaN gives none.
    const float wanted = width_ > 0 ? at_most(width_, float{1 << 24}) : 0.0f;
    const int whole = static_cast<int>(wanted);
    count = samples > 0 ? samples : whole + (static_cast<float>(whole) < wanted);
    // The samples outside the image are skipped by bisection, so a huge region takes no longer.
    const float last = static_cast<float>(axis.inputs);
    const bool rises = width_ >= 0;
    first = leading([&](float at) { return rises ? at < -1 : !(at <= last); });
    end = leading([&](float at) { return rises ? at <= last : at >= -1; });
  }

  int count, first, end;  // Those from `first` up to `end` lie in the image.

  Neighbours neighbours(int sample) const {
    const float raw = position(sample);
    const float at = raw > 0 ? at_most(raw, static_cast<float>(axis_.inputs - 1)) : 0.0f;
    const int low = static_cast<int>(at), high = at_most(low + 1, axis_.inputs - 1);
    const float fraction = at - static_cast<float>(low);
    return {{low * axis_.pitch, high * axis_.pitch}, {1 - fraction, fraction}};
  }

 private:
  float position(int sample) const {
    return start_ + (static_cast<float>(sample) + 0.5f) * width_ / static_cast<float>(count);
  }

  // Returns how many samples at the start pass `test`.
  template <class Test>
  int leading(Test test) const {
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = low + (high - low) / 2;
      if (test(position(middle))) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  RoiAxis axis_;
  float width_, start_;
};

// Returns the mean of a bin's samples, or with `kMax`, the largest weighted neighbour, which is how
// ONNX defines that mode. A sample outside the image counts as zero.
template <bool kMax, class Lanes>
GB_INLINE Vec pool_bin(const BinSamples& ys, const BinSamples& xs, const float* image,
                       Lanes lanes) {
  const bool is_empty = ys.count == 0 || xs.count == 0;
  const bool is_inside = ys.end - ys.first == ys.count && xs.end - xs.first == xs.count;
  Vec total = splat(kMax && is_inside && !is_empty ? -kInfinity : 0.0f);
  for (int row = ys.first; row < ys.end; ++row) {
    const auto y = ys.neighbours(row);
    for (int column = xs.first; column < xs.end; ++column) {
      const auto x = xs.neighbours(column);
      GB_UNROLL
      for (int corner = 0; corner < 4; ++corner) {
        const int i = corner / 2, j = corner % 2;
        const Vec term =
            load(image + y.offsets[i] + x.offsets[j], lanes) * splat(y.weights[i] * x.weights[j]);
        total = kMax ? max(term, total) : total + term;
      }
    }
  }
  if (kMax || is_empty) return total;
  return total / splat(static_cast<float>(ys.count) * static_cast<float>(xs.count));
}

// Each row of `regions` is (x, y, width, height) in pixels, and `images` has its valid batch index.
template <bool kMax, class Shape, class Epilogue>
GB_KERNEL void roi_align(Shape shape, const float* input, const float* regions,
                         const int32_t* images, Epilogue epilogue) {
  const RoiAlignShape& s = *shape;
  for (int region = 0, row = 0; region < s.regions; ++region) {
    const float* box = regions + 4 * region;
    const float* image = input + images[region] * s.batch_pitch;
    for (int bin_y = 0; bin_y < s.y.bins; ++bin_y) {
      const BinSamples ys(s.y, box[1], box[3], bin_y, s.samples);
      for (int bin_x = 0; bin_x < s.x.bins; ++bin_x, ++row) {
        const BinSamples xs(s.x, box[0], box[2], bin_x, s.samples);
        for_each_vector(s.channels, [&](int channel, auto lanes) GB_INLINED {
          epilogue(row, channel, lanes, pool_bin<kMax>(ys, xs, image + channel, lanes));
        });
      }
    }
  }
}

}  // namespace
}  // namespace gb
