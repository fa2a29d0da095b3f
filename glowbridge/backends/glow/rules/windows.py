"""Adapts 1-D convolutions and pools to Glow's, which take exactly two spatial axes."""

from collections.abc import Sequence

from glowbridge.backends.glow.tensor import Tensor
from glowbridge.graph.windows import Window


def as_image(x: Tensor) -> Tensor:
    """Gives a tensor with one spatial axis a height of 1."""
    return x if x.rank == 4 else x.reshape((*x.shape[:2], 1, x.shape[2]))


def image_attributes(windows: Sequence[Window], end_pads: Sequence[int]) -> dict[str, list[int]]:
    """Returns the ONNX attributes for one or two windows over a tensor from `as_image`."""
    both = [Window(), *windows][-2:]
    attributes = {
        "kernel_shape": [window.taps for window in both],
        "strides": [window.stride for window in both],
        "pads": [window.pad for window in both] + [0, *end_pads][-2:],
    }
    if any(window.dilation > 1 for window in both):
        attributes["dilations"] = [window.dilation for window in both]
    return attributes
