// The kernels that transform many signals, such as the frames of an STFT, one after another.
//
// `Plan` is an `Fft`, and `work` has room for its two arrays. The functor `term` reads the signals,
// with any window applied, and zeros follow its last column. Both it and the epilogue have one row
// for a real signal and two for a complex one. An inverse transform leaves its scaling to the
// epilogue. A real signal of an even length is transformed as half as many complex numbers.
#pragma once

#include "banded_matmul.hpp"
#include "fft.hpp"

namespace gb {
namespace {

struct FourierShape {
  int signals, input_parts, inputs, output_parts, outputs;
};

struct Twiddles {
  const float* stages;
  const float* untangling;
};

// Copies `count` columns of a term's row, times `sign`, and pads them with zeros to `length`.
template <class Term>
GB_INLINE void read_part(Term term, int row, int count, float sign, float* to, int length) {
  for_each_vector(count, [&](int i, auto lanes) GB_INLINED {
    store(to + i, term(row, i, lanes) * sign);
  });
  for (int i = count; i < length; i += kLanes) store(to + i, Vec{});
}

template <class Epilogue>
GB_INLINE void write_part(Epilogue epilogue, int row, int count, float sign, const float* from) {
  for_each_vector(count, [&](int i, auto lanes) GB_INLINED {
    epilogue(row, i, lanes, load(from + i) * sign);
  });
}

// The inverse transform is the forward one between two conjugations.
template <class Plan, bool kInverse, class Shape, class Term, class Epilogue>
GB_KERNEL void complex_fft(Shape shape, Term term, Twiddles twiddles, float* work,
                           Epilogue epilogue) {
  const FourierShape s = *shape;
  Plan::clear_slack(work);
  GB_NO_UNROLL
  for (int n = 0; n < s.signals; ++n) {
    for (int part = 0; part < 2; ++part) {
      read_part(term, n * s.input_parts + part, part < s.input_parts ? s.inputs : 0,
                kInverse && part ? -1.0f : 1.0f, work + part * Plan::kPitch, Plan::kLength);
    }
    const float* const result = Plan::run(work, work + Plan::kArray, twiddles.stages);
    for (int part = 0; part < s.output_parts; ++part) {
      write_part(epilogue, n * s.output_parts + part, s.outputs, kInverse && part ? -1.0f : 1.0f,
                 result + part * Plan::kPitch);
    }
  }
}

// Returns the array in `work` that holds the bins of the real signal in the term's `row`.
template <class Plan, class Term>
GB_INLINE float* real_spectrum(Term term, int row, int samples, Twiddles twiddles, float* work) {
  const int whole = samples / (2 * kLanes) * kLanes;
  GB_UNROLL_4
  for (int i = 0; i < whole; i += kLanes) {
    Plan::write(work + i,
                deinterleave(term(row, 2 * i, Whole{}), term(row, 2 * i + kLanes, Whole{})));
  }
  const auto rest = [&](int first) GB_INLINED {
    const Part lanes = {min_size(samples - first, kLanes)};
    return lanes.count > 0 ? fill_rest(term(row, first, lanes), lanes, 0.0f) : Vec{};
  };
  Plan::write(work + whole, deinterleave(rest(2 * whole), rest(2 * whole + kLanes)));
  for (int i = whole + kLanes; i < Plan::kLength; i += kLanes) Plan::write(work + i, Complex{});

  float* const pairs = Plan::run(work, work + Plan::kArray, twiddles.stages);
  float* const bins = Plan::other_array(work, pairs);
  Plan::write(pairs + Plan::kLength, Plan::read(pairs));  // The transform is periodic.
  Plan::untangle(pairs, bins, twiddles.untangling);
  // The first and last bins are real. Their zeros must be positive, or an angle would be -pi.
  bins[Plan::kPitch] = bins[0] - bins[0];
  bins[Plan::kPitch + Plan::kLength] = bins[Plan::kLength] - bins[Plan::kLength];
  return bins;
}

template <class Plan, class Shape, class Term, class Epilogue>
GB_KERNEL void real_fft(Shape shape, Term term, Twiddles twiddles, float* work, Epilogue epilogue) {
  const FourierShape s = *shape;
  Plan::clear_slack(work);
  GB_NO_UNROLL
  for (int n = 0; n < s.signals; ++n) {
    const float* const bins = real_spectrum<Plan>(term, n, s.inputs, twiddles, work);
    for (int part = 0; part < 2; ++part) {
      write_part(epilogue, 2 * n + part, s.outputs, 1.0f, bins + part * Plan::kPitch);
    }
  }
}

// Gives the signal times half its length. The first and last bins' imaginary parts are ignored.
template <class Plan, class Shape, class Term, class Epilogue>
GB_KERNEL void inverse_real_fft(Shape shape, Term term, Twiddles twiddles, float* work,
                                Epilogue epilogue) {
  const FourierShape s = *shape;
  float* const pairs = work + Plan::kArray;
  Plan::clear_slack(work);
  GB_NO_UNROLL
  for (int n = 0; n < s.signals; ++n) {
    read_part(term, 2 * n, s.inputs, 1.0f, work, Plan::kLength + 1);
    read_part(term, 2 * n + 1, s.inputs, -1.0f, work + Plan::kPitch, Plan::kLength + 1);
    work[Plan::kPitch] = work[Plan::kPitch + Plan::kLength] = 0.0f;
    Plan::untangle(work, pairs, twiddles.untangling);
    const float* const result = Plan::run(pairs, work, twiddles.stages);
    float* const samples = Plan::other_array(work, result);
    for (int i = 0; i < Plan::kLength; i += kLanes) {
      const Complex z = Plan::read(result + i).conjugate();
      store(samples + 2 * i, interleave<0>(z));
      store(samples + 2 * i + kLanes, interleave<1>(z));
    }
    write_part(epilogue, n, s.outputs, 1.0f, samples);
  }
}

// The functor `level` makes one number of each bin's two parts, such as its power.
template <class Plan, class Shape, class Term, class Level, class Epilogue>
GB_KERNEL void spectrogram(Shape shape, Term term, Twiddles twiddles, float* work, Level level,
                           Epilogue epilogue) {
  const FourierShape s = *shape;
  Plan::clear_slack(work);
  GB_NO_UNROLL
  for (int n = 0; n < s.signals; ++n) {
    const float* const bins = real_spectrum<Plan>(term, n, s.inputs, twiddles, work);
    for_each_vector(Plan::kLength + 1, [&](int i, auto lanes) GB_INLINED {
      const Complex z = Plan::read(bins + i);
      epilogue(n, i, lanes, level(n, i, lanes, z.re, z.im));
    });
  }
}

// Multiplies each frame of a spectrogram by `filters` at once, so that no more than one is stored.
template <class Plan, class Shape, class Term, class Level, class Epilogue>
GB_KERNEL void filter_bank(Shape shape, Term term, Twiddles twiddles, float* work, Level level,
                           BandedMatrix filters, Epilogue epilogue) {
  const FourierShape s = *shape;
  Plan::clear_slack(work);
  GB_NO_UNROLL
  for (int n = 0; n < s.signals; ++n) {
    float* const bins = real_spectrum<Plan>(term, n, s.inputs, twiddles, work);
    Vec total = {};
    for_each_vector(Plan::kLength + 1, [&](int i, auto lanes) GB_INLINED {
      const Complex z = Plan::read(bins + i);
      const Vec x = fill_rest(level(n, i, lanes, z.re, z.im), Part{lanes.count}, 0.0f);
      total += x;
      store(bins + i, x);
    });
    banded_row(n, bins, total, filters, epilogue);
  }
}

}  // namespace
}  // namespace gb
