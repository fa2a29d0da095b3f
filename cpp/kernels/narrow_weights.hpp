// A weight reader (see weight_readers.hpp) for weights of 4, 8 or 16 bits with float activations,
// and the lookup in an embedding that is stored in the same way. `schedule/strips.py` packs them.
//
// The columns are padded to whole vectors, and each vector of columns is one strip, which holds its
// rows one after the other. With 4 bits, an even row is in the low halves of its bytes and the next
// row in the high halves. The layout doesn't depend on the register tile, so one copy serves every
// product and lookup that shares the weights.
//
// An integer stands for (integer - zero point) * scale. Each strip has a vector of scales, and one
// of zero points if there are any, for every block of rows.
#pragma once

#include "half.hpp"
#include "integer_vector.hpp"
#include "map.hpp"
#include "weight_readers.hpp"

namespace gb {
namespace {

enum class Storage { kFloat16, kBfloat16, kInt8, kInt4 };

// `kBlock` is the number of rows in a block, or 0 if one block holds them all.
template <Storage kStorage, int kBlock, class Scale, bool kHasZeroPoints>
struct Strips {
  const int8_t* data;
  const Scale* scales;
  const int8_t* zero_points;

  static constexpr bool kIsScaled = kStorage == Storage::kInt8 || kStorage == Storage::kInt4;
  static constexpr int kBits = kStorage == Storage::kInt4 ? 4 : kIsScaled ? 8 : 16;

  // Returns how many bytes the first `rows` rows of a strip take.
  GB_INLINE static ptrdiff_t bytes(ptrdiff_t rows) {
    return (kBits == 4 ? (rows + 1) >> 1 : rows * (kBits / 8)) * kLanes;
  }

  // Returns the row at which the block of row `k` ends, or `end` if that comes first.
  GB_INLINE static int block_end(int k, int end) {
    return kBlock ? at_most((unravel(k, kBlock) + 1) * kBlock, end) : end;
  }

  // Returns the strips from the one that starts at `column` on.
  GB_INLINE Strips from(int column, int depth) const {
    const ptrdiff_t blocks = kBlock ? unravel(depth + kBlock - 1, kBlock) : 1;
    return {data + unravel(column, kLanes) * bytes(depth),
            kIsScaled ? scales + column * blocks : nullptr,
            kHasZeroPoints ? zero_points + column * blocks : nullptr};
  }

  // These give the parameters of row `k` of the first strip.
  GB_INLINE Vec scale(int k) const {
    if constexpr (!kIsScaled) return splat(1.0f);
    const Scale* first = scales + (kBlock ? unravel(k, kBlock) * kLanes : 0);
    if constexpr (sizeof(Scale) == sizeof(float)) return load(first);
    if constexpr (sizeof(Scale) == sizeof(Half)) return widen(first);
  }
  GB_INLINE Vec zero_point(int k) const {
    if constexpr (!kHasZeroPoints) return Vec{};
    return to_float(load_integers(zero_points + (kBlock ? unravel(k, kBlock) * kLanes : 0), Whole{}));
  }

  // Returns row `even + i` of the first strip, without its scale. `even` must be even for 4 bits.
  GB_INLINE Vec levels(ptrdiff_t even, int i, Vec zero) const {
    const int8_t* row = data + (kBits == 4 ? ((even >> 1) + (i >> 1)) * kLanes : bytes(even + i));
    if constexpr (kStorage == Storage::kFloat16) return widen(reinterpret_cast<const Half*>(row));
    if constexpr (kStorage == Storage::kBfloat16) {
      return widen(reinterpret_cast<const BrainHalf*>(row));
    }
    Ints x = load_integers(row, Whole{});
    if constexpr (kBits == 4) x = i & 1 ? x >> 4 : bit_cast<Ints>(bit_cast<Bits>(x) << 28) >> 28;
    return kHasZeroPoints ? to_float(x) - zero : to_float(x);
  }

  GB_INLINE Vec levels(int k, Vec zero) const { return levels(k & ~1, k & 1, zero); }
};

// Reads strips for a matrix product. A tile that is alone with its panel widens the weights in its
// registers. With `kWidenOnce`, several tiles share a copy in floats, which the first one stores in
// `widened`.
template <class Stored, bool kWidenOnce>
struct NarrowWeights {
  Stored strips;
  float* widened;

  template <class T>
  GB_INLINE void accumulate(T& tile, const Runs<T>& a, Panel p) const {
    const Stored panel = strips.from(p.column, p.depth);
    if (kWidenOnce && T::kRows > 1 && p.tile_count > 1) {
      if (p.tile_index == 0) widen_panel<T::kColumns>(panel, p.depth, 0, p.depth);
      accumulate_widened(tile, a, p, panel.data + T::kColumns / kLanes * Stored::bytes(p.depth));
    } else {
      accumulate_strips(tile, a, p.a_depth_pitch, panel, p.depth, 0, p.depth);
    }
  }

  // Stores the rows from `first` to `end` of a panel in `widened`, as tile.hpp lays out floats.
  template <int kColumns>
  GB_KERNEL void widen_panel(Stored panel, int depth, int first, int end) const {
    GB_NO_UNROLL
    for (int column = 0; column < kColumns; column += kLanes) {
      const Stored strip = panel.from(column, depth);
      float* to = widened + column;
      for (int k = first; k < end;) {
        const int stop = Stored::block_end(k, end);
        const Vec scale = strip.scale(k), zero = strip.zero_point(k);
        for (; k + kBurst <= stop && k % 2 == 0; k += kBurst, to += kBurst * kColumns) {
          GB_UNROLL
          for (int i = 0; i < kBurst; ++i) store(to + i * kColumns, strip.levels(k, i, zero) * scale);
        }
        GB_NO_UNROLL
        for (; k < stop; ++k, to += kColumns) store(to, strip.levels(k, zero) * scale);
      }
    }
  }

