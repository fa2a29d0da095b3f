"""The lowering rule for GridSample.

The positions and weights of each axis's taps are computed once for a grid point, and are then used
for all of its channels.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import UnsupportedError, allocate, constant
from glowbridge.backends.builtin.ir.expressions import ADD, SUBTRACT, Expr, Literal, load
from glowbridge.backends.builtin.ir.views import INT32, DType, View
from glowbridge.backends.builtin.lower.rules.gather import load_at
from glowbridge.backends.builtin.lower.rules.layer import Layer, rule
from glowbridge.backends.builtin.lower.rules.resize import cubic
from glowbridge.backends.builtin.lower.rules.windows import contiguous_channels
from glowbridge.graph.lengths import maximum

# These are the taps' distances from the rounded coordinate.
_OFFSETS = {"linear": (0, 1), "nearest": (0,), "cubic": (-1, 0, 1, 2)}
_CUBIC_A = -0.75


@dataclass(frozen=True)
class _Tap:
    position: Expr
    weight: Expr | None
    inside: Expr | None  # Where this is false, the tap reads zero.


@rule("GridSample", lengths=True)
def _grid_sample(layer: Layer) -> View:
    x, grid = layer.float_input(0), layer.float_input(1)
    if x.rank > 5 or not x.size:
        raise UnsupportedError(f"it samples from 1 to 3 axes, not the shape {x.shape}")
    layer.build.require_at_most(1, math.prod(x.shape[2:]))
    x = contiguous_channels(layer.build, x.move_axis(1, -1))
    # The grid lists the innermost axis first.
    axes = range(1, x.rank - 1)
    taps = [_taps(layer, grid.at(-1, axes[-1] - axis), x.shape[axis], x.dtype) for axis in axes]
    out = allocate((*grid.shape[:-1], x.shape[-1]), x.dtype)
    return layer.build.store(out, _interpolate(x, taps, {})).move_axis(-1, 1)


def _interpolate(x: View, taps: Sequence[Sequence[_Tap]], fixed: Mapping[int, Expr]) -> Expr:
    """Interpolate along the axes that come after those whose positions are `fixed`."""
    if len(fixed) == len(taps):
        return load_at(x, fixed)
    terms = []
    for tap in taps[len(fixed)]:
        value = _interpolate(x, taps, {**fixed, 1 + len(fixed): tap.position})
        value = f.WHERE(tap.inside, value, 0) if tap.inside else value
        terms.append(value * tap.weight if tap.weight else value)
    return functools.reduce(ADD, terms)


def _taps(layer: Layer, coordinates: View, length: int, dtype: DType) -> list[_Tap]:
    """Return the input positions that each grid point reads along one axis, with weights."""
    mode, corners = layer.choice("mode", list(_OFFSETS)), layer.attribute("align_corners", 0)
    padding = layer.choice("padding_mode", ("zeros", "border", "reflection"))
    offsets = constant(np.array(_OFFSETS[mode], dtype))

    def for_each_tap(expr: Expr) -> list[Expr]:
        table = layer.build.map(expr, (*coordinates.shape, offsets.size))
        return [load(table.slice(-1, range(tap, tap + 1))) for tap in range(offsets.size)]

    unit = f.cast(load(coordinates.insert_axis(-1)), dtype) + 1
    at = unit / 2 * (length - 1) if corners else (unit * length - 1) / 2
    base = f.ROUND(at) if mode == "nearest" else f.FLOOR(at)
    position = base + load(offsets)
    distance = f.ABS(at - base - load(offsets))
    weights: Sequence[Expr | None] = [None] * offsets.size
    inside = weights
    if mode == "linear":
        weights = for_each_tap(SUBTRACT(1, distance))
    elif mode == "cubic":
        weights = for_each_tap(f.WHERE(f.LESS(distance, 1), *cubic(distance, _CUBIC_A)))
    if padding == "zeros":
        inside = for_each_tap(f.AND(f.LESS_OR_EQUAL(0, position), f.LESS(position, length)))
    elif padding == "reflection":
        period = maximum(2 * (length - 1), 1) if corners else 2 * length
        position = f.modulo(position, Literal(dtype, period))
        mirrored = SUBTRACT(period - (not corners), position)
        position = f.WHERE(f.LESS(position, length), position, mirrored)
    # They are clamped as integers, so that not even a NaN reads out of bounds.
    positions = for_each_tap(f.clip(f.cast(position, INT32), 0, length - 1))
    return list(map(_Tap, positions, weights, inside))
