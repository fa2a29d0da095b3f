"""How many calls a check makes. It follows from the model, never from a clock."""

import math

import onnx_ir as ir

from glowbridge.graph.cost import multiply_adds
from glowbridge.graph.network import Network, static_shape

# In multiply-adds, or what takes as long. The budget is about a second on one core.
_BUDGET = 2e10
_CALL = 5e6
_LAYER = 5e4
_ELEMENT = 20


def calls_within_budget(network: Network, least: int, most: int, runs: int = 1) -> int:
    """`runs` says how many times over each call works the network out."""
    work = _CALL + runs * sum(_work(node) for node in network.model.graph)
    return max(least, min(most, int(_BUDGET / work)))


def _work(node: ir.Node) -> float:
    results = sum(math.prod(static_shape(v)) for v in node.outputs if v.shape is not None)
    return _LAYER + _ELEMENT * results + multiply_adds(node)
