"""Schedules float convolutions for Winograd's method (`winograd.hpp`).

A small cost model picks the transform for each axis, and decides whether the method is enough
faster than the direct kernel.
"""

import itertools
import math
from dataclasses import replace

import numpy as np

from glowbridge.backends.builtin.ir.builder import allocate, constant
from glowbridge.backends.builtin.ir.calls import Aggregate, Call, Descriptor, Numbers
from glowbridge.backends.builtin.ir.primitives import Convolution
from glowbridge.backends.builtin.ir.views import FLOAT, View, is_static
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.direct_convolution import plan_direct
from glowbridge.backends.builtin.schedule.packing import pack
from glowbridge.backends.builtin.schedule.tiling import (
    ANY_ROWS,
    choose_tiling,
    fits_in_cache,
    odd_cache_lines,
    prefetch_shares,
)
from glowbridge.backends.builtin.schedule.toom_cook import (
    Transform,
    candidate_transforms,
    transform_weights,
)
from glowbridge.backends.builtin.schedule.windows import window_axes
from glowbridge.bundle.compiled import aligned
from glowbridge.core.arrays import Array
from glowbridge.targets import Target

# Larger tiles have more rounding error. Their sums are also shorter, so at this limit the measured
# error is only a few times the direct kernel's.
_MAX_ERROR_GROWTH = 16
# The rounding error is relative to a tile's largest input. It would swamp the quiet frames of a
# filter bank over raw audio, which has one or two channels or a long stride.
_MIN_CHANNELS = 3
_MAX_STRIDE = 2
# With this limit on weights and the kernel's limit on inputs, no sum overflows.
_MAX_WEIGHT = 2.0**24
# Transformed weights are several times as large, so Winograd must save this share of the time.
_MIN_GAIN = 0.12
# A transform with twice the error or twice the weights must be 5% faster to be chosen.
_PENALTY_EXPONENT = 0.07
_MAX_WEIGHT_FLOATS = 16 << 20  # This limits one layer's transformed weights to 64 MiB.

_SUMS_IN_FLIGHT = 8  # Two multiply-adds start in each cycle, and each takes four cycles.
_CACHE_BYTES_PER_CYCLE = 24
_MEMORY_BYTES_PER_CYCLE = 5.5
_TILES_TO_HIDE_MEMORY = 24  # Multiplying this many tiles hides the wait for uncached weights.


