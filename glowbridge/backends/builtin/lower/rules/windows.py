"""Helpers that the convolution and pooling rules share, to view their input as sliding windows."""

from collections.abc import Mapping, Sequence

import numpy as np

from glowbridge.backends.builtin.ir.builder import Builder, constant
from glowbridge.backends.builtin.ir.views import View
from glowbridge.graph.windows import Window


def contiguous_channels(build: Builder, x: View) -> View:
    """Return the channels-last `x`, copied if its channels are not contiguous."""
    return x if x.shape[-1] == 1 or x.strides[-1] == 1 else build.contiguous(x)


def unfold(
    build: Builder, x: View, windows: Mapping[int, Window], shape: Sequence[int], fill: float = 0
) -> View:
    """Pad `x` with `fill` and view it as sliding windows, like `torch.Tensor.unfold`.

    The result has `shape`, followed by an axis of taps for each window.
    """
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
