// A scope guard that flushes subnormal (denormal) floats to zero. Without it, a recurrent state
// that decays on silent input would slow the arithmetic down.
#pragma once

#include "vector.hpp"

namespace gb {
namespace {

// While an object of this class lives, subnormal operands and results count as zero on x86, where
// each can otherwise take over a hundred cycles. It does nothing on other CPUs.
class FlushSubnormals {
#if defined(__GNUC__) && defined(__SSE2__)
 public:
  GB_INLINE FlushSubnormals() : control_(__builtin_ia32_stmxcsr()) {
    __builtin_ia32_ldmxcsr(control_ | kFlushToZero | kDenormalsAreZero);
  }
  GB_INLINE ~FlushSubnormals() { __builtin_ia32_ldmxcsr(control_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000, kDenormalsAreZero = 0x40;
  const unsigned control_;
#endif
};

}  // namespace
}  // namespace gb
