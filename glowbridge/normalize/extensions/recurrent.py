"""Decomposes ONNX Runtime's DynamicQuantizeLSTM into an ordinary LSTM with dequantized weights.

ONNX Runtime also quantizes the input, and the state at every time step. Here they stay float, which
is what that approximates, so the layer streams like any other.
"""

import onnx_ir as ir

from glowbridge.graph.network import static_shape
from glowbridge.graph.recurrence import DYNAMIC_LSTM
from glowbridge.graph.schemas import BASE_OPSET, shape_mismatch
from glowbridge.graph.values import integers
from glowbridge.normalize.extensions.fused import MICROSOFT
from glowbridge.normalize.extensions.registry import Call, decomposition

DYNAMIC_LSTM_NOTICE = (
    f"{DYNAMIC_LSTM} layers keep their 8-bit weights and read their input and state as floats, "
    "where ONNX Runtime first rounds those to 8 bits. The reference is the model with float LSTMs "
    "on the same weights."
)
_ATTRIBUTES = (
    *("activation_alpha", "activation_beta", "activations"),
    *("clip", "direction", "input_forget"),
)


@decomposition(MICROSOFT, DYNAMIC_LSTM)
def _dynamic_lstm(call: Call) -> list[ir.Value]:
    """The inputs are an LSTM's, then a scale and a zero point for each of the two weights."""
    w, r = _weights(call, 1, scale_at=8), _weights(call, 2, scale_at=10)
    operands = [call.input(0), w, r, *map(call.optional, range(3, 8))]
    hidden = call.attribute("hidden_size", static_shape(r)[-1])
    attributes = {**call.attributes(*_ATTRIBUTES), "hidden_size": hidden}
    count = len(call.node.outputs)
    node = ir.node("LSTM", operands, attributes, num_outputs=count, version=BASE_OPSET)
    return call.builder.add(node)


def _weights(call: Call, at: int, scale_at: int) -> ir.Value:
    """Dequantizes weights that are stored transposed, with a scale per direction or per row."""
    levels, params = call.input(at), [call.input(scale_at), call.input(scale_at + 1)]
    if len(static_shape(levels)) != 3:
        raise shape_mismatch([levels], "its weights should have three axes")
    directions, features, rows = static_shape(levels)

    def for_each_row(value: ir.Value) -> ir.Value:
        if static_shape(value) not in ((directions,), (directions, rows)):
            raise shape_mismatch([levels, value], "its scales or zero points don't fit its weights")
        value = call.op("Expand", call.op("Flatten", value), integers([directions, rows]))
        return call.builder.reshape(value, [directions * rows])

    # DequantizeLinear has scales along one axis, so the directions' rows are stacked for it.
    stacked = call.op("Flatten", call.op("Transpose", levels, perm=[0, 2, 1]), axis=2)
    real = call.op("DequantizeLinear", stacked, *map(for_each_row, params), axis=0)
    return call.builder.reshape(real, [directions, rows, features])
