"""Lowering rules for the operators that write at computed positions, with the Scatter primitive.

They are ScatterElements, ScatterND, TensorScatter, MaxUnpool and Col2Im.
"""

import math
from collections.abc import Callable

import numpy as np

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import Builder, UnsupportedError, allocate
from glowbridge.backends.builtin.ir.primitives import Scatter
from glowbridge.backends.builtin.ir.views import BOOL, DOUBLE, INT32, INT64, Shape, View
from glowbridge.backends.builtin.lower.rules import gather
from glowbridge.backends.builtin.lower.rules.layer import Layer, invalid_layer, rule
from glowbridge.backends.builtin.lower.rules.windows import unfold
from glowbridge.core.arrays import Array
from glowbridge.graph.windows import per_axis, unpadded_windows

# Given the result, a locator returns where the updates go: Scatter's `target` and `offset`.
_Locator = Callable[[View], tuple[View, e.Expr | None]]

_REDUCTIONS = {"none": None, "add": e.ADD, "mul": e.MULTIPLY, "max": f.MAX, "min": f.MIN}
_ON_BOOLS = {"none": None, "add": f.OR, "mul": f.AND, "max": f.OR, "min": f.AND}


def scatter(
    build: Builder,
    out: View,
    initial: e.Expr | None,
    where: _Locator,
    update: e.Expr,
    combine: e.Operation | None = None,
) -> View:
    """Emit a Scatter into `out`, broadcasting its expressions, and return `out`."""
    target, offset = where(out)

    def broadcast(expr: e.Expr, shape: Shape) -> e.Expr:
        return e.replace_views(expr, lambda view: view.broadcast(shape))

    if target.size:
        offset, update = offset and broadcast(offset, target.shape), broadcast(update, target.shape)
        initial = initial and broadcast(initial, out.shape)
        build.emit(Scatter(out, initial, target, offset, update, combine))
    elif initial:
        build.store(out, initial)
    return out


@rule("ScatterElements", "ScatterND", lengths=True)
def _scatter(layer: Layer) -> View:
    build, (data, indices, updates) = layer.build, layer.inputs

    def where(out: View) -> tuple[View, e.Expr | None]:
        if layer.node.op_type == "ScatterND":
            target, offset = gather.locate_slices(build, out, indices)
        else:
            target, offset = gather.locate_elements(layer, out, indices)
        if target.shape != updates.shape:
            raise invalid_layer(f"its updates have the shape {updates.shape}, not {target.shape}")
        return target, offset

    def combined(initial: e.Expr, update: e.Expr, combine: e.Operation | None) -> View:
        return scatter(build, allocate(data.shape, update.dtype), initial, where, update, combine)

    reduction = layer.choice("reduction", [*_REDUCTIONS, "mean"])
    is_fixed = indices.is_constant and data.is_static
    if reduction == "none" and layer.node.op_type == "ScatterND" and is_fixed:
        where(data)  # This checks the shapes and the indices.
        if box := _as_box(indices.array(), data.shape):
            return _with_box_replaced(build, data, box, updates)
    if reduction != "mean":
        combine = (_ON_BOOLS if data.dtype == BOOL else _REDUCTIONS)[reduction]
        return combined(e.load(data), e.load(updates), combine)

    wide = INT64 if e.is_integer(data.dtype) else DOUBLE
    if data.dtype in (BOOL, INT64, np.uint64):
        raise UnsupportedError(f"it has no wider type to sum {data.dtype} in", "Cast its input")
    sums = e.load(combined(f.cast(e.load(data), wide), f.cast(e.load(updates), wide), e.ADD))
    counts = e.load(combined(e.Literal(wide, 1), e.Literal(wide, 1), e.ADD))
    if wide == INT64:
        sums -= f.modulo(sums, counts)
    return layer.map(f.cast(sums / counts, data.dtype))


def _as_box(indices: Array, shape: Shape) -> list[range]:
    """Return the slices that `indices` enumerate, or [] if they don't form a box.

    PyTorch exports `x[a:b, c:d] = y` as such a list of every position.
    """
    lengths = shape[: indices.shape[-1]]
    if not indices.size:
        return []
    listed = indices.reshape(-1, len(lengths)) % lengths
    first, extent = listed[0], listed[-1] - listed[0] + 1
    if extent.min() < 1 or math.prod(extent.tolist()) != len(listed):
        return []
    is_box = np.array_equal(listed - first, np.indices(extent).reshape(len(lengths), -1).T)
    return list(map(range, first.tolist(), (first + extent).tolist())) if is_box else []


