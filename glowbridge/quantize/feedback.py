"""Finds the layers between a state and its own next value, and tells cells from other loops.

Rounding errors pile up in a running sum or a linear filter, so those stay in float. A recurrent
cell passes its whole state through gates, and 16 bits are enough for it.
"""

from collections.abc import Callable, Collection, Sequence, Set
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

import onnx_ir as ir

from glowbridge.graph.network import State
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.traits import DATA_MOVEMENT
from glowbridge.graph.values import name_of, source_before

SQUASHING = frozenset({"Sigmoid", "Tanh"})


@dataclass(frozen=True)
class Feedback:
    # The states that reach their next value only through gates, and the layers on each one's path.
    cell_states: Sequence[State] = ()
    paths: Sequence[Set[ir.Node]] = ()
    accumulating: Set[ir.Node] = frozenset()  # the layers on the paths of the other states

    @cached_property
    def in_cells(self) -> set[ir.Node]:
        return {node for path in self.paths for node in path}


def find_feedback(graph: ir.Graph, states: Collection[State]) -> Feedback:
    paths = _feedback_masks(graph, states, lambda _: True)
    ungated = _feedback_masks(graph, states, lambda node: not _is_gate(node))
    cells = reduce(or_, paths.values(), 0) & ~reduce(or_, ungated.values(), 0)
    return Feedback(
        [state for at, state in enumerate(states) if cells >> at & 1],
        [
            {node for node in paths if paths[node] >> at & 1}
            for at in range(len(states))
            if cells >> at & 1
        ],
        {node for node, mask in paths.items() if mask & ~cells},
    )


def _is_gate(node: ir.Node) -> bool:
    if node.op_type == "Mul":
        sources = (source_before(x, DATA_MOVEMENT).producer() for x in node.inputs if x)
        return any(source and source.op_type == "Sigmoid" for source in sources)
    return node.op_type in SQUASHING | RECURRENT_OPERATORS


def _feedback_masks(
    graph: ir.Graph, states: Collection[State], passes: Callable[[ir.Node], bool]
) -> dict[ir.Node, int]:
    """Gives each node a bit for each state whose path it is on. Paths cross only what `passes`."""
    bits = {name: 1 << at for at, s in enumerate(states) for name in (s.input, s.output)}
    nodes = [node for node in graph if passes(node)]
    read = {value: bits.get(name_of(value), 0) for value in graph.inputs}
    for node in nodes:
        known = reduce(or_, (read.get(value, 0) for value in node.inputs if value), 0)
        read.update(dict.fromkeys(node.outputs, known))
    written: dict[ir.Node, int] = {}
    for node in reversed(nodes):
        own = [bits.get(name_of(value), 0) for value in node.outputs]
        written[node] = reduce(or_, (*own, *(written.get(n, 0) for n in node.successors())), 0)
    return {node: read[node.outputs[0]] & written[node] for node in nodes}
