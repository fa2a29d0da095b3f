"""Stores the weights of exported recurrent layers as the 8-bit integers that they came from.

The exporter reorders a layer's gates with slices and concatenations. The same steps are applied to
the integers and to each row's scale, so that the DequantizeLinear comes last and stays unfolded.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from glowbridge.frontend.pytorch.dynamic_quantization import scales_and_zero_points
from glowbridge.graph.editor import insert_before
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.values import required

_REORDERING = ("Slice", "Concat", "Unsqueeze")


def store_as_integers(model: ir.Model, weights: Mapping[str, torch.Tensor]) -> None:
    """`weights` has the quantized form of some of the graph's initializers, by their names."""
    if not weights:
        return
    graph = model.graph
    forms = {
        graph.initializers[name]: _initializers(graph, name, weight)
        for name, weight in weights.items()
        if name in graph.initializers
    }
    for layer in [node for node in graph if node.op_type in RECURRENT_OPERATORS]:
        for index in (1, 2):
            operand = required(layer.inputs[index])
            if forms.keys() >= (sources := _sources(operand)):
                parts = ({x: forms[x][part] for x in sources} for part in range(3))
                reordered = [_reordered(operand, part, layer) for part in parts]
                layer.replace_input_with(index, _dequantized(layer, *reordered))
    RemoveUnusedNodesPass()(model)


def _initializers(graph: ir.Graph, name: str, weight: torch.Tensor) -> list[ir.Value]:
    """Adds the integers, a column of scales and a column of zero points."""
    scales, zero_points = scales_and_zero_points(weight)
    parts = {
        "levels": weight.int_repr(),
        "scales": scales[:, None],
        "zero_points": zero_points[:, None].to(torch.int8),
    }
    values = [ir.val(f"{name}.{k}", const_value=ir.tensor(x.numpy())) for k, x in parts.items()]
    for value in values:
        graph.register_initializer(value)
    return values


def _moved_inputs(node: ir.Node) -> list[ir.Value]:
    return [required(x) for x in (node.inputs if node.op_type == "Concat" else node.inputs[:1])]


def _sources(value: ir.Value) -> set[ir.Value]:
    """The values of which this one is only a reordering."""
    node = value.producer()
    if node is None or node.op_type not in _REORDERING:
        return {value}
    return {source for x in _moved_inputs(node) for source in _sources(x)}


def _reordered(value: ir.Value, sources: Mapping[ir.Value, ir.Value], layer: ir.Node) -> ir.Value:
    """Repeats the nodes that make `value`, on other sources."""
    if (node := value.producer()) is None:
        return sources[value]
    moved = [_reordered(x, sources, layer) for x in _moved_inputs(node)]
    operands = [*moved, *node.inputs[len(moved) :]]
    return insert_before(layer, ir.node(node.op_type, operands, node.attributes, name=node.name))


def _dequantized(layer: ir.Node, levels: ir.Value, *columns: ir.Value) -> ir.Value:
    """DequantizeLinear has scales along one axis, so the directions' rows are stacked for it."""

    def op(name: str, *operands: ir.Value, **attributes: int | ir.TensorProtocol) -> ir.Value:
        node = ir.node(name, operands, attributes, name=f"{layer.name}/{name}")
        return insert_before(layer, node)

    flat = op("Constant", value=ir.tensor(np.array([-1])))
    rows = op("Flatten", levels, axis=2), *(op("Reshape", column, flat) for column in columns)
    return op("Reshape", op("DequantizeLinear", *rows, axis=0), op("Shape", levels))
