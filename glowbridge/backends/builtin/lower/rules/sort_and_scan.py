"""Lowering rules for TopK, ArgMax, ArgMin and Hardmax, and for CumSum and CumProd."""

import math

import numpy as np

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import Builder, allocate, constant
from glowbridge.backends.builtin.ir.expressions import ADD, MULTIPLY, SUBTRACT, Argument, load
from glowbridge.backends.builtin.ir.primitives import Scan, Sort
from glowbridge.backends.builtin.ir.views import FLOAT, INT32, INT64, View, is_static
from glowbridge.backends.builtin.lower.rules.gather import iota, load_at
from glowbridge.backends.builtin.lower.rules.layer import Layer, invalid_layer, rule
from glowbridge.graph.lengths import lowest, minimum

# From this size up, two vectorized reductions find an argmax faster than the scalar Sort.
_MIN_FOR_REDUCTIONS = 4096
_MAX_POSITION_TABLE = 1 << 16  # The reductions need a table of the axis's positions.


def _argsort(build: Builder, x: View, axis: int, count: int, descending: bool) -> View:
    """Return the indices of the first `count` elements along `axis`, in sorted order."""
    if lowest(count) > x.shape[axis]:
        raise invalid_layer(f"it asks for {count} of {x.shape[axis]} elements")
    build.require_at_most(count, x.shape[axis])
    rows = x.move_axis(axis, -1)
    shape = (*rows.shape[:-1], count)
    out = allocate(shape if is_static(*shape[1:]) else [math.prod(shape)], INT64)
    build.emit(Sort(out, rows, count, descending))
    return build.reshape(out, shape).move_axis(-1, axis)


def _arg_extreme_first(build: Builder, x: View, axis: int, largest: bool) -> View:
    """Return the index of the first maximum or minimum. NaN is the largest, as in Sort."""
    length = x.shape[axis]
    if x.dtype != FLOAT or x.size < _MIN_FOR_REDUCTIONS or length > _MAX_POSITION_TABLE:
        return _argsort(build, x, axis, 1, largest)
    build.require_at_most(1, length)
    combine, identity = (f.MAX, -math.inf) if largest else (f.CLAMP_MAX, math.inf)
    extreme = build.reduce(combine, identity, load(x), x.shape, [axis])
    matches = f.EQUAL(load(x), load(extreme))
    if largest:
        matches = f.OR(matches, f.NOT_EQUAL(load(x), load(x)))
    table = constant(np.arange(length, dtype=FLOAT)).narrow(0, 0, length)
    positions = load(table.expand_rank(x.rank - axis))
    candidates = f.WHERE(matches, positions, length)
    first = load(build.reduce(f.CLAMP_MAX, int(length), candidates, x.shape, [axis]))
    return build.map(f.cast(f.WHERE(f.LESS(first, length), first, 0), INT64), extreme.shape)


@rule("TopK", lengths=True)
def _top_k(layer: Layer) -> list[View]:
    x, axis, largest = layer.input(0), layer.axis(-1), bool(layer.attribute("largest", 1))
    indices = _argsort(layer.build, x, axis, layer.shape[axis], largest)
    return [layer.map(load_at(x, {axis: f.cast(load(indices), INT32)})), indices]


@rule("ArgMax", "ArgMin", lengths=True)
def _arg_extreme(layer: Layer) -> View:
    build, x, axis = layer.build, layer.input(0), layer.axis(0)
    from_end = layer.attribute("select_last_index", 0)
    is_max = layer.node.op_type == "ArgMax"
    found = _arg_extreme_first(build, x.flip(axis) if from_end else x, axis, is_max)
    if from_end:
        found = build.map(SUBTRACT(x.shape[axis] - 1, load(found)), found.shape)
    return build.reshape(found, layer.shape)


@rule("Hardmax", lengths=True)
def _hardmax(layer: Layer) -> View:
    x, axis = layer.input(0), layer.axis(-1)
    first = f.cast(load(_arg_extreme_first(layer.build, x, axis, largest=True)), INT32)
    return layer.map(f.cast(f.EQUAL(iota(x.shape[axis], axis, x.rank), first), x.dtype))


@rule("CumSum", "CumProd", lengths=True)
def _cumulative(layer: Layer) -> View:
    build, x, axes = layer.build, layer.input(0), layer.integers(1)
    if len(axes) != 1 or not -x.rank <= axes[0] < x.rank:
        raise invalid_layer(f"its input {x.shape} has no axis {axes}")
    combine, identity = (ADD, 0) if layer.node.op_type == "CumSum" else (MULTIPLY, 1)
    axis, reverse = axes[0] % x.rank, layer.attribute("reverse", 0)
    skipped = minimum(x.shape[axis], 1) if layer.attribute("exclusive", 0) else 0

    x = (x.flip(axis) if reverse else x).narrow(axis, 0, x.shape[axis] - skipped)
    out = allocate(x.shape, x.dtype, x.memory_order)
    rows = out.move_axis(axis, -1), x.move_axis(axis, -1)
    build.emit(Scan(*rows, combine, expr=Argument(x.dtype)))
    margins = [(skipped if other == axis else 0, 0) for other in range(x.rank)]
    out = build.pad(out, margins, constant(np.array(identity, x.dtype)))
    return out.flip(axis) if reverse else out
