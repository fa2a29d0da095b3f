"""Lowering rules for the last layers of a detector: NonMaxSuppression, NonZero and RoiAlign.

The first two define a computed length, which is their number of results.
"""

import math

import numpy as np

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import UnsupportedError, allocate, constant
from glowbridge.backends.builtin.ir.expressions import Literal, load
from glowbridge.backends.builtin.ir.primitives import FindTrue, NonMaxSuppression, RoiAlign
from glowbridge.backends.builtin.ir.views import BOOL, FLOAT, INT32, INT64, View
from glowbridge.backends.builtin.lower.rules.gather import checked_index
from glowbridge.backends.builtin.lower.rules.layer import Layer, invalid_layer, rule
from glowbridge.backends.builtin.lower.rules.windows import contiguous_channels


@rule("NonZero", lengths=True)
def _non_zero(layer: Layer) -> View:
    build, x, found = layer.build, layer.input(0), layer.shape[1]
    positions, count = allocate([int(found)], INT32), allocate((), INT32)
    build.emit(FindTrue(positions, count, build.map(f.cast(load(x), BOOL), x.shape)))
    build.set_length(found, load(count))
    out, flat = allocate(layer.shape, INT64), load(positions.narrow(0, 0, found))
    for axis, length in enumerate(x.shape or [1]):
        index = flat / math.prod(x.shape[axis + 1 :])
        index = f.modulo(index, Literal(INT32, length), fmod=1) if axis else index
        build.store(out.at(0, axis), f.cast(index, INT64))
    return out


@rule("NonMaxSuppression", lengths=True)
def _non_max_suppression(layer: Layer) -> View:
    build, boxes, scores, found = layer.build, layer.input(0), layer.input(1), layer.shape[0]
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise invalid_layer(f"its boxes {boxes.shape} don't fit its scores {scores.shape}")
    most, overlap, min_score = (layer.optional_input(index) for index in (2, 3, 4))
    if any(view and view.size != 1 for view in (most, overlap, min_score)):
        raise invalid_layer("its limit and its thresholds are not single numbers")
    first, second = (load(boxes.narrow(-1, start, 2)) for start in (0, 2))
    if layer.attribute("center_point_box", 0):
        low, high = first - second / 2, first + second / 2
    else:  # Any two opposite corners may be given.
        low, high = f.MIN(first, second), f.MAX(first, second)
    corners = allocate(boxes.shape, FLOAT)
    build.store(corners.narrow(-1, 0, 2), low)
    build.store(corners.narrow(-1, 2, 2), high)
    out, count = allocate((int(found), 3), INT64), allocate((), INT32)
    most, overlap = most or constant(np.zeros((), INT64)), overlap or constant(np.zeros((), FLOAT))
    build.emit(NonMaxSuppression(out, count, corners, scores, most, overlap, min_score))
    build.set_length(found, load(count))
    return out.narrow(0, 0, found)


@rule("RoiAlign", lengths=True)
def _roi_align(layer: Layer) -> View:
    build, x, boxes, images = layer.build, layer.input(0), layer.input(1), layer.input(2)
    if x.dtype != FLOAT:
        raise UnsupportedError(f"it is supported on float32, not {x.dtype}", "Cast its input")
    if x.rank != 4 or not x.size or boxes.shape != (*images.shape, 4):
        raise invalid_layer(f"its regions {boxes.shape} don't fit its input {x.shape}")
    layer.require_static(x.shape[1], what="channels")
    build.require_at_most(1, x.shape[2] * x.shape[3])
    mapping = layer.choice("coordinate_transformation_mode", ("half_pixel", "output_half_pixel"))
    scale, shift = layer.attribute("spatial_scale", 1.0), 0.5 * (mapping == "half_pixel")
    start, end = (load(boxes.narrow(1, first, 2)) * scale - shift for first in (0, 2))
    regions = allocate(boxes.shape, FLOAT)
    build.store(regions.narrow(1, 0, 2), start)
    build.store(regions.narrow(1, 2, 2), end - start if shift else f.CLAMP_MIN(end - start, 1))
    images = build.map(checked_index(build, images, 0, x.shape[0] - 1), images.shape)
    out = allocate((layer.shape[0], *layer.shape[2:], x.shape[1]), FLOAT)
    x = contiguous_channels(build, x.move_axis(1, -1))
    is_max = layer.choice("mode", ("avg", "max")) == "max"
    build.emit(RoiAlign(out, x, regions, images, layer.attribute("sampling_ratio", 0), is_max))
    return out.move_axis(-1, 1)
