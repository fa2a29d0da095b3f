"""Pooling."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from glowbridge.backends.builtin.builder import UnsupportedError, allocate, constant
from glowbridge.backends.builtin.expressions import load
from glowbridge.backends.builtin.primitives import Channelwise, Window
from glowbridge.backends.builtin.rules.layer import Layer, rule
from glowbridge.backends.builtin.rules.reduction import largest, mean
from glowbridge.backends.builtin.rules.windows import contiguous_channels, read_windows
from glowbridge.backends.builtin.views import FLOAT, View


@rule("GlobalAveragePool")
def _global_average_pool(layer: Layer) -> View:
    x = layer.floats(0)
    return layer.map(mean(layer.build, load(x), x.shape, range(2, x.rank)))


@rule("GlobalMaxPool")
def _global_max_pool(layer: Layer) -> View:
    x = layer.floats(0)
    return layer.map(largest(layer.build, x, range(2, x.rank)))


@rule("MaxPool")
def _max_pool(layer: Layer) -> View:
    windows, _ = read_windows(layer, layer.attribute("kernel_shape", ()))
    return _pool(layer, windows, "MaxPool")


@rule("AveragePool")
def _average_pool(layer: Layer) -> View:
    x = layer.floats(0)
    windows, end_pads = read_windows(layer, layer.attribute("kernel_shape", ()))
    whole = [w.positions(0) == range(n) for w, n in zip(windows, x.shape[2:], strict=True)]
    if all(whole) and set(layer.shape[2:]) == {1}:
        return layer.map(mean(layer.build, load(x), x.shape, range(2, x.rank)))

    counts = []
    for axis, (window, end_pad) in enumerate(zip(windows, end_pads, strict=True), start=2):
        low, high = 0, x.shape[axis]
        if layer.attribute("count_include_pad", 0):
            low, high = -window.pad, high + end_pad
        starts = np.arange(layer.shape[axis]) * window.stride
        positions = np.add.outer(starts, window.positions(0))
        count = ((low <= positions) & (positions < high)).sum(axis=1)
        counts.append(count[:1] if np.all(count == count[0]) else count)
    shares = 1 / np.maximum(functools.reduce(np.multiply.outer, counts), 1)
    return layer.map(load(_pool(layer, windows, "SumPool")) * load(constant(shares.astype(FLOAT))))


def _pool(layer: Layer, windows: Sequence[Window], kind: Literal["SumPool", "MaxPool"]) -> View:
    if len(windows) > 2:
        raise UnsupportedError("it pools over more than two axes")
    x = contiguous_channels(layer.build, layer.floats(0).move_axis(1, -1))
    out = allocate((layer.shape[0], *layer.shape[2:], layer.shape[1]), FLOAT)
    layer.build.emit(Channelwise(out, x, tuple(windows), kind))
    return out.move_axis(-1, 1)
