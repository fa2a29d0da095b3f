"""Continues a tensor that is as long as the signal, but doesn't come from it, to any length.

Exports hold such constants, for example the window envelope of an inverse STFT, or the count by
which a running mean divides.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.values import constant, input_shape, required
from glowbridge.normalize.stream.layers import Time, cannot_stream


@dataclass(frozen=True)
class Steady:
    """The same at every position. One position is `source`, expanded to `shape`."""

    source: ir.Value
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Ramp:
    """Whole numbers that grow by `slope` at each position."""

    first: Array
    slope: Array

    def start(self, axis: int, count: int) -> Array:
        """Returns the first `count` positions."""
        positions = np.arange(count).reshape(-1, *[1] * (self.first.ndim - axis - 1))
        return np.asarray(self.first + self.slope * positions, self.first.dtype)


@dataclass(frozen=True)
class Periodic:
    """`table` holds `head` positions, then one period, and then the last `tail` positions."""

    table: Array
    head: int
    tail: int

    def start(self, axis: int, count: int) -> Array:
        """Returns the first `count` positions of a signal whose end is far off."""
        rows, period = np.arange(count), self.table.shape[axis] - self.head - self.tail
        repeated: Array = np.minimum(rows, self.head + (rows - self.head) % period)
        return self.table.take(repeated, axis)


Pattern = Steady | Ramp | Periodic


def are_close(a: Array, b: Array) -> Array:
    """Compares elements. The same sum may be rounded differently at another position."""
    if a.dtype.kind != "f":
        return np.asarray(a == b)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.isclose(a, b, rtol=2e-6, atol=2e-7 * scale, equal_nan=True)


def pattern_of(value: ir.Value, axis: int, time: Time, period: int) -> Pattern:
    """Returns how `value` goes on along `axis`, or raises `Refusal`."""
    content = constant_of(value)
    if content is None:
        return _before_repeating(value, axis)
    first = content.take([0], axis)
    if (content == first).all():
        return Steady(constant(first), first.shape)
    rows = np.moveaxis(content, axis, 0).reshape(content.shape[axis], -1)
    if time.folded == 1 and rows.dtype != bool and len(rows) > 2:
        steps = np.diff(rows, axis=0)
        if (steps == steps[0]).all() and (rows == np.round(rows)).all():
            return Ramp(first, content.take([1], axis) - first)
    if time.folded == 1 and len(rows) > 2 * period:
        same = np.ravel(np.isclose(rows[:-period], rows[period:], rtol=1e-6, atol=0).all(axis=1))
        breaks, middle = np.flatnonzero(~same), len(same) // 2
        head = int(breaks[breaks <= middle].max(initial=-1)) + 1
        stop = int(breaks[breaks >= middle].min(initial=len(same)))
        if stop - head >= max(period, len(same) // 3):
            kept = [*range(head + period), *range(stop + period, len(rows))]
            return Periodic(content.take(kept, axis), head, len(same) - stop)
    raise cannot_stream("it reads a constant with its own value for each position in time")


def _before_repeating(value: ir.Value, axis: int) -> Steady:
    """Finds one position of a value that an Expand or a Tile repeats along `axis`."""
    whole, node = shape_of(value), value.producer()
    shape = tuple(1 if at == axis else size for at, size in enumerate(whole))
    if shape == whole:
        return Steady(value, shape)
    if node is not None and node.op_type in ("Expand", "Tile"):
        sizes = zip(reversed(input_shape(node)), reversed(shape), strict=False)
        if all(given in (1, wanted) for given, wanted in sizes):
            return Steady(required(node.inputs[0]), shape)
    raise Refusal(
        f"it can't stream, since its input {value.name!r} is as long as the signal, but comes "
        "from no streamed input",
        "If it comes from an input that has time too, add --stream for that one",
    )
