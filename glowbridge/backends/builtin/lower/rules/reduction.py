"""Lowering rules for the Reduce operators, and the reductions that other rules build on."""

import math
from collections.abc import Callable, Sequence

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import Builder
from glowbridge.backends.builtin.ir.expressions import ADD, MULTIPLY, Expr, load
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.lower.rules.layer import Layer, rule

_Axes = Sequence[int]


def reduce_sum(build: Builder, term: Expr, shape: Sequence[int], axes: _Axes) -> Expr:
    return load(build.reduce(ADD, 0, term, shape, axes))


def reduce_mean(build: Builder, term: Expr, shape: Sequence[int], axes: _Axes) -> Expr:
    return reduce_sum(build, term, shape, axes) / math.prod(shape[axis] for axis in axes)


def reduce_max(build: Builder, x: View, axes: _Axes) -> Expr:
    return load(build.reduce(f.MAX, f.limits(x.dtype)[0], load(x), x.shape, axes))


def _reduce_min(build: Builder, x: View, axes: _Axes) -> Expr:
    return load(build.reduce(f.MIN, f.limits(x.dtype)[1], load(x), x.shape, axes))


def _sum_of_squares(build: Builder, x: View, axes: _Axes) -> Expr:
    return reduce_sum(build, load(x) * load(x), x.shape, axes)


def _log_sum_exp(build: Builder, x: View, axes: _Axes) -> Expr:
    peak = reduce_max(build, x, axes)
    shift = f.WHERE(f.LESS(f.ABS(peak), math.inf), peak, 0)
    return f.LOG(reduce_sum(build, f.EXP(load(x) - shift), x.shape, axes)) + shift


_ANY_TYPE: dict[str, Callable[[Builder, View, _Axes], Expr]] = {
    "ReduceSum": lambda build, x, axes: reduce_sum(build, load(x), x.shape, axes),
    "ReduceMean": lambda build, x, axes: reduce_mean(build, load(x), x.shape, axes),
    "ReduceProd": lambda build, x, axes: load(build.reduce(MULTIPLY, 1, load(x), x.shape, axes)),
    "ReduceMax": reduce_max,
    "ReduceMin": _reduce_min,
    "ReduceL1": lambda build, x, axes: reduce_sum(build, f.ABS(load(x)), x.shape, axes),
    "ReduceSumSquare": _sum_of_squares,
}
_FLOAT_ONLY: dict[str, Callable[[Builder, View, _Axes], Expr]] = {
    "ReduceL2": lambda build, x, axes: f.SQRT(_sum_of_squares(build, x, axes)),
    "ReduceLogSum": lambda build, x, axes: f.LOG(reduce_sum(build, load(x), x.shape, axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@rule(*_ANY_TYPE, *_FLOAT_ONLY, lengths=True)
def _reduce(layer: Layer) -> View:
    operator = layer.node.op_type
    x = layer.float_input(0) if operator in _FLOAT_ONLY else layer.input(0)
    axes = sorted({axis % x.rank for axis in layer.integers(1)})
    if not axes and not layer.attribute("noop_with_empty_axes", 0):
        axes = list(range(x.rank))
    result = (_ANY_TYPE.get(operator) or _FLOAT_ONLY[operator])(layer.build, x, axes)
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    return layer.build.reshape(layer.build.map(result, kept), layer.shape)
