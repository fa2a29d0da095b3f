"""Builds the functions that PyTorch's exporters write in a numerically unstable way.

An exporter writes `logaddexp` as `log(exp(a) + exp(b))`, for example, which is infinite for large
operands. Each formula here takes a `Builder` and then the arguments of its ATen operator.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

Value = Any  # a tensor in the graph that either exporter builds
_NO_REDUCTION, _MEAN = 0, 1  # ATen's codes for a loss's `reduction`


@dataclass(frozen=True)
class Builder:
    """Emits nodes through either exporter."""

    node: Callable[..., Value]  # emits a node, given its type, inputs and integer attributes
    constant: Callable[[np.ndarray], Value]
    like: Value  # a tensor of the float type that the formula computes in

    def __call__(self, name: str, *operands: Any, **attributes: int) -> Value:
        """Emits a node. A number becomes a float constant, and a list an integer one."""
        return self.node(name, *map(self._as_value, operands), **attributes)

    def _as_value(self, operand: Any) -> Value:
        if isinstance(operand, int | float):
            return self.node("CastLike", self.constant(np.array(float(operand))), self.like)
        return self.constant(np.array(operand)) if isinstance(operand, list) else operand


def masked_attention(
    op: Builder, attend: Callable[[Value], Value], mask: Value, is_bool: bool
) -> Value:
    """Calls `attend` with a float mask, and gives zeros for a fully masked row, as PyTorch does.

    Such rows are found in the mask and not in the softmax, so that attention can still be fused.
    """
    mask = op("Where", mask, 0, -math.inf) if is_bool else mask
    is_empty = op("Equal", op("ReduceMax", mask, [-1]), -math.inf)
    return op("Where", is_empty, 0, attend(op("Where", is_empty, 0, mask)))


def _log1p(op: Builder, x: Value) -> Value:
    """Adds back what `1 + x` rounds away, which matters only for a small `x`."""
    small = op("Clip", x, -0.5, 0.5)
    rounded = op("Add", small, 1)
    lost = op("Sub", small, op("Sub", rounded, 1))
    return op("Add", op("Log", op("Add", x, 1)), op("Div", lost, rounded))


def _expm1(op: Builder, x: Value) -> Value:
    return op("Mul", op("Tanh", op("Mul", x, 0.5)), op("Add", op("Exp", x), 1))


def _log_sigmoid(op: Builder, x: Value) -> Value:
    return op("Neg", op("Softplus", op("Neg", x)))


def _logaddexp(op: Builder, a: Value, b: Value, log_base: float = 1) -> Value:
    # Subtracting would give NaN for two equal infinities.
    gap = op("Where", op("Equal", a, b), 0, op("Abs", op("Sub", a, b)))
    excess = op("Div", op("Softplus", op("Mul", gap, -log_base)), log_base)
    return op("Add", op("Max", a, b), excess)


def logcumsumexp(op: Builder, x: Value, dim: int) -> Value:
    """A parallel prefix scan. Shifting a whole row by its maximum would lose its early terms."""
    length, shift = (x.shape or [1])[dim], 1
    while shift < length:
        earlier = op("Pad", op("Slice", x, [0], [-shift], [dim]), [shift, 0], -math.inf, [dim])
        x, shift = _logaddexp(op, x, earlier), 2 * shift
    return op("Identity", x)


def _hypot(op: Builder, a: Value, b: Value) -> Value:
    small, large = (op(pick, op("Abs", a), op("Abs", b)) for pick in ("Min", "Max"))
    ratio = op("Where", op("Equal", small, large), 1, op("Div", small, large))
    return op("Mul", large, op("Sqrt", op("Add", op("Mul", ratio, ratio), 1)))


def atan2(op: Builder, y: Value, x: Value) -> Value:
    """The exporters give -pi for a negative real number, where PyTorch gives pi.

    One of them also gives NaN for the angle of zero, which every silent frame of a spectrogram has.
    """

    def has_sign(value: Value) -> Value:
        """Whether the sign bit is set. The reciprocal tells -0 from +0."""
        return op("Or", op("Less", value, 0), op("Less", op("Div", 1, value), 0))

    height, width = op("Abs", y), op("Abs", x)
    # Dividing would give NaN for two zeros or two infinities.
    slope = op("Where", op("Equal", height, width), op("Sign", height), op("Div", height, width))
    angle = op("Atan", slope)
    angle = op("Where", has_sign(x), op("Sub", math.pi, angle), angle)
    return op("Where", has_sign(y), op("Neg", angle), angle)


def _erfcx_of_abs(op: Builder, x: Value) -> Value:
    """Computes `erfcx(|x|)` as `t * p(t - 1/2)`, where `t = 2 / (2 + |x|)` and `p` is fitted."""
    # `p` interpolates at 15 Chebyshev points, mapped to 0..1.
    points = (np.polynomial.chebyshev.chebpts1(15) + 1) / 2
    values = torch.special.erfcx(torch.from_numpy(2 / points - 2)).numpy() / points
    total, *coefficients = np.polyfit(points - 0.5, values, len(points) - 1)
    t = op("Div", 2, op("Add", op("Abs", x), 2))
    centred = op("Sub", t, 0.5)
    for coefficient in coefficients:
        total = op("Add", op("Mul", centred, total), coefficient)
    return op("Mul", t, total)


def _erfcx(op: Builder, x: Value) -> Value:
    positive = _erfcx_of_abs(op, x)
    negative = op("Sub", op("Mul", op("Exp", op("Mul", x, x)), 2), positive)
    return op("Where", op("Less", x, 0), negative, positive)


def _erfc(op: Builder, x: Value) -> Value:
    positive = op("Mul", op("Exp", op("Neg", op("Mul", x, x))), _erfcx_of_abs(op, x))
    return op("Where", op("Less", x, 0), op("Sub", 2, positive), positive)


def _binary_cross_entropy_with_logits(
    op: Builder, x: Value, target: Value, weight: Value, pos_weight: Value, reduction: int
) -> Value:
    positive = target if pos_weight is None else op("Mul", target, pos_weight)
    loss = op("Mul", op("Sub", 1, target), op("Softplus", x))
    loss = op("Sub", loss, op("Mul", positive, _log_sigmoid(op, x)))
    loss = loss if weight is None else op("Mul", loss, weight)
    if reduction == _NO_REDUCTION:
        return loss
    return op("ReduceMean" if reduction == _MEAN else "ReduceSum", loss, keepdims=0)


def _cosine_similarity(op: Builder, a: Value, b: Value, dim: int, eps: float) -> Value:
    pair = op("Expand", a, op("Shape", b)), op("Expand", b, op("Shape", a))
    a, b = (op("Div", x, op("Max", op("ReduceL2", x, [dim]), eps)) for x in pair)
    return op("ReduceSum", op("Mul", a, b), [dim], keepdims=0)


# The formulas that both exporters need, by the names of their ATen operators.
FORMULAS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(("log1p", "special_log1p"), _log1p),
    **dict.fromkeys(("expm1", "special_expm1"), _expm1),
    **dict.fromkeys(("erfc", "special_erfc"), _erfc),
    "special_erfcx": _erfcx,
    "log_sigmoid": _log_sigmoid,
    "logaddexp": _logaddexp,
    "logaddexp2": partial(_logaddexp, log_base=math.log(2)),
    "hypot": _hypot,
}
# The dynamo exporter decomposes the first two well, and `patch_atan2` gives it the third.
TORCHSCRIPT_FORMULAS: dict[str, Callable[..., Value]] = {
    "binary_cross_entropy_with_logits": _binary_cross_entropy_with_logits,
    "cosine_similarity": _cosine_similarity,
    "atan2": atan2,
}
