"""Finds the products of a spectral front end, such as a log-mel or MFCC one.

A power spectrum spans far more than 16 bits can hold, and the logarithm after it magnifies the
rounding of its small values. In float, these products also run as an FFT and a banded filter bank,
so there they cost less than in integers.
"""

import onnx_ir as ir

from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.traversal import reachable
from glowbridge.graph.values import name_of
from glowbridge.quantize.epsilon_guards import has_nonnegative_weights
from glowbridge.quantize.roles import is_linear

_MAGNITUDES = {"Abs", "Pow", "ReduceL2", "ReduceSumSquare"}
_IN_NETWORKS = {"Gelu", "LeakyRelu", "Relu", "Sigmoid", "Softmax", "Tanh", *RECURRENT_OPERATORS}


def front_end_products(graph: ir.Graph) -> list[str]:
    """Names the linear layers on the way from the inputs through a magnitude to a logarithm.

    After the magnitude, they must be filter banks, whose weights are never negative.
    """
    found: set[ir.Node] = set()
    for logarithm in (node for node in graph if node.op_type == "Log"):
        before = reachable([logarithm], ir.Node.predecessors)
        if any(node.op_type in _IN_NETWORKS for node in before):
            continue
        powers = before & reachable(filter(_is_magnitude, before), ir.Node.successors)
        if powers and all(map(has_nonnegative_weights, filter(is_linear, powers))):
            found.update(filter(is_linear, before))
    return [name_of(node) for node in graph if node in found]


def _is_magnitude(node: ir.Node) -> bool:
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    return is_square or node.op_type in _MAGNITUDES
