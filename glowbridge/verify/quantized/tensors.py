"""The points at which a network rounds to integers, and the network cut open there."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.editor import redirect
from glowbridge.graph.network import Network, constant_of
from glowbridge.graph.traits import RESHAPES
from glowbridge.graph.values import dtype_of, name_of, operand, required
from glowbridge.verify.quantized import arithmetic

ROUNDING = frozenset({"QuantizeLinear", "QLinearConv", "QLinearMatMul"})
_LOSSLESS = RESHAPES | {"Transpose"}
_AROUND_SOFTMAX = _LOSSLESS | {"Softmax", "QuantizeLinear", "DequantizeLinear"}
_ZERO_POINT = 2  # among the operands of a QuantizeLinear


def injected_name(name: str) -> str:
    """The input that takes the place of a point for the layers that read it."""
    return f"{name} (held)"


@dataclass(frozen=True)
class QuantizedTensor:
    value: ir.Value
    rounding: ir.Node  # one of ROUNDING, or the Round in a zero point that is found at run time

    @property
    def name(self) -> str:
        return name_of(self.value)

    @property
    def zero_point(self) -> str | None:
        is_quantize = self.rounding.op_type == "QuantizeLinear"
        zero = operand(self.rounding, _ZERO_POINT) if is_quantize else None
        return zero.name if zero else None

    @property
    def float_operands(self) -> list[ir.Value]:
        """What `unrounded` reads. A QLinear operator doesn't show its result before rounding."""
        hidden = self.rounding.op_type.startswith("QLinear")
        return [] if hidden else [value for value in self.rounding.inputs if value]

    def unrounded(self, tensors: Arrays) -> Array:
        """In steps, from the tensors of the opened network."""
        operands = [
            tensors[name_of(v)] if (content := constant_of(v)) is None else content
            for v in self.float_operands
        ]
        if self.rounding.op_type == "Round":
            return operands[0].astype(np.float64)
        return arithmetic.unrounded(self.rounding, *operands)

    def views(self) -> list[ir.Value]:
        """The point, then the tensors that are only the same elements in another shape."""
        found = [self.value]
        for value in found:
            found += [node.outputs[0] for node in value.consumers() if node.op_type in _LOSSLESS]
        return found


def find_quantized_tensors(network: Network) -> dict[str, QuantizedTensor]:
    """In the network's order. Those in the body of a loop or a branch are out of reach."""
    quantized = {}
    for node in network.model.graph:
        if node.op_type in ROUNDING and dtype_of(node.outputs[0]).kind in "iu":
            for tensor in filter(
                None, (_dynamic_zero_point(node), QuantizedTensor(node.outputs[0], node))
            ):
                quantized[tensor.name] = tensor
    return quantized


def _dynamic_zero_point(node: ir.Node) -> QuantizedTensor | None:
    """As in DynamicQuantizeLinear."""
    zero = operand(node, _ZERO_POINT)
    cast = zero.producer() if zero else None
    if zero is None or cast is None or cast.op_type != "Cast":
        return None
    rounding = required(cast.inputs[0]).producer()
    return QuantizedTensor(zero, rounding) if rounding and rounding.op_type == "Round" else None


def before_final_softmaxes(network: Network, quantized: Collection[str]) -> list[str]:
    """The points that hold the logits, for each output that is a quantized softmax."""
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
    opened = replace(network, model=network.model.clone())
    graph, quantized = opened.model.graph, find_quantized_tensors(opened).values()
    shown = [value for tensor in quantized for value in (*tensor.float_operands, *tensor.views())]
    graph.outputs.extend(
        value for value in dict.fromkeys(shown) if value.producer() and not value.is_graph_output()
    )
    for tensor in quantized:
        placeholder = ir.Value(
            name=injected_name(tensor.name), type=tensor.value.type, shape=tensor.value.shape
        )
        graph.inputs.append(placeholder)
        redirect(tensor.value, placeholder)
    return opened
