// The int8 microkernel for Arm's Helium (MVE) vectors, as on Cortex-M55. microkernel.hpp has the
// interface and the layout of a panel.
//
// In a dense panel, each filter's 16 weights of a group are consecutive, as VMLADAVA needs, so the
// depth must be a multiple of 16. For 16-bit inputs, a group has 8. In a depthwise panel, the int32
// values of the even channels come before those of the odd ones, because VMULLB and VMULLT separate
// them that way.
#pragma once

#include "microkernel.hpp"

#if defined(__ARM_FEATURE_MVE) && GB_LANES == 4
namespace gb {
namespace {

struct HeliumMicrokernel {
  static constexpr int kRows = 8, kFilters = 4, kChannels = 8;

  // The loops here are tail-predicated, so their last iteration touches nothing past the count.
  GB_INLINE static void copy(uint8_t* to, const uint8_t* from, int count) {
    Ints bytes;
    __asm__ volatile(R"(
        dlstp.8 lr, %[count]
      1:
        vldrb.u8 %q[bytes], [%[from]], #16
        vstrb.8 %q[bytes], [%[to]], #16
        letp lr, 1b
    )"
                     : [to] "+&r"(to), [from] "+&r"(from), [bytes] "=&w"(bytes)
                     : [count] "r"(count)
                     : "lr", "memory");
  }

  template <int kHeight, class T>
  GB_INLINE static void prepare(const Rows<T>&) {}

  template <int kHeight, class T, class Out>
  GB_KERNEL static void multiply(const Rows<T>& rows, const Panels<Out>& panels) {
    const int length = rows.length, row_pitch = rows.pitch, pitch = panels.out_pitch;
    const int32_t* panel = panels.first;
    Out* top = panels.out;
    Out* const end = top + panels.count * kFilters;
    do {
      const T* row = rows.first;
      if constexpr (kHeight == 1) {
        const Ints sums = add_products(row, length, panel);
        store_four(top, Requantizer<true>(panel, kFilters)(sums));
        panel += 2 * kFilters;
      } else {
        const Requantizer<true> requantizer(panel + kFilters + rows.depth, kFilters);
        Out* out = top;
        Out* const bottom = top + kHeight * pitch;
        do {
          pin_to_register(out);
          const int32_t* weights = panel;
          store_four(out, requantizer(add_products(row, length, weights)));
          row += row_pitch;
        } while ((out += pitch) != bottom);
        panel += panel_words<kFilters>(rows.depth);
      }
      pin_to_register(top);
    } while ((top += kFilters) != end);
  }

  template <int kTaps, bool kShifts, class T, class Out>
  GB_KERNEL static void depthwise(const PixelRun<T>& run, const Panels<Out>& panels) {
    const int words = panel_words<kChannels>(run.tap_count), pitch = panels.out_pitch;
    const int pixel_pitch = run.pixel_pitch;
    const T* const* const taps = run.taps;
    GB_NO_UNROLL
    for (int index = 0; index < panels.count; ++index) {
      const int32_t* const panel = panels.first + index * words;
      Out* out = panels.out + index * kChannels;
      Out* const end = out + run.pixels * pitch;
      int at = run.first_channel + index * kChannels;
      do {
        pin_to_register(at);
        const int32_t* next = panel;
        pin_to_register(next);
        Ints even = load_integers(next, Whole{}), odd = load_integers(next + kLanes, Whole{});
        next += kChannels;
        if constexpr (kTaps > 0) {
          GB_UNROLL
          for (int i = 0; i < kTaps; ++i) add_tap(even, odd, taps[i] + at, next);
        } else {
          GB_NO_UNROLL
          for (int i = 0; i < run.tap_count; ++i) add_tap(even, odd, taps[i] + at, next);
        }
        even = Requantizer<kShifts>(next, kChannels)(even);
        odd = Requantizer<kShifts>(next + kLanes, kChannels)(odd);
        __asm__("vqmovnb.s32 %q0, %q0\n\tvqmovnt.s32 %q0, %q1" : "+&w"(even) : "w"(odd));
        __asm__ volatile("vstrb.16 %q0, [%1]" ::"w"(saturated<Out>(even)), "l"(out) : "memory");
        at += pixel_pitch;
      } while ((out += pitch) != end);
    }
  }

