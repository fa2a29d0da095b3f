"""The element-wise steps of `integer_vector.hpp`: those on int32 that work on vectors too."""

import numpy as np

from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.expressions import Expr, Literal, Operation, load
from glowbridge.backends.builtin.ir.views import FLOAT, INT32, DType, View


def _lanewise(name: str, code: str, cost: int = 1, result: DType | None = None) -> Operation:
    return Operation(name, code, cost, result, vector_code=code)


PLUS = _lanewise("Add", "gb::plus({}, {})")
TIMES = _lanewise("Mul", "gb::times({}, {})")
SHIFT_RIGHT = _lanewise("Shift", "{} >> {}")
LARGER = _lanewise("Max", "gb::at_least({}, {})")
SMALLER = _lanewise("Min", "gb::at_most({}, {})")
RESCALE = _lanewise("Rescale", "gb::rescale({}, {}, {}, {})", cost=5)
RESCALE_FUSED = _lanewise("Rescale", "gb::rescale_fused({}, {}, {}, {}, {})", 3, INT32)
ROUND_WITHIN = _lanewise("Round", "gb::round_within({}, {}, {})", 4, INT32)
TO_FLOAT = _lanewise("Cast", "gb::to_float({})", result=FLOAT)


def retyped(x: Expr, dtype: DType = INT32) -> Expr:
    """Between integer types of up to 32 bits, for values that both hold."""
    if x.dtype == dtype:
        return x
    if isinstance(x, Literal):
        return Literal(dtype, x.value)
    return Operation("", f"static_cast<{C_TYPES[dtype]}>({{}})", 0, dtype, vector_code="{}")(x)


def less(x: View, zero: int) -> Expr:
    """As int32."""
    return plus(retyped(load(x)), -zero)


def plus(x: Expr, number: int) -> Expr:
    return PLUS(x, wrapped(number)) if number else x


def wrapped(number: int) -> int:
    return int(np.int64(number).astype(np.int32))


def clamped(x: Expr, low: int, high: int, dtype: DType) -> Expr:
    return retyped(SMALLER(LARGER(x, low), high), dtype)
