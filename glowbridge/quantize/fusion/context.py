"""The state that all the rules of QDQ fusion share.

It knows which float values have an exact integer form, checks a layer's operands, and inserts new
nodes under unique names.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from glowbridge.core.arrays import Array
from glowbridge.graph.cleanup import UniqueNames
from glowbridge.graph.editor import derived_node, insert_before
from glowbridge.graph.integer_layers import DOMAIN, PARAMETERS, LayerParameters
from glowbridge.graph.network import constant_of
from glowbridge.graph.quantization import ACTIVATION_TYPES
from glowbridge.graph.values import constant, dtype_of, name_of, operand
from glowbridge.quantize.fusion.values import CannotFuse, QuantizedValue


class FusionContext:
    """New nodes go in before `insertion_point`. Those that stay unused are removed in the end."""

    def __init__(self, graph: ir.Graph, kept_float: Mapping[str, str]) -> None:
        """`kept_float` has the layers that must not be fused, each with the reason."""
        self.graph = graph
        self._kept_float = kept_float
        self.insertion_point: ir.Node | None = None
        # The integer form of each float value that is known to have an exact one.
        self.quantized: dict[ir.Value, QuantizedValue] = {}
        results = (value for node in graph.all_nodes() for value in node.outputs)
        values = (*graph.inputs, *graph.initializers.values(), *results)
        self._names = UniqueNames(map(name_of, values))

    def constant(self, content: ArrayLike, dtype: DTypeLike | None = None) -> ir.Value:
        """Adds an initializer with a unique name."""
        value = constant(content, dtype, self._names.claim("glowbridge.constant"))
        self.graph.register_initializer(value)
        return value

    def insert(self, node: ir.Node) -> ir.Value:
        """Inserts a new node, names its outputs, and returns the first of them."""
        for value in node.outputs:
            value.name = self._names.claim(f"{node.name}/{node.op_type}")
        assert self.insertion_point is not None
        return insert_before(self.insertion_point, node)

    def emit(self, node: ir.Node, parameters: LayerParameters) -> ir.Value:
        """Inserts a new node as an integer layer, and returns its output."""
        node.domain, node.meta[PARAMETERS] = DOMAIN, parameters
        return self.insert(node)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Replaces `old` everywhere with `new`, which takes over its name."""
        producer = old.producer()
        assert producer is not None
        if new.producer() is None or new.uses() or new.is_graph_output():
            new = self.insert(derived_node(producer, "Identity", [new], dtype_of(new)))
        new.name, old.name = old.name, self._names.claim("glowbridge.replaced")
        old.replace_all_uses_with(new, replace_graph_outputs=True)

    def require_not_kept(self, node: ir.Node) -> None:
        if reason := self._kept_float.get(name_of(node)):
            raise CannotFuse(reason)

    def integer_operand(self, value: ir.Value | None) -> QuantizedValue:
        """Returns the 8-bit or 16-bit form of a float value, or raises `CannotFuse`."""
        found = self.quantized.get(value) if value else None
        if found is None:
            what = "a constant" if value and value.const_value is not None else "an operand"
            raise CannotFuse(f"it has {what} that isn't quantized")
        if (dtype := dtype_of(found.integers)) not in ACTIVATION_TYPES:
            raise CannotFuse(f"it has an operand of {dtype}, not of 8 or 16 bits")
        return found

    def activation(self, value: ir.Value | None) -> QuantizedValue:
        """Like `integer_operand`, but the value must be quantized per tensor."""
        found = self.integer_operand(value)
        if not found.params.is_per_tensor:
            raise CannotFuse("it has an operand with a scale for each channel")
        return found

    def real_constant(self, value: ir.Value | None) -> Array | None:
        """Returns a constant's real values in float64, or None if the value isn't a constant."""
        found = self.quantized.get(value) if value else None
        content = constant_of(found.integers if found else value)
        if content is None:
            return None
        return found.params.dequantize(content, np.float64) if found else content.astype(np.float64)

    def bias(self, linear: ir.Node) -> Array:
        """Returns the real bias in a layer's third input, which is a scalar 0 if it has none."""
        bias = self.real_constant(linear.inputs[2]) if operand(linear, 2) else np.zeros(())
        if bias is None:
            raise CannotFuse("its bias is only known at run time")
        return bias
