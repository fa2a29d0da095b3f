"""Lowering rules for the Gather operators and ReverseSequence, and helpers for run-time indexing.

A gather is a Map whose Load has an offset. Indices from the model's tensors are bounds-checked.
"""

import functools
from collections.abc import Mapping

import numpy as np

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import (
    Builder,
    UnsupportedError,
    allocate,
    constant,
    unsupported_length,
)
from glowbridge.backends.builtin.ir.expressions import ADD, Expr, Literal, Load, load, position
from glowbridge.backends.builtin.ir.narrow_constant import NarrowConstant
from glowbridge.backends.builtin.ir.primitives import CheckRange, Lookup
from glowbridge.backends.builtin.ir.views import FLOAT, INT32, View, is_static
from glowbridge.backends.builtin.lower.rules.layer import Layer, invalid_layer, rule
from glowbridge.core.arrays import Array
from glowbridge.graph.lengths import lowest
from glowbridge.graph.network import lowest_index

# Up to this many evenly spaced runs of indices are copied as slices, without a table.
_MAX_RUNS = 4
# A Lookup's table is padded to whole vectors of rows, and each row may have a scale.
_FEWEST_ROWS, _LEAST_WIDTH = 16, 4


def checked_index(build: Builder, values: View, low: int, high: int) -> Expr:
    """Return `values` as int32, checked to lie in `low..high`: at once if they are constant."""
    if not values.is_constant:
        build.emit(CheckRange(values, low, high))
    elif values.size:
        least, most = int(values.array().min()), int(values.array().max())
        if least < lowest(low) or most > high:
            raise UnsupportedError(f"an index lies outside {low}..{high}", "Correct the model")
        build.require_at_most(low, least)
        build.require_at_most(most, high)
    return f.cast(load(values), INT32)


def wrapped_index(build: Builder, indices: View, length: int, low: int | None = None) -> Expr:
    """Return checked indices into an axis, where a negative one counts from its end."""
    index = checked_index(build, indices, -length if low is None else low, length - 1)
    return f.WHERE(f.LESS(index, 0), index + length, index)


def iota(length: int, axis: int, rank: int) -> Expr:
    """Return each element's own index along `axis`, in a tensor of `rank` axes."""
    if not is_static(length):
        later = rank - axis - 1
        return position((length, *[1] * later), (1, *[0] * later))
    return load(constant(np.arange(length, dtype=INT32)).expand_rank(rank - axis))


def locate(x: View, positions: Mapping[int, Expr]) -> tuple[View, Expr | None]:
    """Return `x` cut to index 0 on the given axes, and the offset from there to `positions`."""
    terms = [index * x.strides[axis] for axis, index in positions.items()]
    for axis in positions:
        x = x.narrow(axis, 0, 1)
    return x, functools.reduce(ADD, terms) if terms else None


def load_at(x: View, positions: Mapping[int, Expr]) -> Expr:
    """Read `x` at valid int32 `positions` along some axes. They broadcast against the rest."""
    axes = [(x.shape[axis], x.strides[axis]) for axis in positions]
    return Load(x.dtype, *locate(x, positions), axes[0] if len(axes) == 1 else None)


@rule("Gather", lengths=True)
def _gather(layer: Layer) -> View:
    build, x, indices, axis = layer.build, layer.input(0), layer.input(1), layer.axis(0)
    expanded, rows = indices.expand_rank(indices.rank + x.rank - axis - 1), x.shape[axis]
    index = wrapped_index(build, expanded, rows, lowest_index(layer.node, rows))
    if indices.is_constant:
        known = indices.array().reshape(-1)
        if is_static(rows) or known.min() >= 0:
            return build.reshape(take(build, x, known % int(rows), axis), layer.shape)
        if known.size == 1:
            return build.reshape(x.at(axis, rows + known.item()), layer.shape)
    if narrow := _narrow_table(build, x, axis):
        return _look_up(build, narrow, x, axis, index, indices)
    others = [other for other in range(x.rank) if other != axis]
    table = x.quantized
    if table and (found := table.per_channel(others) or table.per_channel([axis])):
        return _gather_int8(build, found, axis, index, indices)
    if x.is_constant:
        build.embeddings.setdefault(x.shape, x)
    return _gather_rows(build, x, axis, index, indices)


def take(build: Builder, x: View, indices: Array, axis: int) -> View:
    """Select known, valid `indices` along `axis`, as `numpy.take` does."""
    parts: list[View] = []
    rest = indices
    while len(rest) and len(parts) < _MAX_RUNS:
        steps = np.diff(rest)
        step, first = int(steps[0]) if len(steps) else 1, int(rest[0])
        # This is the length of the evenly spaced run at the start.
        count = int(np.argmin(np.append(steps == step, False))) + 1
        if step:
            parts.append(x.narrow(axis, first, count, step))
        else:
            parts.append(x.at(axis, first).insert_axis(axis, count))
        rest = rest[count:]
    if not len(rest):
        return build.concat(parts, axis)
    table = constant(indices.astype(INT32))
    return _gather_rows(build, x, axis, load(table.expand_rank(x.rank - axis)), table)


def _rows_at(x: View, axis: int, index: Expr, indices: View) -> Load:
    """Return the Load of `x` at `index` along `axis`, which the axes of `indices` replace."""
    first_row = x.at(axis, 0)
    for length in reversed(indices.shape):
        first_row = first_row.insert_axis(axis, length)
    return Load(x.dtype, first_row, index * x.strides[axis], (x.shape[axis], x.strides[axis]))


