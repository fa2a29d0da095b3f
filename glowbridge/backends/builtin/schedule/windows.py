"""Describes sliding windows and their padding, for the convolution and pooling schedulers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from glowbridge.backends.builtin.ir.builder import Builder
from glowbridge.backends.builtin.ir.primitives import Convolution
from glowbridge.backends.builtin.ir.views import View, is_static
from glowbridge.graph.windows import Window


class Axis(NamedTuple):
    """One spatial axis of a window, as in `gb::Axis`. The defaults make a trivial axis."""

    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    pitch: int = 0

    def tile_width(self, most: int) -> int:
        """Returns how many outputs a tile takes. It avoids a tail tile if it can."""
        if not is_static(self.outputs):
            return min(most, int(self.outputs))
        divisors = (n for n in range(most, most // 2, -1) if self.outputs % n == 0)
        return next(divisors, min(most, self.outputs))


def window_axes(x: View, out: View, windows: Sequence[Window], count: int) -> list[Axis]:
    """Returns the spatial axes, with trivial ones in front to make `count` in all."""
    axes = [
        Axis(x.shape[i], out.shape[i], w.taps, w.stride, w.dilation, w.pad, x.strides[i])
        for i, w in enumerate(windows, start=1)
    ]
    return [Axis()] * (count - len(axes)) + axes


def _margins(primitive: Convolution) -> list[tuple[int, int]]:
    x, out = primitive.x, primitive.out
    return [w.margins(x.shape[i], out.shape[i]) for i, w in enumerate(primitive.windows, start=1)]


def is_padded(primitive: Convolution) -> bool:
    """Returns whether any tap falls outside the input."""
    return any(map(any, _margins(primitive)))


def with_padded_input(primitive: Convolution, build: Builder) -> Convolution:
    """Returns the same layer on a padded copy of its input, so that no tap falls outside."""
    x = build.pad(primitive.x, [(0, 0), *_margins(primitive), (0, 0)])
    windows = tuple(replace(w, pad=min(w.pad, 0)) for w in primitive.windows)
    return replace(primitive, x=x, windows=windows)
