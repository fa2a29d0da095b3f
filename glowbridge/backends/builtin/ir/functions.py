"""The element-wise operations and functions that rules and passes build expressions from.

Callers import this module as `f`. The four arithmetic operations are in `expressions.py`.
"""

import math

import numpy as np

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.expressions import Expr, Literal, Operation
from glowbridge.backends.builtin.ir.integer_functions import TO_FLOAT, int_cast
from glowbridge.backends.builtin.ir.views import BOOL, DOUBLE, FLOAT, HALF, INT32, DType

LESS = Operation("Less", "{} < {}", result=BOOL)
LESS_OR_EQUAL = Operation("LessOrEqual", "{} <= {}", result=BOOL)
EQUAL = Operation("Equal", "{} == {}", result=BOOL)
NOT_EQUAL = Operation("NotEqual", "{} != {}", result=BOOL)
AND = Operation("And", "{} & {}")
OR = Operation("Or", "{} | {}")
XOR = Operation("Xor", "{} ^ {}")
WHERE = Operation("Where", "{} ? {} : {}")

MAX = Operation("Max", "gb::max({}, {})", cost=3)
MIN = Operation("Min", "gb::min({}, {})", cost=3)
# These are cheaper than MAX and MIN, because they ignore a bound that is NaN.
CLAMP_MIN = Operation("Clip", "gb::at_least({}, {})")
CLAMP_MAX = Operation("Clip", "gb::at_most({}, {})")

NEGATE = Operation("Neg", "-{}", integer_code="0u - gb::wrapping({})")
ABS = Operation("Abs", "gb::abs({})", integer_code="{0} < 0 ? 0u - gb::wrapping({0}) : {0}")
SQRT = Operation("Sqrt", "gb::sqrt({})", cost=6)
EXP = Operation("Exp", "gb::exp({})", cost=20)
LOG = Operation("Log", "gb::log({})", cost=28)
TANH = Operation("Tanh", "gb::tanh({})", cost=18)
ERF = Operation("Erf", "gb::erf({})", cost=20)
SIGMOID = Operation("Sigmoid", "gb::sigmoid({})", cost=26)


def per_lane(name: str, function: str, operands: int = 1, cost: int = 100) -> Operation:
    """Return an operation that calls a C library function on each lane in turn."""
    call = f"[](auto... x) {{{{ return GB_LIBRARY({function}f)(x...); }}}}"
    slots = ", ".join(["{}"] * operands)
    code, double_code = f"gb::per_lane({call}, {slots})", f"GB_LIBRARY({function})({slots})"
    return Operation(name, code, cost, double_code=double_code)


FLOOR = per_lane("Floor", "floor", cost=1)
ROUND = per_lane("Round", "rint", cost=1)
POWER = Operation("Pow", "gb::pow({}, {})", cost=100, double_code="GB_LIBRARY(pow)({}, {})")
_FLOAT_REMAINDER = per_lane("Mod", "fmod", operands=2)
_INTEGER_REMAINDER = Operation("Mod", "gb::remainder({}, {})")
_TO_HALF = Operation("Cast", "gb::to_half({})", cost=10, result=HALF)
_ROUND_TO_HALF = Operation("Cast", "gb::round_to_half({})", cost=9)
_FROM_HALF = Operation("Cast", "gb::from_half({})", cost=6, result=FLOAT)


def limits(dtype: DType) -> tuple[float, float]:
    """Return the lowest and the highest value of a type."""
    if e.is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-math.inf, math.inf)


def cast(x: Expr, dtype: DType) -> Expr:
    if x.dtype == dtype:
        return x
    if x.dtype == HALF:
        return cast(_FROM_HALF(x), dtype)
    if dtype == HALF:
        return _TO_HALF(cast(x, DOUBLE))
    if dtype == BOOL:
        return NOT_EQUAL(x, 0)
    if x.dtype == BOOL:
        return WHERE(x, Literal(dtype, 1), Literal(dtype, 0))
    if x.dtype in e.LANE_INTEGERS and dtype in (INT32, FLOAT):
        return int_cast(x) if dtype == INT32 else TO_FLOAT(int_cast(x))
    convert = "gb::to_integer" if x.dtype.kind == "f" and e.is_integer(dtype) else "static_cast"
    return Operation("Cast", f"{convert}<{C_TYPES[dtype]}>({{}})", result=dtype)(x)


def rounded_to(x: Expr, dtype: DType) -> Expr:
    """Cast `x` to `dtype`. For float16, round it but keep it in float32, the compute type."""
    if dtype != HALF:
        return cast(x, dtype)
    return _ROUND_TO_HALF(x) if x.dtype == FLOAT else cast(cast(x, HALF), FLOAT)


def modulo(a: Expr, b: Expr, fmod: int = 0) -> Expr:
    """Return the remainder, which has the sign of `b`, or with `fmod` that of `a`."""
    rest = (_INTEGER_REMAINDER if e.is_integer(a.dtype) else _FLOAT_REMAINDER)(a, b)
    if fmod or a.dtype.kind == "u":
        return rest
    signs_differ = AND(NOT_EQUAL(rest, 0), XOR(LESS(rest, 0), LESS(b, 0)))
    if not e.is_integer(a.dtype):
        zero = WHERE(LESS(b, 0), Literal(a.dtype, -0.0), Literal(a.dtype, 0.0))
        rest = WHERE(EQUAL(rest, 0), zero, rest)
    return WHERE(signs_differ, rest + b, rest)


def power(x: Expr, exponent: float) -> Expr:
    """Raise `x` to a constant power, avoiding `pow` where there is a cheaper form."""
    if exponent in (1, 2, 3, 4):
        return x if exponent == 1 else power(x, exponent - 1) * x
    if exponent == -1:
        return reciprocal(x)
    if exponent == 0.5:  # `pow` differs from `sqrt` at -0 and at minus infinity.
        return WHERE(EQUAL(x, -math.inf), math.inf, ABS(SQRT(x)))
    return POWER(x, exponent)


def root(x: Expr, degree: float) -> Expr:
    return SQRT(x) if degree == 2 else power(x, 1 / degree)


def clip(x: Expr, low: float, high: float) -> Expr:
    return CLAMP_MAX(CLAMP_MIN(x, low), high)


def reciprocal(x: Expr) -> Expr:
    return e.DIVIDE(1, x)


def relu(x: Expr) -> Expr:
    return CLAMP_MIN(x, 0)


def leaky_relu(x: Expr, alpha: Expr | float = 0.01) -> Expr:
    return WHERE(LESS(x, 0), x * alpha, x)


def hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clip(x * alpha + beta, 0, 1)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    # This computes exp(x) - 1 through tanh, which keeps its precision near zero.
    half = TANH(x * 0.5)
    return WHERE(LESS(x, 0), half * (-2 * alpha) / (half - 1), x)


def log1p(x: Expr) -> Expr:
    """Compute log(1 + x) for a finite x >= 0, correcting for what the sum rounds away."""
    rounded = x + 1
    return LOG(rounded) + (x - (rounded - 1)) / rounded


def softplus(x: Expr) -> Expr:
    return relu(x) + log1p(EXP(NEGATE(ABS(x))))
