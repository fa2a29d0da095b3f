"""The lowering rule for Resize.

It resamples one axis at a time, from tables of positions and weights that are computed here, at
compile time. `resize_lengths.py` computes those for run-time lengths.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import Builder, allocate, constant
from glowbridge.backends.builtin.ir.expressions import ADD, SUBTRACT, Expr, load
from glowbridge.backends.builtin.ir.views import FLOAT, INT32, View, is_static
from glowbridge.backends.builtin.lower.rules.gather import load_at
from glowbridge.backends.builtin.lower.rules.layer import Layer, invalid_layer, rule
from glowbridge.backends.builtin.lower.rules.resize_lengths import TIE, OpenAxis
from glowbridge.core.arrays import Array

_Number = TypeVar("_Number", Array, Expr)

_CROP = "tf_crop_and_resize"
_MAPPINGS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("align_corners", "asymmetric", _CROP),
)
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
# Up to this many taps are written out; the long filters of antialiasing are a loop.
_MAX_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class _Axis:
    index: int
    inputs: int
    scale: float
    sources: Array  # each output's coordinate in the input

    def nearest(self, rounding: str) -> View:
        """Return the input position of each output."""
        return constant(_ROUNDINGS[rounding](self.sources).clip(0, self.inputs - 1).astype(INT32))


def cubic(distance: _Number, a: float) -> tuple[_Number, _Number]:
    """Return the cubic filter's weight for a `distance` of up to 1, and for one from 1 to 2."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


@rule("Resize", lengths=True)
def _resize(layer: Layer) -> View:
    build, mode = layer.build, layer.choice("mode", ("nearest", "linear", "cubic"))
    x = layer.input(0) if mode == "nearest" else layer.float_input(0)
    mapping = layer.choice("coordinate_transformation_mode", _MAPPINGS)
    axes = _read_axes(layer, mapping)
    if mode == "nearest":
        rounding = layer.choice("nearest_mode", list(_ROUNDINGS))
        nearest = {axis.index: _along(axis.nearest(rounding), axis.index, x.rank) for axis in axes}
        x = build.store(allocate(layer.shape, x.dtype, x.memory_order), load_at(x, nearest))
    else:
        # The last pass is the largest, and along an outer axis it works on whole vectors.
        for axis in sorted(axes, key=lambda a: (a.scale > 1, abs(x.strides[a.index]))):
            x = _filter(build, x, axis.index, *_taps(layer, axis, mode))
    for axis in axes if mapping == _CROP else ():
        assert isinstance(axis, _Axis)
        table = constant((axis.sources < 0) | (axis.sources > axis.inputs - 1))
        outside = _along(table, axis.index, x.rank)
        x = layer.map(f.WHERE(outside, layer.attribute("extrapolation_value", 0.0), load(x)))
    return x


def _read_axes(layer: Layer, mapping: str) -> list[_Axis | OpenAxis]:
    """Return the axes that are resized or cropped."""
    shape = layer.input(0).shape
    if 0 in shape:
        raise invalid_layer("its input is empty")
    indices = [index % len(shape) for index in layer.attribute("axes", range(len(shape)))]
    scales = given = layer.constant(2)
    if scales is None:
        scales = np.divide([*map(int, layer.sizes(3))], [int(shape[index]) for index in indices])
        policy = layer.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
        if policy != "stretch":
            layer.require_static(*shape, *layer.shape, what="aspect ratio")
            scales[:] = scales.min() if policy == "not_larger" else scales.max()
    region = layer.constant(1) if mapping == _CROP else None
    region = np.repeat([0, 1], len(indices)) if region is None else region
    if region.size != 2 * len(indices) or not np.isfinite(region).all():
        raise invalid_layer(f"its region is {region.tolist()}")
    axes: list[_Axis | OpenAxis] = []
    for index, scale, bounds in zip(indices, scales, region.reshape(2, -1).T, strict=True):
        sizes, is_cropped = (shape[index], layer.shape[index]), bounds.tolist() != [0, 1]
        if scale == 1 and sizes[0] == sizes[1] and not is_cropped:
            continue
        if is_static(*sizes):
            sources = _sources(mapping, shape[index], layer.table_length(index), scale, bounds)
            axes.append(_Axis(index, shape[index], float(scale), sources.astype(np.float64)))
        else:
            layer.require_static(*sizes if mapping == _CROP else (), what="cropped axes")
            axes.append(OpenAxis(layer, index, None if given is None else float(scale), mapping))
    return axes


