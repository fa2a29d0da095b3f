"""Schedules `integer_winograd.hpp`, where it is exact and faster than the direct kernel."""

import math

import numpy as np

from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.calls import Call, Descriptor
from glowbridge.backends.builtin.ir.cpp import template
from glowbridge.backends.builtin.ir.primitives import IntegerConvolution
from glowbridge.backends.builtin.ir.views import INT16, INT32
from glowbridge.backends.builtin.isa.dot_products import dot_products_for
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.integer_packing import pack_bias, pack_groups
from glowbridge.backends.builtin.schedule.tiling import Tiling
from glowbridge.core.arrays import Array
from glowbridge.graph.windows import Window

_POINTS, _SIDE, _VECTORS = 36, 4, 2
_LARGEST_SUM = 2**25 - 1
_LINE_BYTES = 64
_MOST_TILES = 16
# Vector instructions: to transform a vector of weights at one point, a tile's vector of inputs,
# and its vector of results.
_WEIGHT_COST, _INPUT_COST, _RESULT_COST = 6, 250, 250


def schedule_winograd(primitive: IntegerConvolution, context: Context) -> Call | None:
    x, out, build, lanes = primitive.x, primitive.out, context.build, context.target.lanes
    dot, _ = dot_products_for(context.target)
    channels, filters, columns = x.shape[-1], out.shape[-1], _VECTORS * lanes
    if not (context.for_speed and dot.struct == "PmaddwdDot" and _suits(primitive, lanes)):
        return None
    tiles = out.shape[0] * math.prod(-(-length // _SIDE) for length in out.shape[1:3])
    rows = min(range(1, 7), key=lambda height: -(-tiles // height) * (height + 0.5))
    fitting = context.target.cache_bytes // 2 // (_POINTS * channels * INT16.itemsize)
    block = rows * max(min(-(-tiles // rows), min(fitting, _MOST_TILES) // rows), 1)

    vectors, pairs = -(-filters // columns) * _VECTORS, channels // 2
    products = 2 * (tiles + -tiles % rows) + _WEIGHT_COST * -(-tiles // block)
    transforms = tiles * (_INPUT_COST * pairs // lanes + _RESULT_COST * vectors)
    direct = 2 * math.prod(out.shape[:-1]) * 9 * pairs * -(-filters // lanes)
    if _POINTS * pairs * vectors * products + transforms > 0.9 * direct:
        return None

    taps = build.reshape(primitive.weights, (1, 9, channels, filters))
    whole_panels = build.pad(taps, [(0, 0)] * 3 + [(0, -filters % columns)])
    weights, _ = pack_groups(whole_panels, dot, Tiling(rows, _VECTORS, 0, 0, False), context)
    pitches = _pitch(block * channels, INT16.itemsize), _pitch(block * columns, INT32.itemsize)
    members = *out.shape[:3], x.strides[1], x.strides[0], channels, filters, block, *pitches
    operands = (
        Descriptor("IntegerWinogradShape", members),
        x,
        weights,
        pack_bias(primitive.bias, 1, context),
        allocate([_POINTS, pitches[0]], INT16),
        allocate([6, channels, columns], INT16),
        allocate([_POINTS, pitches[1]], INT32),
        context.epilogue(primitive),
    )
    kernel = template("integer_winograd", rows, _VECTORS)
    return Call(kernel, operands, multiply_adds=out.size * 9 * channels)


def _suits(primitive: IntegerConvolution, lanes: int) -> bool:
    x, weights = primitive.x, primitive.weights
    return (
        (primitive.windows, primitive.groups) == ((Window(3), Window(3)), 1)
        and not any(map(any, primitive.margins))
        and x.dtype == INT16
        and x.is_contiguous
        and x.shape[-1] % (2 * lanes) == 0
        and weights.is_constant
        and _reach(weights.array()) <= _LARGEST_SUM
    )


def _reach(weights: Array) -> int:
    """The largest size of a sum, on inputs that were either signed or unsigned bytes."""
    sizes = np.abs(weights, dtype=INT16).sum((0, 1, 2), int)
    larger_side = (sizes + np.abs(weights.sum((0, 1, 2), int))) // 2
    return int((128 * sizes + 127 * larger_side).max())


def _pitch(elements: int, itemsize: int) -> int:
    """An odd number of cache lines, so that the points don't all fall into one set."""
    return (-(-elements * itemsize // _LINE_BYTES) | 1) * _LINE_BYTES // itemsize
