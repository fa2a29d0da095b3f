"""Schedules `order.hpp`."""

import math

from glowbridge.backends.builtin.ir.calls import Call, Descriptor, Functor
from glowbridge.backends.builtin.ir.cpp import template
from glowbridge.backends.builtin.ir.expressions import Argument, Expr, load
from glowbridge.backends.builtin.ir.primitives import Scan, Sort
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.functors import Space, function, functor


def _by_element(expr: Expr, out: View | None, rank: int, context: Context) -> Functor:
    space = Space(range(rank - 1), [rank - 1], vectorized=False)
    return functor(expr, out, space, fixed=context.for_speed)


def schedule_scan(primitive: Scan, context: Context) -> Call:
    x = primitive.x
    operands = (
        Descriptor("LoopShape", (math.prod(x.shape[:-1]), x.shape[-1])),
        function(primitive.combine(Argument(x.dtype, 0), Argument(x.dtype, 1)), arguments=2),
        _by_element(load(x), None, x.rank, context),
        _by_element(primitive.expr, primitive.out, x.rank, context),
    )
    return Call("scan", operands)


def schedule_sort(primitive: Sort, context: Context) -> Call:
    x, out = primitive.x, primitive.out
    shape = Descriptor("SortShape", (math.prod(x.shape[:-1]), x.shape[-1], out.shape[-1]))
    key = _by_element(load(x), None, x.rank, context)
    return Call(template("sort", primitive.descending), (shape, key, out), result=out)