def _sources(mapping: str, inputs: int, outputs: int, scale: float, bounds: Array) -> Array:
    """Return the input coordinate of each output, by the coordinate transformation `mapping`."""
    # This is float32 as in ONNX Runtime, since rounding decides which of two neighbours is nearest.
    at, factor = np.arange(outputs, dtype=FLOAT), np.float32(scale)
    if mapping == "asymmetric":
        return np.asarray(at / factor)
    if mapping == "align_corners":
        return np.asarray(at * (inputs - 1) / max(outputs - 1, 1))
    if mapping == _CROP:
        start, end = bounds.astype(FLOAT)
        if outputs == 1:
            return np.array([(start + end) * (inputs - 1) / 2])
        return np.asarray(start * (inputs - 1) + at * (end - start) * (inputs - 1) / (outputs - 1))
    if mapping == "pytorch_half_pixel" and outputs == 1:
        return at
    if mapping == "half_pixel_symmetric":
        offset = inputs / 2 * (1 - outputs / (factor * inputs))
        return np.asarray(offset + (at.astype(np.float64) + 0.5) / factor - 0.5, FLOAT)
    return np.asarray((at + 0.5) / factor - 0.5)


def _taps(layer: Layer, axis: _Axis | OpenAxis, mode: str) -> tuple[View, View]:
    """Return the filter's input positions and weights, each of the shape (outputs, taps)."""
    # Antialiasing widens the filter by the factor by which the axis shrinks.
    shrink = min(axis.scale, 1) if layer.attribute("antialias", 0) else 1
    reach = int(np.ceil((1 if mode == "linear" else 2) / shrink))
    a = layer.attribute("cubic_coeff_a", -0.75)
    if isinstance(axis, OpenAxis):
        return axis.taps(reach, shrink, lambda distance: _weight(distance, mode, a))
    positions = np.floor(axis.sources)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = np.abs(positions - axis.sources[:, None]) * shrink
    if mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        weights = np.select([distance <= 1, distance < 2], cubic(distance, a))
    inside = positions.clip(0, axis.inputs - 1)
    if layer.attribute("exclude_outside", 0):
        weights *= inside == positions
    sums = weights.sum(axis=1, keepdims=True)
    weights = weights / np.where(sums == 0, 1, sums)
    return constant(inside.astype(INT32)), constant(weights.astype(layer.dtype))


def _weight(distance: Expr, mode: str, a: float) -> Expr:
    if mode == "linear":
        return f.relu(SUBTRACT(1, distance))
    near, far = cubic(distance, a)
    return f.WHERE(f.LESS_OR_EQUAL(distance, 1), near, f.WHERE(f.LESS(distance, 2), far, 0))


def _along(table: View, axis: int, rank: int) -> Expr:
    return load(table.expand_rank(rank - axis))


def _filter(build: Builder, x: View, axis: int, positions: View, weights: View) -> View:
    """Resample `x` along one axis."""

    def weighted(source: View, *tables: View) -> Expr:
        at, weight = (_along(build.contiguous(table), axis, source.rank) for table in tables)
        return load_at(source, {axis: at}) * weight

    (outputs, taps), before, after = weights.shape, x.shape[:axis], x.shape[axis + 1 :]
    if taps > _MAX_UNROLLED_TAPS:
        inner = axis + 1
        term = weighted(x.insert_axis(inner), positions, weights)
        return build.reduce(ADD, 0, term, (*before, outputs, taps, *after), [inner]).at(inner, 0)
    terms = [weighted(x, positions.at(1, tap), weights.at(1, tap)) for tap in range(taps)]
    out = allocate((*before, outputs, *after), x.dtype, x.memory_order)
    return build.store(out, functools.reduce(ADD, terms))
