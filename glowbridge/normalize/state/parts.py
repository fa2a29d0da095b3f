"""Where an ONNX recurrent layer takes and gives its state."""

import onnx_ir as ir

from glowbridge.graph.network import static_shape
from glowbridge.graph.recurrence import Recurrence
from glowbridge.graph.values import operand

# Each part of a layer's state: the operand that starts it, and the output that ends it.
_PARTS = {"h": (5, 1), "c": (6, 2)}


def state_parts(node: ir.Node) -> dict[str, tuple[int, int]]:
    return _PARTS if node.op_type == "LSTM" else {"h": _PARTS["h"]}


def initial_state(node: ir.Node) -> list[ir.Value | None]:
    return [operand(node, index) for index, _ in state_parts(node).values()]


def sequence_length(node: ir.Node) -> int:
    layer = Recurrence.of(node)
    return static_shape(layer.x)[int(layer.batch_first)]
