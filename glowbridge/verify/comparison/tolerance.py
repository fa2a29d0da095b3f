"""When two arrays count as the same."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from glowbridge.core.arrays import Array, Arrays
from glowbridge.verify.comparison.scales import largest_finite, scales_of

# Pairs of outputs that differ by rounding alone, or None where the model has no one right answer.
Trials = Iterable[tuple[Arrays, Arrays]] | None

TOLERANCE = 1e-4  # of each element's scale; see scales.py
MAX_TOLERANCE = 1e-2  # agreement within more than this proves nothing
_NOISY_FRACTION = 0.1  # of an array's elements may be noisier than that, from ties
_NOISY_FRACTION_OF_SMALL = 0.5  # the same, where each element is measured against its own scale
# A few trials show only roughly how large noise can get, and less well the larger it is.
MARGIN = 4
PER_ELEMENT_MARGIN = 16  # for an element whose noise is not pooled with that of others
_ILL_CONDITIONED_MARGIN = 64
_OUTLIER_FRACTION, _OUTLIER_FACTOR = 0.01, 10
_SMALLEST_PROBABILITY = 1e-36  # well clear of where `exp` underflows
_HUGE = 1e30  # A result this large shows that the non-finite ones beside it come from overflow.
_MASKED = -9e3  # Attention masks and banned tokens get -1e4 or less.


@dataclass(frozen=True)
class Tolerance:
    """How far each element may be from the reference's, and whether that proves anything."""

    limit: Array | float
    is_conclusive: bool
    # No model of the noise is complete. So a few small elements may go further, up to this.
    ceiling: Array | float = 0

    def exceeded_by(self, gaps: Array) -> Array:
        wrong = np.asarray(gaps > self.limit)
        count = np.count_nonzero(wrong)
        if count and count <= _OUTLIER_FRACTION * np.count_nonzero(gaps):
            wrong &= gaps > np.minimum(_OUTLIER_FACTOR * self.limit, self.ceiling)
        return wrong


def distance(first: Array, second: Array) -> Array:
    """Element by element: infinite where only one is NaN or infinite, zero where both are."""
    first, second = np.broadcast_arrays(first, second)
    gaps, differs = np.zeros(first.shape), first != second
    first, second = first[differs].astype(np.float64), second[differs].astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.abs(first - second)
    gap[gap == 0] = 1  # A double drops an int64's low bits.
    gap[np.isnan(gap)] = np.inf
    gap[np.isnan(first) & np.isnan(second)] = 0
    gaps[differs] = gap
    return gaps


def has_overflowed(expected: Array) -> bool:
    """Which elements then overflow, and whether to NaN, depends on the order of each sum."""
    is_huge = expected.dtype.kind == "f" and largest_finite(np.maximum(expected, 0)) > _HUGE
    return is_huge and not np.isfinite(expected).all()


def relative_error(actual: Array, expected: Array) -> float:
    """The largest distance, as a share of the largest expected value."""
    if actual.shape != expected.shape:
        return np.inf
    return float(distance(actual, expected).max(initial=0)) / (largest_finite(expected) or 1)


def largest_unmasked(expected: Array) -> float:
    """What a report's relative error is a share of."""
    return largest_finite(expected[expected > _MASKED]) or largest_finite(expected) or 1


def scaled_error(actual: Array, expected: Array) -> float:
    """The largest distance as a share of its element's scale, which no huge element can hide."""
    if actual.shape != expected.shape:
        return np.inf
    return float(as_fractions(distance(actual, expected), scales_of(expected)).max(initial=0))


def as_fractions(gaps: Array, scales: Array | float) -> Array:
    """An array of zeros has no scale, so its gaps stay absolute."""
    with np.errstate(over="ignore"):
        return np.asarray(gaps / np.where(scales, scales, 1))


def default_tolerance(expected: Array, scales: Array | None = None) -> Tolerance:
    is_conclusive = expected.size == 0 or bool(np.isfinite(expected).any())
    if expected.dtype.kind != "f":
        return Tolerance(0, is_conclusive)
    limit = TOLERANCE * (scales_of(expected) if scales is None else scales)
    return Tolerance(limit, is_conclusive, ceiling=float(limit.max(initial=0)))


def noise_tolerances(
    expected: Array, pairs: Iterable[tuple[Array, Array]], scales: Array | None = None
) -> Iterator[Tolerance]:
    """The allowance after each further pair of results that differ by rounding alone."""
    scales = scales_of(expected) if scales is None else scales
    noise = np.zeros(expected.shape)
    for first, second in pairs:
        if first.shape == second.shape == expected.shape:
            noise = np.maximum(noise, distance(first, second))
            yield _tolerance_for(noise, expected, scales)


def _tolerance_for(noise: Array, expected: Array, scales: Array) -> Tolerance:
    if expected.dtype.kind != "f":
        tied = noise > 0
        return Tolerance(
            np.where(tied, np.inf, 0), is_conclusive=tied.sum() <= _NOISY_FRACTION * tied.size
        )

    # Each element must be within the noise of the whole array, and within that of its own scale.
    overall, noisy = _pooled(noise, largest_finite(expected), MARGIN)
    own, lost = _pooled(noise, scales, PER_ELEMENT_MARGIN)
    limit, unmasked = np.minimum(overall, own), ~(expected <= _MASKED)
    is_conclusive = (
        noisy.sum() <= _NOISY_FRACTION * noisy.size
        and (lost & unmasked).sum() <= _NOISY_FRACTION_OF_SMALL * unmasked.sum()
        and np.isfinite(limit).all()
    )
    return Tolerance(limit, bool(is_conclusive), overall)


def _pooled(noise: Array, scales: Array | float, margin: int) -> tuple[Array, Array]:
    """Limits that share the largest relative noise, and the elements that are too noisy for it."""
    noisy = MARGIN * noise > MAX_TOLERANCE * scales
    fractions = as_fractions(noise, scales)
    if noisy.sum() > _NOISY_FRACTION * noisy.size:
        shared = _ILL_CONDITIONED_MARGIN * largest_finite(fractions)
    else:
        shared = MARGIN * largest_finite(fractions[~noisy])
    pooled = shared * np.where(scales, scales, 1).astype(np.float64)
    return np.maximum(margin * noise, np.maximum(pooled, TOLERANCE * scales)), noisy


def has_diverged(plain: Array, perturbed: Iterable[Array]) -> bool:
    """Whether rounding has moved a state by more than a comparison can bear."""
    limit = MAX_TOLERANCE * max(largest_finite(plain), 1)
    return any(distance(plain, other).max(initial=0) > limit for other in perturbed)


def before_softmax(probabilities: Array) -> Array:
    """The logits up to a constant. They show errors that a saturated softmax hides."""
    return np.asarray(np.log(np.maximum(probabilities.astype(np.float64), _SMALLEST_PROBABILITY)))


def scales_before_softmax(logs: Array) -> Array:
    """A probability's relative error is its logarithm's absolute one, so no scale is below 1.

    Classes that are masked or underflow are all alike, and must not set the scale of the others.
    """
    is_floor = logs <= np.log(_SMALLEST_PROBABILITY)
    return np.asarray(np.fmax(scales_of(np.where(is_floor, 0, logs)), np.fmax(-logs, 1)))
