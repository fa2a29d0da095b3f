"""Schedules a map that changes the memory layout as a tiled transpose (`transpose.hpp`)."""

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir.calls import Call
from glowbridge.backends.builtin.ir.primitives import Map
from glowbridge.backends.builtin.ir.views import FLOAT
from glowbridge.backends.builtin.schedule.axes import Axes, count, sizes_descriptor, split
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.functors import Space, functor

_MIN_TILES = 8  # Fewer tiles don't repay the kernel's code size.


def schedule_transpose(primitive: Map, rows: Axes, columns: Axes, context: Context) -> Call | None:
    """Returns a transpose call for a map that would otherwise gather an operand lane by lane.

    Returns None if the map has no such operand or is too small. `columns` are the axes along which
    the map stores.
    """
    out, expr, lanes = primitive.out, primitive.expr, context.target.lanes
    crossing = [node for node in e.loads(expr) if node.view.pitch(columns) not in (0, 1)]
    if not context.for_speed or lanes == 1 or not crossing or out.pitch(columns) != 1:
        return None
    source = crossing[0].view
    term: e.Expr
    if all(node.view == source and not node.offset for node in crossing):
        term = crossing[0]
        rest = e.replace_loads(expr, lambda x: e.RESULT if x.view == source else x)
    else:
        term, rest = expr, e.RESULT

    views = [node.view for node in e.loads(term)]
    others, across = split([axis for axis in source.memory_order if axis in rows], views)
    if (
        term.dtype != FLOAT
        or any(view.pitch(across) not in (0, 1) for view in views)
        or source.pitch(across) != 1
        or min(count(out.shape, columns), count(out.shape, across)) < lanes
        or out.size < _MIN_TILES * lanes * lanes
        or not e.is_vectorizable(term, across)
        or not e.is_vectorizable(rest, columns)
    ):
        return None
    operands = (
        sizes_descriptor("TransposeShape", out.shape, others, columns, across),
        functor(term, None, Space([*others, *columns], across, vectorized=True), static=True),
        functor(rest, out, Space([*others, *across], columns, vectorized=True), static=True),
    )
    return Call("transpose", operands)
