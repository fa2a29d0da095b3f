"""Writes an expression as the C++ functor that a kernel calls; `map.hpp` has the convention."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from glowbridge.backends.builtin.ir.calls import Functor, Operand
from glowbridge.backends.builtin.ir.cpp import C_TYPES, literal
from glowbridge.backends.builtin.ir.expressions import (
    COSTLY,
    Apply,
    Argument,
    Expr,
    Literal,
    Load,
    cost,
    is_integer,
    is_vectorizable,
    varying,
    walk,
)
from glowbridge.backends.builtin.ir.views import BOOL, DOUBLE, INT32, View


@dataclass(frozen=True)
class Space:
    """Which axes `row` and `column` count through. Each view has one stride for the columns."""

    rows: Sequence[int]
    columns: Sequence[int]
    vectorized: bool


def functor(
    expr: Expr, out: View | None, space: Space, *, fixed: bool, shift: Expr | None = None
) -> Functor:
    """Stores `expr` to `out`, or returns it. Unless `fixed`, strides are members, not literals.

    `shift` moves each store as it does a Load.
    """
    writer = _Writer(expr, space, fixed)
    value = writer.value(expr, vector=space.vectorized)
    writer.lines.append(f"return {value};" if out is None else writer.store(out, value, shift))
    parameters = ["int row", "int column", "Lanes lanes"]
    parameters += ["Result x0"] * writer.takes_arguments
    types = "class Lanes, class Result" if writer.takes_arguments else "class Lanes"
    short = fixed and cost(expr) + writer.lane_moves < COSTLY
    flags = [
        f"[[maybe_unused]] static constexpr bool kVectorized = {literal(space.vectorized, BOOL)};",
        f"[[maybe_unused]] static constexpr bool kCheap = {literal(short, BOOL)};",
    ]
    return writer.finish(flags, types, parameters)


def function(expr: Expr, arguments: int) -> Functor:
    """A functor of Arguments alone, which are vectors if `expr` has a literal."""
    writer = _Writer(expr, Space((), (), vectorized=is_vectorizable(expr, ())), fixed=True)
    writer.lines.append(f"return {writer.value(expr, vector=False)};")
    return writer.finish([], "class V", [f"V x{i}" for i in range(arguments)], result="V")


def _suffix(view: View) -> str:
    return "_integers" if is_integer(view.dtype) else ""


class _Writer:
    def __init__(self, expr: Expr, space: Space, fixed: bool) -> None:
        self._space, self._fixed = space, fixed
        self._vectors = varying(expr, space.columns) if space.vectorized else set()
        self._declarations: list[str] = []
        self._members: list[Operand] = []
        self._addresses: dict[View, str] = {}
        self._names: dict[Expr, str] = {}
        self._by_code: dict[str, str] = {}
        self._titles: dict[str, None] = {}
        self.lines: list[str] = []
        self.lane_moves = 0
        self.takes_arguments = False
        self._compute(expr)

    def value(self, node: Expr, vector: bool) -> str:
        name = self._names[node]
        if not vector or node in self._vectors:
            return name
        is_short = is_integer(node.dtype) and node.dtype != INT32
        return f"gb::splat(int32_t{{{name}}})" if is_short else f"gb::splat({name})"

    def store(self, out: View, value: str, shift: Expr | None) -> str:
        address = self._address(out, "out", f"{C_TYPES[out.dtype]}*")
        if shift:
            self._titles["Scatter"] = None
            address += f" + {self._compute(shift)}"
        if self._space.vectorized:
            return f"gb::store{_suffix(out)}({address}, {value}, {self._lanes(out)});"
        return f"*({address}) = {value};"

    def finish(
        self, flags: list[str], types: str, parameters: list[str], result: str = "auto"
    ) -> Functor:
        used = set(re.findall(r"\w+", " ".join(self.lines)))
        parameters = [p if p.split()[1] in used else p.split()[0] for p in parameters]
        lines = [
            *flags,
            *self._declarations,
            f"template <{types}>",
            f"GB_INLINE {result} operator()({', '.join(parameters)}) const {{",
            *(f"  {line}" for line in self.lines),
            "}",
        ]
        title = "".join(list(self._titles)[:4]) or "Copy"
        return Functor(title, "\n".join(f"  {line}" for line in lines), tuple(self._members))

    def _compute(self, expr: Expr) -> str:
        for node in walk(expr):
            self._names[node] = self._evaluate(node)
        return self._names[expr]

    def _evaluate(self, node: Expr) -> str:
        if isinstance(node, Literal):
            return literal(node.value, node.dtype)
        if isinstance(node, Argument):
            self.takes_arguments = True
            return f"x{node.position}"
        assert isinstance(node, Load | Apply)
        code = self._load(node) if isinstance(node, Load) else self._apply(node)
        if code.isidentifier():
            return code
        if code not in self._by_code:
            name = self._by_code[code] = f"v{len(self._by_code)}"
            declared = "auto" if node in self._vectors else C_TYPES[node.dtype]
            self.lines.append(f"const {declared} {name} = {code};")
        return self._by_code[code]

    def _apply(self, node: Apply) -> str:
        operation = node.operation
        self._titles[operation.name] = None
        operands = [self.value(x, vector=node in self._vectors) for x in node.operands]
        if operation.vector_code and node in self._vectors:
            return operation.vector_code.format(*operands)
        if operation.integer_code and is_integer(node.dtype):
            return f"static_cast<{C_TYPES[node.dtype]}>({operation.integer_code.format(*operands)})"
        if operation.double_code and node.dtype == DOUBLE:
            return operation.double_code.format(*operands)
        return operation.code.format(*operands)

    def _load(self, node: Load) -> str:
        if node.view not in self._addresses:
            name, declared = f"in{len(self._addresses)}", f"const {C_TYPES[node.dtype]}*"
            self._addresses[node.view] = self._address(node.view, name, declared)
        address = self._addresses[node.view]
        if node.offset:
            self._titles["Gather"] = None
            address += f" + {self._names[node.offset]}"
        if node in self._vectors:
            return f"gb::load{_suffix(node.view)}({address}, {self._lanes(node.view)})"
        return f"*({address})"

    def _address(self, view: View, name: str, declared: str) -> str:
        self._declarations.append(f"{declared} {name};")
        self._members.append(view)
        terms = [name]
        runs = view.runs(self._space.rows)
        for i, (length, stride) in enumerate(runs):
            if stride:
                inner = math.prod(n for n, _ in runs[i + 1 :])
                bounds = [inner, length] if i else [inner]
                digit = ", ".join(map(self._number, bounds)) if len(runs) > 1 else None
                terms.append(self._times(f"gb::unravel(row, {digit})" if digit else "row", stride))
        if step := self._step(view):
            terms.append(self._times("column", step))
        return " + ".join(terms)

    def _step(self, view: View) -> int:
        step = view.pitch(self._space.columns)
        assert step is not None
        return step

    def _lanes(self, view: View) -> str:
        if self._step(view) in (0, 1):
            return "lanes"
        self.lane_moves += COSTLY
        return f"lanes, {self._number(self._step(view))}"

    def _times(self, index: str, stride: int) -> str:
        return index if stride == 1 else f"{index} * {self._number(stride)}"

    def _number(self, number: int) -> str:
        if self._fixed or number == 1:
            return str(number)
        name = f"n{len(self._members)}"
        self._declarations.append(f"int {name};")
        self._members.append(str(number))
        return name
