"""Layers that only move or pick elements. They do the same to the integers."""

from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.axes import moved_operands
from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.onnx_runtime.evaluate import RESHAPES
from glowbridge.graph.quantization import BYTES, QuantizationParameters
from glowbridge.graph.values import dtype_of, permutation
from glowbridge.quantize.fusion.editor import Editor
from glowbridge.quantize.fusion.grids import QuantizedValue, squeezed

_PAD_VALUE = 2


def move(editor: Editor, node: ir.Node, moved: Sequence[ir.Value], zero: int) -> list[ir.Value]:
    """The layer on integers, of which `zero` is the one to pad with."""
    dtype, operator = dtype_of(moved[0]), node.op_type
    operands = [*moved, *node.inputs[len(moved) :]]
    if operator == "Pad":
        operands[_PAD_VALUE : _PAD_VALUE + 1] = [editor.constant(np.array(zero, dtype))]
    elif operator == "GlobalMaxPool":
        operator = "ReduceMax"
        operands.append(editor.constant(np.arange(2, len(static_shape(moved[0])), dtype=np.int64)))
    return list(editor.add(node, operator, operands, dtype, node.attributes).outputs)


def follow(editor: Editor, node: ir.Node) -> None:
    """Note the integers of a layer's results, if those of its operands are known."""
    sources = [editor.known[x] for x in moved_operands(node) if x in editor.known]
    if not sources or len(sources) < len(moved_operands(node)):
        return
    first = sources[0]
    content = constant_of(first.integers)
    if content is not None and node.op_type in {*RESHAPES, "Transpose"}:
        editor.known[node.outputs[0]] = _rearranged(editor, node, first, content)
    elif dtype_of(first.integers) in BYTES and all(_same_quantization(first, x) for x in sources):
        zero_point = int(first.params.zero_point)
        results = move(editor, node, [source.integers for source in sources], zero_point)
        for value, integers in zip(node.outputs, results, strict=True):
            editor.known[value] = replace(first, integers=integers)


def _same_quantization(a: QuantizedValue, b: QuantizedValue) -> bool:
    is_same_type = dtype_of(a.integers) == dtype_of(b.integers)
    return is_same_type and a.params.is_per_tensor and a.params == b.params


def _rearranged(
    editor: Editor, node: ir.Node, weights: QuantizedValue, content: Array
) -> QuantizedValue:
    """Weights take their scales along."""

    def rearrange(array: Array) -> Array:
        whole = np.broadcast_to(array, content.shape)
        if node.op_type == "Transpose":
            return whole.transpose(permutation(node))
        return whole.reshape(static_shape(node.outputs[0]))

    params = QuantizationParameters(*(squeezed(rearrange(a)) for a in astuple(weights.params)))
    return QuantizedValue(editor.constant(rearrange(content)), params)
