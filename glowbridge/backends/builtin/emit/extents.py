"""Prints sizes that depend on run-time lengths as C++ expressions in `int` variables."""

import re
from collections.abc import Iterable
from functools import reduce

import sympy

from glowbridge.graph.lengths import Extent, expression_of, extent_of, lowest


class ExtentPrinter:
    """Gives each length a variable, such as `seq_length` for `seq`."""

    def __init__(self, extents: Iterable[int]) -> None:
        self.names: dict[sympy.Expr, str] = {}
        for symbol in map(expression_of, extents):
            if symbol.is_Symbol:
                word = "_".join(re.findall(r"[A-Za-z0-9]+", symbol.name))
                stem = word.removesuffix("_length") if word[:1].isalpha() else f"n{word}"
                name = f"{stem}_length"
                is_taken = name in self.names.values()
                self.names[symbol] = f"{name}{len(self.names)}" if is_taken else name

    def variables(self, sizes: Iterable[int]) -> list[str]:
        """Returns the variables that these sizes need."""
        used = {s for n in sizes if isinstance(n, Extent) for s in n.expression.free_symbols}
        return [name for symbol, name in self.names.items() if symbol in used]

    def code(self, size: int) -> str:
        return self._code(size.expression) if isinstance(size, Extent) else str(size)

    def wide_code(self, size: int) -> str:
        """Returns code that computes in 64 bits, for a size that may not fit an `int`."""
        variables = "|".join(self.names.values())
        return re.sub(rf"\b({variables})\b", r"int64_t{\1}", self.code(size))

    def _code(self, x: sympy.Expr) -> str:
        if x.is_Symbol or x.is_Integer:
            return self.names.get(x) or str(int(x))
        if x.is_Add:
            return " + ".join(map(self._code, x.as_ordered_terms())).replace("+ -", "- ")
        if x.could_extract_minus_sign():
            return f"-{self._factor(-x) if (-x).is_Add else self._code(-x)}"
        if x.is_Mul or x.is_Pow:
            factors = x.as_ordered_factors() if x.is_Mul else [x.base] * int(x.exp)
            return " * ".join(map(self._factor, factors))
        if isinstance(x, sympy.floor):
            return self._quotient(*sympy.fraction(sympy.together(x.args[0])))
        if isinstance(x, sympy.ceiling):
            return f"-{self._quotient(*sympy.fraction(sympy.together(-x.args[0])))}"
        function = {sympy.Min: "min_size", sympy.Max: "max_size"}[x.func]
        return reduce(lambda a, b: f"{function}({a}, {b})", map(self._code, x.args))

    def _factor(self, x: sympy.Expr) -> str:
        return f"({self._code(x)})" if x.is_Add else self._code(x)

    def _quotient(self, dividend: sympy.Expr, divisor: sympy.Expr) -> str:
        if divisor.is_Integer and divisor > 0 and lowest(extent_of(dividend)) >= 0:
            return f"({self._factor(dividend)} / {divisor})"
        return f"floor_divide({self._code(dividend)}, {self._code(divisor)})"