def _narrow_table(build: Builder, x: View, axis: int) -> View | None:
    """Return `x` as (rows, width), if it is a table that can stay in 4, 8 or 16 bits."""
    if not (x.is_constant and x.is_static and x.dtype == FLOAT and x.shape[axis] >= _FEWEST_ROWS):
        return None
    table = build.reshape(x.move_axis(axis, 0), (x.shape[axis], x.size // x.shape[axis]))
    if table.shape[1] < _LEAST_WIDTH or not table.move_axis(0, 1).narrow_matrix():
        return None
    build.narrow_tables.append(table := build.tied_table(table) or table)
    return table


def _look_up(build: Builder, table: View, x: View, axis: int, index: Expr, indices: View) -> View:
    row_shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    unit_axes = [1] * (x.rank - axis - 1)
    valid = build.store(allocate((*indices.shape, *unit_axes), INT32), index)
    out = allocate((*indices.shape, table.shape[1]), FLOAT)
    build.emit(Lookup(out, table, valid.permute(range(indices.rank))))
    rows, count = build.reshape(out, (*indices.shape, *row_shape)), indices.rank
    return rows.permute(
        [*range(count, count + axis), *range(count), *range(count + axis, rows.rank)]
    )


def _gather_int8(
    build: Builder, table: NarrowConstant, axis: int, index: Expr, indices: View
) -> View:
    """Gather from a quantized table, and dequantize only the rows that are read."""

    def rows(array: Array) -> Expr:
        if array.min() == array.max():
            return Literal(FLOAT, array.flat[0].item())
        return f.cast(_rows_at(constant(array), axis, index, indices), FLOAT)

    levels = _rows_at(constant(table.values), axis, index, indices)
    values = (f.cast(levels, FLOAT) - rows(table.zero_point)) * rows(table.scale)
    return build.store(allocate(levels.view.shape, FLOAT), values)


def _gather_rows(build: Builder, x: View, axis: int, index: Expr, indices: View) -> View:
    rows = _rows_at(x, axis, index, indices)
    # The result keeps the layout of `x`, with the axes of the indices in place of `axis`.
    order: list[int] = []
    for old in x.memory_order:
        shifted = [old if old < axis else old + indices.rank - 1]
        order += range(axis, axis + indices.rank) if old == axis else shifted
    return build.store(allocate(rows.view.shape, x.dtype, order), rows)


def locate_elements(layer: Layer, x: View, indices: View) -> tuple[View, Expr | None]:
    """Return the view and offset at which GatherElements reads and ScatterElements writes."""
    axis = layer.axis(0)
    others = [other for other in range(x.rank) if other != axis]
    if indices.rank != x.rank or any(lowest(indices.shape[a]) > x.shape[a] for a in others):
        raise invalid_layer(f"its indices {indices.shape} don't fit its data {x.shape}")
    for other in others:
        layer.build.require_at_most(indices.shape[other], x.shape[other])
        x = x.narrow(other, 0, indices.shape[other])
    low = lowest_index(layer.node, x.shape[axis])
    first, offset = locate(x, {axis: wrapped_index(layer.build, indices, x.shape[axis], low)})
    return first.broadcast(indices.shape), offset


def locate_slices(
    build: Builder, x: View, indices: View, batch_axes: int = 0
) -> tuple[View, Expr | None]:
    """Return the view and offset at which GatherND reads and ScatterND writes."""
    *outer, count = indices.shape
    if not is_static(count):
        raise unsupported_length([count], "the number of axes that it indexes can't be {}")
    batch, indexed = tuple(outer[:batch_axes]), range(batch_axes, batch_axes + count)
    if batch_axes < 0 or indexed.stop > x.rank or batch != x.shape[:batch_axes]:
        raise invalid_layer(f"its indices {indices.shape} don't fit its data {x.shape}")
    rank = len(outer) + x.rank - indexed.stop
    positions = {
        axis: wrapped_index(build, indices.at(-1, i).expand_rank(rank), x.shape[axis])
        for i, axis in enumerate(indexed)
    }
    first, offset = locate(x, positions)
    first = first.permute([axis for axis in range(x.rank) if axis not in indexed])
    for length in reversed(outer[batch_axes:]):
        first = first.insert_axis(batch_axes, length)
    return first, offset


@rule("GatherElements", "GatherND", lengths=True)
def _gather_each(layer: Layer) -> View:
    build, x, indices = layer.build, layer.input(0), layer.input(1)
    if layer.node.op_type == "GatherND":
        first, offset = locate_slices(build, x, indices, layer.attribute("batch_dims", 0))
    else:
        first, offset = locate_elements(layer, x, indices)
    return build.store(allocate(first.shape, x.dtype), Load(x.dtype, first, offset))


@rule("ReverseSequence", lengths=True)
def _reverse_sequence(layer: Layer) -> View:
    x, lengths = layer.input(0), layer.input(1)
    time, batch = layer.attribute("time_axis", 0), layer.attribute("batch_axis", 1)
    if {time, batch} != {0, 1} or lengths.shape != (x.shape[batch],):
        raise invalid_layer(
            f"its axes and its lengths {lengths.shape} don't fit its input {x.shape}"
        )
    length = checked_index(layer.build, lengths.expand_rank(x.rank - batch), 0, x.shape[time])
    step = iota(x.shape[time], time, x.rank)
    source = f.WHERE(f.LESS(step, length), length - step - 1, step)
    return layer.build.store(allocate(x.shape, x.dtype, x.memory_order), load_at(x, {time: source}))
