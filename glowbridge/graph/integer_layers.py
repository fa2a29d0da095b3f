"""The integer layers that QDQ fusion produces, and the parameters of their arithmetic.

Such a layer is a node of the domain `DOMAIN` whose tensors have 8 or 16 bits. It has the attributes
of the ONNX operator of the same name, and one of the records below in its `meta`. The built-in back
end lowers these nodes, and verification evaluates them in NumPy. `docs/quantization.md` specifies
the arithmetic.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.quantization import QuantizationParameters

DOMAIN = "glowbridge"
PARAMETERS = "glowbridge.integer_layer"  # the key in a node's `meta`

MULTIPLIER_BITS = 24
_MAX_SHIFT = 39  # With this limit, a sum that needs more than 24 bits saturates 8 bits.
SOFTMAX_SHIFT = 44
WIDE_POWER_BITS = 30  # the fractional bits of a softmax's powers, if it reads or writes 16 bits
KNOT_BITS = 6  # the fractional bits of an interpolated table's knots
MAX_FACTOR = 512  # From half of this on, every sum but zero saturates 8 bits.
NORMALIZED_BITS = 22  # the fractional bits of a normalized value, before its gain

# A recurrent layer's sums, and its gates, have this many fractional bits.
SUM_BITS, GATE_BITS = 14, 15
# Its gates interpolate in this table of tanh from -8 to 8, with `2**TANH_STEP_BITS` entries a unit.
TANH_STEP_BITS = 6
TANH_TABLE = np.rint(np.tanh(np.linspace(-8, 8, (16 << TANH_STEP_BITS) + 1)) * 2**GATE_BITS)
TANH_TABLE = np.minimum(TANH_TABLE, 2**GATE_BITS - 1).astype(np.int16)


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
        fraction, exponent = np.frexp(np.minimum(real, MAX_FACTOR))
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
    bias: Array  # It has the sums' type, and broadcasts against the output.
    factor: FixedPointMultiplier
    clamp: ZeroPointAndClamp

    @property
    def has_wide_sums(self) -> bool:
        """Whether the sums need 64 bits, as those of 16-bit operands may."""
        return bool(self.bias.dtype == np.int64)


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
    """A Softmax: `(e * (gain // sum(e)) + 2**43) >> 44`, where `e = powers[max(x) - x]`.

    With a 16-bit input, `powers` is indexed by the low byte of that distance and `coarse_powers` by
    the high byte, and `e` is their rounded product.
    """

    powers: Array  # 256 int32 values of the exponential function
    gain: int
    clamp: ZeroPointAndClamp
    coarse_powers: Array | None = None


@dataclass(frozen=True)
class LookupTable:
    """A Lookup: `results[x - lowest]`, where `lowest` is the least value of the input's type."""

    results: Array


@dataclass(frozen=True)
class InterpolatedTable:
    """An Interpolate: a function of a 16-bit input, which is linear between knots.

    The input's levels, from the lowest, form 256 segments of 256. Segment `s` has a knot at every
    `2**steps[s]` levels, from `knots[starts[s]]` on. The knots include the output's zero point.
    """

    starts: Array
    steps: Array
    knots: Array


@dataclass(frozen=True)
class QuantizedNormalization:
    """A LayerNormalization of `n` values, whose result is `(t * gain + offset) / 2**shift`.

    `t` is `(n * x - sum(x)) / sqrt(v)` with `NORMALIZED_BITS` fractional bits, and `v` is
    `n * sum(x * x) - sum(x)**2 + epsilon / 4**root_bits`.
    """

    root_bits: int
    epsilon: int
    gain: Array  # int32, like `offset` in the shape of the operator's own
    offset: Array  # int64
    shift: int
    clamp: ZeroPointAndClamp


@dataclass(frozen=True)
class ResizedAxis:
    """The filter along one axis. Both arrays are int32, of the shape (outputs, taps)."""

    axis: int
    positions: Array
    weights: Array


@dataclass(frozen=True)
class QuantizedResize:
    """A Resize: `x - zero_point` is filtered exactly along each axis, and divided by `2**shift`."""

    zero_point: int
    axes: tuple[ResizedAxis, ...]
    shift: int
    has_wide_sums: bool
    clamp: ZeroPointAndClamp


@dataclass(frozen=True)
class QuantizedRecurrence:
    """An LSTM, GRU or RNN with int8 weights and int16 states. It has ONNX's inputs but the bias."""

    input: QuantizationParameters
    # These scale the products of the input and of `h` to `SUM_BITS`: (directions, columns).
    factors: tuple[FixedPointMultiplier, FixedPointMultiplier]
    bias: Array  # int32 with `SUM_BITS`, for both products: (directions, 2, columns)
    state_bits: tuple[int, ...]  # the fractional bits of `h`, and of an LSTM's `c`


LayerParameters = (
    QuantizedProduct
    | QuantizedAdd
    | QuantizedSoftmax
    | LookupTable
    | InterpolatedTable
    | QuantizedNormalization
    | QuantizedResize
    | QuantizedRecurrence
)


def parameters_of(node: ir.Node) -> LayerParameters:
    """Returns the parameters of a node that is an integer layer."""
    parameters: LayerParameters = node.meta[PARAMETERS]
    return parameters
