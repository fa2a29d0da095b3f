"""Run-time lengths: the dimensions that stay open within bounds, and the sizes that follow.

A `Length` is one unknown, and an `Extent` is an expression in such unknowns. Memory is planned for
each extent's upper bound, and tensors keep the strides of that bound.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import sympy

from glowbridge.core.arrays import Array
from glowbridge.graph.bounds import bounds_of, linear_form, table_of


@dataclass(frozen=True, order=True)
class Length:
    """A size from `low` to `high`, inclusive. The caller sets it, unless the graph computes it."""

    name: str
    low: int
    high: int
    is_computed: bool = False

    @property
    def extent(self) -> int:
        return self.low if self.low == self.high else extent_of(_Symbol(self))


class OpenSizeError(ValueError):
    """A run-time length has reached code that takes only fixed sizes."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self.sizes = tuple(sizes)
        super().__init__(f"the sizes {self.sizes} are not fixed")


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
        length = self.length
        return (*super()._hashable_content(), length.low, length.high, length.is_computed)


class Extent(int):
    """An integer that is known only at run time.

    As an `int` it is its upper bound, which is what sizes of memory and cost models need: `int(n)`,
    `range(n)`, `n < 8` and `min(n, 8)` all see the bound. Integer arithmetic keeps the expression,
    and so do `minimum` and `maximum`. An extent equals only one that has its value at every length.
    """

    expression: sympy.Expr
    low: int

    def __new__(cls, expression: sympy.Expr) -> Self:
        low, high = bounds_of(expression)
        extent = super().__new__(cls, high)
        extent.expression, extent.low = expression, low
        return extent

    def __getnewargs__(self) -> tuple[sympy.Expr]:
        return (self.expression,)

    @property
    def lengths(self) -> frozenset[Length]:
        return frozenset(symbol.length for symbol in self.expression.free_symbols)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Extent) or (self.low, int(self)) != (other.low, int(other)):
            return False
        return self.expression == other.expression or self - other == 0

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.low, int(self)))

    def __repr__(self) -> str:
        return _text(self.expression)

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
    low, high = bounds_of(expanded)
    return high if low == high else Extent(linear_form(expanded) or expanded)


def lengths_in(sizes: Iterable[int]) -> list[Length]:
    """Returns the lengths that any of the sizes depends on, sorted by name."""
    return sorted({length for n in sizes if isinstance(n, Extent) for length in n.lengths})


def lowest(size: int) -> int:
    """Returns the least value that a size can have."""
    return size.low if isinstance(size, Extent) else size


def minimum(a: int, b: int) -> int:
    """Returns the smaller of two sizes at run time."""
    if (difference := a - b) <= 0 or lowest(difference) >= 0:
        return a if difference <= 0 else b
    return extent_of(sympy.Min(expression_of(a), expression_of(b), evaluate=False))


def maximum(a: int, b: int) -> int:
    """Returns the larger of two sizes at run time."""
    if (difference := a - b) <= 0 or lowest(difference) >= 0:
        return b if difference <= 0 else a
    return extent_of(sympy.Max(expression_of(a), expression_of(b), evaluate=False))


def is_less(a: int, b: int) -> int:
    """Returns the size that is 1 where `a < b` at run time, and 0 elsewhere."""
    return maximum(minimum(b - a, 1), 0)


def select(condition: int, a: int, b: int) -> int:
    """Returns `a` where the condition is 1 at run time, and `b` where it is 0."""
    return b + condition * (a - b)


def tabulate(size: int, lengths: Sequence[Length]) -> Array | None:
    """Returns all of a size's values, with an axis for each length, or None if too many."""
    return table_of(expression_of(size), [_Symbol(length) for length in lengths])


def size_at(size: int, values: Mapping[str, int]) -> int:
    """Returns a size's value, given the values of the lengths by name. Others are the longest."""
    if not isinstance(size, Extent):
        return size
    expression = size.expression
    known = {s: values.get(s.name, s.length.high) for s in expression.free_symbols}
    return int(expression.xreplace(known))


def _floor_divide(a: int, b: int) -> int:
    return floor_of(expression_of(a) / expression_of(b))


@cache
def floor_of(quotient: sympy.Expr) -> int:
    """Rounds down, in a form that stays short through a chain of strides."""
    if not quotient.as_numer_denom()[1].is_Integer:
        quotient = sympy.cancel(quotient)
    whole = rest = sympy.Integer(0)
    for term, factor in sympy.expand(quotient).as_coefficients_dict().items():
        taken = sympy.floor(factor) if term.is_integer else 0
        whole, rest = whole + taken * term, rest + (factor - taken) * term
    top, bottom = rest.as_numer_denom()
    inner = next((term for term in sympy.Add.make_args(top) if term.func is sympy.floor), None)
    if inner is not None and bottom.is_Integer and top.is_integer:
        # For whole k and n, floor((floor(x) + k) / n) is floor((x + k) / n).
        return extent_of(whole) + floor_of((top - inner + inner.args[0]) / bottom)
    return extent_of(whole + sympy.floor(rest))


_text = cache(str)