def _with_box_replaced(build: Builder, data: View, box: list[range], updates: View) -> View:
    out = allocate(data.shape, data.dtype, data.memory_order)
    *borders, (inside, _) = zip(out.split_box(box), data.split_box(box), strict=True)
    return build.assemble(out, [*borders, (inside, build.reshape(updates, inside.shape))])


@rule("TensorScatter", lengths=True)
def _tensor_scatter(layer: Layer) -> View:
    cache, update = layer.input(0), layer.input(1)
    starts, axis = layer.optional_input(2), layer.axis(-2)
    room, count = cache.shape[axis], update.shape[axis] if update.rank == cache.rank else -1
    fits = 0 <= count <= room and cache.narrow(axis, 0, count).shape == update.shape
    if not fits or axis == 0 or (starts and starts.shape != cache.shape[:1]):
        raise invalid_layer(
            f"its update {update.shape} or its indices don't fit its cache {cache.shape}"
        )
    layer.build.require_at_most(count, room)
    place = gather.iota(count, axis, cache.rank)
    if starts and layer.choice("mode", ("linear", "circular")) == "circular":
        wrapped = f.modulo(e.load(starts.expand_rank(cache.rank)), e.Literal(INT64, room))
        start = f.cast(wrapped, INT32)
        place = f.modulo(place + start, e.Literal(INT32, room), fmod=1)
    elif starts:
        place += gather.checked_index(layer.build, starts.expand_rank(cache.rank), 0, room - count)

    def where(out: View) -> tuple[View, e.Expr | None]:
        first, offset = gather.locate(out, {axis: place})
        return first.broadcast(update.shape), offset

    out = allocate(cache.shape, cache.dtype)
    return scatter(layer.build, out, e.load(cache), where, e.load(update))


@rule("MaxUnpool")
def _max_unpool(layer: Layer) -> View:
    x, indices = layer.input(0), layer.input(1)
    if indices.shape != x.shape:
        raise invalid_layer(f"its indices {indices.shape} don't fit its input {x.shape}")
    flat = allocate([math.prod(layer.shape)], x.dtype)
    offset = gather.checked_index(layer.build, indices, 0, flat.size - 1)
    target = flat.at(0, 0).broadcast(x.shape)
    scatter(layer.build, flat, e.Literal(x.dtype, 0), lambda _: (target, offset), e.load(x))
    return layer.build.reshape(flat, layer.shape)


@rule("Col2Im")
def _columns_to_image(layer: Layer) -> View:
    build, columns, taps = layer.build, layer.input(0), layer.integers(2)
    (batch, channels, *image), rank = layer.shape, len(taps)
    windows, pads = unpadded_windows(layer.node, taps), per_axis(layer.node, "pads", 0, 2 * rank)
    if min(min(w.taps, w.stride, w.dilation) for w in windows) < 1 or min(pads) < 0:
        raise invalid_layer("its blocks, strides, dilations or pads are too small")
    padded = [n + pads[axis] + pads[rank + axis] for axis, n in enumerate(image)]
    blocks = [(n - w.span()) // w.stride + 1 for n, w in zip(padded, windows, strict=True)]
    if min(blocks) < 1 or columns.shape[1:] != (channels * math.prod(taps), math.prod(blocks)):
        raise invalid_layer(
            f"its input {columns.shape} is not the blocks of an image of {tuple(image)}"
        )

    out = allocate((batch, channels, *padded), columns.dtype)
    patches = unfold(build, out, dict(enumerate(windows, start=2)), (batch, channels, *blocks))
    target = patches.permute([0, 1, *range(2 + rank, patches.rank), *range(2, 2 + rank)])
    update = e.load(build.reshape(columns, target.shape))
    add = f.OR if out.dtype == BOOL else e.ADD
    scatter(build, out, e.Literal(out.dtype, 0), lambda _: (target, None), update, add)
    for axis, length in enumerate(image):
        out = out.slice(2 + axis, range(pads[axis], pads[axis] + length))
    return out
