"""What the convolution and channelwise schedulers share: the axes of a sliding window."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from glowbridge.backends.builtin.ir.builder import Builder
from glowbridge.backends.builtin.ir.primitives import Convolution
from glowbridge.backends.builtin.ir.views import View
from glowbridge.graph.windows import Window


class Axis(NamedTuple):
    """The members of `gb::Axis`."""

    inputs: int = 1
    outputs: int = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0
    pitch: int = 0

    def tile_width(self, most: int) -> int:
        """Returns how many outputs a tile takes. It avoids a tail tile if it can."""
        divisors = (n for n in range(most, most // 2, -1) if self.outputs % n == 0)
        return next(divisors, min(most, self.outputs))


def window_axes(x: View, out: View, windows: Sequence[Window], count: int) -> list[Axis]:
    """The spatial axes, after as many trivial ones as make `count`."""
    axes = [
        Axis(x.shape[i], out.shape[i], w.taps, w.stride, w.dilation, w.pad, x.strides[i])
        for i, w in enumerate(windows, start=1)
    ]
    return [Axis()] * (count - len(axes)) + axes


def _margins(primitive: Convolution) -> list[tuple[int, int]]:
    x, out = primitive.x, primitive.out
    return [w.margins(x.shape[i], out.shape[i]) for i, w in enumerate(primitive.windows, start=1)]


def is_padded(primitive: Convolution) -> bool:
    """Whether any tap lies outside the input."""
    return any(map(any, _margins(primitive)))


def with_padded_input(primitive: Convolution, build: Builder) -> Convolution:
    """The same layer on an input that holds its own padding."""
    x = build.pad(primitive.x, [(0, 0), *_margins(primitive), (0, 0)])
    windows = tuple(replace(w, pad=min(w.pad, 0)) for w in primitive.windows)
    return replace(primitive, x=x, windows=windows)
