// The int8 microkernel for Cortex-M0+. microkernel.hpp has the interface and the layout of a panel.
//
// Only eight of this CPU's registers can load or multiply, but any can add. Compilers don't use
// that, so the inner loop is assembly. `prepare` widens the rows to interleaved words, so that one
// instruction loads several. A dense layer's depth must be a multiple of 4.
#pragma once

#include "microkernel.hpp"

#if defined(__thumb__)
namespace gb {
namespace {

struct ThumbMicrokernel : GenericMicrokernel {
  static constexpr int kFilters = 1;

  template <int kHeight, class T>
  GB_KERNEL static void prepare(const Rows<T> rows) {
    GB_NO_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      const T* row = rows.first + r * rows.pitch;
      int32_t* to = rows.scratch + r;
      GB_NO_UNROLL
      for (const T* end = row + rows.depth; row != end; row += 4, to += 4 * kHeight) {
        GB_UNROLL
        for (int k = 0; k < 4; ++k) to[k * kHeight] = row[k];
      }
    }
  }

  template <int kHeight, class T, class Out>
  GB_KERNEL static void multiply(const Rows<T>& rows, const Panels<Out>& panels) {
    const int32_t* panel = panels.first;
    GB_NO_UNROLL
    for (int column = 0; column < panels.count; ++column, panel += 2) {
      const int32_t bias = *panel;
      panel += 1 + (rows.depth >> 2);
      int32_t sums[kRows];
      add_products<kHeight>(sums, bias, rows.scratch, panel, -rows.depth);
      finish<kHeight>(sums, panel[0], panel[1], panels.out + column, panels.out_pitch);
    }
  }

 private:
  // `at` counts up to zero, from the start of the weights to their `end`.
  template <int kHeight>
  GB_INLINE static void add_products(int32_t* sums, int32_t bias, const int32_t* words,
                                     const int32_t* end, int at) {
    __asm__ volatile(R"(
      .syntax unified
      .irp sum, r8, r9, r10, r11
        mov \sum, %[w]
      .endr
      1:
      .if %c[height] == 1
        .rept 2
          ldm %[words]!, {r5, r6}
          .irp x, r5, r6
            ldrsb %[w], [%[end], %[at]]
            muls \x, %[w], \x
            add r8, \x
            adds %[at], #1
          .endr
        .endr
      .else
        .rept 4
          ldrsb %[w], [%[end], %[at]]
          ldm %[words]!, {r5, r6}
          muls r5, %[w], r5
          muls r6, %[w], r6
          add r8, r5
          add r9, r6
          ldm %[words]!, {r5, r6}
          muls r5, %[w], r5
          muls r6, %[w], r6
          add r10, r5
          add r11, r6
          adds %[at], #1
        .endr
      .endif
        bne 1b
        mov r6, %[sums]
      .irp sum, r8, r9, r10, r11
        mov r5, \sum
        stm r6!, {r5}
      .endr
    )"
                     : [w] "+&l"(bias), [words] "+&l"(words), [at] "+&l"(at)
                     : [sums] "h"(sums), [end] "l"(end), [height] "n"(kHeight)
                     : "r5", "r6", "r8", "r9", "r10", "r11", "cc", "memory");
  }
};

}  // namespace
}  // namespace gb
#endif
