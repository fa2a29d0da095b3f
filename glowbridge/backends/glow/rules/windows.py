"""Reads the attributes that convolution and pooling share."""

from collections.abc import Sequence
from dataclasses import dataclass

from glowbridge.backends.glow.rules.layer import Layer
from glowbridge.backends.glow.tensor import Tensor


@dataclass(frozen=True)
class Window:
    """How a kernel moves along one axis. The default leaves an axis of length 1 alone."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def reach(self, count: int) -> int:
        """How many elements, padding included, `count` windows span."""
        return (count - 1) * self.stride + (self.taps - 1) * self.dilation + 1


def read_windows(
    layer: Layer, taps: Sequence[int], lengths: Sequence[int], counts: Sequence[int], mode: str
) -> list[Window]:
    """The windows, `counts` of them over `lengths`, with `auto_pad`'s `mode` turned to numbers."""
    rank, windows = len(taps), []
    strides, dilations = (layer.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (mode == "NOTSET" and layer.attribute("pads")) or [0] * 2 * rank
    for axis in range(rank):
        steps = taps[axis], strides[axis], dilations[axis]
        before, after = pads[axis], pads[rank + axis]
        if mode.startswith("SAME"):
            excess = max(Window(*steps).reach(counts[axis]) - lengths[axis], 0)
            before = excess // 2 if mode == "SAME_UPPER" else excess - excess // 2
            after = excess - before
        windows.append(Window(*steps, before, after))
    return windows


def sliding_windows(layer: Layer, taps: Sequence[int]) -> list[Window]:
    mode = layer.attribute("auto_pad", "NOTSET")
    return read_windows(layer, taps, layer.input(0).shape[2:], layer.shape[2:], mode)


def as_image(x: Tensor) -> Tensor:
    """With two spatial axes, where it has one."""
    return x if x.rank == 4 else x.reshape((*x.shape[:2], 1, x.shape[2]))


def image_attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    """The attributes for one or two windows over `as_image`."""
    both = [Window(), *windows][-2:]
    attributes = {
        "kernel_shape": [window.taps for window in both],
        "strides": [window.stride for window in both],
        "pads": [window.before for window in both] + [window.after for window in both],
    }
    if any(window.dilation > 1 for window in both):
        attributes["dilations"] = [window.dilation for window in both]
    return attributes
