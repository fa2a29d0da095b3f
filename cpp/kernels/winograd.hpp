// Float convolution over one or two spatial axes by Winograd's minimal filtering algorithm, which
// takes fewer multiplications than the direct one.
//
// The output is cut into tiles. Each tile's inputs are transformed to a few points (toom_cook.hpp).
// At each point, the channels are multiplied by a matrix of weights, and the products are then
// transformed back. A window that is strided, or longer than the transform's, is split into pieces
// whose results are summed. winograd_weights.hpp has the products.
//
// The input must be row-major (batch, y, x, channels), and there is one group. The transforms
// spread a NaN, an infinity or the rounding error of a large number over a whole tile. So
// dynamic_range.hpp checks the input on each run, and an input that fails goes to the direct
// kernel.
#pragma once

#include "convolution.hpp"
#include "dynamic_range.hpp"
#include "winograd_weights.hpp"

namespace gb {
namespace {

// Transforms one vector of channels to all the points. `read(dy, dx)` loads it from a position
// within the tile.
template <class Y, class X, class Read>
GB_INLINE void transform_vector(const WinogradShape& s, Read read, float* to) {
  Vec lines[Y::kPoints][X::kPoints];
  // Unrolled, this loop would spill more than the array takes.
  GB_NO_UNROLL
  for (int i = 0; i < Y::kPoints; ++i) {
    Vec line[X::kPoints];
    GB_UNROLL
    for (int j = 0; j < X::kPoints; ++j) line[j] = read(i * s.y.spacing(), j * s.x.spacing());
    X::to_points(line, lines[i]);
  }
  GB_UNROLL
  for (int j = 0; j < X::kPoints; ++j) {
    Vec column[Y::kPoints], points[Y::kPoints];
    GB_UNROLL
    for (int i = 0; i < Y::kPoints; ++i) column[i] = lines[i][j];
    Y::to_points(column, points);
    GB_UNROLL
    for (int i = 0; i < Y::kPoints; ++i) {
      store(to + (i * X::kPoints + j) * s.input_pitch, points[i]);
    }
  }
}

// Transforms the piece that starts at (`y0`, `x0`), and returns how many pieces that covered. Away
// from the edges, pieces that start at neighbouring pixels are transformed together, as one run of
// channels. Whole vectors are written, so a run's last vector spills into the next run, or past the
// end of the block.
template <class Y, class X>
GB_INLINE int transform_piece(const WinogradShape& s, const float* image, int y0, int x0,
                              int neighbours, float* to) {
  const int y1 = y0 + (Y::kPoints - 1) * s.y.spacing(), x1 = x0 + (X::kPoints - 1) * s.x.spacing();
  const int run = neighbours * s.channels;
  const ptrdiff_t origin = ptrdiff_t{y0} * s.y.pitch + ptrdiff_t{x0} * s.x.pitch;
  if (y0 >= 0 && x0 >= 0 && y1 < s.y.inputs && x1 + neighbours <= s.x.inputs &&
      y1 * s.y.pitch + x1 * s.x.pitch + round_up_to_lanes(run) <= s.batch_pitch) {
    GB_NO_UNROLL
    for (int channel = 0; channel < run; channel += kLanes) {
      const auto read = [&](int dy, int dx) GB_INLINED {
        return load(image + origin + channel + (dy * s.y.pitch + dx * s.x.pitch));
      };
      transform_vector<Y, X>(s, read, to + channel);
    }
    return neighbours;
  }
  for_each_vector(s.channels, [&](int channel, auto lanes) GB_INLINED {
    const auto read = [&](int dy, int dx) GB_INLINED {
      const ptrdiff_t place = origin + channel + (dy * s.y.pitch + dx * s.x.pitch);
      return s.y.contains(y0 + dy) && s.x.contains(x0 + dx) ? load(image + place, lanes) : Vec{};
    };
    transform_vector<Y, X>(s, read, to + channel);
  });
  return 1;
}

template <class Y, class X, class Shape>
GB_KERNEL void transform_inputs(Shape shape, const float* input, int first, int end, float* to) {
  const WinogradShape& s = *shape;
  GB_NO_UNROLL
  for (int tile = first; tile < end; ++tile) {
    const float* image = input + unravel(tile, s.y.tiles * s.x.tiles) * s.batch_pitch;
    GB_NO_UNROLL
    for (int down = 0; down < s.y.pieces; ++down, to += s.x.pieces * s.channels) {
      const int y0 = s.y.first_input<Y>(unravel(tile, s.x.tiles, s.y.tiles), down);
      GB_NO_UNROLL
      for (int piece = 0; piece < s.x.pieces;) {
        const int x0 = s.x.first_input<X>(unravel(tile, 1, s.x.tiles), piece);
        const int phases = at_most(s.x.stride - unravel(piece, 1, s.x.stride), s.x.pieces - piece);
        const int neighbours = s.x.dilation == 1 ? phases : 1;
        piece += transform_piece<Y, X>(s, image, y0, x0, neighbours, to + piece * s.channels);
      }
    }
  }
}

// Transforms one tile's products back, and hands the outputs that exist to the epilogue.
template <class Y, class X, class Epilogue, class Filters>
GB_INLINE void finish_tile(const WinogradShape& s, int tile, const float* products,
                           const Epilogue& epilogue, Filters own) {
  const int y0 = s.y.first_output<Y>(unravel(tile, s.x.tiles, s.y.tiles));
  const int x0 = s.x.first_output<X>(unravel(tile, 1, s.x.tiles));
  const int first = (unravel(tile, s.y.tiles * s.x.tiles) * s.y.outputs + y0) * s.x.outputs + x0;
  for_each_vector(own, s.filters, [&](int filter, auto lanes) GB_INLINED {
    Vec columns[X::kPoints][Y::kOutputs];
    GB_UNROLL
    for (int j = 0; j < X::kPoints; ++j) {
      Vec points[Y::kPoints];
      GB_UNROLL
      for (int i = 0; i < Y::kPoints; ++i) {
        points[i] = load(products + filter + (i * X::kPoints + j) * s.product_pitch);
      }
      Y::to_outputs(points, columns[j]);
    }
    GB_NO_UNROLL
    for (int i = 0; i < Y::kOutputs; ++i) {
      Vec points[X::kPoints], line[X::kOutputs];
      GB_UNROLL
      for (int j = 0; j < X::kPoints; ++j) points[j] = columns[j][i];
      X::to_outputs(points, line);
      GB_UNROLL
      for (int j = 0; j < X::kOutputs; ++j) {
        const int dy = i * s.y.dilation, dx = j * s.x.dilation;
        if (y0 + dy >= s.y.outputs || x0 + dx >= s.x.outputs) break;
        epilogue(first + dy * s.x.outputs + dx, filter, lanes, line[j]);
      }
    }
  });
}

template <class Y, class X, class Shape, class Epilogue, class Filters>
GB_KERNEL void finish_tiles(Shape shape, int first, int end, const float* products,
                            Epilogue epilogue, Filters own) {
  const WinogradShape& s = *shape;
  GB_NO_UNROLL
  for (int tile = first; tile < end; ++tile) {
    finish_tile<Y, X>(s, tile, products + (tile - first) * round_up_to_lanes(s.filters), epilogue,
                      own);
  }
}

// The operands and template arguments with which `convolution` computes the same layer.
template <class Tiles, class Mode, class Weights>
struct DirectFallback {
  const float* zeros;
  Weights weights;

