"""Schedules `integer_convolution.hpp`."""

import math
from functools import cache

from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.calls import Call, Descriptor, Numbers
from glowbridge.backends.builtin.ir.cpp import template
from glowbridge.backends.builtin.ir.primitives import IntegerConvolution
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.isa.dot_products import Dot, dense_dot_product, shifted_bias
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.integer_depthwise import schedule_depthwise
from glowbridge.backends.builtin.schedule.integer_packing import pack_bias, pack_groups
from glowbridge.backends.builtin.schedule.integer_winograd import schedule_winograd
from glowbridge.backends.builtin.schedule.overlap import allow_overlap
from glowbridge.backends.builtin.schedule.tiling import (
    Tiling,
    block_rows,
    cheapest_tiling,
    choose_tiling,
)
from glowbridge.backends.builtin.schedule.windows import window_axes
from glowbridge.graph.windows import Window
from glowbridge.targets import Target

# A core that starts four vector instructions and two loads a cycle, two of them multiplications.
_VECTOR_PORTS, _PORTS, _LATENCY = 4, 2, 4


def schedule_integer_convolution(primitive: IntegerConvolution, context: Context) -> Call:
    if primitive.is_depthwise:
        return schedule_depthwise(primitive, context)
    if call := schedule_winograd(primitive, context):
        return call
    x, out, windows, groups = primitive.x, primitive.out, primitive.windows, primitive.groups
    build, dot = context.build, dense_dot_product(context.target, primitive.weights)
    channels, filters = x.shape[-1] // groups, out.shape[-1] // groups
    pixels, taps = math.prod(out.shape[:-1]), math.prod(window.taps for window in windows)

    pixel_members, run, run_pitch = _walk(primitive)
    is_ready = x.dtype == dot.input and run_pitch == 1 and _has_room(x, -run % dot.group)
    direct = is_ready and not any(map(any, primitive.margins))

    tiling = _choose_tiling(pixels, filters, dot, context)
    runs = taps * channels // run if direct else 1
    matrices = build.reshape(primitive.weights, (runs, taps * channels // runs, groups, filters))
    weights, depth = pack_groups(matrices.move_axis(2, 0), dot, tiling, context)
    bias = pack_bias(shifted_bias(build, primitive, dot.offset(x.dtype)), groups, context)

    words = channels * math.prod(min(w.stride, w.taps) for w in windows) // dot.group
    block = (
        block_rows(tiling, words, depth * filters // 4, context.target) if direct else tiling.rows
    )
    channel_members = groups, channels * x.strides[-1], run, run_pitch, filters, depth, block
    shape = Descriptor("IntegerConvolutionShape", (*pixel_members, *channel_members))
    patches = allocate([tiling.rows, depth], dot.input)
    operands = (x, weights, bias) if direct else (x, primitive.fill, weights, bias, patches)
    kernel = template(
        "integer_convolution" if direct else "im2col_convolution", dot.struct, str(tiling)
    )
    call = Call(kernel, (shape, *operands, context.epilogue(primitive)))
    call.multiply_adds = out.size * taps * channels
    return allow_overlap(call, x, out, windows, block, context) if groups == 1 else call


def _walk(primitive: IntegerConvolution) -> tuple[Numbers, int, int]:
    """The batch and the axes of the shape, and the length and pitch of what one tap reads."""
    x, out, windows = primitive.x, primitive.out, primitive.windows
    channels = x.shape[-1] // primitive.groups
    batch, run_pitch = (x.shape[0], x.strides[0]), x.strides[-1] or int(channels == 1)
    is_pointwise = set(windows) == {Window()} and x.shape[:-1] == out.shape[:-1]
    if is_pointwise and (pitch := x.pitch(range(x.rank - 1))) is not None:
        # As a batch, pixels are found without a division.
        batch, windows = (math.prod(out.shape[:-1]), pitch), ()
    *outer, line = window_axes(x, out, windows, count=3)
    is_one_run = line.pitch * line.dilation == channels * run_pitch
    if is_one_run and not any(map(any, primitive.margins)):
        return (*batch, *outer, line._replace(taps=1)), channels * line.taps, run_pitch
    return (*batch, *outer, line), channels, run_pitch


def _has_room(x: View, extra: int) -> bool:
    """Whether the buffer goes on for `extra` elements after the last of `x`."""
    spans = ((n - 1) * max(step, 0) for n, step in zip(x.shape, x.strides, strict=True))
    return x.offset + sum(spans) + extra < x.buffer.size


def _choose_tiling(rows: int, columns: int, dot: Dot, context: Context) -> Tiling:
    if context.for_speed:
        return _fastest(rows, columns, dot, context.target)
    return choose_tiling(rows, columns, 1, context)


@cache
def _fastest(rows: int, columns: int, dot: Dot, target: Target) -> Tiling:
    def cycles(height: int, width: int) -> float:
        """For one group along the depth."""
        instructions = height * width * dot.instructions + width * dot.weight_instructions
        loads = (height + width) / _PORTS
        latency = _LATENCY if dot.instructions == 1 else 1
        bound = max(instructions / _VECTOR_PORTS, height * width / _PORTS, loads, latency)
        return bound + 0.1 * loads + 0.5

    def fits(height: int, width: int) -> bool:
        """Beside the sums: the weights, an input, and products that are added apart."""
        others = width + dot.instructions - 1 + min(width, dot.at_once)
        return height * width + others <= target.registers

    return cheapest_tiling(rows, columns, target.lanes, cycles, fits)
