"""Finds the layers that keep a divisor or a logarithm's input away from zero.

In `x / sqrt(power + 1e-6)`, quantizing the sum would lose the epsilon, and silence would give NaN.
Calibration data seldom shows that, so it is read from the graph. `selection.py` keeps these layers
in float.
"""

from collections import defaultdict
from collections.abc import Iterator

import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.network import constant_of
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.traversal import reachable
from glowbridge.graph.values import operand
from glowbridge.quantize.roles import BIAS, activations, is_linear

_NEVER_ZERO = {"Exp", "Sigmoid", "Softmax", "Softplus"}


def guarded_paths(graph: ir.Graph) -> Iterator[set[ir.Node]]:
    """Yields each such division or logarithm, with all layers back to its epsilon."""
    # Maps each layer whose output is kept above zero to the producers that it owes this to.
    guarded: dict[ir.Node, list[ir.Node]] = defaultdict(list)
    for node in graph:
        if _adds_epsilon(node):
            guarded[node] = []
        elif _preserves_epsilon(node):
            for x in activations(node):
                if (source := x.producer()) is not None and source in guarded:
                    guarded[node].append(source)
    for node in graph:
        value = _nonzero_operand(node)
        if value is not None and (last := value.producer()) is not None and last in guarded:
            yield {node} | reachable([last], guarded.__getitem__)


def _nonzero_operand(node: ir.Node) -> ir.Value | None:
    """Returns the input at which a zero would make the node's result infinite or NaN."""
    if node.op_type == "Pow":
        exponent = constant_of(node.inputs[1])
        return node.inputs[0] if exponent is None or (exponent < 0).any() else None
    index = {"Div": 1, "Log": 0, "ReduceLogSum": 0, "Reciprocal": 0}.get(node.op_type)
    return None if index is None else node.inputs[index]


def _adds_epsilon(node: ir.Node) -> bool:
    """Whether the node may be what keeps a value above zero."""
    if is_linear(node):
        return has_nonnegative_weights(node) and _is_positive(constant_of(operand(node, BIAS)))
    if node.op_type == "Clip":
        return _is_positive(constant_of(operand(node, 1)))
    if node.op_type in ("Add", "Sum", "Max", "Where"):
        return any(_is_positive(constant_of(x)) for x in node.inputs)
    return node.op_type in _NEVER_ZERO


def _preserves_epsilon(node: ir.Node) -> bool:
    if is_linear(node):
        return has_nonnegative_weights(node)
    return node.op_type not in ("Log", *RECURRENT_OPERATORS) and "Normalization" not in node.op_type


def has_nonnegative_weights(linear: ir.Node) -> bool:
    """A mel filter bank is an example. Weights of both signs could cancel an epsilon."""
    weights = constant_of(linear.inputs[1])
    return weights is not None and bool((weights >= 0).all())


def _is_positive(array: Array | None) -> bool:
    return array is not None and array.dtype.kind == "f" and bool((array > 0).all())
