// How a kernel learns its shapes and finds its operands.
//
// Every kernel dereferences a `Shape`. Given a pointer to a descriptor, one copy of the kernel
// serves many layers. Given `Fixed<descriptor>`, every bound is a compile-time constant.
#pragma once

#include "vector.hpp"

namespace gb {
namespace {

template <const auto& kDescriptor>
struct Fixed {
  GB_INLINE constexpr const auto& operator*() const { return kDescriptor; }
};

template <int kValue>
struct Count {
  static constexpr int value = kValue;
};

// One spatial axis of a sliding window. Tap `t` of output `o` reads position
// `o * stride + t * dilation - pad`, which lies `pitch` floats after the one before it.
struct Axis {
  int inputs, outputs, taps, stride, dilation, pad, pitch;

  GB_INLINE constexpr int start(int output) const { return output * stride - pad; }
  GB_INLINE constexpr bool holds(int position) const {
    return static_cast<unsigned>(position) < static_cast<unsigned>(inputs);
  }
};

// The index along one axis of a row-major position: `inner` is the product of the later axes.
GB_INLINE int digit(int position, unsigned inner) {
  return static_cast<int>(static_cast<unsigned>(position) / inner);
}
GB_INLINE int digit(int position, unsigned inner, unsigned size) {
  return static_cast<int>(static_cast<unsigned>(position) / inner % size);
}

template <class T>
GB_INLINE T* at(uint8_t* region, size_t offset) {
  return reinterpret_cast<T*>(region + offset);
}

}  // namespace
}  // namespace gb