  template <class Shape, class Epilogue>
  GB_INLINE void run(Shape shape, const float* input, const Epilogue& epilogue) const {
    convolution<Tiles, Mode>(shape, input, zeros, weights, epilogue);
  }
};

template <class Y, class X, class Shape, class Weights, class DirectShape, class Fallback,
          class Epilogue, class InRange>
GB_KERNEL void winograd(Shape shape, const float* input, Weights weights, float* scratch,
                        DirectShape direct_shape, Fallback direct, Epilogue epilogue,
                        InRange in_range) {
  const WinogradShape& s = *shape;
  // Every task judges the whole input, so that all of them choose the same method.
  GB_NO_UNROLL
  for (int i = 0; i < s.batch; ++i) {
    if (is_image_in_range(s, input, i, in_range)) continue;
    return direct.run(direct_shape, input, epilogue);
  }

  constexpr int kPoints = Y::kPoints * X::kPoints;
  const int tiles = s.batch * s.y.tiles * s.x.tiles;
  float* products = scratch + kPoints * s.input_pitch;
  using Tiles = typename Weights::OwnTiles;
  constexpr int kTransformCost = 32;  // Tasks that divide the filters each transform every tile.
  const auto own = task_of(shape).region(1, {tiles, Tiles::kRows},
                                         {s.filters, Tiles::kVectors * kLanes}, kTransformCost);
  GB_TASK_LOOP
  for (int first = own.rows.first; first < own.rows.end(tiles); first += s.block_tiles) {
    const int end = at_most(first + s.block_tiles, own.rows.end(tiles));
    transform_inputs<Y, X>(shape, input, first, end, scratch);
    weights.template multiply<Y, X>(shape, scratch, end - first, products, own.columns);
    finish_tiles<Y, X>(shape, first, end, products, epilogue, own.columns);
  }
}

}  // namespace
}  // namespace gb
