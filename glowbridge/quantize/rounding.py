"""Puts QuantizeLinear and DequantizeLinear around the layers that a plan names."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.core.errors import ModelError
from glowbridge.graph.editor import insert_after, insert_before, new_node, replace_value
from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.quantization import QuantizationParameters
from glowbridge.graph.values import constant, name_of, required
from glowbridge.quantize.plan import IntegerLayer, Plan
from glowbridge.quantize.ranges import Range
from glowbridge.quantize.weights import Weights, dequantizer

_INT8 = ir.DataType.INT8


@dataclass(frozen=True)
class Rounding:
    """A float tensor, and the result of the DequantizeLinear that stands in for it."""

    exact: ir.Value
    rounded: ir.Value


class Rounder:
    """Edits the graph of a plan. `roundings` has those that each layer has a part in."""

    def __init__(self, plan: Plan) -> None:
        self.roundings: dict[ir.Node, list[Rounding]] = defaultdict(list)
        self._scalings = plan.scalings
        self._rounded: dict[ir.Value, ir.Value] = {}
        self._weights: dict[tuple[ir.Value, int, bytes], ir.Value] = {}
        self._integer_nodes = {node for layer in plan.integer_layers for node in layer.nodes}
        for layer in plan.integer_layers:
            self._round_integer_layer(layer)
        for weighted in plan.weighted_layers:
            for weights in weighted.weights:
                self._round_weights(weighted.node, weights, weights.scales(), weighted.outer)

    def make_input_int8(self, graph: ir.Graph, index: int) -> None:
        old = graph.inputs[index]
        self._require_scaling(old, "input")
        rounded = self._hand_on(old)
        steps = _steps_of(rounded)
        graph.inputs[index] = ir.val(name_of(old), _INT8, static_shape(old))
        steps.replace_all_uses_with(graph.inputs[index])

    def make_output_int8(self, graph: ir.Graph, index: int) -> None:
        old = rounded = graph.outputs[index]
        if old not in self._rounded.values():
            self._require_scaling(old, "output")
            rounded = self._tensor(old)
            replace_value(old, rounded, skip=old.consumers())
        steps = graph.outputs[index] = _steps_of(rounded)
        steps.name, rounded.name = rounded.name, f"{rounded.name}/real"

    def _require_scaling(self, value: ir.Value, role: str) -> None:
        if value not in self._scalings:
            raise ModelError(
                f"--int8-io: the {role} {value.name!r} holds NaN or an infinity on the "
                "calibration data, so it can't be int8; leave the flag out"
            )

    def _round_integer_layer(self, layer: IntegerLayer) -> None:
        head = layer.nodes[0]
        for node, value in layer.operands:
            if (content := constant_of(value)) is None:
                self._use(head, node, value, self._tensor(value))
            else:
                self._use(head, node, value, insert_before(node, _rounded_alone(value, content)))
        if layer.weights and layer.bias:
            self._round_with_bias(layer, layer.weights, *layer.bias)
        elif layer.weights:
            self._round_weights(head, layer.weights, layer.weights.scales(), head)
        self.roundings[head] += [Rounding(value, self._hand_on(value)) for value in layer.results]
        if layer.only_moves:  # Its neighbours answer for these roundings.
            del self.roundings[head]

    def _round_with_bias(
        self, layer: IntegerLayer, weights: Weights, adder: ir.Node, exact: ir.Value
    ) -> None:
        head, x = layer.operands[0]
        bias = np.asarray(constant_of(exact), np.float64)
        bias = np.broadcast_to(bias, (*bias.shape[:-1], weights.channels))
        input_scale = float(self._scalings[x].scale)
        scales = weights.scales_beside(bias, input_scale)
        self._round_weights(head, weights, scales, head)
        scales = scales * input_scale
        steps = np.rint(bias / scales).astype(np.int32)
        rounded = dequantizer(name_of(exact), steps, scales, bias.ndim - 1)
        self._use(head, adder, exact, insert_before(adder, rounded))

    def _round_weights(
        self, node: ir.Node, weights: Weights, scales: Array, outer: ir.Node
    ) -> None:
        key = weights.value, weights.axis, scales.tobytes()
        if key not in self._weights:
            self._weights[key] = insert_before(outer, weights.dequantizer(scales))
        self._use(node, node, weights.value, self._weights[key])

    def _hand_on(self, value: ir.Value) -> ir.Value:
        """Round a tensor for the float layers that read it, and for the graph's outputs."""
        rounded = self._tensor(value)
        quantizer = _steps_of(rounded).producer()
        others = [n for n in value.consumers() if n in self._integer_nodes or n is quantizer]
        replace_value(value, rounded, skip=others)
        return rounded

    def _tensor(self, value: ir.Value) -> ir.Value:
        if value not in self._rounded:
            name, shape = name_of(value), static_shape(value)
            grid = _operands(self._scalings[value], name)
            steps = new_node("QuantizeLinear", [value, *grid], f"{name}/int8", shape, _INT8)
            real = new_node("DequantizeLinear", [*steps.outputs, *grid], f"{name}/real", shape)
            insert_after(value, [steps, real])
            self._rounded[value] = real.outputs[0]
        return self._rounded[value]

    def _use(self, head: ir.Node, reader: ir.Node, exact: ir.Value, rounded: ir.Value) -> None:
        for index, value in enumerate(reader.inputs):
            if value is exact:
                reader.replace_input_with(index, rounded)
        self.roundings[head].append(Rounding(exact, rounded))


def _steps_of(rounded: ir.Value) -> ir.Value:
    dequantize = rounded.producer()
    assert dequantize is not None
    return required(dequantize.inputs[0])


def _rounded_alone(value: ir.Value, content: Array) -> ir.Node:
    name, scaling = name_of(value), Range.of(content).scaling
    steps = constant(scaling.quantize(content, np.int8), name=f"{name}/int8")
    operands = [steps, *_operands(scaling, name)]
    return new_node("DequantizeLinear", operands, f"{name}/real", content.shape)


def _operands(scaling: QuantizationParameters, name: str) -> list[ir.Value]:
    return [
        constant(scaling.scale, np.float32, f"{name}/scale"),
        constant(scaling.zero_point, np.int8, f"{name}/zero_point"),
    ]
