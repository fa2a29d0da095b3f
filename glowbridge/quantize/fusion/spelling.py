"""Spells QLinearConv and QLinearMatMul as the float layer between its conversions."""

import numpy as np
import onnx_ir as ir

from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.values import dtype_of, operand, required
from glowbridge.quantize.fusion.editor import Editor

QLINEAR = {"QLinearConv": "Conv", "QLinearMatMul": "MatMul"}
_BIAS = 8


def spell_out(editor: Editor, node: ir.Node) -> None:
    """Only where the integer layers can take it: its own rule has the other forms."""
    x, x_scale, x_zero, w, w_scale, w_zero, *result_grid = map(required, node.inputs[:_BIAS])
    numbers = [x_scale, x_zero, w_scale, w_zero, *result_grid, *filter(None, node.inputs[_BIAS:])]
    if any(value.const_value is None for value in numbers):
        return
    scales = [np.asarray(constant_of(value)) for value in (x_scale, w_scale, result_grid[0])]
    if any(s.dtype != np.float32 or s.ndim > 1 for s in scales) or scales[0].size > 1:
        return

    def real(integers: ir.Value, *grid: ir.Value, axis: int) -> ir.Value:
        operands, shape = [integers, *grid], static_shape(integers)
        added = editor.add(node, "DequantizeLinear", operands, np.float32, {"axis": axis}, shape)
        return added.outputs[0]

    channels = 0 if node.op_type == "QLinearConv" else -1
    operands = [real(x, x_scale, x_zero, axis=0), real(w, w_scale, w_zero, axis=channels)]
    if bias := operand(node, _BIAS):
        operands.append(real(bias, editor.constant(np.asarray(scales[0] * scales[1])), axis=0))
    result = editor.add(node, QLINEAR[node.op_type], operands, np.float32, node.attributes)
    old = node.outputs[0]
    new = editor.add(node, "QuantizeLinear", [*result.outputs, *result_grid], dtype_of(old))
    editor.replace(old, new.outputs[0])
