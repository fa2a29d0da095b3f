"""Decomposes QLinearConv and QLinearMatMul into QDQ form, so that fusion sees one form only."""

import numpy as np
import onnx_ir as ir

from glowbridge.graph.editor import derived_node
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.values import operand, required
from glowbridge.quantize.fusion.context import FusionContext

QLINEAR = {"QLinearConv": "Conv", "QLinearMatMul": "MatMul"}
_BIAS = 8


def decompose_qlinear(context: FusionContext, node: ir.Node) -> None:
    """Replaces the node with a float layer between DequantizeLinear and QuantizeLinear.

    A form that no integer layer supports is left for the operator's own lowering rule.
    """
    x, x_scale, x_zero, w, w_scale, w_zero, *y_params = map(required, node.inputs[:_BIAS])
    constants = [x_scale, x_zero, w_scale, w_zero, *y_params, *filter(None, node.inputs[_BIAS:])]
    if any(value.const_value is None for value in constants):
        return
    scales = [np.asarray(constant_of(value)) for value in (x_scale, w_scale, y_params[0])]
    if any(s.dtype != np.float32 or s.ndim > 1 for s in scales) or scales[0].size > 1:
        return

    def dequantize(axis: int, *operands: ir.Value) -> ir.Value:
        given = np.float32, {"axis": axis}, shape_of(operands[0])
        return context.insert(derived_node(node, "DequantizeLinear", operands, *given))

    channels = 0 if node.op_type == "QLinearConv" else -1
    operands = [dequantize(0, x, x_scale, x_zero), dequantize(channels, w, w_scale, w_zero)]
    if bias := operand(node, _BIAS):
        operands.append(dequantize(0, bias, context.constant(scales[0] * scales[1])))
    layer = derived_node(node, QLINEAR[node.op_type], operands, np.float32, node.attributes)
    quantize = derived_node(node, "QuantizeLinear", [context.insert(layer), *y_params])
    context.replace(node.outputs[0], context.insert(quantize))
