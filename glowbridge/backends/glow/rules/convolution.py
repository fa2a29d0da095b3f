"""Glow rules for Conv and ConvTranspose. Glow needs two spatial axes and explicit padding."""

from dataclasses import replace

import numpy as np

from glowbridge.backends.glow.ops import pad
from glowbridge.backends.glow.rules.layer import Layer, rule, unsupported
from glowbridge.backends.glow.rules.windows import as_image, image_attributes
from glowbridge.backends.glow.tensor import Tensor
from glowbridge.graph.windows import read_windows


def _image_and_weights(layer: Layer) -> tuple[Tensor, Tensor]:
    if len(layer.shape) > 4:
        raise unsupported("a convolution over more than two axes")
    return as_image(layer.input(0)), as_image(layer.input(1))


@rule("Conv")
def _convolution(layer: Layer) -> Tensor:
    x, weights = _image_and_weights(layer)
    attributes = image_attributes(*read_windows(layer.node, layer.input(1).shape[2:]))
    bias = filter(None, [layer.optional(2)])
    return x.emit("Conv", weights, *bias, group=layer.attribute("group", 1), **attributes)


@rule("ConvTranspose")
def _transposed_convolution(layer: Layer) -> Tensor:
    """Glow computes the whole result, which is then cropped or extended."""
    x, weights = _image_and_weights(layer)
    lengths = layer.shape[2:]
    windows, _ = read_windows(layer.node, layer.input(1).shape[2:])
    axes = range(4 - len(lengths), 4)
    # Glow takes no stride that is larger than the kernel.
    for axis, window in zip(axes, windows, strict=True):
        weights = pad(weights, axis, 0, max(window.stride - window.taps, 0))
    unpadded = [replace(w, taps=max(w.taps, w.stride), pad=0) for w in windows]
    attributes = image_attributes(unpadded, [0, 0])
    bias = layer.optional(2) or x.as_tensor(np.zeros(layer.shape[1]))
    y = x.emit("ConvTranspose", weights, bias, group=layer.attribute("group", 1), **attributes)
    fill = bias.reshape((bias.size, 1, 1))
    for axis, window, length in zip(axes, windows, lengths, strict=True):
        y = pad(y, axis, -window.pad, window.pad + length - y.shape[axis], fill)
    return y
