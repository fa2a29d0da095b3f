"""One walk: integers are followed forward from each DequantizeLinear, and asked for backward from
each QuantizeLinear. A float layer that is still read afterwards stays.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glowbridge.bundle.compiled import FloatLayer
from glowbridge.graph.axes import moved_operands
from glowbridge.graph.integer_layers import DOMAIN
from glowbridge.graph.network import Network, static_shape
from glowbridge.graph.tidy import remove_dead_nodes
from glowbridge.graph.values import dtype_of, operand, required
from glowbridge.quantize.fusion import movement
from glowbridge.quantize.fusion.editor import Editor
from glowbridge.quantize.fusion.grids import (
    OutputSpec,
    QuantizedValue,
    StaysFloat,
    output_spec,
    read_parameters,
)
from glowbridge.quantize.fusion.layers import LAYERS, weighted_sum
from glowbridge.quantize.fusion.leftovers import float_layers
from glowbridge.quantize.fusion.products import PRODUCTS, dequantized, find_product, requantized
from glowbridge.quantize.fusion.spelling import QLINEAR, spell_out
from glowbridge.quantize.fusion.tables import Tables
from glowbridge.quantize.fusion.transposed import as_convolution

_QUANTIZING = {"QuantizeLinear", "DynamicQuantizeLinear", "ConvInteger", "MatMulInteger", *QLINEAR}
_LONGEST_CHAIN = 32  # of layers that only move or clip, before a QuantizeLinear


@dataclass(frozen=True)
class FusedModel:
    model: ir.Model
    float_layers: tuple[FloatLayer, ...] = ()


def fuse_qdq(network: Network) -> FusedModel:
    """The model with integer layers for its QDQ patterns. It is a copy, if there are any.

    The result of each QuantizeLinear keeps its name.
    """
    if not any(map(_quantizes_activations, network.model.graph.all_nodes())):
        return FusedModel(network.model)
    graph = network.model.graph.clone()
    graph.opset_imports[DOMAIN] = 1
    reasons = _Rewriter(graph, network.kept_float).rewrite()
    model = ir.Model(graph, ir_version=network.model.ir_version)
    return FusedModel(model, float_layers(graph, reasons))


def _quantizes_activations(node: ir.Node) -> bool:
    if node.op_type == "DequantizeLinear":
        return required(node.inputs[0]).const_value is None
    return node.op_type in _QUANTIZING


class _Rewriter:
    def __init__(self, graph: ir.Graph, kept_float: frozenset[str]) -> None:
        self._graph = graph
        self._editor = Editor(graph, kept_float)
        self._tables = Tables(self._editor)
        self._made: dict[tuple[ir.Value, OutputSpec], ir.Value] = {}
        self._reasons: dict[ir.Node, str] = {}

    def rewrite(self) -> dict[ir.Node, str]:
        """Returns why layers stayed as they were."""
        editor = self._editor
        for node in self._walk():
            if node.op_type in QLINEAR:
                spell_out(editor, node)
        for node in self._walk():
            try:
                self._visit(node)
            except StaysFloat as reason:
                self._reasons.setdefault(node, str(reason))
        for node in self._walk():
            with suppress(StaysFloat):
                if node.op_type in PRODUCTS and not node.domain:
                    editor.replace(node.outputs[0], dequantized(editor, node))
        remove_dead_nodes(self._graph)
        for name, value in list(self._graph.initializers.items()):
            if not value.uses():
                del self._graph.initializers[name]
        return self._reasons

    def _walk(self) -> Iterator[ir.Node]:
        """The live nodes, with the editor's cursor at each."""
        remove_dead_nodes(self._graph)
        for node in list(self._graph):
            self._editor.cursor = node
            yield node

    def _visit(self, node: ir.Node) -> None:
        editor = self._editor
        if node.op_type == "DequantizeLinear":
            if dtype_of(node.outputs[0]) == np.float32:
                integers = required(node.inputs[0])
                editor.known[node.outputs[0]] = QuantizedValue(
                    integers, read_parameters(node, integers)
                )
        elif node.op_type == "QuantizeLinear":
            source = required(node.inputs[0])
            if dtype_of(source) == np.float32:
                self._quantize(node, source)
        elif node.op_type == "ConvTranspose":
            editor.require_not_kept(node)
            for part in as_convolution(editor, node):
                self._visit(part)
        else:
            editor.require_not_kept(node)
            movement.follow(editor, node)
            self._tables.follow(node)

    def _quantize(self, node: ir.Node, source: ir.Value) -> None:
        try:
            output = output_spec(node)
        except StaysFloat as reason:
            self._reasons.setdefault(source.producer() or node, str(reason))
            return
        with suppress(StaysFloat):  # whose layer has noted the reason
            self._editor.replace(node.outputs[0], self._integers(source, output, _LONGEST_CHAIN))

    def _integers(self, value: ir.Value, output: OutputSpec, budget: int) -> ir.Value:
        key = value, output
        if key not in self._made:
            self._made[key] = self._make(value, output, budget)
        return self._made[key]

    def _make(self, value: ir.Value, output: OutputSpec, budget: int) -> ir.Value:
        editor, node = self._editor, value.producer()
        if (content := editor.real_constant(value)) is not None:
            return editor.constant(output.quantize(content))
        if node is None or not budget:
            raise StaysFloat("it has an operand that isn't quantized")
        try:
            editor.require_not_kept(node)
            if value in editor.known:
                return self._rescaled(node, value, output)
            if bounds := _clip_bounds(editor, node):
                return self._integers(
                    required(node.inputs[0]), output.with_clip(*bounds), budget - 1
                )
            if len(node.outputs) == 1 and (moved := moved_operands(node)):
                operands = [self._integers(x, output, budget - 1) for x in moved]
                return movement.move(editor, node, operands, int(output.quantize(0)))[0]
            return self._computed(node, output)
        except StaysFloat as reason:
            self._reasons.setdefault(node, str(reason))
            raise StaysFloat("it follows a float layer") from None

    def _rescaled(self, node: ir.Node, value: ir.Value, output: OutputSpec) -> ir.Value:
        known = self._editor.activation(value)
        is_same_type = dtype_of(known.integers) == output.dtype
        if is_same_type and known.params == output.params and not output.is_clipped:
            return known.integers
        return weighted_sum(self._editor, node, [(1, known)], output, static_shape(value))

    def _computed(self, node: ir.Node, output: OutputSpec) -> ir.Value:
        editor = self._editor
        if product := find_product(editor, node):
            return requantized(editor, product, output)
        if looked_up := self._tables.look_up(node, output):
            return looked_up
        if layer := LAYERS.get(node.op_type):
            return layer(editor, node, output)
        raise StaysFloat("its operator has no integer form")


def _clip_bounds(editor: Editor, node: ir.Node) -> tuple[float, float] | None:
    if node.op_type != "Clip":
        return (0, math.inf) if node.op_type == "Relu" else None
    low, high = (
        editor.real_constant(node.inputs[index]) if operand(node, index) else np.array(default)
        for index, default in ((1, -math.inf), (2, math.inf))
    )
    return None if low is None or high is None else (low.item(), high.item())
