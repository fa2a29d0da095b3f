"""The element-wise functions that more than one rule builds on."""

from glowbridge.backends.builtin.cpp import C_TYPES
from glowbridge.backends.builtin.expressions import DIVIDE, Expr, Literal, Operation, is_integer
from glowbridge.backends.builtin.views import BOOL, FLOAT, DType

LESS = Operation("Less", "{} < {}", result=BOOL)
LESS_OR_EQUAL = Operation("LessOrEqual", "{} <= {}", result=BOOL)
EQUAL = Operation("Equal", "{} == {}", result=BOOL)
NOT_EQUAL = Operation("NotEqual", "{} != {}", result=BOOL)
AND = Operation("And", "{} & {}")
OR = Operation("Or", "{} | {}")
WHERE = Operation("Where", "{} ? {} : {}")

MAX = Operation("Max", "gb::max({}, {})", cost=3)
MIN = Operation("Min", "gb::min({}, {})", cost=3)
# Cheaper than MAX and MIN, since a bound that is NaN is ignored.
AT_LEAST = Operation("Clip", "gb::at_least({}, {})")
AT_MOST = Operation("Clip", "gb::at_most({}, {})")

NEGATE = Operation("Neg", "-{}", integer_code="0u - gb::wrapping({})")
ABS = Operation("Abs", "gb::abs({})", integer_code="{0} < 0 ? 0u - gb::wrapping({0}) : {0}")
SQRT = Operation("Sqrt", "gb::sqrt({})", cost=6)
EXP = Operation("Exp", "gb::exp({})", cost=20)
LOG = Operation("Log", "gb::log({})", cost=28)
TANH = Operation("Tanh", "gb::tanh({})", cost=18)
ERF = Operation("Erf", "gb::erf({})", cost=20)
SIGMOID = Operation("Sigmoid", "gb::sigmoid({})", cost=26)


def per_lane(name: str, function: str, operands: int = 1, cost: int = 100) -> Operation:
    """A C maths function, applied to one lane after the other."""
    call = f"[](auto... x) {{{{ return __builtin_{function}f(x...); }}}}"
    return Operation(name, f"gb::per_lane({call}{', {}' * operands})", cost)


def cast(x: Expr, dtype: DType) -> Expr:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return NOT_EQUAL(x, 0)
    if x.dtype == BOOL:
        return WHERE(x, Literal(dtype, 1), Literal(dtype, 0))
    convert = "gb::to_integer" if x.dtype == FLOAT and is_integer(dtype) else "static_cast"
    return Operation("Cast", f"{convert}<{C_TYPES[dtype]}>({{}})", result=dtype)(x)


def clip(x: Expr, low: float, high: float) -> Expr:
    return AT_MOST(AT_LEAST(x, low), high)


def reciprocal(x: Expr) -> Expr:
    return DIVIDE(1, x)


def relu(x: Expr) -> Expr:
    return AT_LEAST(x, 0)


def leaky_relu(x: Expr, alpha: Expr | float = 0.01) -> Expr:
    return WHERE(LESS(x, 0), x * alpha, x)


def thresholded_relu(x: Expr, alpha: float = 1.0) -> Expr:
    return WHERE(LESS(alpha, x), x, 0)


def hard_sigmoid(x: Expr, alpha: float = 0.2, beta: float = 0.5) -> Expr:
    return clip(x * alpha + beta, 0, 1)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    # exp(x) - 1 by way of tanh, which keeps its precision near zero.
    half = TANH(x * 0.5)
    return WHERE(LESS(x, 0), half * (-2 * alpha) / (half - 1), x)


def softsign(x: Expr) -> Expr:
    return x / (ABS(x) + 1)


def softplus(x: Expr) -> Expr:
    small = EXP(NEGATE(ABS(x)))
    rounded = small + 1
    # log(1 + small), corrected for what the sum rounded away.
    return relu(x) + (LOG(rounded) + (small - (rounded - 1)) / rounded)
