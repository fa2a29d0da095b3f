"""Any element-wise function of one 8-bit tensor is a table of 256 results."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.axes import ELEMENTWISE
from glowbridge.graph.integer_layers import LookupTable
from glowbridge.graph.network import static_shape
from glowbridge.graph.onnx_runtime.evaluate import evaluate
from glowbridge.graph.quantization import BYTES
from glowbridge.graph.schemas import BASE_OPSET, Refusal
from glowbridge.graph.values import constant, dtype_of
from glowbridge.quantize.fusion.editor import Editor
from glowbridge.quantize.fusion.grids import OutputSpec


@dataclass(frozen=True)
class _Function:
    source: ir.Value  # the integers
    results: Array  # for each of their values, from the lowest up


class Tables:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._functions: dict[ir.Value, _Function] = {}

    def follow(self, node: ir.Node) -> None:
        """Note the layer's results, if its operands are scalars or functions of one tensor."""
        if node.op_type not in ELEMENTWISE:
            return
        functions = {x: found for x in node.inputs if x and (found := self._function(x))}
        sources = {function.source for function in functions.values()}
        if len(sources) != 1 or static_shape(*sources) != static_shape(node.outputs[0]):
            return
        operands = [
            functions[x].results if x in functions else self._scalar(x) for x in node.inputs
        ]
        if any(x and array is None for x, array in zip(node.inputs, operands, strict=True)):
            return
        values = [None if array is None else constant(array) for array in operands]
        alone = ir.node(node.op_type, values, node.attributes, version=BASE_OPSET)
        try:
            results = evaluate(alone, operands)
        except Refusal:  # on integers that may never occur
            return
        if results:
            self._functions[node.outputs[0]] = _Function(sources.pop(), results[0])

    def look_up(self, node: ir.Node, output: OutputSpec) -> ir.Value | None:
        if function := self._functions.get(node.outputs[0]):
            record = LookupTable(output.quantize(function.results))
            return self._editor.integer_layer(node, "Lookup", [function.source], output, record)
        return None

    def _function(self, value: ir.Value) -> _Function | None:
        known = self._editor.known.get(value)
        if known is None or known.integers.const_value is not None:
            return self._functions.get(value)
        if not known.params.is_per_tensor or (dtype := dtype_of(known.integers)) not in BYTES:
            return None
        results = known.params.dequantize(np.arange(256) + np.iinfo(dtype).min)
        return _Function(known.integers, results)

    def _scalar(self, value: ir.Value | None) -> Array | None:
        if value is None or set(static_shape(value)) - {1}:
            return None
        content = self._editor.real_constant(value)
        return None if content is None else content.reshape(()).astype(dtype_of(value))