 private:
  template <bool kShifts>
  struct Requantizer {
    Ints pre_shift, multiplier, offset, shift;

    GB_INLINE Requantizer(const int32_t* multipliers, int width) {
      const Ints offset_shift = load_integers(multipliers + width, Whole{});
      multiplier = load_integers(multipliers, Whole{});
      pre_shift = to_signed(to_bits(multiplier) << 25) >> 25;
      if constexpr (kShifts) multiplier &= ~kPreShiftBits;
      offset = offset_shift >> 8;
      shift = -offset_shift;  // VSHL reads only the low byte
    }

    GB_INLINE Ints operator()(Ints sums) const {
      // Where this saturates, so does the result.
      if constexpr (kShifts) __asm__("vqshl.s32 %q0, %q0, %q1" : "+w"(sums) : "w"(pre_shift));
      sums = multiply_high(sums, multiplier) + offset;
      __asm__("vshl.s32 %q0, %q0, %q1" : "+w"(sums) : "w"(shift));
      return sums;
    }
  };

  // Saturates each 16-bit lane into its low byte.
  template <class Out>
  GB_INLINE static Ints saturated(Ints halves) {
    if constexpr (kSigned<Out>) {
      __asm__("vqmovnb.s16 %q0, %q0" : "+w"(halves));
    } else {
      __asm__("vqmovunb.s16 %q0, %q0" : "+w"(halves));
    }
    return halves;
  }

  template <class T>
  GB_INLINE static void add_tap(Ints& even, Ints& odd, const T* from, const int32_t*& weights) {
    Ints x, w, products;
    __asm__ volatile(R"(
      .if %c[is_signed]
        vldrb.s16 %q[x], [%[from]]
      .else
        vldrb.u16 %q[x], [%[from]]
      .endif
        vldrb.s16 %q[w], [%[weights]], #8
        vmullb.s16 %q[products], %q[x], %q[w]
        vadd.i32 %q[even], %q[even], %q[products]
        vmullt.s16 %q[products], %q[x], %q[w]
        vadd.i32 %q[odd], %q[odd], %q[products]
    )"
                     : [even] "+w"(even), [odd] "+w"(odd), [weights] "+l"(weights), [x] "=&w"(x),
                       [w] "=&w"(w), [products] "=&w"(products)
                     : [from] "l"(from), [is_signed] "n"(int{kSigned<T>})
                     : "memory");
  }

  template <class Out>
  GB_INLINE static void store_four(Out* out, Ints levels) {
    if constexpr (sizeof(Out) < 4) __asm__("vqmovnb.s32 %q0, %q0" : "+w"(levels));
    if constexpr (sizeof(Out) == 1) {
      __asm__ volatile("vstrb.32 %q0, [%1]" ::"w"(saturated<Out>(levels)), "l"(out) : "memory");
    } else {
      store_integers(out, levels, Whole{});
    }
  }

  // Returns one row's sums for four filters, and advances `panel` to its multipliers. VMLADAVA can
  // only add to an even-numbered register.
  template <class T>
  GB_INLINE static Ints add_products(const T* row, int length, const int32_t*& panel) {
    Ints x, w;
    __asm__ volatile(R"(
        ldm %[panel]!, {r4, r6, r8, r10}
    .if %c[size] == 1
        dlstp.8 lr, %[length]
      1:
        vldrb.u8 %q[x], [%[row]], #16
      .irp sum, r4, r6, r8, r10
        vldrb.u8 %q[w], [%[panel]], #16
        vmladava.s8 \sum, %q[x], %q[w]
      .endr
    .else
        dlstp.16 lr, %[length]
      1:
        vldrh.u16 %q[x], [%[row]], #16
      .irp sum, r4, r6, r8, r10
        vldrb.s16 %q[w], [%[panel]], #8
        vmladava.s16 \sum, %q[x], %q[w]
      .endr
    .endif
        letp lr, 1b
        vmov %q[x][2], %q[x][0], r4, r8
        vmov %q[x][3], %q[x][1], r6, r10
    )"
                     : [x] "=&w"(x), [w] "=&w"(w), [row] "+&r"(row), [panel] "+&l"(panel)
                     : [length] "r"(length), [size] "n"(sizeof(T))
                     : "r4", "r6", "r8", "r10", "lr", "memory");
    return x;
  }
};

}  // namespace
}  // namespace gb
#endif
