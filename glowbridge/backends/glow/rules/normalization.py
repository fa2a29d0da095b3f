"""Glow rules for Softmax, LogSoftmax and the normalization layers."""

from collections.abc import Collection

from glowbridge.backends.glow.ops import as_3d
from glowbridge.backends.glow.rules.elementwise import log1p
from glowbridge.backends.glow.rules.layer import Layer, rule, unsupported
from glowbridge.backends.glow.rules.pooling import slide
from glowbridge.backends.glow.rules.reduction import mean, reduce
from glowbridge.backends.glow.tensor import FLOAT, Tensor
from glowbridge.graph.windows import Window


@rule("Softmax", "LogSoftmax")
def _softmax(layer: Layer) -> Tensor:
    """Glow's Softmax flattens its input, so it means the same only on the rows of a matrix."""
    x = as_3d(layer.input(0), layer.axis(-1))
    if layer.node.op_type == "Softmax" and x.shape[2] == 1:
        return x.reshape(x.shape[:2]).emit("Softmax", axis=1)
    shifted = x - reduce("Max", x, [1])
    powers = shifted.map("Exp")
    if layer.node.op_type == "Softmax":
        return powers / reduce("Sum", powers, [1])
    # Sum all terms but one maximum's 1, which would swamp the others in a confident row.
    is_lower = shifted < 0
    maxima = reduce("Sum", (~is_lower).cast(FLOAT), [1])
    ties = (maxima > 1).where(maxima - 1, 0)
    return shifted - log1p(reduce("Sum", is_lower.where(powers, 0), [1]) + ties)


def _inverse_deviation(layer: Layer, variance: Tensor) -> Tensor:
    return (variance + float(layer.attribute("epsilon", 1e-5))).map("Sqrt").map("Reciprocal")


def _standardize(layer: Layer, axes: Collection[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the standardized input, its mean and its inverse standard deviation."""
    average = mean(layer.input(0), axes)
    centred = layer.input(0) - average
    inverse = _inverse_deviation(layer, mean(centred * centred, axes))
    return centred * inverse, average, inverse


def _per_channel(layer: Layer) -> list[Tensor]:
    return [x.reshape((x.size, *[1] * (len(layer.shape) - 2))) for x in layer.inputs[1:]]


@rule("LayerNormalization")
def _layer_norm(layer: Layer) -> list[Tensor]:
    x, *statistics = _standardize(layer, range(layer.axis(-1), len(layer.shape)))
    scaled, bias = x * layer.input(1), layer.optional(2)
    return [scaled if bias is None else scaled + bias, *statistics]


@rule("InstanceNormalization")
def _instance_norm(layer: Layer) -> Tensor:
    scale, bias = _per_channel(layer)
    return _standardize(layer, range(2, len(layer.shape)))[0] * scale + bias


@rule("BatchNormalization")
def _batch_norm(layer: Layer) -> Tensor:
    if layer.attribute("training_mode"):
        raise unsupported("a batch norm in training mode")
    scale, bias, average, variance = _per_channel(layer)
    return (layer.input(0) - average) * (scale * _inverse_deviation(layer, variance)) + bias


@rule("LRN")
def _local_response_norm(layer: Layer) -> Tensor:
    x, size = layer.input(0), layer.attribute("size")
    squares = slide("Sum", x * x, 1, Window(size, pad=(size - 1) // 2), x.shape[1])
    base: Tensor = squares * (layer.attribute("alpha", 1e-4) / size) + layer.attribute("bias", 1.0)
    return x * base.map("Pow", -layer.attribute("beta", 0.75))
