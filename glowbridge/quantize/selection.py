"""Selects the layers that compute in integers under `--quantize int8`.

A convolution or matrix product with weights is selected unless a rule in `select_layers` excludes
it. Another layer is selected if its inputs are int8 anyway, and if that saves a conversion to float
and back before a later integer layer or an output.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

import onnx_ir as ir

from glowbridge.graph.network import State
from glowbridge.graph.values import name_of
from glowbridge.quantize.calibration import Range
from glowbridge.quantize.epsilon_guards import guarded_paths
from glowbridge.quantize.roles import Role, activations, is_linear, role_of

_MASKED_SCORE = -1000  # A score this low stands for minus infinity, and would dominate the range.


@dataclass
class Selection:
    """The selected layers, each with its role."""

    roles: dict[ir.Node, Role] = field(default_factory=dict)  # in the graph's order
    # Maps the output of each LOOKUP layer to the tensor that indexes its table.
    lookup_inputs: dict[ir.Value, ir.Value] = field(default_factory=dict)


def select_layers(
    graph: ir.Graph, states: Collection[State], ranges: Mapping[str, Range], kept: Collection[str]
) -> Selection:
    """Selects the integer layers, given the calibrated `ranges`.

    A layer stays in float if it is in `kept`, has an unbounded range, lies on a state's feedback
    path, adds an attention mask, or would lose an epsilon to rounding. Of the layers that write a
    state, only linear operators are selected.
    """
    feeding_back = _on_feedback_paths(graph, states)
    carried = {name for state in states for name in (state.input, state.output)}

    def is_allowed(node: ir.Node) -> bool:
        found = [ranges.get(name_of(value)) for value in (*activations(node), *node.outputs)]
        if node.name in kept or node in feeding_back or not all(r and r.is_bounded for r in found):
            return False
        if any(value.name in carried for value in node.outputs):
            return is_linear(node)
        return not _masks_scores(node, ranges)

    allowed = [node for node in graph if is_allowed(node)]
    inputs = {value for value in graph.inputs if value.name not in carried}
    paths = list(guarded_paths(graph))
    while True:
        selection = _select(allowed, inputs)
        at_risk = {
            node
            for path in paths
            # A path that becomes one lookup table is safe, as nothing is rounded inside it.
            if any(selection.roles.get(node) is not Role.LOOKUP for node in path)
            for node in path
        }
        if at_risk.isdisjoint(selection.roles):
            return selection
        allowed = [node for node in allowed if node not in at_risk]


def _select(allowed: list[ir.Node], inputs: set[ir.Value]) -> Selection:
    int8 = inputs | {activations(node)[0] for node in allowed if is_linear(node)}
    roles: dict[ir.Node, Role] = {}
    lookup_inputs: dict[ir.Value, ir.Value] = {}
    for node in allowed:
        tensors = activations(node)
        if int8.issuperset(tensors) and (role := role_of(node, roles, lookup_inputs)):
            roles[node] = role
            int8.update(node.outputs)
            if role is Role.LOOKUP:
                lookup_inputs[node.outputs[0]] = lookup_inputs.get(tensors[0], tensors[0])
    _drop_unprofitable(roles)
    return Selection(roles, lookup_inputs)


def _masks_scores(node: ir.Node, ranges: Mapping[str, Range]) -> bool:
    is_scores = node.op_type == "Add" and any(n.op_type == "Softmax" for n in node.successors())
    return is_scores and ranges[name_of(node.outputs[0])].low < _MASKED_SCORE


def _drop_unprofitable(roles: dict[ir.Node, Role]) -> None:
    """Deselects the layers for which integers would save no conversion."""
    after_linear = set()
    for node, role in roles.items():
        if role is Role.LINEAR or any(x.producer() in after_linear for x in activations(node)):
            after_linear.add(node)
    for node, role in reversed([*roles.items()]):
        is_free = role not in (Role.LOOKUP, Role.ARITHMETIC)
        is_last = any(value.is_graph_output() for value in node.outputs)
        is_needed = any(consumer in roles for consumer in node.successors())
        if not (is_needed or (node in after_linear and (is_free or is_last))):
            del roles[node]


def _on_feedback_paths(graph: ir.Graph, states: Collection[State]) -> set[ir.Node]:
    """Returns the layers between a state and its next value, where rounding would accumulate."""
    # Sets of states are bit masks: those that a value depends on, and those that a node feeds.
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
