"""The IR's tensors: flat buffers, and strided views of them as in NumPy.

A transpose, slice or broadcast only makes a new view, so it moves no data and emits no code.

A view's shape and offset may hold an `Extent`, which is known only at run time. Its strides and its
buffer's size are always plain numbers, made for the upper bounds.
"""

import builtins
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, Literal

import numpy as np

from glowbridge.backends.builtin.ir.narrow_constant import NarrowConstant
from glowbridge.core.arrays import Array
from glowbridge.graph.half_floats import FEWEST_HALVES
from glowbridge.graph.lengths import Extent, lowest, maximum, minimum

DType = np.dtype[Any]
Shape = tuple[int, ...]
Role = Literal["activation", "constant", "input", "output", "length", "history", "iota"]
FLOAT: DType = np.dtype(np.float32)
DOUBLE: DType = np.dtype(np.float64)
HALF: DType = np.dtype(np.float16)
BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
UINT16: DType = np.dtype(np.uint16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)


def compute_type(dtype: DType) -> DType:
    """Return the type in which a tensor of `dtype` is computed. Float16 is widened."""
    return FLOAT if dtype == HALF else dtype


def is_static(*sizes: int) -> bool:
    """Return whether none of the sizes depends on a run-time length."""
    return not any(isinstance(size, Extent) for size in sizes)


def broadcast_shape(*shapes: Sequence[int]) -> Shape:
    """Like `numpy.broadcast_shapes`, but it keeps extents."""
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    lengths = [set(column) - {1} or {1} for column in columns]
    assert all(len(found) == 1 for found in lengths), shapes
    return tuple(found.pop() for found in reversed(lengths))


@dataclass(frozen=True)
class TapRuns:
    """The layout of a buffer that holds `count` positions for each tap of a dilated window.

    The runs start `pitch` positions apart, so nothing is written between shorter ones.
    """

    taps: int
    pitch: int
    count: int
    width: int  # the elements of one position

    def parts(self, view: "View", axis: int) -> list["View"]:
        """Return the runs before the last, along a new first axis, and then the last."""
        early = view.narrow(axis, 0, minimum(self.count, self.pitch))
        strides = self.pitch * view.strides[axis], *early.strides
        early = replace(early, shape=(self.taps - 1, *early.shape), strides=strides)
        return [early, view.narrow(axis, (self.taps - 1) * self.pitch, self.count)]


