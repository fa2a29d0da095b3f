"""Keeps TensorFlow Lite's inexact integer kernels out of the reference.

These kernels can be many levels from the real result, so a right bundle would fail against them.
The reference runs the same operator in float instead, and rounds its result.
"""

from typing import Any

from tensorflow.lite.python import schema_py_generated as schema

from glowbridge.core.strings import listing
from glowbridge.frontend.tensorflow import flatbuffer

# DIV overflows on a numerator of -1, and RESIZE_BILINEAR has coordinates with 10 fractional bits.
_ALWAYS = {"DIV", "RESIZE_BILINEAR"}
# With 16 bits, these interpolate in a table.
_WITH_16_BITS = {"EXP", "GELU", "LOG", "LOGISTIC", "RSQRT", "SOFTMAX", "TANH"}


def run_in_float(model: Any) -> tuple[str, ...]:
    """Puts conversions around each such operator. Returns a notice if there is any."""
    found = set()
    for graph in model.subgraphs:
        operators = []
        for operator in graph.operators:
            name = flatbuffer.operator_name(model, operator)
            result = graph.tensors[operator.outputs[0]]
            has_table = name in _WITH_16_BITS and result.type == schema.TensorType.INT16
            if flatbuffer.is_quantized(result) and (name in _ALWAYS or has_table):
                found.add(name)
                operators += _between_conversions(model, graph, operator)
            else:
                operators.append(operator)
        graph.operators = operators
    notice = (
        f"TensorFlow Lite's integer kernels for {listing(sorted(found))} are approximate. The "
        "bundle rounds the real result, and is compared with the float kernels there."
    )
    return (notice,) if found else ()


def _between_conversions(model: Any, graph: Any, operator: Any) -> list[Any]:
    def float_copy(index: int) -> int:
        real = flatbuffer.add_tensor(graph, graph.tensors[index], b"")
        graph.tensors[real].type, graph.tensors[real].quantization = schema.TensorType.FLOAT32, None
        return real

    before = []
    for place, index in enumerate(operator.inputs):
        if flatbuffer.is_quantized(graph.tensors[index]):
            operator.inputs[place] = real = float_copy(index)
            before.append(flatbuffer.new_operator(model, "DEQUANTIZE", [index], [real]))
    results, operator.outputs = operator.outputs, [*map(float_copy, operator.outputs)]
    after = flatbuffer.new_operator(model, "QUANTIZE", list(operator.outputs), results)
    return [*before, operator, after]
