"""Reads the attributes that convolution and pooling share."""

from collections.abc import Mapping, Sequence

import numpy as np

from glowbridge.backends.builtin.ir.builder import Builder, UnsupportedError, constant
from glowbridge.backends.builtin.ir.primitives import Window
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.lower.rules.layer import Layer


def per_axis(layer: Layer, name: str, default: int, count: int) -> Sequence[int]:
    values = layer.attribute(name, ()) or (default,) * count
    if len(values) != count:
        cause = f"its attribute {name!r} has {len(values)} values, not {count}"
        raise UnsupportedError(cause, "Export the model again")
    return values


def read_windows(layer: Layer, taps: Sequence[int]) -> tuple[list[Window], list[int]]:
    """The window along each spatial axis, and the padding declared at that axis's end."""
    rank = len(taps)
    strides, dilations = (per_axis(layer, name, 1, rank) for name in ("strides", "dilations"))
    mode = layer.attribute("auto_pad", "NOTSET")
    pads = [0] * 2 * rank if mode == "VALID" else list(per_axis(layer, "pads", 0, 2 * rank))
    windows = []
    for axis in range(rank):
        if mode.startswith("SAME"):
            reach = (layer.shape[2 + axis] - 1) * strides[axis] + (taps[axis] - 1) * dilations[axis]
            excess = max(reach + 1 - layer.input(0).shape[2 + axis], 0)
            pads[axis] = excess // 2 if mode == "SAME_UPPER" else excess - excess // 2
            pads[rank + axis] = excess - pads[axis]
        windows.append(Window(taps[axis], strides[axis], dilations[axis], pads[axis]))
    return windows, pads[rank:]


def contiguous_channels(build: Builder, x: View) -> View:
    """Of a channels-last view."""
    return x if x.shape[-1] == 1 or x.strides[-1] == 1 else build.contiguous(x)


def unfold(
    build: Builder, x: View, windows: Mapping[int, Window], shape: Sequence[int], fill: float = 0
) -> View:
    """What windows along some axes see: a view of `shape`, then an axis of taps for each window."""
    margins = [(0, 0)] * x.rank
    for axis, window in windows.items():
        margins[axis] = window.margins(x.shape[axis], shape[axis])
    padded = build.pad(x, margins, constant(np.array(fill, x.dtype)))
    strides, offset = list(padded.strides), padded.offset
    for axis, window in windows.items():
        strides[axis] *= window.stride
        strides.append(padded.strides[axis] * window.dilation)
        offset += padded.strides[axis] * max(-window.pad, 0)
    taps = (window.taps for window in windows.values())
    return View(padded.buffer, (*shape, *taps), tuple(strides), offset)
