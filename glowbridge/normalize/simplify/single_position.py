"""Computes only the one position of a sequence that the rest of the model reads.

A decoder scores its last token, and a classifier often reads its first. The layers just before that
treat each position alone, so the selection moves ahead of them. In a transformer, this saves most
of the last layer.
"""

import numpy as np
import onnx_ir as ir

from glowbridge.graph.axes import UNBOUNDED, takes_last
from glowbridge.graph.editor import derived_node, insert_before, set_operand
from glowbridge.graph.lengths import lowest
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.traits import Trait, has_trait, operator_info
from glowbridge.graph.values import constant, input_shape, integers, required, slice_ranges
from glowbridge.normalize.context import PassContext

# None of these has an operand that gives its output's shape.
_POSITIONWISE = Trait.ELEMENTWISE | Trait.REDUCTION | Trait.MATMUL
# The axis rules don't follow the inputs from this one on, which may differ between positions.
_FIRST_BIAS = {"Gemm": 2, "LayerNormalization": 1}

_Axes = dict[int, int]  # For each input of a node that runs along the sequence, that axis.


def compute_single_positions(ctx: PassContext) -> None:
    if ctx.stream_axes or ctx.options.time_axes or ctx.options.stream:
        return  # There, the same graph also stands for sequences of other lengths.
    order = {node: place for place, node in enumerate(ctx.graph)}
    for node in order:
        if selected := _selected(node):
            axis, position = selected
            layers = _feeding_only(node, axis, order)
            if any(has_trait(layer, Trait.MATMUL) for layer in layers):
                _narrow(node, layers, position)


def _selected(node: ir.Node) -> tuple[int, int] | None:
    """The axis and the index, if the node takes one position that exists at every length."""
    if node.op_type == "Gather":
        index = constant_of(node.inputs[1])
        if index is None or index.size != 1:
            return None
        axis, position = node.attributes.get_int("axis", 0) % len(input_shape(node)), index.item()
    elif node.op_type == "Slice" and len(ranges := slice_ranges(node) or {}) == 1:
        [(axis, taken)] = ranges.items()
        position, is_one = taken.start, taken.step == 1 and taken.stop == taken.start + 1 != 0
        if not (is_one or takes_last(node, axis)):
            return None
    else:
        return None
    size = input_shape(node)[axis]
    return (axis, position) if size != 1 and -lowest(size) <= position < lowest(size) else None


def _feeding_only(selection: ir.Node, axis: int, order: dict[ir.Node, int]) -> dict[ir.Node, _Axes]:
    """The selection, and then from last to first the layers of which only its position is read."""
    layers, waiting = {selection: {0: axis}}, {required(selection.inputs[0]).producer()}
    while known := [node for node in waiting if node is not None and node in order]:
        waiting.remove(node := max(known, key=order.__getitem__))
        if len(node.outputs) != 1 or node.outputs[0].is_graph_output():
            continue
        wanted, *others = {layers.get(use.node, {}).get(use.idx) for use in node.outputs[0].uses()}
        if wanted is not None and not others and (axes := _input_axes(node, wanted)):
            layers[node] = axes
            waiting |= {required(node.inputs[index]).producer() for index in axes}
    return layers


def _input_axes(node: ir.Node, output_axis: int) -> _Axes:
    """Returns nothing if the node may mix the positions along that axis."""
    rule = operator_info(node).axis_rule
    if rule is None or not (has_trait(node, _POSITIONWISE) or node.op_type == "LayerNormalization"):
        return {}
    shapes = [shape_of(value) if value else () for value in node.inputs]
    biases = shapes[_FIRST_BIAS.get(node.op_type, len(shapes)) :]
    if any(size != 1 for shape in biases for size in shape[:-1]):
        return {}
    axes = {
        index: axis
        for index, shape in enumerate(shapes[: 1 if has_trait(node, Trait.MATMUL) else None])
        for axis, size in enumerate(shape)
        if size != 1 and rule(node, index, axis) == output_axis
    }
    return axes if all(_can_cut(required(node.inputs[index])) for index in axes) else {}


def _can_cut(value: ir.Value) -> bool:
    """Later stages look for a constant or a dequantization right before the layer that reads it."""
    producer = value.producer()
    return value.const_value is None and not (producer and has_trait(producer, Trait.QUANTIZED))


def _narrow(selection: ir.Node, layers: dict[ir.Node, _Axes], position: int) -> None:
    """Adds a copy of each layer for the one position. Nothing reads the originals afterwards."""
    narrowed: dict[tuple[ir.Value, int], ir.Value] = {}

    def at_position(value: ir.Value, axis: int, reader: ir.Node) -> ir.Value:
        if (value, axis) not in narrowed:
            bounds = (position, position + 1 or UNBOUNDED, axis)
            operands = [value, *(integers([number]) for number in bounds)]
            cut = derived_node(reader, "Slice", operands, shape=_with_one(value, axis))
            cut.outputs[0].type = value.type
            narrowed[value, axis] = insert_before(reader, cut)
        return narrowed[value, axis]

    for node, axes in reversed(layers.items()):
        operands = [
            at_position(required(value), axes[index], node) if index in axes else value
            for index, value in enumerate(node.inputs)
        ]
        if node is selection:
            set_operand(node, 0, operands[0])
        else:
            [result], use = node.outputs, next(iter(node.outputs[0].uses()))
            axis = layers[use.node][use.idx]
            copy = derived_node(node, node.op_type, operands, shape=_with_one(result, axis))
            copy.attributes.update(node.attributes)
            narrowed[result, axis] = insert_before(node, copy)
    if selection.op_type == "Gather":
        set_operand(selection, 1, constant(np.zeros(input_shape(selection, 1), np.int64)))
    else:
        set_operand(selection, 1, integers([0]))
        set_operand(selection, 2, integers([1]))


def _with_one(value: ir.Value, axis: int) -> list[int]:
    return [1 if at == axis else size for at, size in enumerate(shape_of(value))]
