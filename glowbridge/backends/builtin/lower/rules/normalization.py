"""Lowering rules for Softmax, LogSoftmax and the normalization operators.

Float32 Softmax and LayerNormalization have primitives. The rest are reductions and maps.
"""

import math
from collections.abc import Sequence

import numpy as np

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import UnsupportedError, allocate, constant
from glowbridge.backends.builtin.ir.expressions import ADD, Expr, load
from glowbridge.backends.builtin.ir.primitives import Softmax, Standardize
from glowbridge.backends.builtin.ir.views import FLOAT, View, is_static
from glowbridge.backends.builtin.lower.rules.layer import Layer, invalid_layer, rule
from glowbridge.backends.builtin.lower.rules.reduction import reduce_max, reduce_mean, reduce_sum
from glowbridge.backends.builtin.lower.rules.windows import unfold
from glowbridge.graph.windows import Window

_EPSILON = 1e-5


@rule("Softmax", lengths=True)
def _softmax(layer: Layer) -> View:
    x, axes = layer.float_input(0), [layer.axis(-1)]
    if x.dtype != FLOAT:
        powers = load(layer.map(f.EXP(load(x) - reduce_max(layer.build, x, axes))))
        return layer.map(powers / reduce_sum(layer.build, powers, x.shape, axes))
    x, restore = layer.build.as_rows(x, axes)
    out = allocate(x.shape, FLOAT)
    layer.build.emit(Softmax(out, x))
    return out.permute(restore)


@rule("LogSoftmax", lengths=True)
def _log_softmax(layer: Layer) -> View:
    x, axes = layer.float_input(0), [layer.axis(-1)]
    shifted = load(x) - reduce_max(layer.build, x, axes)
    # The maximum's term, which is 1, is summed apart so that it can't round away a small loss.
    is_peak = f.EQUAL(shifted, 0)
    peaks = reduce_sum(layer.build, f.cast(is_peak, x.dtype), x.shape, axes)
    others = reduce_sum(layer.build, f.WHERE(is_peak, 0, f.EXP(shifted)), x.shape, axes)
    logarithm = f.log1p(others + (peaks - 1))
    return layer.map(shifted - load(layer.build.map(logarithm, _reduced_shape(x, axes))))


@rule("LayerNormalization", lengths=True)
def _layer_normalization(layer: Layer) -> list[View]:
    x, build = layer.float_input(0), layer.build
    axes = range(layer.axis(-1), x.rank)
    average, factor = statistics = _statistics(layer, x, axes)
    y = (load(x) - load(average)) * load(factor)
    if x.dtype == FLOAT and is_static(*x.shape[axes[0] + 1 :]):
        rows, restore = build.as_rows(x, axes)
        flat = build.reshape(rows, (*rows.shape[: axes[0]], math.prod(x.shape[axes[0] :])))
        out = allocate(flat.shape, FLOAT)
        build.emit(Standardize(out, flat, layer.attribute("epsilon", _EPSILON)))
        y = load(build.reshape(out, rows.shape).permute(restore))
    y *= load(layer.input(1))
    if bias := layer.optional_input(2):
        y += load(bias)
    # The statistics are float32 whatever the input is.
    return [layer.map(y), *(build.map(f.cast(load(s), FLOAT), s.shape) for s in statistics)]


@rule("InstanceNormalization", lengths=True)
def _instance_normalization(layer: Layer) -> View:
    x = layer.float_input(0)
    average, factor = map(load, _statistics(layer, x, range(2, x.rank)))
    scale, bias = (_per_channel(layer.input(i), x) for i in (1, 2))
    return layer.map((load(x) - average) * factor * scale + bias)


@rule("BatchNormalization", lengths=True)
def _batch_normalization(layer: Layer) -> View:
    if layer.attribute("training_mode", 0):
        raise UnsupportedError("it is in training mode", "Export the model in eval mode")
    x, scale, bias, average, variance = (layer.float_input(i) for i in range(5))
    epsilon = layer.attribute("epsilon", _EPSILON)
    if scale.is_constant and variance.is_constant:
        with np.errstate(all="ignore"):
            factor = constant(scale.array() / np.sqrt(variance.array() + epsilon))
    else:
        deviation = f.cast(f.SQRT(load(variance) + epsilon), scale.dtype)
        factor = layer.build.map(load(scale) / deviation, scale.shape)
    deviation = load(x) - _per_channel(average, x)
    return layer.map(deviation * _per_channel(factor, x) + _per_channel(bias, x))


@rule("LpNormalization", lengths=True)
def _lp_normalization(layer: Layer) -> View:
    x, axes, p = layer.float_input(0), [layer.axis(-1)], layer.attribute("p", 2)
    if p not in (1, 2):
        raise invalid_layer(f"its p is {p}, not 1 or 2")
    # The input is scaled to a maximum of 1, so that the powers neither overflow nor vanish.
    peak = load(layer.build.reduce(f.MAX, 0, f.ABS(load(x)), x.shape, axes))
    scaled = load(x) / f.WHERE(f.AND(f.LESS(0, peak), f.LESS(peak, math.inf)), peak, 1)
    norm = f.root(reduce_sum(layer.build, f.power(f.ABS(scaled), p), x.shape, axes), p)
    divisor = layer.build.map(f.WHERE(f.EQUAL(norm, 0), 1, norm), _reduced_shape(x, axes))
    return layer.map(scaled / load(divisor))


@rule("LRN", lengths=True)
def _local_response_normalization(layer: Layer) -> View:
    x, size = layer.float_input(0), layer.attribute("size", 1)
    if size < 1 or x.rank < 2:
        raise invalid_layer(f"it can't take {size} channels at a time of the shape {x.shape}")
    neighbours = unfold(layer.build, x, {1: Window(size, pad=(size - 1) // 2)}, x.shape)
    squares = load(neighbours) * load(neighbours)
    totals = layer.build.reduce(ADD, 0, squares, neighbours.shape, [x.rank])
    sums = layer.build.reshape(totals, x.shape)
    base = load(sums) * (layer.attribute("alpha", 1e-4) / size) + layer.attribute("bias", 1.0)
    return layer.map(load(x) * f.EXP(f.LOG(base) * -layer.attribute("beta", 0.75)))


def _reduced_shape(x: View, axes: Sequence[int]) -> list[int]:
    return [1 if axis in axes else length for axis, length in enumerate(x.shape)]


def _statistics(layer: Layer, x: View, axes: Sequence[int]) -> tuple[View, View]:
    """Return the mean and the reciprocal of the standard deviation along `axes`."""
    build, shape = layer.build, _reduced_shape(x, axes)
    average = build.map(reduce_mean(build, load(x), x.shape, axes), shape)
    deviation = load(x) - load(average)
    variance = reduce_mean(build, deviation * deviation, x.shape, axes)
    factor = f.reciprocal(f.SQRT(variance + layer.attribute("epsilon", _EPSILON)))
    return average, build.map(factor, shape)


def _per_channel(values: View, x: View) -> Expr:
    return f.cast(load(values.expand_rank(max(x.rank - 1, 1))), x.dtype)
