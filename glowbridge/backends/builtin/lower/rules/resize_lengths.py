"""Resize's tables for an axis with a run-time length, which the bundle computes in each run.

They follow the same formulas, in the same precision, as the constant tables of `resize.py`.
"""

from collections.abc import Callable

import numpy as np

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import constant
from glowbridge.backends.builtin.ir.expressions import ADD, SUBTRACT, Expr, Literal, load
from glowbridge.backends.builtin.ir.views import DOUBLE, FLOAT, INT32, View
from glowbridge.backends.builtin.lower.rules.gather import iota
from glowbridge.backends.builtin.lower.rules.layer import Layer
from glowbridge.graph.lengths import maximum

TIE = 1e-6  # A coordinate this near to halfway is a tie that rounding error has moved.


def _ceiling(x: Expr) -> Expr:
    return f.NEGATE(f.FLOOR(f.NEGATE(x)))


_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda at: _ceiling(at - 0.5 - TIE),
    "round_prefer_ceil": lambda at: f.FLOOR(at + 0.5 + TIE),
    "floor": f.FLOOR,
    "ceil": _ceiling,
}


class OpenAxis:
    """An axis whose input or output has a run-time length. Without a `scale`, their ratio is it."""

    def __init__(self, layer: Layer, index: int, scale: float | None, mapping: str) -> None:
        self._layer, self.index = layer, index
        self._inputs, self._outputs = layer.input(0).shape[index], layer.shape[index]
        self.scale = int(self._outputs) / int(self._inputs) if scale is None else scale
        if scale is None and layer.attribute("antialias", 0):
            layer.require_static(self._inputs, self._outputs, what="antialiasing")
        ratio = Literal(FLOAT, self._outputs) / self._inputs
        self._sources = self._coordinates(
            ratio if scale is None else Literal(FLOAT, scale), mapping
        )

    def _coordinates(self, factor: Expr, mapping: str) -> Expr:
        """Return each output's coordinate in the input, in the shape (outputs, 1)."""
        inputs, outputs = self._inputs, self._outputs
        at = f.cast(iota(outputs, 0, 2), FLOAT)
        if mapping == "asymmetric":
            return at / factor
        if mapping == "align_corners":
            return at * (inputs - 1) / maximum(outputs - 1, 1)
        if mapping == "half_pixel_symmetric":
            offset = SUBTRACT(1, Literal(FLOAT, outputs) / (factor * inputs)) * inputs / 2
            centred = (f.cast(at, DOUBLE) + 0.5) / f.cast(factor, DOUBLE) - 0.5
            return f.cast(f.cast(offset, DOUBLE) + centred, FLOAT)
        centred = (at + 0.5) / factor - 0.5
        if mapping == "pytorch_half_pixel":
            return f.WHERE(f.EQUAL(Literal(INT32, outputs), 1), at, centred)
        return centred

    def nearest(self, rounding: str) -> View:
        """Return the input position of each output."""
        position = self._inside(_ROUNDINGS[rounding](f.cast(self._sources, DOUBLE)))
        return self._layer.build.map(position, (self._outputs, 1)).at(1, 0)

    def taps(self, reach: int, shrink: float, weigh: Callable[[Expr], Expr]) -> tuple[View, View]:
        """Return the filter's input positions and weights, each of the shape (outputs, taps)."""
        build, shape = self._layer.build, (self._outputs, 2 * reach)
        offsets = load(constant(np.arange(1 - reach, 1 + reach, dtype=FLOAT)))
        sources = load(build.map(self._sources, (self._outputs, 1)))
        positions = f.FLOOR(sources) + offsets
        weights, inside = weigh(f.ABS(positions - sources) * shrink), self._inside(positions)
        if self._layer.attribute("exclude_outside", 0):
            weights = f.WHERE(f.EQUAL(f.cast(inside, FLOAT), positions), weights, 0)
        sums = load(build.reduce(ADD, 0, weights, shape, [1]))
        normalized = f.cast(weights / f.WHERE(f.EQUAL(sums, 0), 1, sums), self._layer.dtype)
        return build.map(inside, shape), build.map(normalized, shape)

    def _inside(self, position: Expr) -> Expr:
        return f.clip(f.cast(position, INT32), 0, self._inputs - 1)
