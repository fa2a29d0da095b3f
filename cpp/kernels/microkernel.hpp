// The interface of a microkernel, which is the innermost loops of a microcontroller's int8 layers,
// and a generic version for any CPU. micro_layers.hpp has the loops around it.
//
// A microkernel requantizes by itself and takes no epilogue, so one copy of it serves every layer.
// `isa/microkernels.py` packs the weights, in panels of a few filters:
//   int32 biases[], int8 weights[depth][], int32 multipliers[], int32 offset_shifts[]
//
// A multiplier is the fixed-point multiplier of `rescale`. Its low 7 bits, which are otherwise
// zero, hold the pre-shift: a signed left shift that is applied to the sum first. An offset_shift
// is `offset << 8 | shift`. The result is `(multiply_high(sum, multiplier) + offset) >> shift`,
// saturated to its type. Inputs and results have 8 or 16 bits. A result may also be int32, if the
// caller has shown that the pre-shift can't overflow.
//
// A microkernel has the tile sizes `kRows`, `kFilters` and `kChannels`, and these functions:
//   copy(to, from, count)                   copies bytes at any alignment
//   prepare<kHeight>(rows)                  repacks `kRows` rows, or 1, before `multiply`
//   multiply<kHeight>(rows, panels)         multiplies the rows by panels of `kFilters` filters
//   depthwise<kTaps, kShifts>(run, panels)  applies panels of `kChannels`, whose depth is the taps
#pragma once

#include "integer.hpp"
#include "integer_vector.hpp"

namespace gb {
namespace {

constexpr int32_t kPreShiftBits = 0x7f;

// The input rows of one tile.
template <class T>
struct Rows {
  const T* first;
  int pitch, length, depth;  // the weights have `depth` rows, which are zero past `length`
  int32_t* scratch;          // where `prepare` puts the repacked rows
};

// Neighbouring pixels of one output line, whose windows have the same taps outside the input.
template <class T>
struct PixelRun {
  const T* const* taps;  // where each tap of the first pixel has its channel 0
  int tap_count, pixels, pixel_pitch, first_channel;
};

// Consecutive panels of weights, and where their results go.
template <class Out>
struct Panels {
  const int32_t* first;
  int count;
  Out* out;  // the first pixel's first result
  int out_pitch;
};

template <int kWidth>
GB_INLINE int panel_words(int depth) {
  return 3 * kWidth + (depth * kWidth >> 2);
}

// Calls `body(panels, first_column)` for the whole panels. If columns are left over, it is called
// again for one panel that ends at the last column, and so computes a few columns twice.
template <int kWidth, class Out, class Body>
GB_INLINE void for_each_panel_range(const int32_t* weights, int depth, int columns, Out* out,
                                    int out_pitch, Body body) {
  Panels<Out> panels{weights, static_cast<int>(unsigned(columns) / kWidth), out, out_pitch};
  for (int first = 0;; first = columns - kWidth) {
    body(panels, first);
    if (first + panels.count * kWidth == columns) return;
    panels.first += panels.count * panel_words<kWidth>(depth);
    panels.count = 1;
    panels.out += columns - kWidth;
  }
}

// Forces a value into one register at this point. Compilers otherwise keep it as several terms, or
// compute many values long before their use, and then spill.
template <class T>
GB_INLINE void pin_to_register([[maybe_unused]] T& value) {
#if defined(__GNUC__)
  __asm__ volatile("" : "+r"(value));
#endif
}

template <class Out>
GB_INLINE void apply_pre_shift(int32_t& sum, int32_t& multiplier) {
  if (!(multiplier & kPreShiftBits)) return;
  constexpr int32_t kSaturating = 1 << 18;  // saturates at any factor that needs a left shift
  const int left = to_signed(to_bits(multiplier) << 25) >> 25;
  multiplier &= ~kPreShiftBits;
  const auto bounded = [&]() GB_INLINED {
    return sizeof(Out) == 4 ? sum : at_most(at_least(sum, -kSaturating), kSaturating);
  };
  sum = left < 0 ? sum >> -left : bounded() * (1 << left);
}

template <class Out, bool kShifts = true>
GB_INLINE Out requantize(int32_t sum, int32_t multiplier, int32_t offset_shift) {
  if constexpr (kShifts) apply_pre_shift<Out>(sum, multiplier);
  const int32_t level =
      (multiply_high(sum, multiplier) + (offset_shift >> 8)) >> (offset_shift & 31);
  if constexpr (sizeof(Out) == 4) {
    return level;
  } else {
    constexpr int32_t kLevels = 1 << 8 * sizeof(Out), kLow = kSigned<Out> ? -kLevels / 2 : 0;
    return static_cast<Out>(at_most(at_least(level, kLow), kLow + kLevels - 1));
  }
}

struct GenericMicrokernel {
  static constexpr int kRows = 4, kFilters = 4, kChannels = 4;

