"""Slices, gathers, transposes, joins and pads tensors of any rank and type, for the Glow rules.

Each function works around the ranks and types that Glow's own operator lacks. Axes are never
negative here.
"""

import math
from collections.abc import Sequence

import numpy as np

from glowbridge.backends.glow.tensor import BOOL, INT, MAX_RANK, Operand, Tensor
from glowbridge.core.arrays import Array
from glowbridge.graph.values import integers


def replace_axis(shape: Sequence[int], axis: int, *lengths: int) -> tuple[int, ...]:
    """Returns the shape with `lengths` in place of one axis."""
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def as_3d(x: Tensor, axis: int) -> Tensor:
    """Reshapes to three axes: all those before `axis`, `axis` itself, and all those after it."""
    return x.reshape((math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def along_axis(values: Array, axis: int, rank: int) -> Array:
    """Reshapes a vector so that it broadcasts along one axis."""
    return values.reshape(-1, *[1] * (rank - axis - 1))


def slice_axis(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    shape = replace_axis(x.shape, axis, stop - start)
    if shape == x.shape:
        return x
    if start == stop:
        return x.as_tensor(np.zeros(shape))
    if x.dtype == BOOL:
        return slice_axis(x.cast(INT), axis, start, stop).cast(BOOL)
    if x.rank > MAX_RANK:
        return slice_axis(as_3d(x, axis), 1, start, stop).reshape(shape)
    return x.emit("Slice", integers([start]), integers([stop]), integers([axis]))


def gather(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """Gathers along an axis. Glow neither checks nor wraps indices, so they must be in range."""
    if x.dtype == BOOL:
        return gather(x.cast(INT), axis, indices).cast(BOOL)
    rows = as_3d(x, axis).emit("Gather", indices.reshape([indices.size]), axis=1)
    return rows.reshape(replace_axis(x.shape, axis, *indices.shape))


def take(x: Tensor, axis: int, indices: Array) -> Tensor:
    """Gathers at constant indices, with a slice if they are consecutive."""
    if (np.diff(indices.ravel()) != 1).any():
        return gather(x, axis, x.as_tensor(indices, INT))
    first = int(indices.flat[0])
    part = slice_axis(x, axis, first, first + indices.size)
    return part.reshape(replace_axis(x.shape, axis, *indices.shape))


def flip(x: Tensor, axis: int) -> Tensor:
    return take(x, axis, np.arange(x.shape[axis])[::-1])


def positions(x: Tensor) -> Array:
    """Returns each element's index in the flattened tensor."""
    return np.arange(x.size, dtype=INT).reshape(x.shape)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    shape = [x.shape[axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):
        return x.reshape(shape)
    if x.dtype == INT or len(moved) > MAX_RANK:  # Glow can't transpose integers.
        return take(x.reshape([x.size]), 0, positions(x).transpose(order))
    if x.rank > MAX_RANK:
        kept = sorted(moved)
        squeezed = x.reshape([x.shape[axis] for axis in kept])
        return transpose(squeezed, [kept.index(axis) for axis in moved]).reshape(shape)
    return x.emit("Transpose", perm=list(order))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *others = [part for part in parts if part.size]
    if not others:
        return first
    if first.rank > MAX_RANK:
        joined = concat([as_3d(part, axis) for part in parts], 1)
        return joined.reshape(replace_axis(first.shape, axis, joined.shape[1]))
    return first.emit("Concat", *others, axis=axis)


def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    if x.rank <= MAX_RANK and math.prod(repeats) > 1:
        return x.emit("Tile", integers(repeats))
    for axis, count in enumerate(repeats):
        if count > 1:
            shape = replace_axis(x.shape, axis, x.shape[axis] * count)
            x = tile(as_3d(x, axis), (1, count, 1)).reshape(shape)
    return x


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    x = x.reshape((1,) * (len(shape) - x.rank) + x.shape)
    return tile(x, [wanted // length for wanted, length in zip(shape, x.shape, strict=True)])


def pad(x: Tensor, axis: int, before: int, after: int, fill: Operand = 0) -> Tensor:
    """Pads one axis with `fill`. A negative amount crops."""
    x = slice_axis(x, axis, max(-before, 0), x.shape[axis] - max(-after, 0))

    def border(count: int) -> list[Tensor]:
        return [expand(x.as_tensor(fill), replace_axis(x.shape, axis, count))] if count > 0 else []

    return concat([*border(before), x, *border(after)], axis)
