"""Glow rules for the gathers, the scatters and OneHot. Run-time indices are checked by guards."""

import math

import numpy as np

from glowbridge.backends.glow import ops
from glowbridge.backends.glow.rules.layer import Layer, computed_at_run_time, rule, unsupported
from glowbridge.backends.glow.tensor import INT, Tensor


def _look_up(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    known = indices.content
    return ops.gather(x, axis, indices) if known is None else ops.take(x, axis, known)


@rule("Gather")
def _gather(layer: Layer) -> Tensor:
    x, axis = layer.input(0), layer.axis(0)
    return _look_up(x, axis, layer.checked_indices(layer.input(1), x.shape[axis]))


def _element_positions(layer: Layer) -> Tensor:
    """Converts indices along one axis into positions in the flattened data."""
    x, indices, axis = layer.input(0), layer.input(1), layer.axis(0)
    # An index counts from the element that is first along `axis`, at the same other coordinates.
    first_along_axis = tuple(map(slice, ops.replace_axis(indices.shape, axis, 1)))
    stride = math.prod(x.shape[axis + 1 :])
    offsets = layer.checked_indices(indices, x.shape[axis]) * stride
    return offsets + ops.positions(x)[first_along_axis]


def _row_positions(layer: Layer) -> tuple[Tensor, int]:
    """Converts each tuple of indices into a row of the data, and returns the row count too."""
    x, tuples, batch_rank = layer.input(0), layer.input(1), layer.attribute("batch_dims", 0)
    count = math.prod(x.shape[:batch_rank])
    batch_shape = x.shape[:batch_rank] + (1,) * (tuples.rank - batch_rank)
    rows = tuples.as_tensor(np.arange(count).reshape(batch_shape))
    for place, length in enumerate(x.shape[batch_rank : batch_rank + tuples.shape[-1]]):
        indices = ops.slice_axis(tuples, tuples.rank - 1, place, place + 1)
        rows, count = rows * length + layer.checked_indices(indices, length), count * length
    return rows, count


@rule("GatherElements")
def _gather_elements(layer: Layer) -> Tensor:
    x = layer.input(0)
    return _look_up(x.reshape([x.size]), 0, _element_positions(layer))


@rule("GatherND")
def _gather_rows(layer: Layer) -> Tensor:
    x, (rows, count) = layer.input(0), _row_positions(layer)
    return _look_up(x.reshape((count, x.size // count)), 0, rows)


@rule("ScatterElements", "ScatterND")
def _scatter(layer: Layer) -> Tensor:
    """Each row of the result is taken either from the data or from the updates."""
    x, _, updates = layer.inputs
    if layer.attribute("reduction", "none") != "none":
        raise unsupported("a scatter that combines its updates")
    if not updates.size:
        return x
    by_rows = layer.node.op_type == "ScatterND"
    rows, count = _row_positions(layer) if by_rows else (_element_positions(layer), x.size)
    if rows.content is None:
        raise computed_at_run_time("indices")
    sources = np.arange(count)
    sources[rows.content.ravel()] = count + np.arange(rows.size)
    parts = [x.reshape((count, x.size // count)), updates.reshape((rows.size, x.size // count))]
    return ops.take(ops.concat(parts, 0), 0, sources)


@rule("OneHot")
def _one_hot(layer: Layer) -> Tensor:
    indices, values = layer.input(0), layer.input(2)
    axis = layer.attribute("axis", -1) % len(layer.shape)
    indices = indices.cast(INT).reshape(ops.replace_axis(layer.shape, axis, 1))
    classes = ops.along_axis(np.arange(layer.shape[axis]), axis, indices.rank)
    hot = indices.equals(classes) | indices.equals(classes - len(classes))
    return hot.where(ops.slice_axis(values, 0, 1, 2), ops.slice_axis(values, 0, 0, 1))
