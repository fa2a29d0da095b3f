"""QDQ fusion for LSTM, GRU and RNN layers, with 8-bit weights and 16-bit state.

In the graph, such a layer reads its input, its weights and its initial states from
DequantizeLinear. Each result goes to a QuantizeLinear with the scale of its state, and the integer
layer also keeps the state on that scale from one time step to the next.
"""

import math

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.integer_layers import (
    GATE_BITS,
    MAX_FACTOR,
    SUM_BITS,
    FixedPointMultiplier,
    QuantizedRecurrence,
)
from glowbridge.graph.network import constant_of, shape_of, to_ir_shape
from glowbridge.graph.quantization import QuantizationParameters
from glowbridge.graph.recurrence import Recurrence, initial_state
from glowbridge.graph.values import is_used, required
from glowbridge.quantize.fusion.context import FusionContext
from glowbridge.quantize.fusion.values import INT32_MAX, CannotFuse, QuantizedValue, output_spec

_ACTIVATIONS: dict[str, list[tuple[str, ...]]] = {
    "LSTM": [("Sigmoid", "Tanh", "Tanh")],
    "GRU": [("Sigmoid", "Tanh"), ("Sigmoid", "Relu")],
    "RNN": [("Tanh",), ("Relu",)],
}
_MAX_SCALED_SUM = 2**27  # Four such terms, and the state, add up without overflow.
_OVERFLOW = "its sums could overflow 32 bits"


def why_no_integer_form(layer: Recurrence) -> str | None:
    """Returns what keeps a recurrent layer in float, however it is quantized."""
    if layer.peepholes or layer.input_forget or layer.clip is not None:
        return "it has peepholes, a coupled forget gate or a clip"
    for direction in layer.directions:
        names = tuple(activation.name for activation in direction.activations)
        if names not in _ACTIVATIONS[layer.kind]:
            return f"its activations {', '.join(names)} have no integer form"
    return None


def fuse_recurrent(context: FusionContext, node: ir.Node) -> None:
    """Emits the integer layer, and records its results as the integer forms of the node's."""
    layer = Recurrence.of(node)
    if reason := why_no_integer_form(layer):
        raise CannotFuse(reason)
    x = context.activation(layer.x)
    states = [_state(context, value) for value in initial_state(node)]
    bits = tuple(-round(math.log2(state.params.scale)) for state in states)
    most = GATE_BITS if all(x.is_bounded for x in layer.directions) else SUM_BITS
    if not all(0 <= n <= limit for n, limit in zip(bits, (most, SUM_BITS), strict=False)):
        raise CannotFuse("the scale of its state is out of range")
    formats = [states[0].params, *(state.params for state in states)]
    for result, params in zip(node.outputs, formats, strict=False):
        _require_rounded(result, params)

    weights = [context.integer_operand(w) for w in (layer.input_weights, layer.state_weights)]
    factors = _factor(weights[0], x), _factor(weights[1], states[0])
    record = QuantizedRecurrence(x.params, factors, _bias(context, layer), bits)
    operands = [x.integers, *(w.integers for w in weights), None, layer.lengths]
    operands += [state.integers for state in states]
    results = [ir.val(None, ir.DataType.INT16, to_ir_shape(s)) for s in _shapes(layer, states)]
    fused = ir.node(layer.kind, operands, dict(node.attributes), outputs=results, name=node.name)
    context.emit(fused, record)
    for result, integers, params in zip(node.outputs, results, formats, strict=False):
        context.quantized[result] = QuantizedValue(integers, params)


def _state(context: FusionContext, value: ir.Value | None) -> QuantizedValue:
    state = context.quantized.get(value) if value else None
    if state is None or state.integers.dtype != ir.DataType.INT16:
        raise CannotFuse("its state isn't quantized to int16")
    params = state.params
    if not params.is_per_tensor or params.zero_point or math.frexp(params.scale)[0] != 0.5:
        raise CannotFuse("its state has a zero point, or a scale that is no power of two")
    return state


def _require_rounded(result: ir.Value, params: QuantizationParameters) -> None:
    """A model that reads a result in any other way doesn't ask for the state to be rounded."""
    readers = result.consumers()
    specs = [output_spec(node) for node in readers if node.op_type == "QuantizeLinear"]
    matching = [spec for spec in specs if spec.dtype == np.int16 and spec.params == params]
    if is_used(result) and (result.is_graph_output() or len(matching) < len(readers)):
        raise CannotFuse("the model doesn't quantize its results like its state")


def _factor(weights: QuantizedValue, x: QuantizedValue) -> FixedPointMultiplier:
    """Returns what scales each column's product with `x` to `SUM_BITS` fractional bits."""
    content, params = constant_of(weights.integers), weights.params
    if content is None or content.dtype != np.int8 or params.zero_point.any():
        raise CannotFuse("its weights are not symmetric int8 constants")
    if params.scale.ndim and params.scale.shape[-1] > 1:
        raise CannotFuse("the scale of its weights varies along the sum")
    scales = np.broadcast_to(params.scale, (*content.shape[:2], 1))[..., 0]
    factor = scales * x.params.scale * 2**SUM_BITS
    bound = x.span * np.abs(content, dtype=np.int16).sum(-1, np.int64)
    if bound.max() > INT32_MAX or (bound * factor).max() >= _MAX_SCALED_SUM:
        raise CannotFuse(_OVERFLOW)
    if factor[bound > 0].max(initial=0) > MAX_FACTOR:
        raise CannotFuse("the scale of its input is too coarse")
    return FixedPointMultiplier.of(factor)


def _bias(context: FusionContext, layer: Recurrence) -> Array:
    directions, columns, _ = shape_of(layer.state_weights)
    real = context.real_constant(layer.bias) if layer.bias else np.zeros(directions * 2 * columns)
    if real is None:
        raise CannotFuse("its bias is only known at run time")
    levels: Array = np.rint(real.reshape(directions, 2, columns) * 2**SUM_BITS)
    if not (np.abs(levels) < _MAX_SCALED_SUM).all():
        raise CannotFuse(_OVERFLOW)
    return levels.astype(np.int32)


def _shapes(layer: Recurrence, states: list[QuantizedValue]) -> list[tuple[int, ...]]:
    """Returns the shapes of all of the layer's results, even those that the node leaves out."""
    state = shape_of(required(states[0].integers))
    time_axis = int(layer.batch_first)
    y = (*state[:time_axis], shape_of(layer.x)[time_axis], *state[time_axis:])
    return [y, *[state] * len(states)]
