"""What the shape rules share: reading a node's shapes and sizes, and common checks."""

from collections.abc import Sequence

import onnx_ir as ir

from glowbridge.graph.lengths import (
    Extent,
    lengths_in,
)
from glowbridge.graph.network import shape_of, sizes_of
from glowbridge.graph.schemas import data_dependent_shape
from glowbridge.graph.symbolic.conditions import (
    cannot_pass,
    require_at_least,
    require_equal,
)
from glowbridge.graph.values import input_shape, operand, required

Shape = Sequence[int]


def open_sizes(node: ir.Node) -> list[int]:
    """Returns the extents in the shapes of the node's inputs, and among their elements."""
    values = [value for value in node.inputs if value is not None]
    elements = (sizes_of(value) or () for value in values if value.const_value is None)
    sizes = (size for row in (*map(shape_of, values), *elements) for size in row)
    return [size for size in sizes if isinstance(size, Extent)]


def operand_sizes(node: ir.Node, index: int) -> list[int]:
    sizes = sizes_of(required(operand(node, index)))
    if sizes is None:
        raise data_dependent_shape()
    return list(sizes)


def input_shapes(node: ir.Node) -> list[Shape]:
    return [shape_of(value) for value in node.inputs if value is not None]


def axis_of(node: ir.Node, default: int) -> int:
    return node.attributes.get_int("axis", default) % max(len(input_shape(node)), 1)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return [*shape[:axis], size, *shape[axis + 1 :]]


def non_negative(sizes: Shape) -> Shape:
    for size in sizes:
        require_at_least(size, 0, "the size of its output")
    return sizes


def require_fixed(sizes: Shape) -> None:
    if lengths_in(sizes):
        raise cannot_pass(sizes)


def require_same(first: Shape, second: Shape, what: str) -> None:
    require_equal(len(first), len(second), f"the numbers of {what}")
    for a, b in zip(first, second, strict=True):
        require_equal(a, b, what)
