"""Builds the nodes that compute an extent, so that a graph with lengths stays plain ONNX."""

from collections.abc import Callable, Sequence
from functools import reduce

import onnx_ir as ir
import sympy

from glowbridge.graph.lengths import Extent, expression_of
from glowbridge.graph.network import shape_of
from glowbridge.graph.symbolic.conditions import cannot_pass
from glowbridge.graph.values import integers

_OPERATORS = {sympy.Add: "Add", sympy.Mul: "Mul", sympy.Min: "Min", sympy.Max: "Max"}


def build_sizes(
    op: Callable[..., ir.Value], sizes: Sequence[int], sources: Sequence[ir.Value]
) -> ir.Value:
    """Returns an int64 vector of `sizes`. Each length is an axis of one of `sources`."""
    axes = {
        size.expression: (value, axis)
        for value in reversed(sources)
        if value.shape is not None
        for axis, size in enumerate(shape_of(value))
        if isinstance(size, Extent)
    }

    def build(expression: sympy.Expr) -> ir.Value:
        if expression.is_Integer:
            return integers([int(expression)])
        if expression in axes:
            value, axis = axes[expression]
            return op("Shape", value, start=axis, end=axis + 1)
        if expression.func is sympy.floor:  # Div rounds toward zero, and Mod rounds down.
            top, bottom = map(build, expression.args[0].as_numer_denom())
            return op("Div", op("Sub", top, op("Mod", top, bottom)), bottom)
        if expression.is_Pow and expression.exp > 0:
            name, operands = "Mul", [expression.base] * int(expression.exp)
        elif expression.func in _OPERATORS:
            name, operands = _OPERATORS[expression.func], list(expression.args)
        else:
            raise cannot_pass(sizes)
        return reduce(lambda a, b: op(name, a, b), map(build, operands))

    parts = [build(expression_of(size)) for size in sizes]
    return parts[0] if len(parts) == 1 else op("Concat", *parts, axis=0)
