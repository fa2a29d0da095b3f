"""Softmax and the normalization layers."""

import math
from collections.abc import Sequence

import numpy as np

from glowbridge.backends.builtin import functions as f
from glowbridge.backends.builtin.builder import UnsupportedError, allocate, constant
from glowbridge.backends.builtin.expressions import Expr, load
from glowbridge.backends.builtin.primitives import Softmax, Standardize
from glowbridge.backends.builtin.rules.layer import Layer, rule
from glowbridge.backends.builtin.rules.reduction import largest, mean, total
from glowbridge.backends.builtin.views import FLOAT, View

_EPSILON = 1e-5


@rule("Softmax")
def _softmax(layer: Layer) -> View:
    x, restore = layer.build.as_rows(layer.floats(0), [layer.axis(-1)])
    out = allocate(x.shape, FLOAT)
    layer.build.emit(Softmax(out, x))
    return out.permute(restore)


@rule("LogSoftmax")
def _log_softmax(layer: Layer) -> View:
    x, axes = layer.floats(0), [layer.axis(-1)]
    shifted = load(x) - largest(layer.build, x, axes)
    logarithm = f.LOG(total(layer.build, f.EXP(shifted), x.shape, axes))
    return layer.map(shifted - load(layer.build.map(logarithm, _reduced(x, axes))))


@rule("LayerNormalization")
def _layer_normalization(layer: Layer) -> list[View]:
    x, build = layer.floats(0), layer.build
    axes = range(layer.axis(-1), x.rank)
    rows, restore = build.as_rows(x, axes)
    flat = build.reshape(rows, (*rows.shape[: axes[0]], math.prod(x.shape[axes[0] :])))
    out = allocate(flat.shape, FLOAT)
    build.emit(Standardize(out, flat, layer.attribute("epsilon", _EPSILON)))
    y = load(build.reshape(out, rows.shape).permute(restore)) * load(layer.input(1))
    if bias := layer.optional(2):
        y += load(bias)
    return [layer.map(y), *_statistics(layer, x, axes)]


@rule("InstanceNormalization")
def _instance_normalization(layer: Layer) -> View:
    x = layer.floats(0)
    average, factor = map(load, _statistics(layer, x, range(2, x.rank)))
    scale, bias = (_per_channel(layer.input(i), x) for i in (1, 2))
    return layer.map((load(x) - average) * factor * scale + bias)


@rule("BatchNormalization")
def _batch_normalization(layer: Layer) -> View:
    if layer.attribute("training_mode", 0):
        raise UnsupportedError("it is in training mode", "Export the model in eval mode")
    x, scale, bias, average, variance = (layer.floats(i) for i in range(5))
    epsilon = layer.attribute("epsilon", _EPSILON)
    if scale.is_constant and variance.is_constant:
        with np.errstate(all="ignore"):
            factor = constant(scale.array() / np.sqrt(variance.array() + epsilon))
    else:
        factor = layer.build.map(load(scale) / f.SQRT(load(variance) + epsilon), scale.shape)
    centred = load(x) - _per_channel(average, x)
    return layer.map(centred * _per_channel(factor, x) + _per_channel(bias, x))


def _reduced(x: View, axes: Sequence[int]) -> list[int]:
    return [1 if axis in axes else length for axis, length in enumerate(x.shape)]


def _statistics(layer: Layer, x: View, axes: Sequence[int]) -> tuple[View, View]:
    """The mean, and the inverse of the standard deviation."""
    build, shape = layer.build, _reduced(x, axes)
    average = build.map(mean(build, load(x), x.shape, axes), shape)
    deviation = load(x) - load(average)
    variance = mean(build, deviation * deviation, x.shape, axes)
    factor = f.reciprocal(f.SQRT(variance + layer.attribute("epsilon", _EPSILON)))
    return average, build.map(factor, shape)


def _per_channel(values: View, x: View) -> Expr:
    for _ in range(2, x.rank):
        values = values.insert_axis(-1)
    return load(values)
