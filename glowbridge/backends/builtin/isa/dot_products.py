"""The dot products of `dot.hpp` and its siblings, and which of them each target uses."""

from dataclasses import dataclass

import numpy as np

from glowbridge.backends.builtin.ir import integer_functions as i
from glowbridge.backends.builtin.ir.builder import Builder, constant
from glowbridge.backends.builtin.ir.calls import Aggregate
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.ir.primitives import IntegerConvolution
from glowbridge.backends.builtin.ir.views import INT8, INT16, INT32, UINT8, DType, View
from glowbridge.targets import Target


@dataclass(frozen=True)
class Dot:
    struct: Aggregate
    input: DType
    group: int
    instructions: int  # of one `add`
    weight_instructions: int  # that a vector of weights takes, beside its load
    parts: int = 1  # into which a vector of weights is cut, each with its share of every lane
    at_once: int = 1  # vectors of products that wait to be added

    def offset(self, dtype: DType) -> int:
        """What a value of this type gains on becoming an input."""
        return 0 if self.input.itemsize > 1 else np.iinfo(self.input).min - np.iinfo(dtype).min


_GENERIC = Dot(Aggregate("GenericDot"), INT8, 1, 1, 0)
PMADDWD = Dot(Aggregate("PmaddwdDot"), INT16, 2, 2, 1)
_VNNI = Dot(Aggregate("VnniDot"), UINT8, 4, 1, 0)
_NEON_PAIRS = Dot(Aggregate("NeonWideningDot", (1,)), INT8, 2, 2, 0, at_once=4)
_NEON_QUADS = Dot(Aggregate("NeonWideningDot", (2,)), INT8, 4, 3, 0, parts=2, at_once=4)

# For dense layers, and for depthwise ones.
_DOTS = {
    **dict.fromkeys(("sse2", "avx2", "avx512", "simd128"), (PMADDWD, PMADDWD)),
    **dict.fromkeys(("avx-vnni", "avx512-vnni"), (_VNNI, PMADDWD)),
    "neon": (_NEON_PAIRS, _GENERIC),
    "neon-dot": (Dot(Aggregate("NeonSdot"), INT8, 4, 1, 0), _GENERIC),
}


def dot_products_for(target: Target) -> tuple[Dot, Dot]:
    generic = _GENERIC, _GENERIC
    return _DOTS.get(target.dot, generic) if target.lanes > 1 else generic


def dense_dot_product(target: Target, weights: View) -> Dot:
    dot, _ = dot_products_for(target)
    if dot is _NEON_PAIRS and weights.is_constant and weights.array().min() > -128:
        return _NEON_QUADS
    return dot


def shifted_bias(build: Builder, primitive: IntegerConvolution, offset: int) -> View:
    """The bias that gives the same sums once each input has gained `offset`."""
    weights, bias = primitive.weights, primitive.bias
    if not offset:
        return bias
    axes = tuple(range(weights.rank - 1))
    if weights.is_constant:
        totals = constant(weights.array().sum(axes, INT32))
    else:
        totals = build.reduce(i.ADD, 0, i.int_cast(load(weights)), weights.shape, axes)
        totals = totals.permute([weights.rank - 1])
    if totals.is_constant and bias.is_constant:
        return constant((bias.array() - offset * totals.array().astype(np.int64)).astype(INT32))
    return build.map(i.ADD(load(bias), i.MULTIPLY(load(totals), -offset)), bias.shape)
