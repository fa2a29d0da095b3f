"""Glow rules for the operators that rearrange elements in a way that is known at compile time."""

import itertools

import numpy as np

from glowbridge.backends.glow import ops
from glowbridge.backends.glow.rules.layer import Layer, computed_at_run_time, rule
from glowbridge.backends.glow.tensor import BOOL, Tensor
from glowbridge.graph.network import static_shape
from glowbridge.graph.traits import RESHAPES
from glowbridge.graph.values import pad_amounts, permutation, slice_ranges


@rule(*RESHAPES)
def _reshape(layer: Layer) -> Tensor:
    return layer.input(0)


@rule("Transpose")
def _transpose(layer: Layer) -> Tensor:
    return ops.transpose(layer.input(0), permutation(layer.node))


@rule("Concat")
def _concat(layer: Layer) -> Tensor:
    return ops.concat(layer.inputs, layer.axis(0))


@rule("Expand")
def _expand(layer: Layer) -> Tensor:
    return ops.expand(layer.input(0), layer.shape)


@rule("Tile")
def _tile(layer: Layer) -> Tensor:
    x = layer.input(0)
    return ops.tile(x, [new // old for new, old in zip(layer.shape, x.shape, strict=True)])


@rule("Split")
def _split(layer: Layer) -> list[Tensor]:
    x, axis = layer.input(0), layer.axis(0)
    ends = itertools.accumulate((static_shape(y)[axis] for y in layer.node.outputs), initial=0)
    return [ops.slice_axis(x, axis, start, stop) for start, stop in itertools.pairwise(ends)]


@rule("Slice")
def _slice(layer: Layer) -> Tensor:
    x, ranges = layer.input(0), slice_ranges(layer.node)
    if ranges is None:
        raise computed_at_run_time("bounds")
    for axis, wanted in ranges.items():
        # Unlike Python, ONNX starts a backward slice at the first element at the earliest.
        length = x.shape[axis]
        first = max(wanted.indices(length)[0], 0)
        x = ops.take(x, axis, first + np.arange(layer.shape[axis]) * wanted.step)
    return x


@rule("Pad")
def _pad(layer: Layer) -> Tensor:
    x, amounts, mode = layer.input(0), pad_amounts(layer.node), layer.attribute("mode", "constant")
    if amounts is None:
        raise computed_at_run_time("amounts")
    for axis, (before, after) in enumerate(amounts):
        if mode == "constant":
            x = ops.pad(x, axis, before, after, layer.optional(2) or 0)
        else:
            kept = np.arange(max(-before, 0), x.shape[axis] - max(-after, 0))
            x = ops.take(x, axis, np.pad(kept, (max(before, 0), max(after, 0)), mode))
    return x


@rule("DepthToSpace")
def _depth_to_space(layer: Layer) -> Tensor:
    x, block = layer.input(0), layer.attribute("blocksize")
    (batch, _, *space), depth = x.shape, layer.shape[1]
    if layer.attribute("mode", "DCR") == "DCR":
        return ops.transpose(x.reshape((batch, block, block, depth, *space)), (0, 3, 4, 1, 5, 2))
    return ops.transpose(x.reshape((batch, depth, block, block, *space)), (0, 1, 4, 2, 5, 3))


@rule("SpaceToDepth")
def _space_to_depth(layer: Layer) -> Tensor:
    x, block = layer.input(0), layer.attribute("blocksize")
    blocks = x.reshape((*x.shape[:2], layer.shape[2], block, layer.shape[3], block))
    depth_last = layer.attribute("mode", "DCR") == "DCR"
    return ops.transpose(blocks, (0, 3, 5, 1, 2, 4) if depth_last else (0, 1, 3, 5, 2, 4))


@rule("Trilu")
def _triangle(layer: Layer) -> Tensor:
    x, diagonal = layer.input(0), layer.constant_input(1, "diagonal")
    rows, columns = np.indices(x.shape[-2:])
    distance = columns - rows - (0 if diagonal is None else diagonal.item())
    kept = distance >= 0 if layer.attribute("upper", 1) else distance <= 0
    return x.as_tensor(kept, BOOL).where(x, 0)
