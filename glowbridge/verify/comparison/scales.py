"""Chooses the scale against which each element's error is measured.

An element's own magnitude is too strict: one that lies near zero by chance has the rounding error
of its larger neighbours. The array's largest value is too lax: a masked logit or one large channel
would hide every error in the rest. So each element takes the scale of the elements that resemble
it.
"""

import numpy as np

from glowbridge.core.arrays import Array

_GAP = 5  # This many powers of two with no element in them separate two groups.
# With this factor, normally distributed values all get about the scale of their largest.
_HEADROOM = 4
_ENOUGH = 4  # The largest of fewer values than this may well be small by chance.
_MOST_REMEMBERED = 1 << 16
# Networks compute with numbers near 1, so their results have an absolute error however small they
# are. With the tolerance, this scale allows four units in the last place of 1.
_SMALLEST_SCALE = 2.0**-21 / 1e-4


def largest_finite(array: Array) -> float:
    return float(_magnitudes(array).max(initial=0))


def scales_of(array: Array, bound: Array | None = None) -> Array:
    """For each element, a scale between its own magnitude and the array's largest finite one.

    `bound` is an upper limit from a `ScaleHistory`.
    """
    sizes = _magnitudes(array)
    largest = sizes.max(initial=0)
    if not largest:
        return sizes
    scales = _by_distribution(sizes.ravel()).reshape(sizes.shape)
    for axis, length in enumerate(sizes.shape):
        if length > 1 and sizes.size // length >= _ENOUGH:  # Each slice is a channel or a frame.
            others = tuple(other for other in range(sizes.ndim) if other != axis)
            np.minimum(scales, sizes.max(others, keepdims=True), out=scales)
    if bound is not None:
        np.minimum(scales, bound * largest, out=scales)
    return np.asarray(np.clip(scales, _SMALLEST_SCALE * min(largest, 1), largest))


class ScaleHistory:
    """Learns which elements of an output are small on every call, and so not small by chance."""

    def __init__(self) -> None:
        self._fractions: Array = np.zeros(())
        self._counts: Array = np.zeros((), np.int64)

    def bound_after(self, array: Array) -> Array | None:
        """Record a call, and return an upper bound on each scale, relative to the largest value."""
        if array.size > _MOST_REMEMBERED:
            return None
        sizes = _magnitudes(array)
        if self._fractions.shape != sizes.shape:  # The output has a run-time length that changed.
            self._fractions, self._counts = np.zeros(()), np.zeros((), np.int64)
        self._fractions = np.maximum(self._fractions, sizes / (sizes.max(initial=0) or 1))
        self._counts = self._counts + (sizes > 0)
        return np.where(self._counts >= _ENOUGH, np.minimum(_HEADROOM * self._fractions, 1), 1)


def _magnitudes(array: Array) -> Array:
    """The absolute values, with zero in place of NaN and infinity."""
    sizes = np.array(array, np.float32 if array.dtype == np.float32 else np.float64)
    np.abs(sizes, out=sizes)
    sizes[~np.isfinite(sizes)] = 0
    return sizes


def _by_distribution(sizes: Array) -> Array:
    """Estimate each element's scale from a histogram of the binary exponents.

    Of values that spread up to `s`, a fraction of about `x / s` is below `x` by chance. So where a
    fraction `p` of a group is below `x`, those elements spread up to about `x / p`.
    """
    places = np.flatnonzero(sizes)
    _, exponents = np.frexp(sizes[places])
    lowest = exponents.min()
    counts = np.bincount(exponents - lowest)
    used = np.flatnonzero(counts)
    spreads = np.zeros(len(counts))
    for group in np.split(used, np.flatnonzero(np.diff(used) > _GAP) + 1):
        below = np.cumsum(counts[group])
        edges = 2.0 ** (group - group[-1])
        fractions = np.minimum(_HEADROOM * edges * below[-1] / below, 1)
        with np.errstate(over="ignore"):
            spreads[group] = np.ldexp(fractions, lowest + group[-1])
    spreads = np.minimum(spreads, sizes.max())
    # A zero goes with the smallest values, unless even those are huge, as in an additive mask.
    scales = np.full_like(sizes, min(spreads[0], 1))
    scales[places] = spreads[exponents - lowest]
    return scales
