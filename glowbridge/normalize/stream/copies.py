"""Copies a layer so that it runs on a stretch of time, with no padding or cropping along it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from glowbridge.graph.axes import UNBOUNDED
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.traits import RESHAPES, Trait, operators_with
from glowbridge.graph.values import (
    Operands,
    constant,
    dtype_of,
    input_shape,
    integers,
    operand,
    pad_amounts,
    required,
    slice_ranges,
)
from glowbridge.normalize.stream.layers import Layer
from glowbridge.normalize.stream.steps import StepBuilder
from glowbridge.normalize.stream.window_rules import windows_of

_Copier = Callable[[StepBuilder, ir.Node, Layer, ir.Value], list[ir.Value]]


def copy_layer(
    build: StepBuilder, node: ir.Node, layer: Layer, given: Mapping[int, ir.Value]
) -> list[ir.Value]:
    """Returns `layer.spread` positions for each window. `given` has just what the windows read."""
    if node.op_type == "Concat" and node.attributes["axis"].as_int() % _rank(node) == layer.axis:
        return [*given.values()]
    if set(given) == {0} and (copier := _COPIERS.get(node.op_type)):
        return copier(build, node, layer, given[0])
    return copy_node(build, node, [given.get(at, x) for at, x in enumerate(node.inputs)])


def copy_node(
    build: StepBuilder, node: ir.Node, operands: Operands, outputs: int = 0, **changed: Any
) -> list[ir.Value]:
    """Adds the node again with other operands. An attribute that is changed to None is removed."""
    attributes = {k: x for k, x in {**node.attributes, **changed}.items() if x is not None}
    count = outputs or len(node.outputs)
    copy = ir.node(node.op_type, operands, attributes, num_outputs=count, name=node.name)
    copy.version = node.version
    copy.metadata_props.update(node.metadata_props)
    return build.add(copy)


def divide_by_count(build: StepBuilder, x: ir.Value, layer: Layer, inside: ir.Value) -> ir.Value:
    """Corrects an average over whole windows. `inside` says which positions its divisor counts."""
    window = layer.window
    ones = build.op("Unsqueeze", build.op("Cast", inside, to=x.dtype), integers([0, 1]))
    taps = constant(np.ones((1, 1, window.taps)), dtype_of(x))
    counts = build.op("Conv", ones, taps, strides=[window.stride], dilations=[window.dilation])
    counts = build.with_number("Max", build.op("Squeeze", counts, integers([0, 1])), 1)
    factors = build.op("Div", constant(window.taps, dtype_of(x)), counts)
    return build.op("Mul", x, build.along(factors, layer.axis, x))


def _rank(node: ir.Node) -> int:
    return len(shape_of(node.outputs[0]))


def _output_shape(node: ir.Node, layer: Layer, time: int) -> list[int]:
    return [time if at == layer.axis else n for at, n in enumerate(shape_of(node.outputs[0]))]


def _reshape(build: StepBuilder, node: ir.Node, layer: Layer, x: ir.Value) -> list[ir.Value]:
    shape, old = _output_shape(node, layer, -1), layer.input.axis
    if layer.input.size > 1 or shape_of(x)[old] == 1:
        return [build.op("Reshape", x, integers(shape))]
    # The original has one position, which could stand anywhere. So time goes first meanwhile.
    x = build.op("Transpose", x, perm=[old, *(at for at in range(len(shape_of(x))) if at != old)])
    x = build.op("Reshape", x, integers([-1, *(size for size in shape if size != -1)]))
    order = [*range(1, layer.axis + 1), 0, *range(layer.axis + 1, len(shape))]
    return [build.op("Transpose", x, perm=order)]


def _expand(build: StepBuilder, node: ir.Node, layer: Layer, x: ir.Value) -> list[ir.Value]:
    return copy_node(build, node, [x, integers(_output_shape(node, layer, 1))])


def _slice(build: StepBuilder, node: ir.Node, layer: Layer, x: ir.Value) -> list[ir.Value]:
    ranges = {at: part for at, part in (slice_ranges(node) or {}).items() if at != layer.axis}
    if layer.window.stride > 1:
        ranges[layer.axis] = slice(0, UNBOUNDED, layer.window.stride)
    rows = [(part.start, part.stop, axis, part.step) for axis, part in ranges.items()]
    return copy_node(build, node, [x, *map(integers, zip(*rows, strict=True))]) if rows else [x]


def _pad(build: StepBuilder, node: ir.Node, layer: Layer, x: ir.Value) -> list[ir.Value]:
    amounts = pad_amounts(node) or []
    amounts[layer.axis] = (0, 0)
    pads = [ends[side] for side in (0, 1) for ends in amounts]
    return copy_node(build, node, [x, integers(pads), operand(node, 2)]) if any(pads) else [x]


def _sliding(build: StepBuilder, node: ir.Node, layer: Layer, x: ir.Value) -> list[ir.Value]:
    operands, at = [x, *node.inputs[1:]], layer.axis - 2
    if at < 0:
        return copy_node(build, node, operands)
    windows, ends = windows_of(node)
    starts = [window.pad for window in windows]
    if node.op_type != "ConvTranspose":
        starts[at] = ends[at] = 0
        changed = {"pads": [*starts, *ends]}
        if windows[at].dilation != layer.window.dilation:  # The taps have been gathered.
            windows[at] = layer.window
            changed["strides"] = [window.stride for window in windows]
            changed["dilations"] = [window.dilation for window in windows]
        return copy_node(build, node, operands, 0, auto_pad=None, **changed)
    sizes = zip(windows, input_shape(node)[2:], shape_of(node.outputs[0])[2:], strict=True)
    ends = [window.span(inputs) - window.pad - outputs for window, inputs, outputs in sizes]
    starts[at], ends[at] = layer.window.pad * layer.spread, windows[at].span() - layer.spread
    changed = {
        "pads": [*starts, *(max(end, 0) for end in ends)],
        "output_padding": [max(-end, 0) for end in ends],
    }
    return copy_node(build, node, operands, 0, auto_pad=None, output_shape=None, **changed)


def _resize(build: StepBuilder, node: ir.Node, layer: Layer, x: ir.Value) -> list[ir.Value]:
    if operand(node, 3) is None:
        [y] = copy_node(build, node, [x, *node.inputs[1:]])
    else:
        sizes = [integers([size]) for size in shape_of(node.outputs[0])]
        sizes[layer.axis] = build.with_number("Mul", build.size(x, layer.axis), layer.spread)
        [y] = copy_node(build, node, [x, None, None, build.concat(sizes, 0)], axes=None)
    if layer.window.taps == 1:
        return [y]
    return [build.crop(y, layer.axis, layer.spread - layer.skip, layer.skip)]


def _gather(build: StepBuilder, node: ir.Node, layer: Layer, x: ir.Value) -> list[ir.Value]:
    if node.attributes.get_int("axis", 0) % len(shape_of(x)) != layer.input.axis:
        return copy_node(build, node, [x, node.inputs[1]])
    window, whole = layer.window, np.asarray(constant_of(required(node.inputs[1])))
    first = whole[: layer.spread] % input_shape(node)[layer.axis] + window.pad
    room = build.with_number("Add", build.size(x, layer.axis), window.stride - window.span())
    indices = build.in_windows(room, window.stride, first.ravel())
    indices = build.op("Reshape", indices, integers([-1, *whole.shape[1:]]))
    return copy_node(build, node, [x, indices])


_COPIERS: dict[str, _Copier] = {
    **dict.fromkeys(RESHAPES - {"Identity"}, _reshape),
    **dict.fromkeys(operators_with(Trait.CONVOLUTION | Trait.POOL), _sliding),
    "Expand": _expand,
    "Slice": _slice,
    "Pad": _pad,
    "Resize": _resize,
    "Gather": _gather,
}
