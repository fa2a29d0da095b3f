"""QDQ fusion for a MatMul or Gemm whose input has a scale that is computed at run time.

The sums are computed in integers, and are then scaled in float.
"""

import numpy as np
import onnx_ir as ir

from glowbridge.graph.editor import derived_node
from glowbridge.graph.network import shape_of
from glowbridge.graph.quantization import EIGHT_BIT_TYPES, QuantizationParameters
from glowbridge.graph.values import dtype_of, operand, required
from glowbridge.quantize.fusion import linear
from glowbridge.quantize.fusion.context import FusionContext
from glowbridge.quantize.fusion.values import QuantizedValue


def dynamic_input(node: ir.Node) -> ir.Node | None:
    """The DequantizeLinear before a matrix product, if its one scale is only known at run time."""
    source = required(node.inputs[0]).producer()
    if node.op_type == "Conv" or source is None or source.op_type != "DequantizeLinear":
        return None
    integers, scale = map(required, source.inputs[:2])
    is_dynamic = scale.const_value is None and shape_of(scale) == ()
    is_supported = dtype_of(integers) in EIGHT_BIT_TYPES and dtype_of(scale) == np.float32
    return source if is_dynamic and is_supported else None


def emit_with_dynamic_scale(context: FusionContext, node: ir.Node, source: ir.Node) -> ir.Value:
    """Emits the product of the integers that `source` reads, and returns its float32 output."""
    unscaled = QuantizationParameters(np.ones(()), np.zeros(()))
    match = linear.read_linear(context, node, QuantizedValue(required(source.inputs[0]), unscaled))
    sums = linear.emit_float_sums(context, match, operand(source, 2))
    scaled = derived_node(node, "Mul", [sums, source.inputs[1]], np.float32)
    return linear.emit_scaling(context, match, context.insert(scaled))
