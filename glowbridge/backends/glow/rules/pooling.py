"""Glow rules for pooling.

Glow's pools have two spatial axes, and ignore `ceil_mode` and `dilations`. The forms that they
can't express become a gather and a reduction along each axis.
"""

import math

import numpy as np

from glowbridge.backends.glow.ops import along_axis, pad, replace_axis, take
from glowbridge.backends.glow.rules.layer import Layer, rule, unsupported
from glowbridge.backends.glow.rules.reduction import mean, reduce
from glowbridge.backends.glow.rules.windows import as_image, image_attributes
from glowbridge.backends.glow.tensor import Tensor
from glowbridge.core.arrays import Array
from glowbridge.graph.windows import Window, read_windows


def _taps(window: Window, count: int) -> Array:
    """Returns the positions that each of `count` windows reads, from the start of the padding."""
    return np.add.outer(np.arange(count) * window.stride, np.arange(window.taps) * window.dilation)


def slide(kind: str, x: Tensor, axis: int, window: Window, count: int) -> Tensor:
    """Returns the Sum or Max of each of `count` windows along one axis."""
    after = window.span(count) - window.pad - x.shape[axis]
    padded = pad(x, axis, window.pad, after, -math.inf if kind == "Max" else 0)
    windows = take(padded, axis, _taps(window, count))
    return reduce(kind, windows, [axis + 1]).reshape(replace_axis(x.shape, axis, count))


@rule("MaxPool", "AveragePool")
def _pool(layer: Layer) -> Tensor:
    x, op_type = layer.input(0), layer.node.op_type
    windows, end_pads = read_windows(layer.node)
    # `ceil_mode` amounts to whatever padding the last window needs at the end.
    axes = zip(windows, x.shape[2:], layer.shape[2:], strict=True)
    needed = [window.margins(inputs, outputs)[1] for window, inputs, outputs in axes]
    counts_padding = layer.attribute("count_include_pad", 0)
    if len(needed) <= 2 and all(
        window.dilation == 1 and not (counts_padding and overhang > declared)
        for window, overhang, declared in zip(windows, needed, end_pads, strict=True)
    ):
        flags = {"count_include_pad": 1} if counts_padding else {}
        return as_image(x).emit(op_type, **image_attributes(windows, needed), **flags)
    for axis, window in enumerate(windows, start=2):
        count, end = layer.shape[axis], window.pad + x.shape[axis]
        x = slide("Max" if op_type == "MaxPool" else "Sum", x, axis, window, count)
        if op_type == "AveragePool":
            low, high = (0, end + end_pads[axis - 2]) if counts_padding else (window.pad, end)
            taps = _taps(window, count)
            if counts_padding and window.dilation > 1 and taps.max() >= high:
                # ONNX and its runtime disagree on how many elements such a window has.
                raise unsupported("the average of a dilated window that overhangs its padding")
            x = x / along_axis(((low <= taps) & (taps < high)).sum(axis=1).clip(1), axis, x.rank)
    return x


@rule("LpPool")
def _norm_pool(layer: Layer) -> Tensor:
    power = layer.attribute("p", 2)
    x = abs(layer.input(0)).map("Pow", power)
    for axis, window in enumerate(read_windows(layer.node)[0], start=2):
        x = slide("Sum", x, axis, window, layer.shape[axis])
    return x.map("Pow", 1 / power)


@rule("GlobalAveragePool")
def _global_average(layer: Layer) -> Tensor:
    x = layer.input(0)
    return x.emit("GlobalAveragePool") if x.rank == 4 else mean(x, range(2, x.rank))


@rule("GlobalMaxPool")
def _global_maximum(layer: Layer) -> Tensor:
    return reduce("Max", layer.input(0), range(2, len(layer.shape)))