  GB_INLINE static void copy(uint8_t* to, const uint8_t* from, int count) {
    for (int i = 0; i < count; ++i) to[i] = from[i];
  }

  template <int kHeight, class T>
  GB_INLINE static void prepare(const Rows<T>&) {}

  template <int kHeight, class T, class Out>
  GB_KERNEL static void multiply(const Rows<T>& rows, const Panels<Out>& panels) {
    const int32_t* panel = panels.first;
    GB_NO_UNROLL
    for (int column = 0; column < panels.count * kFilters; column += kFilters) {
      int32_t sums[kFilters * kHeight];
      panel = add_products<kHeight>(sums, rows, panel);
      GB_NO_UNROLL
      for (int f = 0; f < kFilters; ++f) {
        finish<kHeight>(sums + f * kHeight, panel[f], panel[kFilters + f],
                        panels.out + column + f, panels.out_pitch);
      }
      panel += 2 * kFilters;
    }
  }

  template <int kTaps, bool kShifts, class T, class Out>
  GB_KERNEL static void depthwise(const PixelRun<T> run, const Panels<Out> panels) {
    GB_NO_UNROLL
    for (int pixel = 0; pixel < run.pixels; ++pixel) {
      const int32_t* panel = panels.first;
      Out* out = panels.out + pixel * panels.out_pitch;
      const int first = run.first_channel + pixel * run.pixel_pitch;
      GB_NO_UNROLL
      for (int at = first; at < first + panels.count * kChannels; at += kChannels) {
        pin_to_register(at);
        int32_t sums[kChannels];
        GB_UNROLL
        for (int c = 0; c < kChannels; ++c) sums[c] = *panel++;
        const T* const* tap = run.taps;
        do {
          const T* x = *tap + at;
          const auto* w = reinterpret_cast<const int8_t*>(panel++);
          GB_UNROLL
          for (int c = 0; c < kChannels; ++c) sums[c] = wrapping_add(sums[c], int32_t{x[c] * w[c]});
        } while (++tap != run.taps + run.tap_count);
        GB_UNROLL
        for (int c = 0; c < kChannels; ++c) {
          *out++ = requantize<Out, kShifts>(sums[c], panel[c], panel[kChannels + c]);
        }
        panel += 2 * kChannels;
      }
    }
  }

 protected:
  // Requantizes and stores one filter's sums, for all rows of a tile.
  template <int kHeight, class Out>
  GB_INLINE static void finish(const int32_t* sums, int32_t multiplier, int32_t offset_shift,
                               Out* out, int out_pitch) {
    GB_NO_UNROLL
    for (const int32_t* end = sums + kHeight; sums != end; ++sums, out += out_pitch) {
      *out = requantize<Out>(*sums, multiplier, offset_shift);
    }
  }

 private:
  // Computes a tile's sums, and returns a pointer to the panel's multipliers. It is not inlined, so
  // that the sums get all the registers.
  template <int kHeight, class T>
  GB_KERNEL static const int32_t* add_products(int32_t* results, const Rows<T>& rows,
                                               const int32_t* panel) {
    int32_t sums[kFilters * kHeight];
    GB_UNROLL
    for (int i = 0; i < kFilters * kHeight; ++i) sums[i] = panel[i / kHeight];
    panel += kFilters;
    const T* x = rows.first;
    const T* const end = x + rows.depth;
    const int pitch = rows.pitch;
    do {
      const auto* w = reinterpret_cast<const int8_t*>(panel++);
      int32_t inputs[kHeight];
      const T* row = x;
      GB_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        if (r) row += pitch;
        pin_to_register(row);
        inputs[r] = *row;
      }
      GB_UNROLL
      for (int f = 0; f < kFilters; ++f) {
        int32_t weight = w[f];
        GB_UNROLL
        for (int r = 0; r < kHeight; ++r) {
          pin_to_register(weight);
          sums[f * kHeight + r] = wrapping_add(sums[f * kHeight + r], inputs[r] * weight);
          pin_to_register(sums[f * kHeight + r]);
        }
      }
    } while (++x != end);
    GB_UNROLL
    for (int i = 0; i < kFilters * kHeight; ++i) results[i] = sums[i];
    return panel;
  }
};

}  // namespace
}  // namespace gb
