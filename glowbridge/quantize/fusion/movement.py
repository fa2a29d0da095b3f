"""Layers that only move or pick elements. They do the same to the integers."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.axes import moved_operands
from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.onnx_runtime.evaluate import RESHAPES
from glowbridge.graph.quantization import BYTES
from glowbridge.graph.values import dtype_of, permutation
from glowbridge.quantize.fusion.editor import Editor
from glowbridge.quantize.fusion.grids import Quantized, squeezed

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
    elif dtype_of(first.integers) in BYTES and all(_same_grid(first, x) for x in sources):
        results = move(editor, node, [source.integers for source in sources], int(first.zero))
        for value, integers in zip(node.outputs, results, strict=True):
            editor.known[value] = replace(first, integers=integers)


def _same_grid(a: Quantized, b: Quantized) -> bool:
    grids = [(dtype_of(x.integers), x.scale, x.zero) for x in (a, b) if x.is_uniform]
    return len(grids) == 2 and grids[0] == grids[1]


def _rearranged(editor: Editor, node: ir.Node, weights: Quantized, content: Array) -> Quantized:
    """Weights take their scales along."""

    def rearrange(array: Array) -> Array:
        whole = np.broadcast_to(array, content.shape)
        if node.op_type == "Transpose":
            return whole.transpose(permutation(node))
        return whole.reshape(static_shape(node.outputs[0]))

    scale, zero = (squeezed(rearrange(array)) for array in (weights.scale, weights.zero))
    return Quantized(editor.constant(rearrange(content)), scale, zero)
