"""Schedules `order.hpp`."""

import math

from glowbridge.backends.builtin.ir.calls import Call, Descriptor, Functor
from glowbridge.backends.builtin.ir.expressions import Argument, Expr, load
from glowbridge.backends.builtin.ir.primitives import Scan, Sort
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.functors import Space, function, functor


def _scalar_functor(expr: Expr, out: View | None, rank: int, context: Context) -> Functor:
    space = Space(range(rank - 1), [rank - 1], vectorized=False)
    return functor(expr, out, space, static=context.for_speed)


def schedule_scan(primitive: Scan, context: Context) -> Call:
    x = primitive.x
    operands = (
        Descriptor("LoopShape", (math.prod(x.shape[:-1]), x.shape[-1])),
        function(primitive.combine(Argument(x.dtype, 0), Argument(x.dtype, 1)), arguments=2),
        _scalar_functor(load(x), None, x.rank, context),
        _scalar_functor(primitive.expr, primitive.out, x.rank, context),
    )
    return Call("scan", operands)


def schedule_sort(primitive: Sort, context: Context) -> Call:
    x, out = primitive.x, primitive.out
    shape = Descriptor("SortShape", (math.prod(x.shape[:-1]), x.shape[-1], out.shape[-1]))
    key = _scalar_functor(load(x), None, x.rank, context)
    return Call("sort", (shape, key, out), (primitive.descending,), result=out)
