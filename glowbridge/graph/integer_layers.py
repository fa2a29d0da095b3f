"""The integer layers that QDQ fusion produces, and the parameters of their arithmetic.

Such a layer is a node of the domain `DOMAIN` with 8-bit inputs and outputs. It has the attributes
of the ONNX operator of the same name, and one of the records below in its `meta`. The built-in back
end lowers these nodes, and verification evaluates them in NumPy. `docs/quantization.md` specifies
the arithmetic.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array

DOMAIN = "glowbridge"
PARAMETERS = "glowbridge.integer_layer"  # the key in a node's `meta`

MULTIPLIER_BITS = 24
_MAX_SHIFT = 39  # With this limit, a sum that needs more than 24 bits saturates.
SOFTMAX_SHIFT = 44
_MAX_FACTOR = 512  # From half of this on, every sum but zero saturates.


@dataclass(frozen=True)
class FixedPointMultiplier:
    """Multiplies a sum by a real factor in integer arithmetic.

    The sum `s` becomes `((s >> pre_shift) * multiplier + 2**(shift - 1)) >> shift`. The fields are
    int32 arrays that broadcast against the layer's output.
    """

    multiplier: Array
    shift: Array
    pre_shift: Array

    @classmethod
    def of(cls, real: Array) -> Self:
        """Approximates each real factor with a multiplier of 24 bits."""
        fraction, exponent = np.frexp(np.minimum(real, _MAX_FACTOR))
        # With an odd multiplier, no result that doesn't saturate is a rounding tie.
        multiplier = np.ldexp(fraction, MULTIPLIER_BITS).astype(np.int32) | 1
        shift = MULTIPLIER_BITS - exponent
        pre_shift = np.clip(shift - _MAX_SHIFT, 0, 31)
        parts = multiplier, np.minimum(shift, _MAX_SHIFT), pre_shift
        return cls(*(np.asarray(part, np.int32) for part in parts))


@dataclass(frozen=True)
class ZeroPointAndClamp:
    """The last stage of a layer: add the output's zero point, then clamp to `low..high`.

    Bounds that are narrower than the type's come from a fused Relu or Clip.
    """

    zero_point: int
    low: int
    high: int


@dataclass(frozen=True)
class QuantizedProduct:
    """A Conv, MatMul, Mul, AveragePool or ReduceMean: an exact sum plus `bias`, times `factor`.

    Each input's zero point is subtracted first, and padding adds nothing to the sum. The two
    averages only add up, and `factor` includes the division. ReduceMean has the attributes `axes`
    and `keepdims`.
    """

    zero_points: tuple[Array, ...]  # Each broadcasts against its input.
    bias: Array  # It is int32, and broadcasts against the output.
    factor: FixedPointMultiplier
    clamp: ZeroPointAndClamp


@dataclass(frozen=True)
class QuantizedAdd:
    """A Sum of one or two inputs, which serves for Add, Sub and rescaling.

    It computes `(sum((x - zero_point) * multiplier) + 2**(shift - 1)) >> shift`.
    """

    zero_points: tuple[int, ...]
    multipliers: tuple[int, ...]
    shift: int
    clamp: ZeroPointAndClamp


@dataclass(frozen=True)
class QuantizedSoftmax:
    """A Softmax: `(e * (gain // sum(e)) + 2**43) >> 44`, where `e = powers[max(x) - x]`."""

    powers: Array  # 256 int32 values of the exponential function
    gain: int
    clamp: ZeroPointAndClamp


@dataclass(frozen=True)
class LookupTable:
    """A Lookup: `results[x - lowest]`, where `lowest` is the least value of the input's type."""

    results: Array


LayerParameters = QuantizedProduct | QuantizedAdd | QuantizedSoftmax | LookupTable


def parameters_of(node: ir.Node) -> LayerParameters:
    """Returns the parameters of a node that is an integer layer."""
    parameters: LayerParameters = node.meta[PARAMETERS]
    return parameters
