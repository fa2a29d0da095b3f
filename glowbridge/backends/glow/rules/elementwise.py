"""Glow rules for element-wise operators. Those that Glow lacks are written as formulas."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from glowbridge.backends.glow.ops import expand
from glowbridge.backends.glow.rules.layer import Layer, rule, unsupported
from glowbridge.backends.glow.rules.reduction import reduce
from glowbridge.backends.glow.tensor import FLOAT, MAX_RANK, Tensor, computed_type
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.values import constant, dtype_of, required

_NATIVE = (
    *("Ceil", "Cos", "Erf", "Exp", "Floor", "LeakyRelu", "Log"),
    *("Not", "Reciprocal", "Sigmoid", "Sin", "Sqrt", "Tanh"),
)
_LARGEST = float(np.finfo(FLOAT).max)
_LONGEST_PRODUCT = 8  # Whole powers up to this are written as products.


def _chain(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(combine, operands)


def _clamp(x: Tensor, low: float, high: float) -> Tensor:
    flat = x if 1 <= x.rank <= MAX_RANK else x.reshape([x.size])
    return flat.emit("Clip", constant(low, FLOAT), constant(high, FLOAT)).reshape(x.shape)


def _hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return _clamp(x * alpha + beta, 0, 1)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        curve = (x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)).map("Tanh")
    else:
        curve = (x * math.sqrt(0.5)).map("Erf")
    return x * 0.5 * (curve + 1)


def _elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    return (x < 0).where((x.minimum(0).map("Exp") - 1) * alpha, x)


def _selu(
    x: Tensor, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return _elu(x, alpha) * gamma


def log1p(x: Tensor) -> Tensor:
    """Computes log(1 + x) for x >= 0. A small x takes the series, since `1 + x` would lose it."""
    return (x < 2e-3).where(x - x * x * 0.5, (x + 1).map("Log"))


def _round(x: Tensor) -> Tensor:
    """Rounds halves to even."""
    below = x.map("Floor")
    excess, is_odd = x - below, (below * 0.5).map("Floor") * 2 < below
    return below + ((excess > 0.5) | excess.equals(0.5) & is_odd).cast(FLOAT)


def _remainder(x: Tensor, y: Tensor, fmod: int = 0) -> Tensor:
    rest = _float_remainder(x, y) if x.dtype == FLOAT else x - x / y * y
    return rest if fmod else (~rest.equals(0) & ~(rest < 0).equals(y < 0)).where(rest + y, rest)


def _float_remainder(x: Tensor, y: Tensor) -> Tensor:
    """Computes C's `fmod`, which is exact this way only if `y` is a whole power of two."""
    known = y.content
    if known is None or (abs(np.frexp(known)[0]) != 0.5).any() or (abs(known) < 1).any():
        raise unsupported("the exact remainder of floats, unless by a constant 1, 2, 4 and so on")
    quotient = x / y
    return x - (quotient < 0).where(quotient.map("Ceil"), quotient.map("Floor")) * y


def _power(x: Tensor, y: Tensor) -> Tensor:
    known = y.content
    if known is not None and known.size == 1 and known.item() in range(1, _LONGEST_PRODUCT + 1):
        return functools.reduce(operator.mul, [x] * int(known.item()))
    if x.dtype != FLOAT:
        raise unsupported("this power of integers")
    return x.map("Pow", y.cast(FLOAT))


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "Abs": abs,
    "Add": operator.add,
    "And": operator.and_,
    "Celu": lambda x, alpha=1.0: _elu(x / alpha) * alpha,
    "Cosh": lambda x: (x - math.log(2)).map("Exp") + (-x - math.log(2)).map("Exp"),
    "Elu": _elu,
    "Equal": Tensor.equals,
    "Gelu": _gelu,
    "Greater": operator.gt,
    "GreaterOrEqual": lambda x, y: (x > y) | x.equals(y),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "Less": operator.lt,
    "LessOrEqual": lambda x, y: (x < y) | x.equals(y),
    "Max": _chain(Tensor.maximum),
    "Mean": lambda *xs: functools.reduce(operator.add, xs) / len(xs),
    "Min": _chain(Tensor.minimum),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Or": operator.or_,
    "PRelu": lambda x, slope: (x < 0).where(x * slope, x),
    "Pow": _power,
    "Relu": lambda x: x.map("Relu") if x.dtype == FLOAT else x.maximum(0),
    "Round": _round,
    "Selu": _selu,
    "Sign": lambda x: (x > 0).where(1, (x < 0).where(-1, x)),
    "Softplus": lambda x: x.maximum(0) + log1p((-abs(x)).map("Exp")),
    "Sub": operator.sub,
    "Sum": _chain(operator.add),
    "Tan": lambda x: x.map("Sin") / x.map("Cos"),
    "Where": Tensor.where,
    "Xor": lambda x, y: x.map("Xor", y),
}


@rule(*_FORMULAS, *_NATIVE)
def _formula(layer: Layer) -> Tensor:
    op_type = layer.node.op_type
    attributes = {name: layer.attribute(name) for name in layer.node.attributes}
    if op_type in _NATIVE:
        return layer.input(0).map(op_type, **attributes)
    return _FORMULAS[op_type](*layer.inputs, **attributes)


@rule("Div")
def _divide(layer: Layer) -> Tensor:
    return layer.input(0) / layer.divisor()


@rule("Mod")
def _modulo(layer: Layer) -> Tensor:
    return _remainder(layer.input(0), layer.divisor(), layer.attribute("fmod", 0))


@rule("Cast")
def _cast(layer: Layer) -> Tensor:
    return layer.input(0).cast(computed_type(dtype_of(layer.node.outputs[0])))


def _bound(layer: Layer, index: int, limit: float) -> Tensor | None:
    """Returns one of Clip's bounds, or None if it is absent or equals `limit`."""
    bound = layer.optional(index)
    is_limit = bound is not None and bound.content is not None and bound.content.item() == limit
    return None if is_limit else bound


@rule("Clip")
def _clip(layer: Layer) -> Tensor:
    x, low, high = layer.input(0), _bound(layer, 1, -math.inf), _bound(layer, 2, math.inf)
    known = [b.content.item() for b in (low, high) if b is not None and b.content is not None]
    # Glow merges consecutive Clips as if their ranges overlapped, which is true if both contain 0.
    if x.dtype == FLOAT and len(known) == 2 and known[0] <= 0 < known[1]:
        return _clamp(x, *known)
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


@rule("IsNaN", "IsInf")
def _is_not_finite(layer: Layer) -> Tensor:
    """Supports only the test that PyTorch's attention makes for a fully masked row."""
    softmax = layer.input(0).before_reshape().value.producer()
    if layer.node.op_type != "IsNaN" or softmax is None or softmax.op_type != "Softmax":
        raise Refusal(
            "Glow's kernels assume that every number is finite",
            "Remove the test from the model, or use --backend builtin",
        )
    rows = Tensor(layer.builder, required(softmax.inputs[0]))
    return expand(abs(reduce("Max", rows, [1])) > _LARGEST, rows.shape)
