"""Plans which tensors of a graph get quantized, and with which parameters.

It groups the layers that `selection.py` chose into those that fuse, and finds the float layers that
get narrow weights only. `qdq_insertion.py` then carries the plan out.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from glowbridge.graph.quantization import QuantizationParameters
from glowbridge.graph.values import name_of, operand, sole_consumer
from glowbridge.quantize.calibration import Range
from glowbridge.quantize.roles import BIAS, Role, activations, quantized_operands
from glowbridge.quantize.selection import Selection
from glowbridge.quantize.weight_widths import WeightedLayer, choose_widths
from glowbridge.quantize.weights import Weights, weights_of

_PROBABILITIES = Range(0, 1)


@dataclass
class IntegerLayer:
    """A node and those after it that fuse with it. Nothing is quantized between them."""

    nodes: list[ir.Node] = field(default_factory=list)
    operands: list[tuple[ir.Node, ir.Value]] = field(default_factory=list)
    results: list[ir.Value] = field(default_factory=list)
    weights: Weights | None = None
    bias: tuple[ir.Node, ir.Value] | None = None
    only_moves: bool = False


@dataclass(frozen=True)
class Plan:
    """The layers to quantize, and the parameters of every activation with a bounded range."""

    integer_layers: list[IntegerLayer]
    float_layers: list[WeightedLayer]
    params: dict[ir.Value, QuantizationParameters]


def make_plan(
    graph: ir.Graph,
    selection: Selection,
    ranges: Mapping[str, Range],
    kept: Collection[str],
    weight_bits: int,
) -> Plan:
    float_layers = choose_widths(graph, selection.roles, kept, weight_bits)
    params = _assign_parameters(graph, selection, ranges)
    return Plan(_integer_layers(selection, kept), float_layers, params)


def _integer_layers(selection: Selection, kept: Collection[str]) -> list[IntegerLayer]:
    """Groups the selected nodes, and lists the tensors to quantize at each group's edge."""

    def is_fused(value: ir.Value, consumer: ir.Node) -> bool:
        role = selection.roles.get(consumer)
        is_within_table = role is Role.LOOKUP and value in selection.lookup_inputs
        return is_within_table or role in (Role.BIAS, Role.CLAMP)

    def is_quantized(result: ir.Value, role: Role) -> bool:
        consumers = [consumer for consumer in result.consumers() if not is_fused(result, consumer)]
        if role in (Role.LINEAR, Role.BIAS):
            # A float consumer reads the exact sums. One that `--keep-float` names reads the
            # quantized output instead, so that keeping it leaves its neighbours as they were.
            consumers = [n for n in consumers if n in selection.roles or n.name in kept]
        return result.is_graph_output() or bool(consumers)

    layers: list[IntegerLayer] = []
    producers: dict[ir.Value, IntegerLayer] = {}
    for node, role in selection.roles.items():
        operands = quantized_operands(node, role)
        layer = next((producers[x] for x in operands if is_fused(x, node)), None)
        if layer is None:
            layers.append(layer := IntegerLayer(only_moves=role is Role.MOVE))
        layer.nodes.append(node)
        layer.operands += [(node, x) for x in operands if not is_fused(x, node)]
        layer.results += [result for result in node.outputs if is_quantized(result, role)]
        producers.update(dict.fromkeys(node.outputs, layer))
        if role is Role.LINEAR:
            [layer.weights] = weights_of(node)
            layer.bias = (node, bias) if (bias := operand(node, BIAS)) else None
        elif role is Role.BIAS:
            layer.bias = node, next(x for x in node.inputs if x and x not in operands)
    return layers


def _assign_parameters(
    graph: ir.Graph, selection: Selection, ranges: Mapping[str, Range]
) -> dict[ir.Value, QuantizationParameters]:
    """Chooses each activation's parameters from its range.

    Tensors that are only moved or clamped share their parameters, so that nothing is rounded twice.
    """
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    chosen = {value: found for value in values if (found := ranges.get(name_of(value)))}
    for node, role in reversed(selection.roles.items()):
        if role in (Role.MOVE, Role.CLAMP) and len(node.outputs) == 1:
            alone = filter(sole_consumer, activations(node))
            chosen.update(dict.fromkeys(alone, chosen[node.outputs[0]]))
    for node, role in selection.roles.items():
        if node.op_type == "Softmax":
            chosen[node.outputs[0]] = _PROBABILITIES
        elif role is Role.MOVE and len(moved := quantized_operands(node, role)) == 1:
            chosen.update(dict.fromkeys(node.outputs, chosen[moved[0]]))
    return {value: found.params for value, found in chosen.items() if found.is_bounded}
