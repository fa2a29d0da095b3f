"""The layers that run in integers, with every number that they need.

`docs/quantization.md` states the arithmetic. Such a layer is a node of the domain `DOMAIN` that
takes and gives 8-bit tensors. It has the attributes of the ONNX operator of its name, and one of
the records below in its `meta`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array

DOMAIN = "glowbridge"
PARAMETERS = "glowbridge.integer_layer"  # the key in a node's `meta`

MULTIPLIER_BITS = 24
_MAX_SHIFT = 39  # so that a sum which needs over 24 bits saturates
SOFTMAX_SHIFT = 44
_MAX_FACTOR = 512  # any sum but zero saturates from half of this on


@dataclass(frozen=True)
class FixedPointMultiplier:
    """Scales a sum `s` to `((s >> pre_shift) * multiplier + 2**(shift - 1)) >> shift`.

    The int32 arrays broadcast against the layer's result.
    """

    multiplier: Array
    shift: Array
    pre_shift: Array

    @classmethod
    def of(cls, real: Array) -> Self:
        fraction, exponent = np.frexp(np.minimum(real, _MAX_FACTOR))
        # An odd multiplier never gives a tie, short of saturation.
        multiplier = np.ldexp(fraction, MULTIPLIER_BITS).astype(np.int32) | 1
        shift = MULTIPLIER_BITS - exponent
        pre_shift = np.clip(shift - _MAX_SHIFT, 0, 31)
        parts = multiplier, np.minimum(shift, _MAX_SHIFT), pre_shift
        return cls(*(np.asarray(part, np.int32) for part in parts))


@dataclass(frozen=True)
class ZeroPointAndClamp:
    """A result is its steps plus `zero`, held to `low..high`. That fuses a Relu or a Clip."""

    zero_point: int
    low: int
    high: int


@dataclass(frozen=True)
class QuantizedProduct:
    """Conv, MatMul, Mul, AveragePool, ReduceMean: an exact sum plus `bias`, scaled by `factor`.

    Operands count less their `zeros`, and padding counts as nothing. The two averages only sum,
    and leave the division to `factor`. ReduceMean has the attributes `axes` and `keepdims`.
    """

    zero_points: tuple[Array, ...]  # each broadcasts against its operand
    bias: Array  # int32, which broadcasts against the result
    factor: FixedPointMultiplier
    clamp: ZeroPointAndClamp


@dataclass(frozen=True)
class QuantizedAdd:
    """Sum: `(sum((x - zero) * multiplier) + 2**(shift - 1)) >> shift`, of one operand or two."""

    zero_points: tuple[int, ...]
    multipliers: tuple[int, ...]
    shift: int
    clamp: ZeroPointAndClamp


@dataclass(frozen=True)
class QuantizedSoftmax:
    """Softmax: with `e = powers[max(x) - x]`, `(e * (gain // sum(e)) + 2**43) >> 44`."""

    powers: Array  # 256 of int32
    gain: int
    clamp: ZeroPointAndClamp


@dataclass(frozen=True)
class LookupTable:
    """Lookup: `results[x - lowest]`, where `lowest` is the least value of the operand's type."""

    results: Array


LayerParameters = QuantizedProduct | QuantizedAdd | QuantizedSoftmax | LookupTable


def parameters_of(node: ir.Node) -> LayerParameters:
    parameters: LayerParameters = node.meta[PARAMETERS]
    return parameters
