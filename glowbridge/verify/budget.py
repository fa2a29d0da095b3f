"""How many calls a check makes. It follows from the model, never from a clock."""

import math

import onnx_ir as ir

from glowbridge.network import Network, static_shape
from glowbridge.recurrence import RECURRENT_OPERATORS

# In multiply-adds, or what takes as long. The budget is about a second on one core.
_BUDGET = 2e10
_CALL = 5e6
_LAYER = 5e4
_ELEMENT = 20


def calls_within_budget(network: Network, least: int, most: int) -> int:
    work = _CALL + sum(_work(node) for node in network.model.graph)
    return max(least, min(most, int(_BUDGET / work)))


def _work(node: ir.Node) -> float:
    results = sum(math.prod(static_shape(v)) for v in node.outputs if v.shape is not None)
    shapes = [static_shape(value) for value in node.inputs if value is not None]
    products = 0
    if node.op_type == "Conv":
        products = results * math.prod(shapes[1][1:])
    elif node.op_type == "ConvTranspose":
        products = math.prod(shapes[0]) * math.prod(shapes[1][1:])
    elif node.op_type in ("MatMul", "Gemm"):
        products = results * shapes[0][0 if node.attributes.get_int("transA", 0) else -1]
    elif node.op_type in RECURRENT_OPERATORS:
        products = math.prod(shapes[0][:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
    return _LAYER + _ELEMENT * results + products
