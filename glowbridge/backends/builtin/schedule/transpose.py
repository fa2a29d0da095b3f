"""Schedules `transpose.hpp`."""

from glowbridge.backends.builtin.ir.calls import Call
from glowbridge.backends.builtin.ir.expressions import (
    RESULT,
    Expr,
    is_vectorizable,
    loads,
    replace_loads,
)
from glowbridge.backends.builtin.ir.primitives import Map
from glowbridge.backends.builtin.ir.views import FLOAT
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.functors import Space, functor
from glowbridge.backends.builtin.schedule.loops import Axes, count, counted, split

_FEWEST_TILES = 8  # that repay the code


def as_transposition(primitive: Map, rows: Axes, columns: Axes, context: Context) -> Call | None:
    """For a map that would fetch an operand one lane at a time, to store it along `columns`."""
    out, expr, lanes = primitive.out, primitive.expr, context.target.lanes
    crossing = [node for node in loads(expr) if node.view.pitch(columns) not in (0, 1)]
    if not context.for_speed or lanes == 1 or not crossing or out.pitch(columns) != 1:
        return None
    source = crossing[0].view
    term: Expr
    if all(node.view == source and not node.offset for node in crossing):
        term, rest = crossing[0], replace_loads(expr, lambda x: RESULT if x.view == source else x)
    else:
        term, rest = expr, RESULT

    views = [node.view for node in loads(term)]
    others, across = split([axis for axis in source.memory_order if axis in rows], views)
    if (
        term.dtype != FLOAT
        or any(view.pitch(across) not in (0, 1) for view in views)
        or source.pitch(across) != 1
        or min(count(out.shape, columns), count(out.shape, across)) < lanes
        or out.size < _FEWEST_TILES * lanes * lanes
        or not is_vectorizable(term, across)
        or not is_vectorizable(rest, columns)
    ):
        return None
    operands = (
        counted("TransposeShape", out.shape, others, columns, across),
        functor(term, None, Space([*others, *columns], across, vectorized=True), fixed=True),
        functor(rest, out, Space([*others, *across], columns, vectorized=True), fixed=True),
    )
    return Call("transpose", operands)