@dataclass(eq=False)
class Buffer:
    """A flat array. One primitive writes each element, before any other reads it.

    A "length" is the int32 in the mutable region that holds a run-time length. An "iota" takes no
    memory: its element `i` is the number `i`, and only a Load may read it. A "history" is a
    stream's ring buffer or its cursor, which a step reads first and then updates in place.
    """

    dtype: DType
    size: int
    role: Role = "activation"
    name: str | None = None  # Only inputs, outputs and lengths have one.
    data: Array | None = None  # A constant's elements, flat and contiguous.
    # A quantized constant has no `data`. These are the arrays of its `NarrowConstant`, as views of
    # one shape whose row-major order is the order of this buffer.
    narrow_parts: "Sequence[View]" = ()
    narrow_bits: int = 8
    alias_of: "Buffer | None" = None  # For a cache's output, the input that it updates in place.
    used: int | None = None  # If its tensor has run-time lengths, the number of elements in use.
    tap_runs: TapRuns | None = None  # It is set if a short step leaves gaps among those.

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class View:
    """A tensor whose element `index` lies at `offset + dot(index, strides)` in the buffer."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: int = 0

    def __post_init__(self) -> None:
        # An axis of length 1 always gets a stride of 0, so that equal views compare equal.
        pairs = zip(self.shape, self.strides, strict=True)
        object.__setattr__(self, "strides", tuple(0 if n == 1 else step for n, step in pairs))

    @staticmethod
    def dense(buffer: Buffer, shape: Sequence[int], order: Sequence[int] | None = None) -> "View":
        """Return a view of all of `buffer`, with the axes laid out in `order`, outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = step
            step *= int(shape[axis])
        return View(buffer, tuple(shape), tuple(strides))

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def footprint(self) -> int:
        """The number of elements that it reads, not counting broadcast repeats."""
        return math.prod(n for n, step in zip(self.shape, self.strides, strict=True) if step)

    @property
    def is_constant(self) -> bool:
        """Whether its elements are known at compile time. Their repeats may be dynamic."""
        return self.buffer.role == "constant" and is_static(self.offset, self.footprint)

    @property
    def is_static(self) -> bool:
        return is_static(self.offset, *self.shape)

    @property
    def at_bound(self) -> "View":
        """The view with each axis at its upper bound, from the same first element."""
        return self if self.is_static else replace(self, shape=tuple(map(int, self.shape)))

    @property
    def quantized(self) -> NarrowConstant | None:
        """The elements of a quantized constant, as the model stores them."""

        def select(part: View) -> Array:
            found = part.compose(self)
            return found.array() if found else self._strided(part.array().flatten())

        if not (self.buffer.narrow_parts and self.is_constant):
            return None
        values, zero_point, scale = map(select, self.buffer.narrow_parts)
        return NarrowConstant(values, zero_point, scale, self.buffer.narrow_bits)

    @property
    def is_narrow(self) -> bool:
        """Whether it is a quantized constant, or one that 16 bits hold exactly."""
        return self._is_weights and (bool(self.buffer.narrow_parts) or self._halves() is not None)

    def narrow_matrix(self) -> NarrowConstant | None:
        """Return weights of (depth, columns) in blocks along the depth, if they can stay narrow."""
        if not self._is_weights:
            return None
        return quantized.in_blocks() if (quantized := self.quantized) else self._halves()

    @property
    def _is_weights(self) -> bool:
        return self.is_constant and self.is_static and self.dtype == FLOAT and self.size > 0

    def _halves(self) -> NarrowConstant | None:
        is_worth_it = self.size >= FEWEST_HALVES and self.footprint == self.size
        return NarrowConstant.of_halves(self.array()) if is_worth_it else None

    @property
    def memory_order(self) -> Shape:
        """The axes from outermost to innermost. An axis with a stride of 0 keeps its place."""
        moving = [axis for axis in range(self.rank) if self.strides[axis]]
        ordered = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(ordered) if self.strides[axis] else axis for axis in range(self.rank))

    def runs(self, axes: Iterable[int] | None = None) -> list[tuple[int, int]]:
        """Return (length, stride) for each of `axes`, after merging those that one stride can walk.

        Axes of length 1 are left out. A dynamic axis starts a run, unless it is broadcast.
        """
        merged: list[tuple[int, int]] = []
        for axis in range(self.rank) if axes is None else axes:
            length, stride = self.shape[axis], self.strides[axis]
            if length == 1:
                continue
            if merged and merged[-1][1] == length * stride:
                length *= merged.pop()[0]
            merged.append((length, stride))
        return merged

    def pitch(self, axes: Iterable[int]) -> int | None:
        """Return the single stride that walks `axes` in order, or None if there is none."""
        runs = self.runs(axes)
        return None if len(runs) > 1 else runs[0][1] if runs else 0

    @property
    def is_contiguous(self) -> bool:
        return self.size <= 1 or self.pitch(range(self.rank)) == 1

    @property
    def is_row_major(self) -> bool:
        """Whether it is contiguous, apart from the gaps that run-time lengths leave."""
        return self.at_bound.is_contiguous

    @property
    def covers_buffer(self) -> bool:
        """Whether it holds each element that its buffer uses exactly once."""
        buffer = self.buffer
        return (
            self.at_bound.size == buffer.size
            and self.size == (buffer.used or buffer.size)
            and self.permute(self.memory_order).is_row_major
        )

    def permute(self, order: Sequence[int]) -> "View":
        shape = tuple(self.shape[axis] for axis in order)
        return replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in order))

    def move_axis(self, source: int, destination: int) -> "View":
        order = [axis for axis in range(self.rank) if axis != source % self.rank]
        order.insert(destination % self.rank, source % self.rank)
        return self.permute(order)

    def slice(self, axis: int, indices: range) -> "View":
        """Select `indices` along `axis`. A range can't hold an extent; `narrow` takes those."""
        if indices and not is_static(self.shape[axis]):
            assert max(indices[0], indices[-1]) < lowest(self.shape[axis]), (self.shape, indices)
        return self.narrow(axis, indices.start, len(indices), indices.step)

    def narrow(self, axis: int, first: int, count: int, step: int = 1) -> "View":
        """Select `count` indices along `axis`, from `first` on."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, self.strides[axis] * step
        offset = self.offset + (first * self.strides[axis] if count else 0)
        return View(self.buffer, tuple(shape), tuple(strides), offset)

    def at(self, axis: int, index: int) -> "View":
        """Select one index along `axis`, and remove that axis."""
        others = [other for other in range(self.rank) if other != axis % self.rank]
        return self.narrow(axis, index, 1).permute(others)

    def split_box(self, box: Sequence[range | builtins.slice]) -> list["View"]:
        """Partition the view into the borders before and after `box` on each axis, then the box."""
        borders, inside = [], self
        for axis, kept in enumerate(box):
            borders.append(inside.narrow(axis, 0, kept.start))
            borders.append(inside.narrow(axis, kept.stop, maximum(self.shape[axis] - kept.stop, 0)))
            inside = inside.narrow(axis, kept.start, kept.stop - kept.start)
        return [*borders, inside]

    def flip(self, axis: int) -> "View":
        return self.narrow(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def insert_axis(self, axis: int, length: int = 1) -> "View":
        """Add an axis along which the view is broadcast."""
        axis %= self.rank + 1
        shape = (*self.shape[:axis], length, *self.shape[axis:])
        return replace(self, shape=shape, strides=(*self.strides[:axis], 0, *self.strides[axis:]))

    def expand_rank(self, rank: int) -> "View":
        """Append axes of length 1 up to `rank`, so that its own axes broadcast from the front."""
        added = rank - self.rank
        return replace(self, shape=self.shape + (1,) * added, strides=self.strides + (0,) * added)

    def broadcast(self, shape: Sequence[int]) -> "View":
        assert broadcast_shape(self.shape, shape) == tuple(shape), (self.shape, shape)
        strides = (0,) * (len(shape) - self.rank) + self.strides
        return replace(self, shape=tuple(shape), strides=strides)

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """Return a view in the new shape, or None if that would take a copy."""
        if not is_static(*self.shape, *shape):
            return self._split_runs(shape)
        assert math.prod(shape) == self.size, (self.shape, shape)
        return self.compose(View.dense(self.buffer, shape))

    def _split_runs(self, shape: Sequence[int]) -> "View | None":
        """Reshape by cutting each run into new axes, of which only the first may be dynamic."""
        runs, strides, inner = self.runs() or [(1, 0)], [], 1
        for length in reversed(shape):
            strides.append(0 if length == 1 else inner * runs[-1][1])
            inner *= length
            if len(runs) > 1 and inner == runs[-1][0]:
                runs, inner = runs[:-1], 1
        if self.size and (len(runs) > 1 or not is_static(*strides)):
            return None
        return View(self.buffer, tuple(shape), tuple(map(int, reversed(strides))), self.offset)

    def compose(self, outer: "View") -> "View | None":
        """Return what `outer` would see if its buffer were a row-major copy of this view.

        This lets a reader skip that copy. The result is None if strides can't express it, which is
        when an axis of `outer` crosses from one of this view's `runs` into the next. The copy has
        the strides of the upper bounds, as every buffer does.
        """
        if outer.size == 0:
            return replace(outer, buffer=self.buffer)
        if not is_static(outer.offset):
            return None
        runs = self.at_bound.runs() or [(1, 0)]
        # One move along a run skips this many elements of the row-major copy.
        spans = [math.prod(length for length, _ in runs[i + 1 :]) for i in range(len(runs))]
        start = [int(i) for i in np.unravel_index(outer.offset, [length for length, _ in runs])]
        # These track the range of indices that `outer` reaches within each run.
        least, highest = list(start), list(start)
        strides = []
        for length, stride in zip(outer.at_bound.shape, outer.strides, strict=True):
            run = next((i for i, span in enumerate(spans) if span <= abs(stride)), len(runs) - 1)
            step, remainder = divmod(stride, spans[run])
            (highest if step > 0 else least)[run] += step * (length - 1)
            if remainder or least[run] < 0 or highest[run] >= runs[run][0]:
                return None
            strides.append(step * runs[run][1])
        offset = self.offset + sum(i * stride for i, (_, stride) in zip(start, runs, strict=True))
        return View(self.buffer, outer.shape, tuple(strides), offset)

    def array(self) -> Array:
        """Return a constant's elements. Only a quantized one is copied, to dequantize it."""
        if quantized := self.quantized:
            return quantized.dequantize()
        assert self.buffer.data is not None and self.is_constant
        return self._strided(self.buffer.data)

    def _strided(self, flat: Array) -> Array:
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, strides)
