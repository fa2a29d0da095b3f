"""Reading at positions that another tensor gives."""

import numpy as np

from glowbridge.backends.builtin import functions as f
from glowbridge.backends.builtin.builder import Builder, UnsupportedError, allocate, constant
from glowbridge.backends.builtin.expressions import Expr, Load, load
from glowbridge.backends.builtin.primitives import CheckRange
from glowbridge.backends.builtin.rules.layer import Layer, rule
from glowbridge.backends.builtin.views import View
from glowbridge.network import Array

# Up to this many evenly spaced runs of indices are copied as slices, without a table.
_MAX_RUNS = 4


@rule("Gather")
def _gather(layer: Layer) -> View:
    x, indices, axis = layer.input(0), layer.input(1), layer.axis(0)
    length = x.shape[axis]
    if indices.is_constant:
        known = indices.array()
        if known.min() < -length or known.max() >= length:
            raise UnsupportedError(f"an index lies outside its {length} rows", "Correct the model")
        return layer.build.reshape(
            take(layer.build, x, known.reshape(-1) % length, axis), layer.shape
        )
    layer.build.emit(CheckRange(indices, -length, length - 1))
    index = load(_along(indices, axis, x.rank))
    return _look_up(layer.build, x, axis, f.WHERE(f.LESS(index, 0), index + length, index), indices)


def take(build: Builder, x: View, indices: Array, axis: int) -> View:
    """The slices of `x` at a list of known, valid indices."""
    parts: list[View] = []
    rest = indices
    while len(rest) and len(parts) < _MAX_RUNS:
        steps = np.diff(rest)
        step, first = int(steps[0]) if len(steps) else 1, int(rest[0])
        count = int(np.argmin(np.append(steps == step, False))) + 1
        if step:
            parts.append(x.select(axis, range(first, first + count * step, step)))
        else:
            parts.append(x.at(axis, first).insert_axis(axis, count))
        rest = rest[count:]
    if not len(rest):
        return build.concat(parts, axis)
    table = constant(indices.astype(np.int32))
    return _look_up(build, x, axis, load(_along(table, axis, x.rank)), table)


def _along(indices: View, axis: int, rank: int) -> View:
    """`indices`, lined up to broadcast in place of `axis`."""
    for _ in range(axis + 1, rank):
        indices = indices.insert_axis(-1)
    return indices


def _look_up(build: Builder, x: View, axis: int, index: Expr, indices: View) -> View:
    first_row = x.at(axis, 0)
    for length in reversed(indices.shape):
        first_row = first_row.insert_axis(axis, length)
    order: list[int] = []
    for old in x.memory_order:
        shifted = [old if old < axis else old + indices.rank - 1]
        order += range(axis, axis + indices.rank) if old == axis else shifted
    out = allocate(first_row.shape, x.dtype, order)
    return build.store(out, Load(x.dtype, first_row, index * x.strides[axis]))
