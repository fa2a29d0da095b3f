"""Finds GELU written out with `erf`, as exporters write it, and computes it as one function.

`gb::gelu` is as accurate, and takes a quarter less time. This runs after fusion, which has gathered
the formula's layers in one expression.
"""

import math
from dataclasses import replace
from itertools import permutations

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.primitives import Primitive, Producer, flatten
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import FLOAT
from glowbridge.options import BuildOptions

_GELU = e.Operation("Gelu", "gb::gelu({})", cost=19)
_FLOAT_PRECISION = 2**-23


def fuse_gelu(program: Program, _options: BuildOptions) -> list[Primitive]:
    for primitive in flatten(program.primitives):
        if isinstance(primitive, Producer):
            primitive.expr = _rewritten(primitive.expr)
    return program.primitives


def _rewritten(expr: e.Expr) -> e.Expr:
    done: dict[e.Expr, e.Expr] = {}
    for node in e.walk(expr):
        if x := _input_of_gelu(node):
            done[node] = _GELU(done[x])
        elif isinstance(node, e.Apply) and any(done[x] is not x for x in node.operands):
            done[node] = replace(node, operands=tuple(done[x] for x in node.operands))
        else:
            done[node] = node
    return done[expr]


def _input_of_gelu(node: e.Expr) -> e.Expr | None:
    """Return `x` if the node is `0.5 * x * (1 + erf(x / sqrt(2)))`, multiplied in any order."""
    for inner, last in permutations(_operands(node, e.MULTIPLY), 2):
        for half, x, curve in permutations((*_operands(inner, e.MULTIPLY), last), 3):
            erf = _beside(1, _operands(curve, e.ADD)) if _is_number(half, 0.5) else None
            for scaled in _operands(erf, f.ERF):
                if _is_same(x, _beside(math.sqrt(0.5), _operands(scaled, e.MULTIPLY))):
                    return x
    return None


def _operands(node: e.Expr | None, operation: e.Operation) -> tuple[e.Expr, ...]:
    """Return the node's operands if it applies this operation to floats, and otherwise none."""
    if isinstance(node, e.Apply) and node.operation is operation and node.dtype == FLOAT:
        return node.operands
    return ()


def _beside(number: float, operands: tuple[e.Expr, ...]) -> e.Expr | None:
    """Return the other one of two operands, if one is this number."""
    return next((b for a, b in permutations(operands, 2) if _is_number(a, number)), None)


def _is_number(node: e.Expr, number: float) -> bool:
    return isinstance(node, e.Literal) and abs(node.value - number) < _FLOAT_PRECISION * number


def _is_same(a: e.Expr, b: e.Expr | None) -> bool:
    if isinstance(a, e.Load) and isinstance(b, e.Load):
        return a.view == b.view and a.offset is b.offset
    return a is b
