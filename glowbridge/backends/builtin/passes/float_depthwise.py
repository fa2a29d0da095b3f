"""Forms the sums of an integer depthwise layer on x86's float units, where they are exact too.

PMADDWD needs its taps shuffled into pairs, which takes longer than multiplying them one by one.
"""

import numpy as np

from glowbridge.backends.builtin.ir import integer_functions as i
from glowbridge.backends.builtin.ir.builder import Builder, allocate, constant
from glowbridge.backends.builtin.ir.expressions import RESULT, load
from glowbridge.backends.builtin.ir.primitives import (
    Channelwise,
    IntegerConvolution,
    Primitive,
    Requantize,
)
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import FLOAT
from glowbridge.options import BuildOptions
from glowbridge.targets import Target

_MAX_EXACT_FLOAT = 1 << 24
_MIN_PIXELS = 16  # that repay widening the weights, which stay bytes in the bundle


def depthwise_in_float(program: Program, options: BuildOptions) -> list[Primitive]:
    """The sums change their type, which the fused rescaling of `fitting.py` takes as it is."""
    primitives, target = program.primitives, options.target
    if options.optimize != "speed" or "fma" not in target.features or target.lanes == 1:
        return primitives
    requantized = {
        p.sums.buffer
        for p in primitives
        if isinstance(p, Requantize) and not p.factor.pre_shift.any()
    }
    build = Builder()
    for primitive in primitives:
        build.layers = primitive.layers
        if not (
            isinstance(primitive, IntegerConvolution)
            and primitive.out.buffer in requantized
            and _is_profitable(primitive, target)
            and _emit_in_float(build, primitive)
        ):
            build.primitives.append(primitive)
    return build.primitives


def _is_profitable(layer: IntegerConvolution, target: Target) -> bool:
    return (
        layer.is_depthwise
        and all(view.is_constant for view in (layer.weights, layer.bias, layer.fill))
        and layer.out.size >= _MIN_PIXELS * layer.groups
        and layer.x.size * FLOAT.itemsize <= target.cache_bytes // 2
    )


def _emit_in_float(build: Builder, layer: IntegerConvolution) -> bool:
    """The input counts from its zero point, so that padding is nothing."""
    zero, taps = int(layer.fill.array()), build.contiguous(layer.weights.at(-2, 0))
    by_channel = taps.array().reshape(-1, layer.groups).astype(np.int64)
    bias = layer.bias.array() + zero * by_channel.sum(0)
    if (np.abs(bias) + 255 * np.abs(by_channel).sum(0)).max() > _MAX_EXACT_FLOAT:
        return False
    x = build.store(allocate(layer.x.shape, FLOAT), i.TO_FLOAT(i.minus_zero_point(layer.x, zero)))
    weights = build.map(i.TO_FLOAT(i.int_cast(load(taps))), taps.shape)
    layer.out.buffer.dtype = FLOAT
    sums = RESULT + load(constant(bias.astype(FLOAT)).broadcast(layer.out.shape))
    build.emit(Channelwise(layer.out, x, layer.windows, "Depthwise", weights, expr=sums))
    return True
