"""What the convolution and channelwise schedulers share: the axes of a sliding window."""

from collections.abc import Sequence
from typing import NamedTuple

from glowbridge.backends.builtin.primitives import Window
from glowbridge.backends.builtin.views import View


class Axis(NamedTuple):
    """The members of `gb::Axis`."""

    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    pitch: int = 0


def window_axes(x: View, out: View, windows: Sequence[Window], count: int) -> list[Axis]:
    """The spatial axes, after as many trivial ones as make `count`."""
    axes = [
        Axis(x.shape[i], out.shape[i], w.taps, w.stride, w.dilation, w.pad, x.strides[i])
        for i, w in enumerate(windows, start=1)
    ]
    return [Axis()] * (count - len(axes)) + axes
