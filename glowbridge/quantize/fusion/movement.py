"""QDQ fusion for layers that only move or select elements, such as Reshape and MaxPool.

They don't change the scale, so the same operator can run on the integers.
"""

from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.editor import derived_node
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.quantization import QuantizationParameters
from glowbridge.graph.traits import RESHAPES, moved_operands
from glowbridge.graph.values import dtype_of, permutation
from glowbridge.quantize.fusion.context import FusionContext
from glowbridge.quantize.fusion.values import QuantizedValue, unbroadcast

_PAD_VALUE = 2


def emit_on_integers(
    context: FusionContext, node: ir.Node, moved: Sequence[ir.Value], zero: Array
) -> list[ir.Value]:
    """Emits the layer with the integer inputs `moved`. A Pad fills with `zero`."""
    dtype, operator = dtype_of(moved[0]), node.op_type
    operands = [*moved, *node.inputs[len(moved) :]]
    if operator == "Pad":
        operands[_PAD_VALUE : _PAD_VALUE + 1] = [context.constant(zero, dtype)]
    elif operator == "GlobalMaxPool":
        operator = "ReduceMax"
        operands.append(context.constant(np.arange(2, len(shape_of(moved[0])), dtype=np.int64)))
    context.insert(layer := derived_node(node, operator, operands, dtype, node.attributes))
    return list(layer.outputs)


def propagate(context: FusionContext, node: ir.Node) -> None:
    """Records the integer form of a layer's outputs, if that of its inputs is known."""
    sources = [context.quantized[x] for x in moved_operands(node) if x in context.quantized]
    if not sources or len(sources) < len(moved_operands(node)):
        return
    first = sources[0]
    content = constant_of(first.integers)
    if content is not None and node.op_type in {*RESHAPES, "Transpose"}:
        context.quantized[node.outputs[0]] = _rearranged(context, node, first, content)
    elif first.per_tensor_format and len({x.per_tensor_format for x in sources}) == 1:
        moved = [source.integers for source in sources]
        results = emit_on_integers(context, node, moved, first.params.zero_point)
        for value, integers in zip(node.outputs, results, strict=True):
            context.quantized[value] = replace(first, integers=integers)


def _rearranged(
    context: FusionContext, node: ir.Node, weights: QuantizedValue, content: Array
) -> QuantizedValue:
    """Folds a reshape or a transpose of quantized weights, and of their parameters with them."""

    def rearrange(array: Array) -> Array:
        whole = np.broadcast_to(array, content.shape)
        if node.op_type == "Transpose":
            return whole.transpose(permutation(node))
        return whole.reshape(shape_of(node.outputs[0]))

    params = QuantizationParameters(*(unbroadcast(rearrange(a)) for a in astuple(weights.params)))
    return QuantizedValue(context.constant(rearrange(content)), params)
