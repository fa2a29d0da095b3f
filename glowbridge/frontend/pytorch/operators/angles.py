"""`atan2` as PyTorch computes it, in ONNX operators.

Its exporters give -pi for a negative real number, where PyTorch gives pi. One of them also gives
NaN for the angle of zero, which every silent frame of a spectrogram has.
"""

from collections.abc import Callable

import numpy as np

from glowbridge.frontend.pytorch.operators.division import Value


def atan2(
    op: Callable[..., Value], constant: Callable[[np.ndarray], Value], y: Value, x: Value
) -> Value:
    """`op` and `constant` are as in `Division`."""
    zero, one, pi = (op("CastLike", constant(np.array(number)), y) for number in (0.0, 1.0, np.pi))

    def has_sign(value: Value) -> Value:
        """The reciprocal tells a negative zero from a positive one."""
        return op("Or", op("Less", value, zero), op("Less", op("Div", one, value), zero))

    height, width = op("Abs", y), op("Abs", x)
    # Dividing would give NaN for two zeros or two infinities.
    slope = op("Where", op("Equal", height, width), op("Sign", height), op("Div", height, width))
    angle = op("Atan", slope)
    angle = op("Where", has_sign(x), op("Sub", pi, angle), angle)
    return op("Where", has_sign(y), op("Neg", angle), angle)
