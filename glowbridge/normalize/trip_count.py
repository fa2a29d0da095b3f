"""Counts the trips of a Loop that has no bound, but stops on a condition that no input affects.

TensorFlow writes `for step in range(n)` in this way: a counter is carried, and compared with `n`.
"""

from collections.abc import Sequence

import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.network import constant_of
from glowbridge.graph.onnx_runtime.evaluation import evaluate
from glowbridge.graph.subgraphs import CONTROL_OPERATORS
from glowbridge.graph.traits import Trait, has_trait

MAX_COUNTED_TRIPS = 20_000  # The count is found by running the condition, so it has a limit.


def count_trips(
    inputs: Sequence[ir.Value], results: Sequence[ir.Value], initial: Sequence[ir.Value]
) -> int | None:
    """Returns the number of trips, or None if it isn't a constant within the limit.

    The arguments hold the carried values, of which the first is the condition. They are the body's
    inputs, the body's results, and the values before the first trip.
    """
    following, first = (
        dict(zip(inputs, results, strict=True)),
        dict(zip(inputs, initial, strict=True)),
    )
    known: dict[ir.Value, Array] = {}
    nodes: set[ir.Node] = set()
    pending = [inputs[0]]
    while pending:
        value = pending.pop()
        if value in known or (node := value.producer()) in nodes:
            continue
        if (content := constant_of(first.get(value, value))) is not None:
            known[value] = content
            pending += [following[value]] if value in following else []
        elif node is not None and node.graph is inputs[0].graph and _is_plain(node):
            nodes.add(node)
            pending += filter(None, node.inputs)
        else:
            return None

    ordered = [node for node in inputs[0].graph or () if node in nodes]
    counters = [value for value in inputs if value in known]
    for trips in range(MAX_COUNTED_TRIPS + 1):
        if not known[inputs[0]].item():
            return trips
        for node in ordered:
            operands = [None if value is None else known[value] for value in node.inputs]
            if (contents := evaluate(node, operands)) is None:
                return None
            known.update(zip(node.outputs, contents, strict=True))
        known.update({value: known[following[value]] for value in counters})
    return None


def _is_plain(node: ir.Node) -> bool:
    is_blocked = any(value.shape is None for value in node.outputs)
    return not (is_blocked or node.op_type in CONTROL_OPERATORS or has_trait(node, Trait.RANDOM))
