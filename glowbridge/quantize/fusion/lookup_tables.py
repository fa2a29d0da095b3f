"""QDQ fusion for element-wise functions, such as Sigmoid or a decomposed GELU.

Any chain of element-wise layers on one 8-bit tensor has only 256 possible results. They are
computed here with ONNX Runtime, and the chain becomes one table lookup.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.editor import derived_node
from glowbridge.graph.integer_layers import LookupTable
from glowbridge.graph.network import shape_of
from glowbridge.graph.onnx_runtime.evaluation import evaluate_operator
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.traits import ELEMENTWISE
from glowbridge.graph.values import dtype_of
from glowbridge.quantize.fusion.context import FusionContext
from glowbridge.quantize.fusion.values import OutputSpec


@dataclass(frozen=True)
class _Table:
    """A float value as a function of one 8-bit tensor."""

    source: ir.Value  # the 8-bit tensor
    results: Array  # one for each of its 256 values, from the lowest up


class LookupTables:
    """Tracks the float values that are functions of one 8-bit tensor."""

    def __init__(self, context: FusionContext) -> None:
        self._context = context
        self._tables: dict[ir.Value, _Table] = {}

    def propagate(self, node: ir.Node) -> None:
        """Tabulates the node's output, if its inputs are scalars or functions of one tensor."""
        if node.op_type not in ELEMENTWISE:
            return
        tables = {x: found for x in node.inputs if x and (found := self._table_of(x))}
        sources = {table.source for table in tables.values()}
        if len(sources) != 1 or shape_of(*sources) != shape_of(node.outputs[0]):
            return
        operands = [tables[x].results if x in tables else self._scalar(x) for x in node.inputs]
        if any(x and array is None for x, array in zip(node.inputs, operands, strict=True)):
            return
        try:
            results = evaluate_operator(node.op_type, operands, node.attributes)
        except Refusal:  # It may fail on integers that never occur, so this is no error.
            return
        if results:
            self._tables[node.outputs[0]] = _Table(sources.pop(), results[0])

    def emit_lookup(self, node: ir.Node, output: OutputSpec) -> ir.Value | None:
        """Emits a Lookup for the node's output, or returns None if it has no table."""
        if table := self._tables.get(node.outputs[0]):
            layer = derived_node(node, "Lookup", [table.source], output.dtype)
            return self._context.emit(layer, LookupTable(output.quantize(table.results)))
        return None

    def _table_of(self, value: ir.Value) -> _Table | None:
        quantized = self._context.quantized.get(value)
        if quantized is None or quantized.integers.const_value is not None:
            return self._tables.get(value)
        if quantized.per_tensor_format is None:
            return None
        levels = np.arange(256) + np.iinfo(dtype_of(quantized.integers)).min
        return _Table(quantized.integers, quantized.params.dequantize(levels))

    def _scalar(self, value: ir.Value | None) -> Array | None:
        if value is None or set(shape_of(value)) - {1}:
            return None
        content = self._context.real_constant(value)
        return None if content is None else content.reshape(()).astype(dtype_of(value))
