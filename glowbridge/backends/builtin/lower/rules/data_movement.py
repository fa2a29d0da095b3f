"""Lowering rules for the operators that reshape, slice, repeat or join tensors.

Most of them only return a new view, and cost nothing at run time.
"""

import itertools
import math
import operator

import numpy as np

from glowbridge.backends.builtin.ir.builder import allocate, constant
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.ir.functions import MAX, cast
from glowbridge.backends.builtin.ir.reshaping import needs_arithmetic
from glowbridge.backends.builtin.ir.views import Shape, View, is_static
from glowbridge.backends.builtin.lower.rules.gather import iota
from glowbridge.backends.builtin.lower.rules.layer import Layer, rule
from glowbridge.graph.lengths import is_less, lengths_in, maximum, minimum
from glowbridge.graph.network import shape_of

_SHORT_AXIS = 4  # A shorter axis is not worth keeping innermost.


@rule("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", lengths=True)
def _reshape(layer: Layer) -> View:
    x = layer.input(0)
    if x.is_constant or x.reshape(layer.shape) or needs_arithmetic(x, layer.shape):
        return layer.build.reshape(x, layer.shape)
    copy = allocate(x.shape, x.dtype, _order_for_reshaping(x, layer.shape))
    return layer.build.reshape(layer.build.store(copy, load(x)), layer.shape)


def _order_for_reshaping(x: View, shape: Shape) -> list[int]:
    """Choose the layout of the copy that a reshape needs.

    It is row-major within each group of axes that the new shape merges, and follows `x` among the
    groups. So an image whose channels are shuffled, for example, stays channels-last.
    """
    cuts = set(itertools.accumulate(shape, operator.mul))
    groups: list[list[int]] = [[]]
    for axis, reached in enumerate(itertools.accumulate(x.shape, operator.mul)):
        groups[-1].append(axis)
        if reached in cuts:
            groups.append([])

    def finest_stride(group: list[int]) -> float:
        long = [axis for axis in group if x.shape[axis] >= _SHORT_AXIS and x.strides[axis]]
        return min((abs(x.strides[axis]) for axis in long), default=math.inf)

    return [axis for group in sorted(groups, key=finest_stride, reverse=True) for axis in group]


@rule("Transpose", lengths=True)
def _transpose(layer: Layer) -> View:
    x = layer.input(0)
    return x.permute(layer.attribute("perm", range(x.rank)[::-1]))


def _materialize(layer: Layer, x: View) -> View:
    """Copy a constant into an activation, so that it is repeated at run time.

    Constant folding left this operator alone because its result is too large to store.
    """
    return layer.build.map(load(x), x.shape) if x.is_constant else x


@rule("Expand", lengths=True)
def _expand(layer: Layer) -> View:
    return _materialize(layer, layer.input(0)).broadcast(layer.shape)


@rule("ConstantOfShape", lengths=True)
def _fill(layer: Layer) -> View:
    value = layer.node.attributes.get_tensor("value")
    scalar = np.asarray(0 if value is None else value.numpy(), layer.dtype).reshape(())
    return _materialize(layer, constant(scalar)).broadcast(layer.shape)


@rule("Range", lengths=True)
def _range(layer: Layer) -> View:
    """Short ranges were folded. A long one is computed as a square, from two short tables."""
    (length,), start, step = layer.shape, layer.input(0), layer.input(2)
    if not is_static(length):
        if any(x.extent not in layer.build.lengths for x in lengths_in([length])):
            # Normalizing defines a computed length only by a range from 0 in steps of 1.
            layer.build.set_length(length, MAX(load(layer.input(1)), 0))
        return layer.map(load(start) + cast(iota(length, 0, 1), layer.dtype) * load(step))
    width = math.isqrt(length) + 1
    place = iota(width, 0, 2) * width + iota(width, 1, 2)
    square = layer.build.map(load(start) + cast(place, layer.dtype) * load(step), (width, width))
    return layer.build.reshape(square, (width * width,)).slice(0, range(length))


@rule("Tile", lengths=True)
def _tile(layer: Layer) -> View:
    x = _materialize(layer, layer.input(0))
    for axis, repeats in enumerate(layer.sizes(1)):
        x = x.insert_axis(2 * axis, repeats)
    return layer.build.reshape(x, layer.shape)


@rule("Slice", lengths=True)
def _slice(layer: Layer) -> View:
    x, starts = layer.input(0), layer.sizes(1)
    axes, steps = layer.integers(3, range(len(starts))), layer.integers(4, [1] * len(starts))
    for start, axis, step in zip(starts, axes, steps, strict=True):
        length = x.shape[axis]
        first = maximum(start + is_less(start, 0) * length, 0)
        x = x.narrow(
            axis, minimum(first, length - 1) if step < 0 else first, layer.shape[axis], step
        )
    return x


@rule("Split", lengths=True)
def _split(layer: Layer) -> list[View]:
    axis = layer.axis(0)
    lengths = [shape_of(value)[axis] for value in layer.node.outputs]
    x, starts = layer.input(0), itertools.accumulate(lengths, initial=0)
    layer.build.require_equal(sum(lengths), x.shape[axis])
    return [x.narrow(axis, *part) for part in zip(starts, lengths, strict=False)]


@rule("Concat", lengths=True)
def _concat(layer: Layer) -> View:
    views, axis = [view for view in layer.inputs if view.size], layer.axis(0)
    # Each input gives one element in turn, as when real and imaginary parts are stacked.
    interleaves = all(math.prod(view.shape[axis:]) == 1 for view in views)
    if interleaves and not layer.node.outputs[0].is_graph_output():
        # Each input stays contiguous in memory, which saves a store for every element.
        planes = [view.move_axis(axis, 0) for view in views]
        return layer.build.concat(planes, 0).move_axis(0, axis)
    return layer.build.concat(views, axis)


@rule("DepthToSpace", lengths=True)
def _depth_to_space(layer: Layer) -> View:
    batch, _, height, width = layer.input(0).shape
    block, channels = layer.attribute("blocksize", 1), layer.shape[1]
    if layer.attribute("mode", "DCR") == "DCR":
        depth, order = (block, block, channels), (0, 3, 4, 1, 5, 2)
    else:
        depth, order = (channels, block, block), (0, 1, 4, 2, 5, 3)
    blocks = layer.build.reshape(layer.input(0), (batch, *depth, height, width))
    return layer.build.reshape(blocks.permute(order), layer.shape)


@rule("SpaceToDepth", lengths=True)
def _space_to_depth(layer: Layer) -> View:
    batch, channels = layer.input(0).shape[:2]
    block, (height, width) = layer.attribute("blocksize", 1), layer.shape[2:]
    order = (0, 3, 5, 1, 2, 4) if layer.attribute("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = layer.build.reshape(layer.input(0), (batch, channels, height, block, width, block))
    return layer.build.reshape(blocks.permute(order), layer.shape)
