"""Run-time lengths: the dimensions that stay open within bounds, and the sizes that follow.

A `Length` is one unknown, and an `Extent` is an expression in such unknowns. Memory is planned for
each extent's upper bound, and tensors keep the strides of that bound.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Self

import sympy


@dataclass(frozen=True, order=True)
class Length:
    """A size from `low` to `high`, inclusive. The caller sets it, unless the graph computes it."""

    name: str
    low: int
    high: int
    is_computed: bool = False

    @property
    def extent(self) -> int:
        return extent_of(_Symbol(self))


class _Symbol(sympy.Symbol):  # type: ignore[misc]
    """A length as a SymPy symbol, so that an expression alone determines its bounds."""

    length: Length

    def __new__(cls, length: Length) -> Self:
        symbol: Self = sympy.Symbol.__xnew__(cls, length.name, integer=True, nonnegative=True)
        symbol.length = length
        return symbol

    def __getnewargs_ex__(self) -> tuple[tuple[Length], dict[str, object]]:
        return (self.length,), {}

    def _hashable_content(self) -> tuple[object, ...]:
        return (*super()._hashable_content(), self.length.low, self.length.high)


class Extent(int):
    """An integer that is known only at run time.

    As an `int` it is its upper bound, which is what sizes of memory and cost models need: `int(n)`,
    `range(n)`, `n < 8` and `min(n, 8)` all see the bound. Integer arithmetic keeps the expression,
    and so do `minimum` and `maximum`. An extent equals only an extent with the same expression.
    """

    expression: sympy.Expr
    low: int

    def __new__(cls, expression: sympy.Expr) -> Self:
        low, high = _bounds(expression)
        extent = super().__new__(cls, high)
        extent.expression, extent.low = expression, low
        return extent

    def __getnewargs__(self) -> tuple[sympy.Expr]:
        return (self.expression,)

    @property
    def lengths(self) -> frozenset[Length]:
        return frozenset(symbol.length for symbol in self.expression.free_symbols)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and self.expression == other.expression

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.expression)

    def __repr__(self) -> str:
        return str(self.expression)

    def __neg__(self) -> int:
        return extent_of(-self.expression)

    def __add__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        return extent_of(self.expression + expression_of(other))

    def __mul__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        return extent_of(self.expression * expression_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> int:
        return _floor_divide(other, self)

    def __mod__(self, other: int) -> int:
        return self - _floor_divide(self, other) * other

    def __rmod__(self, other: int) -> int:
        return other - _floor_divide(other, self) * self


def expression_of(size: int) -> sympy.Expr:
    return size.expression if isinstance(size, Extent) else sympy.Integer(size)


@cache
def extent_of(expression: sympy.Expr) -> int:
    """Returns the expression as an `Extent`, or as a plain int if it can have only one value."""
    expanded = sympy.expand(expression)
    low, high = _bounds(expanded)
    return high if low == high else Extent(expanded)


def lowest(size: int) -> int:
    """Returns the least value that a size can have."""
    return size.low if isinstance(size, Extent) else size


def minimum(a: int, b: int) -> int:
    """Returns the smaller of two sizes at run time."""
    if (difference := a - b) <= 0 or lowest(difference) >= 0:
        return a if difference <= 0 else b
    return extent_of(sympy.Min(expression_of(a), expression_of(b)))


def maximum(a: int, b: int) -> int:
    """Returns the larger of two sizes at run time."""
    if (difference := a - b) <= 0 or lowest(difference) >= 0:
        return b if difference <= 0 else a
    return extent_of(sympy.Max(expression_of(a), expression_of(b)))


def size_at(size: int, values: Mapping[str, int]) -> int:
    """Returns a size's value, given the values of the lengths by name."""
    expression = expression_of(size)
    return int(expression.xreplace({s: values[s.name] for s in expression.free_symbols}))


def _floor_divide(a: int, b: int) -> int:
    return extent_of(sympy.floor(sympy.cancel(expression_of(a) / expression_of(b))))


@cache
def _bounds(expression: sympy.Expr) -> tuple[int, int]:
    low, high = _interval(expression)
    return int(sympy.ceiling(low)), int(sympy.floor(high))


def _interval(expression: sympy.Expr) -> tuple[sympy.Rational, sympy.Rational]:
    """Bounds an expression by interval arithmetic."""
    if isinstance(expression, _Symbol):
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
