// The layout of 8-bit and 4-bit weights for block_quantized_matmul.hpp, which
// `schedule/block_quantized_matmul.py` packs, and a gather from it for an embedding that is tied to
// a product.
//
// The columns are padded to whole panels of `kVectors` vectors. Within a panel, the bytes are laid
// out as in integer_convolution.hpp. With 4 bits, a byte's low half belongs to one group of
// `Dot::kGroup` rows, and its high half to the next group. Each panel also has a row of scales, and
// one of zero points if there are any, for every `kScaleRows` rows of weights.
#pragma once

#include "dot_product.hpp"
#include "half.hpp"
#include "map.hpp"

namespace gb {
namespace {

GB_INLINE Vec load_scales(const float* from) { return load(from); }
GB_INLINE Vec load_scales(const Half* from) { return widen(from); }

// A weight is `(stored - kOffset - zero point) * scale`.
template <class DotProduct, int kWeightBits, int kOffset, int kRows, int kScaleRows,
          int kPanelVectors, class Scale, bool kIsAsymmetric>
struct BlockWeights {
  const int8_t* data;
  const Scale* scales;
  const int8_t* zero_points;

  using Dot = DotProduct;
  using Sum = Vec;
  static constexpr bool kAllowsStreams = true;
  static constexpr int kBits = kWeightBits, kDepth = kRows, kVectors = kPanelVectors;
  static constexpr int kColumns = kVectors * kLanes, kPanelBytes = kDepth * kColumns / (8 / kBits);
  static constexpr bool kIsPerChannel = kScaleRows == kDepth;
  static constexpr bool kHasZeroPoints = kIsAsymmetric, kHasOnlyOffset = kOffset && !kIsAsymmetric;

  // Returns the weights from the panel that starts at `column` on.
  GB_INLINE BlockWeights panel(ptrdiff_t column) const {
    const ptrdiff_t parameters = column * ((kDepth + kScaleRows - 1) / kScaleRows);
    return {data + column * (kPanelBytes / kColumns), scales + parameters,
            kHasZeroPoints ? zero_points + parameters : nullptr};
  }

  // These two give the parameters of row `k` of the first panel, for vector `v` of its columns.
  GB_INLINE Vec scale(size_t k, int v) const { return load_scales(scales + place(k, v)); }
  GB_INLINE Vec zero(size_t k, int v) const {
    Ints zero = splat(int32_t{kOffset});
    if constexpr (kHasZeroPoints) zero += load_integers(zero_points + place(k, v), Whole{});
    return to_float(zero);
  }

  // Loads vector `v` of the group of rows that is `step` groups after the one at `from`.
  GB_INLINE static auto group(const int8_t* from, int step, int v) {
    const auto whole = Dot::weights(from + vector_start(step, v));
    if constexpr (kBits == 8) return whole;
    if constexpr (kBits == 4) {
      constexpr uint32_t kLow = Dot::kGroup == 4 ? 0x0f0f0f0f : Dot::kGroup == 2 ? 0xf000f : 0xf;
      const auto half = to_bits(bit_cast<Ints>(whole)) >> (step % 2 * 4) & kLow;
      return bit_cast<decltype(Dot::weights(from))>(half);
    }
  }

  // Returns one weight of the first panel. A lane's group is spread over `parts` parts of a vector.
  GB_INLINE float at(int k, int column, int parts) const {
    const int step = k / Dot::kGroup, share = Dot::kGroup / parts, i = k % Dot::kGroup;
    const int v = column / kLanes, own = column % kLanes;
    const int8_t byte = data[vector_start(step, v) + (i / share * kLanes + own) * share + i % share];
    const uint8_t bits = static_cast<uint8_t>(byte);
    const int stored = kBits == 4 ? bits >> (step % 2 * 4) & 0xf : kOffset ? bits : byte;
    return (to_float(stored) - lane(zero(k, v), own)) * lane(scale(k, v), own);
  }

  GB_INLINE static int vector_start(int step, int v) {
    return (step / (8 / kBits) * kVectors + v) * kLanes * Dot::kGroup;
  }
  GB_INLINE static size_t place(size_t k, int v) { return k / kScaleRows * kColumns + v * kLanes; }
};

// Passes column `indices[row]` of the weights to the epilogue as each row. The indices are valid.
template <int kParts, class Shape, class Weights, class Epilogue>
GB_KERNEL void gather_columns(Shape shape, const int32_t* indices, Weights weights,
                              Epilogue epilogue) {
  const LoopShape s = *shape;
  GB_NO_UNROLL
  for (int row = 0; row < s.rows; ++row) {
    const int column = unravel(indices[row], 1, Weights::kColumns);
    const Weights panel = weights.panel(indices[row] - column);
    GB_NO_UNROLL
    for (int k = 0; k < Weights::kDepth; k += kLanes) {
      float values[kLanes];
      for (int i = 0; i < kLanes; ++i) values[i] = panel.at(k + i, column, kParts);
      epilogue(row, k, Whole{}, load(values));
    }
  }
}

}  // namespace
}  // namespace gb
