"""Finds a network's quantized tensors, where it rounds to integers, and cuts the network there.

In the cut network each quantized tensor is an output, and its consumers read a new input, into
which the bundle's value is injected.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.editor import redirect
from glowbridge.graph.network import Network, constant_of
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.traits import RESHAPES
from glowbridge.graph.values import dtype_of, name_of, operand, required
from glowbridge.verify.quantized import arithmetic

ROUNDING = frozenset({"QuantizeLinear", "QLinearConv", "QLinearMatMul"})
_LOSSLESS = RESHAPES | {"Transpose"}
_AROUND_SOFTMAX = _LOSSLESS | {"Softmax", "QuantizeLinear", "DequantizeLinear"}
_ZERO_POINT = 2  # The index of a QuantizeLinear's zero point.


def injected_name(name: str) -> str:
    """The name of the input that replaces a quantized tensor for its consumers."""
    return f"{name} (injected)"


@dataclass(frozen=True)
class QuantizedTensor:
    """An integer tensor that results from rounding real values."""

    value: ir.Value
    rounding: ir.Node  # One of `ROUNDING`, or the Round that computes a zero point at run time.

    @property
    def name(self) -> str:
        return name_of(self.value)

    @property
    def zero_point(self) -> str | None:
        is_quantize = self.rounding.op_type == "QuantizeLinear"
        zero = operand(self.rounding, _ZERO_POINT) if is_quantize else None
        return zero.name if zero else None

    @property
    def rounding_inputs(self) -> list[ir.Value]:
        """The tensors that `unrounded` needs; none for a QLinear operator, which hides them."""
        hidden = self.rounding.op_type.startswith("QLinear")
        return [] if hidden else [value for value in self.rounding.inputs if value]

    def unrounded(self, tensors: Arrays) -> Array:
        """The value before rounding, in quantization levels, from the cut network's `tensors`."""
        operands = [
            tensors[name_of(v)] if (content := constant_of(v)) is None else content
            for v in self.rounding_inputs
        ]
        if self.rounding.op_type == "Round":
            return operands[0].astype(np.float64)
        return arithmetic.unrounded(self.rounding, *operands)

    def views(self) -> list[ir.Value]:
        """This tensor, followed by those that are only reshapes or transposes of it."""
        found = [self.value]
        for value in found:
            found += [node.outputs[0] for node in value.consumers() if node.op_type in _LOSSLESS]
        return found


def find_quantized_tensors(network: Network) -> dict[str, QuantizedTensor]:
    """The quantized tensors by name, in graph order, except those inside loops and branches."""
    found = []
    for node in network.model.graph:
        if node.op_type in ROUNDING and dtype_of(node.outputs[0]).kind in "iu":
            found += [_dynamic_zero_point(node), QuantizedTensor(node.outputs[0], node)]
    return {tensor.name: tensor for tensor in found if tensor}


def _dynamic_zero_point(node: ir.Node) -> QuantizedTensor | None:
    """The node's zero point, if it is rounded at run time as in DynamicQuantizeLinear."""
    zero = operand(node, _ZERO_POINT)
    cast = zero.producer() if zero else None
    if zero is None or cast is None or cast.op_type != "Cast":
        return None
    rounding = required(cast.inputs[0]).producer()
    return QuantizedTensor(zero, rounding) if rounding and rounding.op_type == "Round" else None


def before_final_softmaxes(network: Network, quantized: Collection[str]) -> list[str]:
    """The names of the quantized logits, for each output that is a quantized softmax."""
    found = []
    for value in network.model.graph.outputs:
        past_softmax = False
        while (node := value.producer()) and node.op_type in _AROUND_SOFTMAX:
            past_softmax |= node.op_type == "Softmax"
            value = required(node.inputs[0])
            if past_softmax and value.name in quantized:
                found.append(name_of(value))
                break
    return found


def cut_at_quantized_tensors(network: Network) -> Network:
    """Make each quantized tensor an output, and have its consumers read a new input instead."""
    cut = replace(network, model=network.model.clone())
    graph, quantized = cut.model.graph, find_quantized_tensors(cut).values()
    shown = [value for tensor in quantized for value in (*tensor.rounding_inputs, *tensor.views())]
    # An integer recurrent layer is checked one time step at a time, from its operands.
    shown += [x for node in graph if node.op_type in RECURRENT_OPERATORS for x in node.inputs if x]
    graph.outputs.extend(
        value for value in dict.fromkeys(shown) if value.producer() and not value.is_graph_output()
    )
    for tensor in quantized:
        name, value = injected_name(tensor.name), tensor.value
        placeholder = ir.Value(name=name, type=value.type, shape=value.shape)
        graph.inputs.append(placeholder)
        redirect(value, placeholder)
    return cut
