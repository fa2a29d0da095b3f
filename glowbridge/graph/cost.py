"""Counts the multiply-adds of a normalized node, for `inspect`, `bench` and other reports."""

import math

import onnx_ir as ir

from glowbridge.graph.network import shape_of
from glowbridge.graph.recurrence import RECURRENT_OPERATORS
from glowbridge.graph.traits import Trait, has_trait, weights_shape


def multiply_adds(node: ir.Node) -> int:
    """Returns the count for a convolution, matrix product or recurrent layer, and otherwise 0."""
    shapes = [shape_of(value) for value in node.inputs if value is not None]
    if node.op_type in RECURRENT_OPERATORS:
        return math.prod(shapes[0][:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
    if node.op_type == "ConvTranspose":
        return math.prod(shapes[0]) * math.prod(shapes[1][1:])
    if has_trait(node, Trait.CONVOLUTION):
        terms = math.prod(weights_shape(node)[1:])
    elif has_trait(node, Trait.MATMUL):
        terms = shapes[0][0 if node.attributes.get_int("transA", 0) else -1]
    elif node.op_type == "Einsum" and len(shapes) > 1:
        terms = _summed_terms(node.attributes.get_string("equation", ""), shapes)
    else:
        return 0
    return terms * math.prod(shape_of(node.outputs[0]))


def _summed_terms(equation: str, shapes: list[tuple[int, ...]]) -> int:
    """Returns how many products an Einsum adds up for each output element."""
    operands, arrow, result = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(operands.split(","), shapes, strict=True):
        before, _, after = term.partition("...")
        sizes.update(zip(before, shape, strict=False))
        sizes.update(zip(after[::-1], shape[::-1], strict=False))
    kept = result if arrow else [label for label in sizes if operands.count(label) == 1]
    return math.prod(size for label, size in sizes.items() if label not in kept)