class Winograd:
    """One way to compute a layer by Winograd's method: a transform for each axis, and its cost."""

    def __init__(self, y: Transform, x: Transform, layer: Convolution, target: Target) -> None:
        self.y, self.x, self.target = y, x, target
        self.batch, *_, self.channels = layer.x.shape
        self.filters = layer.out.shape[-1]
        # Each point has one matrix product of (tiles, depth) by (depth, columns).
        self.points = y.points * x.points
        self.tiles = int(self.batch) * y.most_tiles * x.most_tiles
        self.depth = y.pieces * x.pieces * self.channels
        self.columns = aligned(self.filters, target.lanes)
        self.weight_floats = self.points * self.depth * self.columns
        self.error_growth = y.error_growth * x.error_growth

    @property
    def block_tiles(self) -> int:
        """The fewest tiles in a block that keep the CPU busy, so that the scratch stays cached."""
        if fits_in_cache(self.weight_floats, self.target):
            return min(max(4, _SUMS_IN_FLIGHT * self.target.lanes // self.columns), self.tiles)
        return -(-self.tiles // max(self.tiles // _TILES_TO_HIDE_MEMORY, 1))

    def cycles(self) -> float:
        """Estimates the layer's cycles. With a single point, this models the direct kernel."""
        lanes, points = self.target.lanes, self.points
        vectors = self.columns // lanes
        # A multiply-add takes half a cycle, unless it waits for a load of its own or another sum.
        pace = max(0.5 if vectors > 1 else 0.65, 4 / (self.tiles * vectors))
        products = points * self.tiles * vectors * (self.depth + 2) * pace
        cached = 4 * self.weight_floats <= 2 * self.target.cache_bytes
        bandwidth = _CACHE_BYTES_PER_CYCLE if cached else _MEMORY_BYTES_PER_CYCLE
        fetches = 4 * self.weight_floats / bandwidth
        # Arithmetic and fetching overlap, but not perfectly.
        multiplying = max(products, fetches) + 0.15 * min(products, fetches)
        if points == 1:
            return multiplying
        # Transforming one vector at one point, in either direction, was measured to take this long.
        per_point = 1 + (self.y.points + self.x.points) / 5
        # A run is a stretch of inputs that are adjacent in memory.
        run = self.channels * (self.x.axis.stride if self.x.axis.dilation == 1 else 1)
        runs = self.depth / run
        # The 12 and the 200 are overheads in cycles, for each run and for the whole call.
        each_tile = (runs * -(-run // lanes) + vectors) * points * per_point + 12 * (runs + 1)
        return multiplying + self.tiles * each_tile + 200

    def cost(self) -> float:
        """Returns the cycles, with a penalty for rounding error and for the size of the weights."""
        return self.cycles() * math.pow(self.error_growth * self.weight_floats, _PENALTY_EXPONENT)

    def schedule(self, primitive: Convolution, context: Context) -> Call:
        primitive = replace(primitive, x=context.build.contiguous(primitive.x))
        tiling = choose_tiling(self.block_tiles, self.columns, self.depth, context)
        tail_rows = self.tiles % tiling.rows if is_static(*primitive.out.shape) else ANY_ROWS
        tiling = replace(tiling, tail_rows=tail_rows)
        block = min(aligned(self.block_tiles, tiling.rows), self.tiles)
        matrices = _transformed_once(primitive.weights, self.y, self.x, context)
        weights = pack(matrices, tiling.vectors, tiling.tail_vectors, context)

        sizes = (block * self.depth + self.target.lanes, block * self.columns)
        pitches = [odd_cache_lines(size, FLOAT) for size in sizes]
        scratch = allocate([self.points * sum(pitches)], FLOAT)
        axes = [(along.axis, along.tiles, along.pieces) for along in (self.y, self.x)]
        images = self.batch, primitive.x.at_bound.at(0, 0).size
        members: Numbers = (*images, *axes, self.channels, self.filters, block, *pitches)

        shares = prefetch_shares(self.weight_floats, block, tiling.rows, self.target)
        arguments = self.y.template, self.x.template, tiling.template, shares
        direct = plan_direct(primitive, context)
        fallback = Aggregate(
            "DirectFallback", direct.template_arguments, (direct.zeros, direct.weights)
        )
        shape, epilogue = Descriptor("WinogradShape", members), context.epilogue(primitive)
        operands = shape, primitive.x, weights, scratch, direct.shape, fallback, epilogue
        return Call("winograd", operands, arguments)


def choose_winograd(primitive: Convolution, context: Context) -> Winograd | None:
    """Returns the best transforms for the layer, or None if it should not use Winograd's method."""
    x, out, target = primitive.x, primitive.out, context.target
    if not (context.for_speed and _is_supported(primitive, target)):
        return None
    axes = window_axes(View.dense(x.buffer, x.shape), out, primitive.windows, count=2)
    pairs = itertools.product(*map(candidate_transforms, axes))
    direct, *others = (Winograd(down, across, primitive, target) for down, across in pairs)
    allowed = (
        plan
        for plan in others
        if plan.error_growth <= _MAX_ERROR_GROWTH and plan.weight_floats <= _MAX_WEIGHT_FLOATS
    )
    best = min(allowed, key=Winograd.cost, default=direct)
    return best if best.cycles() < (1 - _MIN_GAIN) * direct.cycles() else None


def _is_supported(primitive: Convolution, target: Target) -> bool:
    weights = primitive.weights
    return (
        target.optimize == "speed"  # The others are microcontrollers, with no flash to spare.
        and primitive.groups == 1
        and not primitive.x.buffer.tap_runs  # The transforms would read the gaps.
        and len(primitive.windows) <= 2
        and all(window.stride <= _MAX_STRIDE for window in primitive.windows)
        and primitive.x.shape[-1] >= _MIN_CHANNELS
        and weights.is_constant
        and _may_round(weights.array())
    )


def _may_round(weights: Array) -> bool:
    """Returns whether the weights are small enough, and not all whole numbers.

    Sums of whole numbers are exact in the direct kernel, and a model may rely on that.
    """
    return bool(np.abs(weights).max() <= _MAX_WEIGHT and np.any(weights != np.rint(weights)))


def _transformed_once(weights: View, y: Transform, x: Transform, context: Context) -> View:
    key = (weights, y, x)
    if key not in context.packed:
        context.packed[key] = constant(transform_weights(weights.array(), y, x))
    return context.packed[key]
