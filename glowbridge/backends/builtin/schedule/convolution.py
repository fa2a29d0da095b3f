"""Schedules `convolution.hpp`."""

import math
from dataclasses import replace

import numpy as np

from glowbridge.backends.builtin.builder import constant
from glowbridge.backends.builtin.calls import Call, Descriptor, Numbers
from glowbridge.backends.builtin.cpp import template
from glowbridge.backends.builtin.primitives import Convolution
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.packing import pack
from glowbridge.backends.builtin.schedule.tiling import block_rows, choose_tiling
from glowbridge.backends.builtin.schedule.trailing import trailing
from glowbridge.backends.builtin.schedule.windows import window_axes
from glowbridge.backends.builtin.views import FLOAT

# With fewer channels, testing each tap against the edge costs more than a padded copy.
_FEW_CHANNELS = 8


def schedule_convolution(primitive: Convolution, context: Context) -> Call:
    x, out, windows, groups = primitive.x, primitive.out, primitive.windows, primitive.groups
    channels, filters = x.shape[-1] // groups, out.shape[-1] // groups
    margins = [w.margins(x.shape[i], out.shape[i]) for i, w in enumerate(windows, start=1)]
    padded = any(map(any, margins))
    if padded and channels < _FEW_CHANNELS and context.for_speed:
        x = context.build.pad(x, [(0, 0), *margins, (0, 0)])
        windows = tuple(replace(w, pad=min(w.pad, 0)) for w in windows)
        padded = False
    if padded and x.strides[-1] not in (0, 1):
        x = context.build.contiguous(x)

    *outer, line = window_axes(x, out, windows, count=3)
    run, run_pitch = channels, x.strides[-1]
    if not padded and (channels == 1 or line.pitch * line.dilation == channels * run_pitch):
        # A line of the window is one run, whose taps are just more channels.
        run_pitch = line.pitch * line.dilation if channels == 1 else run_pitch
        run, line = channels * line.taps, line._replace(taps=1)

    pixels, depth = math.prod(out.shape[:-1]), math.prod(primitive.weights.shape[:-1])
    tiling = choose_tiling(pixels, filters, depth, context)
    matrices = context.build.reshape(primitive.weights, (depth, groups, filters)).move_axis(1, 0)
    weights = pack(matrices, tiling.vectors, tiling.tail_vectors, context)
    zeros = constant(np.zeros(channels, FLOAT)) if padded else None

    inputs_per_pixel = channels * math.prod(min(w.stride, w.taps) for w in windows)
    block = block_rows(tiling, inputs_per_pixel, depth * filters, context.target)
    members: Numbers = (x.shape[0], x.strides[0], *outer, line)
    channel_members = (groups, channels * x.strides[-1], run, run_pitch, filters, block)
    shape = Descriptor("ConvolutionShape", (*members, *channel_members))
    kernel = template("convolution", str(tiling), padded or not context.for_speed)
    call = Call(kernel, (shape, x, zeros, weights, context.epilogue(primitive)))
    call.multiply_adds = out.size * depth
    # Each group is a pass of its own over the whole input.
    return trailing(call, x, out, windows, block, context) if groups == 1 else call
