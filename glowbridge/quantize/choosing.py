"""Chooses the layers that get int8 activations.

Every product with weights does. Another layer does if its operands are int8 anyway, and if that
spares a later layer, or an output, a trip through float.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

import onnx_ir as ir

from glowbridge.graph.network import State
from glowbridge.graph.values import name_of
from glowbridge.quantize.floors import floored_paths
from glowbridge.quantize.kinds import Kind, is_product, kind_of, variables
from glowbridge.quantize.ranges import Range

_MASKED = -1000  # Scores this low are meant as minus infinity, and would swamp the others.


@dataclass
class Choice:
    kinds: dict[ir.Node, Kind] = field(default_factory=dict)  # in the graph's order
    # The tensor that each result of a FUNCTION is a function of.
    arguments: dict[ir.Value, ir.Value] = field(default_factory=dict)


def choose_layers(
    graph: ir.Graph, states: Collection[State], ranges: Mapping[str, Range], kept: Collection[str]
) -> Choice:
    feeding_back = _on_feedback_paths(graph, states)
    carried = {name for state in states for name in (state.input, state.output)}

    def is_allowed(node: ir.Node) -> bool:
        found = [ranges.get(name_of(value)) for value in (*variables(node), *node.outputs)]
        if node.name in kept or node in feeding_back or not all(r and r.is_bounded for r in found):
            return False
        if any(value.name in carried for value in node.outputs):
            return is_product(node)
        return not _masks_scores(node, ranges)

    allowed = [node for node in graph if is_allowed(node)]
    inputs = {value for value in graph.inputs if value.name not in carried}
    paths = list(floored_paths(graph))
    while True:
        choice = _choose(allowed, inputs)
        at_risk = {
            node
            for path in paths
            # Nothing is rounded inside one table.
            if any(choice.kinds.get(node) is not Kind.FUNCTION for node in path)
            for node in path
        }
        if at_risk.isdisjoint(choice.kinds):
            return choice
        allowed = [node for node in allowed if node not in at_risk]


def _choose(allowed: list[ir.Node], inputs: set[ir.Value]) -> Choice:
    int8 = inputs | {variables(node)[0] for node in allowed if is_product(node)}
    choice = Choice()
    for node in allowed:
        tensors = variables(node)
        if int8.issuperset(tensors) and (kind := kind_of(node, choice.kinds, choice.arguments)):
            choice.kinds[node] = kind
            int8.update(node.outputs)
            if kind is Kind.FUNCTION:
                choice.arguments[node.outputs[0]] = choice.arguments.get(tensors[0], tensors[0])
    _drop_pointless(choice.kinds)
    return choice


def _masks_scores(node: ir.Node, ranges: Mapping[str, Range]) -> bool:
    is_scores = any(reader.op_type == "Softmax" for reader in node.successors())
    return is_scores and node.op_type == "Add" and ranges[name_of(node.outputs[0])].low < _MASKED


def _drop_pointless(kinds: dict[ir.Node, Kind]) -> None:
    after_products = set()
    for node, kind in kinds.items():
        if kind is Kind.PRODUCT or any(x.producer() in after_products for x in variables(node)):
            after_products.add(node)
    for node, kind in reversed([*kinds.items()]):
        is_free = kind not in (Kind.FUNCTION, Kind.ARITHMETIC)
        is_last = any(value.is_graph_output() for value in node.outputs)
        is_needed = any(reader in kinds for reader in node.successors())
        if not (is_needed or (node in after_products and (is_free or is_last))):
            del kinds[node]


def _on_feedback_paths(graph: ir.Graph, states: Collection[State]) -> set[ir.Node]:
    """The layers between a state and its own next value, where rounding would pile up."""
    # Each state is one bit.
    bits = {name: 1 << at for at, s in enumerate(states) for name in (s.input, s.output)}
    read = {value: bits.get(name_of(value), 0) for value in graph.inputs}
    for node in graph:
        known = reduce(or_, (read.get(value, 0) for value in node.inputs if value), 0)
        read.update(dict.fromkeys(node.outputs, known))
    written: dict[ir.Node, int] = {}
    for node in reversed(graph):
        own = [bits.get(name_of(value), 0) for value in node.outputs]
        written[node] = reduce(or_, (*own, *(written.get(n, 0) for n in node.successors())), 0)
    return {node for node in graph if read[node.outputs[0]] & written[node]}
