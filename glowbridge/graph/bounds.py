"""Finds the values that an expression in run-time lengths can take. `lengths.py` builds on this.

Each symbol has its range as `symbol.length`.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import Any

import numpy as np
import sympy

from glowbridge.core.arrays import Array

_MAX_TABLE = 1 << 22  # A proof by trying every value takes at most this many.


@cache
def bounds_of(expression: sympy.Expr) -> tuple[int, int]:
    """Returns bounds that are exact, unless the ranges are too large to try every value."""
    if (table := _table_if_repeated(expression)) is not None:
        return int(table.min()), int(table.max())
    low, high = _interval(expression)
    return int(sympy.ceiling(low)), int(sympy.floor(high))


def linear_form(expression: sympy.Expr) -> sympy.Expr | None:
    """Returns a sum of multiples of the lengths, if that is all that the expression comes to."""
    if (table := _table_if_repeated(expression)) is None:
        return None
    form = sympy.Integer(table.flat[0])
    for axis, symbol in enumerate(_symbols(expression)):
        steps = np.diff(table, axis=axis)
        if steps.min() != steps.max():
            return None
        form += int(steps.flat[0]) * (symbol - symbol.length.low)
    return form


def table_of(expression: sympy.Expr, symbols: Sequence[sympy.Symbol]) -> Array | None:
    """Returns all the values, with an axis for each symbol, or None if there are too many."""
    lengths = [symbol.length for symbol in symbols]
    shape = [length.high - length.low + 1 for length in lengths]
    if math.prod(shape) > _MAX_TABLE:
        return None
    axes = np.ix_(*(np.arange(n.low, n.high + 1, dtype=np.float64) for n in lengths))
    try:
        top, bottom = _fraction(expression, dict(zip(symbols, axes, strict=True)))
    except OverflowError:
        return None
    return np.broadcast_to(top // bottom, shape).astype(np.int64)


def _symbols(expression: sympy.Expr) -> list[sympy.Symbol]:
    return sorted(expression.free_symbols, key=lambda symbol: symbol.length)


def _table_if_repeated(expression: sympy.Expr) -> Array | None:
    """Interval arithmetic is exact unless a length occurs twice, so only then is a table needed."""
    is_repeated = any(expression.count(symbol) > 1 for symbol in expression.free_symbols)
    return table_of(expression, _symbols(expression)) if is_repeated else None


def _fraction(expression: sympy.Expr, values: Mapping[sympy.Symbol, Array]) -> tuple[Any, Any]:
    """Evaluates an expression as a numerator and a positive denominator, without rounding."""
    if expression.is_Symbol:
        return values[expression], 1
    if expression.is_Rational:
        top, bottom = float(expression.p), float(expression.q)
    else:
        tops, bottoms = zip(*(_fraction(part, values) for part in expression.args), strict=True)
        top, bottom = tops[0], math.prod(bottoms)
        if expression.is_Mul:
            top = math.prod(tops)
        elif expression.is_Pow and expression.exp > 0:
            top, bottom = top ** int(expression.exp), bottom ** int(expression.exp)
        elif expression.is_Pow:  # No divisor is 0.
            top, bottom = bottom ** -int(expression.exp), np.maximum(top, 1) ** -int(expression.exp)
        elif expression.func is sympy.floor:
            top, bottom = top // bottom, 1
        else:
            combine = {sympy.Add: np.add, sympy.Min: np.minimum, sympy.Max: np.maximum}
            parts = (a * (bottom // b) for a, b in zip(tops, bottoms, strict=True))
            top = reduce(combine[expression.func], parts)
    if max(np.abs(top).max(), np.max(bottom)) >= 1 << 53:  # Doubles hold smaller integers exactly.
        raise OverflowError
    return top, bottom


@cache
def _interval(expression: sympy.Expr) -> tuple[sympy.Rational, sympy.Rational]:
    """Bounds an expression by interval arithmetic."""
    if expression.is_Symbol:
        return sympy.Integer(expression.length.low), sympy.Integer(expression.length.high)
    if expression.is_Rational:
        return expression, expression
    lows, highs = zip(*map(_interval, expression.args), strict=True)
    if expression.is_Mul:
        low = high = sympy.Integer(1)
        for factor in zip(lows, highs, strict=True):
            products = [end * other for end in (low, high) for other in factor]
            low, high = min(products), max(products)
        return low, high
    if expression.is_Pow:
        base = (max(lows[0], 1) if expression.exp < 0 else lows[0], highs[0])  # No divisor is 0.
        powers = [end**expression.exp for end in base] + [0] * bool(base[0] < 0 < base[1])
        return min(powers), max(powers)
    # Sums, floors, minima and maxima all grow with each of their operands.
    return expression.func(*lows), expression.func(*highs)
