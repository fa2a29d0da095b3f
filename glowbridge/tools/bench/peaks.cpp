// Microbenchmarks of a core's peak float, int8 and read throughput, for `bench --layers`.
// peaks.py compiles and times them. Each returns the multiply-adds or bytes of one repetition.

#include "vector.hpp"

#if defined(__aarch64__)
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

namespace {

using gb::Bits;
using gb::kLanes;
using gb::Vec;

// This many independent sums hide the latency, and still fit in registers.
constexpr int kChains = GB_REGISTERS * 3 / 4;
constexpr int kRounds = 1024;

// An optimization barrier: the compiler must compute `x`, and then can't assume its value.
template <class V>
GB_INLINE void hide(V& x) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(x));
#else
  asm volatile("" : "+v"(x));
#endif
}

// The target's fastest way to add exact products of 8-bit values to 32-bit sums.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr int kProductsPerLane = 4;
GB_INLINE Bits add_products(Bits sum, Bits a, Bits b) { return vdotq_s32(sum, a, b); }
#elif defined(__aarch64__)
constexpr int kProductsPerLane = 1;
GB_INLINE Bits add_products(Bits sum, Bits a, Bits b) { return vmlal_high_s16(sum, a, b); }
#elif defined(__AVX512VNNI__)
constexpr int kProductsPerLane = 4;
GB_INLINE Bits add_products(Bits sum, Bits a, Bits b) { return _mm512_dpbusd_epi32(sum, a, b); }
#else
constexpr int kProductsPerLane = 2;
GB_INLINE Bits add_products(Bits sum, Bits a, Bits b) {
#if GB_LANES == 16
  return sum + Bits(_mm512_madd_epi16(a, b));
#elif GB_LANES == 8
  return sum + Bits(_mm256_madd_epi16(a, b));
#else
  return sum + Bits(_mm_madd_epi16(a, b));
#endif
}
#endif

template <class V, class Step>
GB_INLINE double accumulate(Step step) {
  V sums[kChains] = {}, a = {}, b = {};
  hide(b);
  for (int round = 0; round < kRounds; ++round) {
    GB_UNROLL
    for (V& sum : sums) {
      hide(a);
      sum = step(sum, a, b);
      hide(sum);
    }
  }
  return double{kRounds} * kChains * kLanes;
}

double float_multiply_adds() {
  return accumulate<Vec>([](Vec sum, Vec a, Vec b) { return sum + a * b; });
}

double int8_multiply_adds() { return kProductsPerLane * accumulate<Bits>(add_products); }

double read(const float* data, size_t bytes) {
  constexpr size_t kStep = 8 * kLanes;
  const size_t count = bytes / sizeof(float) / kStep * kStep;
  for (size_t first = 0; first < count; first += kStep) {
    GB_UNROLL
    for (size_t i = 0; i < kStep; i += kLanes) {
      Vec x = gb::load(data + first + i);
      hide(x);
    }
  }
  return static_cast<double>(count * sizeof(float));
}

template <class Workload>
double repeat(int count, Workload work) {
  double done = 0;
  for (int i = 0; i < count; ++i) {
    done = work();
    asm volatile("" ::: "memory");
  }
  return done;
}

}  // namespace

extern "C" double repeat_float(int count) { return repeat(count, float_multiply_adds); }
extern "C" double repeat_int8(int count) { return repeat(count, int8_multiply_adds); }
extern "C" double repeat_read(int count, const float* data, size_t bytes) {
  return repeat(count, [=] { return read(data, bytes); });
}
