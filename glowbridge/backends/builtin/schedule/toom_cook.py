"""The Toom-Cook transforms of Winograd convolution along one axis.

This module lists the candidate transforms, estimates their rounding error, and transforms the
weights at compile time. `toom_cook.hpp` transforms the inputs and outputs at run time.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from glowbridge.backends.builtin.ir.calls import Aggregate
from glowbridge.backends.builtin.schedule.windows import Axis
from glowbridge.core.arrays import Array
from glowbridge.graph.lengths import minimum

# For each number of interpolation points, the positive ones in eighths. They come close to the
# least `_error_growth`, and the factors that the kernel derives from them are exact floats.
_EIGHTHS = {1: (), 4: (8,), 5: (6, 24), 6: (5, 12), 7: (5, 9, 24), 8: (4, 8, 16)}


@dataclass(frozen=True)
class Transform:
    """F(outputs, taps) along one axis.

    It computes `outputs` neighbouring outputs from one piece of the window, whose `taps` are a
    stride apart. A window that is longer or strided is the sum of several pieces.
    """

    axis: Axis
    outputs: int
    taps: int

    @property
    def template(self) -> Aggregate:
        return Aggregate("ToomCook", (self.outputs, self.taps, *_EIGHTHS[self.points]))

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def tiles(self) -> int:
        return _interleaved(self.axis.outputs, self.outputs, self.axis.dilation)

    @property
    def most_tiles(self) -> int:
        """The number of tiles at a run-time length's bound, which is quick to compute."""
        return _interleaved(int(self.axis.outputs), self.outputs, self.axis.dilation)

    @property
    def pieces(self) -> int:
        return _interleaved(self.axis.taps, self.taps, self.axis.stride)

    @property
    def error_growth(self) -> float:
        return _error_growth(self.points, self.taps)

    def matrix(self) -> Array:
        """Returns the weight transform, as (points, pieces, the window's taps)."""
        matrix = np.zeros((self.points, self.pieces, self.axis.taps))
        values = _weight_matrix(self.points, self.taps)
        for tap in range(self.axis.taps):
            index, phase = divmod(tap, self.axis.stride)
            chunk, place = divmod(index, self.taps)
            matrix[:, chunk * self.axis.stride + phase, tap] = values[:, place]
        return matrix


def candidate_transforms(axis: Axis) -> list[Transform]:
    """Returns the transforms that are worth trying, starting with the identity."""
    longest = -(-axis.taps // axis.stride)
    sizes = [(n + 1 - taps, taps) for n in _EIGHTHS for taps in range(2, min(longest + 1, n))]
    return [Transform(axis, outputs, taps) for outputs, taps in [(1, 1), *sizes]]


def transform_weights(weights: Array, y: Transform, x: Transform) -> Array:
    """Transforms (*taps, channels, filters) to (points, pieces * channels, filters).

    The sums are formed in float64, so each result is rounded only once.
    """
    both = np.einsum("ipa,jqb->ijpqab", y.matrix(), x.matrix())
    both = both.reshape(y.points * x.points, y.pieces * x.pieces, -1)
    taps = weights.astype(np.float64, order="C").reshape(both.shape[-1], -1)
    # A matrix product's order of summing, and so its last bit, could depend on the CPU.
    points = np.empty((*both.shape[:2], taps.shape[1]), weights.dtype)
    for place in np.ndindex(both.shape[:2]):
        points[place] = sum(both[place][tap] * taps[tap] for tap in np.flatnonzero(both[place]))
    return points.reshape(len(both), -1, weights.shape[-1])


def _interleaved(count: int, size: int, apart: int) -> int:
    """Returns how many groups of `size`, whose members are `apart`, cover `count` positions."""
    group = size * apart
    return count // group * apart + minimum(count % group, apart)


def _roots(points: int) -> Array:
    """Returns the interpolation points other than infinity."""
    return np.array([0, *(sign * n / 8 for n in _EIGHTHS[points] for sign in (1, -1))])


def _powers(points: int, count: int) -> Array:
    """Returns the Vandermonde matrix (points, count). Infinity's row picks the highest term."""
    return np.vstack([np.vander(_roots(points), count, True), np.eye(count)[-1]])[:points]


def _weight_matrix(points: int, taps: int) -> Array:
    roots = _roots(points)
    gaps = np.subtract.outer(roots, roots) + np.eye(roots.size)
    return np.asarray(_powers(points, taps) / np.append(gaps.prod(axis=1), 1)[:points, None])


@cache
def _error_growth(points: int, taps: int) -> float:
    """Returns the worst output's rounding error on random data, as a multiple of a direct sum's."""
    roots = _roots(points)
    filters = [*(np.poly(np.delete(roots, i)) for i in range(roots.size)), np.poly(roots)]
    variances = np.array([np.square(row).sum() for row in filters[:points]])
    variances *= np.square(_weight_matrix(points, taps)).sum(axis=1) / taps
    worst = (variances @ np.square(_powers(points, points + 1 - taps))).max()
    return round(math.sqrt(worst), 2)
