"""Finds the bytes that dequantized weights came from, wherever their elements have moved since."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glowbridge.backends.builtin.ir.views import FLOAT, View
from glowbridge.core.arrays import Array

_BYTE = np.iinfo(np.int8)


@dataclass(frozen=True)
class Narrowed:
    """The weights are exactly `(steps - zeros) * scales`."""

    steps: Array  # int8
    zeros: Array  # float32, and 0 wherever that will do
    scales: Array


def narrowed(weights: View, shared: Sequence[int]) -> Narrowed | None:
    """With one scale and zero along the `shared` axes, if the weights have such a form."""
    if weights.scales is None or not weights.size:
        return None
    values, axes = weights.array(), tuple(shared)
    scales = np.abs(weights.scales.array()).max(axes, keepdims=True)
    with np.errstate(all="ignore"):
        steps = np.rint(values / np.where(scales, scales, FLOAT.type(1)))
        lowest, highest = steps.min(axes, keepdims=True), steps.max(axes, keepdims=True)
        fits = np.all(highest - lowest <= _BYTE.max - _BYTE.min)
        if not (fits and np.array_equal(steps * scales, values)):
            return None
    zeros = np.minimum(_BYTE.max - highest, 0) + np.maximum(_BYTE.min - lowest, 0)
    return Narrowed((steps + zeros).astype(np.int8), zeros, scales)