  // Multiplies by `widened`. Meanwhile each tile prefetches its share of the panel at `next`.
  template <class T>
  GB_INLINE void accumulate_widened(T& tile, const Runs<T>& a, Panel p, const int8_t* next) const {
    constexpr int kChunk = 32;
    const int lines = unravel(T::kColumns * kChunk * Stored::kBits / 8 + kLine - 1, kLine);
    const int rate = unravel(lines + p.tile_count - 1, p.tile_count);
    ptrdiff_t line = p.tile_index * rate * unravel(p.depth + kChunk - 1, kChunk);
    GB_NO_UNROLL
    for (ptrdiff_t k = 0; k < p.depth; k += kChunk) {
      GB_NO_UNROLL
      for (int i = 0; i < (kLanes > 1 ? rate : 0); ++i) prefetch(next, line++ * kLine);
      const float* runs[T::kRows];
      GB_UNROLL
      for (int r = 0; r < T::kRows; ++r) runs[r] = a[r] + k * p.a_depth_pitch;
      tile.accumulate(runs, p.a_depth_pitch, widened + k * T::kColumns, T::kColumns,
                      at_most<int>(p.depth - k, kChunk));
    }
  }

  // Adds the product of `a` and the rows from `first` to `end` of a panel to the tile. `a` points
  // to the elements that go with row `first`. More than a few strips at once would compete for the
  // same sets of the cache, so a wide tile takes them in turns, starting at vector `kDone`.
  template <int kDone = 0, int kRows, int kVectors>
  GB_INLINE static void accumulate_strips(Tile<kRows, kVectors>& tile,
                                          const float* const (&a)[kRows], int a_depth_pitch,
                                          Stored panel, int depth, int first, int end) {
    constexpr int kNow = kVectors - kDone < kStripsAtOnce ? kVectors - kDone : kStripsAtOnce;
    // Neighbouring rows of weights go to separate sums, to hide the latency of a small tile.
    constexpr int kSums = kRows * kNow;
    constexpr int kParts = kFavourSize || kLanes == 1 || kSums > 4 ? 1 : kSums > 2 ? 2 : 4;
    Stored strips[kNow];
    GB_UNROLL
    for (int v = 0; v < kNow; ++v) strips[v] = panel.from((kDone + v) * kLanes, depth);
    for (int k = first; k < end;) {
      const int start = k, stop = Stored::block_end(k, end);
      Tile<kRows, kNow> parts[kParts];
      const auto add_row = [&](auto& part, int row, auto levels) GB_INLINED {
        const float* runs[kRows];
        GB_UNROLL
        for (int r = 0; r < kRows; ++r) runs[r] = a[r] + ptrdiff_t{row - first} * a_depth_pitch;
        part.accumulate(runs, 0, 1, [&](ptrdiff_t, int v) GB_INLINED {
          return levels(strips[v], strips[v].zero_point(start));
        });
      };
      GB_NO_UNROLL
      for (; !kFavourSize && k + kBurst <= stop && (Stored::kBits > 4 || k % 2 == 0); k += kBurst) {
        GB_UNROLL
        for (int v = 0; v < (kLanes > 1 ? kNow : 0); ++v) {
          GB_UNROLL
          for (int i = 0; i < Stored::bytes(kBurst); i += kLine) {
            prefetch(strips[v].data, kNow * Stored::bytes(depth) + Stored::bytes(k) + i);
          }
        }
        GB_UNROLL
        for (int i = 0; i < kBurst; ++i) {
          add_row(parts[i % kParts], k + i,
                  [&](Stored strip, Vec zero) GB_INLINED { return strip.levels(k, i, zero); });
        }
      }
      GB_NO_UNROLL
      for (; k < stop; ++k) {
        add_row(parts[0], k,
                [&](Stored strip, Vec zero) GB_INLINED { return strip.levels(k, zero); });
      }
      GB_UNROLL
      for (int i = 0; i < kSums; ++i) {
        GB_UNROLL
        for (int j = 1; j < kParts; ++j) parts[0].sums[i] += parts[j].sums[i];
        tile.sums[i / kNow * kVectors + kDone + i % kNow] +=
            parts[0].sums[i] * strips[i % kNow].scale(start);
      }
    }
    if constexpr (kDone + kNow < kVectors) {
      accumulate_strips<kDone + kNow>(tile, a, a_depth_pitch, panel, depth, first, end);
    }
  }

  static constexpr int kBurst = 8, kLine = 64, kStripsAtOnce = 4;
};

// Passes the column `indices[row]` of the strips to the epilogue as each row. The indices are valid.
template <class Shape, class Stored, class Epilogue>
GB_KERNEL void look_up(Shape shape, const int32_t* indices, Stored table, Epilogue epilogue) {
  const LoopShape& s = *shape;
  GB_NO_UNROLL
  for (int row = 0; row < s.rows; ++row) {
    const int own = unravel(indices[row], 1, kLanes);
    const Stored strip = table.from(indices[row] - own, s.columns);
    for_each_vector(s.columns, [&](int first, auto lanes) GB_INLINED {
      float values[kLanes] = {};
      GB_NO_UNROLL
      for (int i = 0; i < lanes.count; ++i) {
        const int k = first + i;
        values[i] = lane(strip.levels(k, strip.zero_point(k)) * strip.scale(k), own);
      }
      epilogue(row, first, lanes, load(values));
    });
  }
}

}  // namespace
}  // namespace gb
