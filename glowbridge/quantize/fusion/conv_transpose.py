"""Decomposes a quantized ConvTranspose into a Conv, which QDQ fusion can then take.

This is the sub-pixel form: the Conv has one set of filters for each phase of the stride, and a
reshape and a transpose interleave their outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.editor import derived_node
from glowbridge.graph.lengths import lengths_in
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.values import required
from glowbridge.graph.windows import auto_pad
from glowbridge.quantize.fusion.context import FusionContext
from glowbridge.quantize.fusion.values import CannotFuse, QuantizedValue


def decompose_conv_transpose(context: FusionContext, node: ir.Node) -> list[ir.Node]:
    """Replaces the layer, and returns the new nodes in order."""
    x, result = required(node.inputs[0]), shape_of(node.outputs[0])
    context.activation(x)
    if lengths_in(result):
        raise CannotFuse("its shape has a run-time length")
    batch, filters, *sizes = result
    strides, pads = _window(node, len(sizes))
    bias = context.bias(node)
    integers, *params = _split_into_phases(context.integer_operand(node.inputs[1]), strides)
    nodes: list[ir.Node] = []

    def add(operator: str, shape: Sequence[int], *given: Any, **attributes: Any) -> ir.Value:
        operands = [v if isinstance(v, ir.Value) else context.constant(v) for v in given]
        nodes.append(derived_node(node, operator, operands, np.float32, attributes, shape))
        return context.insert(nodes[-1])

    # Each position of the Conv gives a whole stride of outputs. The final Slice crops the excess.
    given, axes = shape_of(x)[2:], range(len(sizes))
    lengths = [max(-(-(pads[a] + sizes[a]) // strides[a]), given[a]) for a in axes]
    margins = [taps - 1 for taps in integers.shape[2:]] + [lengths[a] - given[a] for a in axes]
    weights = add("DequantizeLinear", integers.shape, integers, *params, axis=0)
    biases = np.resize(bias, len(integers)).astype(np.float32)
    y = add("Conv", (batch, len(integers), *lengths), x, weights, biases, pads=margins)
    shape = [batch, *strides, filters, *lengths]
    y = add("Reshape", shape, y, shape)
    order = [0, 1 + len(axes), *(axis for a in axes for axis in (2 + len(axes) + a, 1 + a))]
    y = add("Transpose", [shape[axis] for axis in order], y, perm=order)
    shape = [batch, filters, *(lengths[a] * strides[a] for a in axes)]
    y = add("Reshape", shape, y, shape)
    y = add("Slice", result, y, pads, np.add(pads, sizes), [2 + a for a in axes])
    context.replace(node.outputs[0], y)
    return nodes


def _window(node: ir.Node, rank: int) -> tuple[list[int], list[int]]:
    """Returns the strides, and how much is cropped from the start of each axis."""
    attributes = node.attributes
    pads = list(attributes.get_ints("pads", [0] * rank)[:rank])
    if (
        attributes.get_int("group") not in (None, 1)
        or set(attributes.get_ints("dilations", [1])) != {1}
        or auto_pad(node) is not None
        or attributes.get_ints("output_shape")
        or min(pads) < 0
    ):
        raise CannotFuse("it is grouped or dilated, or doesn't state its padding")
    return list(attributes.get_ints("strides", [1] * rank)), pads


def _split_into_phases(weights: QuantizedValue, strides: Sequence[int]) -> tuple[Array, ...]:
    """Returns the Conv's weights, and the scale and the zero point of each of its filters."""
    content = constant_of(weights.integers)
    if content is None:
        raise CannotFuse("its weights are only known at run time")
    channels, filters, *taps = content.shape
    per_filter = (filters, *[1] * len(taps))
    if any(a.ndim and a.shape[-len(per_filter) :] != per_filter for a in astuple(weights.params)):
        raise CannotFuse("the scale of its weights varies along the sum")
    scale, zero = (np.resize(a, filters * math.prod(strides)) for a in astuple(weights.params))

    counts = [-(-length // stride) for length, stride in zip(taps, strides, strict=True)]
    padded = np.empty((channels, filters, *np.multiply(counts, strides)), content.dtype)
    padded[...] = weights.params.zero_point
    padded[tuple(map(slice, content.shape))] = content
    split = padded.reshape(channels, filters, *np.ravel([counts, strides], order="F"))
    tap_axes = tuple(range(2, split.ndim, 2))
    phased = np.flip(split, tap_axes).transpose(*(axis + 1 for axis in tap_axes), 1, 0, *tap_axes)
    integers = phased.reshape(-1, channels, *counts)
    return integers, scale.astype(np.float32), zero.astype(content.dtype)
