"""Which tensors of a graph are rounded, and with which scalings."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from glowbridge.graph.quantization import QuantizationParameters
from glowbridge.graph.subgraphs import subgraphs
from glowbridge.graph.values import name_of, operand
from glowbridge.quantize.choosing import Choice
from glowbridge.quantize.kinds import BIAS, Kind, rounded_operands, sole_reader, variables
from glowbridge.quantize.ranges import Range
from glowbridge.quantize.weights import Weights, weights_of

_FEWEST_CHANNELS = 3  # Fewer are dot products, on float weights.
_PROBABILITIES = Range(0, 1)


@dataclass
class IntegerLayer:
    """A node, and those after it that run as one with it. Nothing is rounded between them."""

    nodes: list[ir.Node] = field(default_factory=list)
    operands: list[tuple[ir.Node, ir.Value]] = field(default_factory=list)
    results: list[ir.Value] = field(default_factory=list)
    weights: Weights | None = None
    bias: tuple[ir.Node, ir.Value] | None = None
    only_moves: bool = False


@dataclass(frozen=True)
class WeightedLayer:
    """It computes in float, from int8 weights."""

    node: ir.Node
    outer: ir.Node  # the loop or branch that it lies in, or else itself
    weights: list[Weights]


@dataclass(frozen=True)
class Plan:
    integer_layers: list[IntegerLayer]
    weighted_layers: list[WeightedLayer]
    scalings: dict[ir.Value, QuantizationParameters]


def make_plan(
    graph: ir.Graph, choice: Choice, ranges: Mapping[str, Range], kept: Collection[str]
) -> Plan:
    weighted = [
        WeightedLayer(node, outer, weights)
        for outer in graph
        for node in (outer, *(node for inner in subgraphs(outer) for node in inner.all_nodes()))
        if node not in choice.kinds and node.name not in kept
        if (weights := [w for w in weights_of(node) if _is_smaller_as_int8(node, w)])
    ]
    return Plan(_integer_layers(choice, kept), weighted, _scalings(graph, choice, ranges))


def _is_smaller_as_int8(node: ir.Node, weights: Weights) -> bool:
    """Beside float activations, only the kernels of matrix products and tables read int8."""
    if node.op_type == "Conv":
        numbers, group = node.attributes.get_ints, node.attributes.get_int("group", 1)
        sizes = {group, *weights.array.shape[2:], *numbers("strides", ())}
        if sizes != {1} or any(numbers("pads", ())):
            return False
    return weights.array.size > weights.channels >= _FEWEST_CHANNELS


def _integer_layers(choice: Choice, kept: Collection[str]) -> list[IntegerLayer]:
    def is_fused(value: ir.Value, reader: ir.Node) -> bool:
        kind = choice.kinds.get(reader)
        is_within_table = kind is Kind.FUNCTION and value in choice.arguments
        return is_within_table or kind in (Kind.BIAS, Kind.CLAMP)

    def is_rounded(result: ir.Value, kind: Kind) -> bool:
        readers = [reader for reader in result.consumers() if not is_fused(result, reader)]
        if kind in (Kind.PRODUCT, Kind.BIAS):
            # Float layers get its exact sums. Keeping one, though, leaves its neighbours alone.
            readers = [
                reader for reader in readers if reader in choice.kinds or reader.name in kept
            ]
        return result.is_graph_output() or bool(readers)

    layers: list[IntegerLayer] = []
    makers: dict[ir.Value, IntegerLayer] = {}
    for node, kind in choice.kinds.items():
        operands = rounded_operands(node, kind)
        layer = next((makers[x] for x in operands if is_fused(x, node)), None)
        if layer is None:
            layers.append(layer := IntegerLayer(only_moves=kind is Kind.MOVE))
        layer.nodes.append(node)
        layer.operands += [(node, x) for x in operands if not is_fused(x, node)]
        layer.results += [result for result in node.outputs if is_rounded(result, kind)]
        makers.update(dict.fromkeys(node.outputs, layer))
        if kind is Kind.PRODUCT:
            [layer.weights] = weights_of(node)
            layer.bias = (node, bias) if (bias := operand(node, BIAS)) else None
        elif kind is Kind.BIAS:
            layer.bias = node, next(x for x in node.inputs if x and x not in operands)
    return layers


def _scalings(
    graph: ir.Graph, choice: Choice, ranges: Mapping[str, Range]
) -> dict[ir.Value, QuantizationParameters]:
    """Tensors that are only moved or clamped share a scaling, so that nothing is rounded twice."""
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    covered = {value: found for value in values if (found := ranges.get(name_of(value)))}
    for node, kind in reversed(choice.kinds.items()):
        if kind in (Kind.MOVE, Kind.CLAMP) and len(node.outputs) == 1:
            alone = filter(sole_reader, variables(node))
            covered.update(dict.fromkeys(alone, covered[node.outputs[0]]))
    for node, kind in choice.kinds.items():
        if node.op_type == "Softmax":
            covered[node.outputs[0]] = _PROBABILITIES
        elif kind is Kind.MOVE and len(moved := rounded_operands(node, kind)) == 1:
            covered.update(dict.fromkeys(node.outputs, covered[moved[0]]))
    return {value: found.scaling for value, found in covered.items() if found.is_bounded}
