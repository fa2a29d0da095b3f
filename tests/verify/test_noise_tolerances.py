"""Tests the distance between arrays, and how measured noise widens a tolerance."""

import numpy as np
import pytest

from glowbridge.verify.comparison.tolerance import default_tolerance, distance, noise_tolerances

nan, inf = np.nan, np.inf


def passes(actual, expected, tolerance):
    return bool((distance(np.asarray(actual, expected.dtype), expected) <= tolerance.limit).all())


@pytest.mark.parametrize(
    ("actual", "same"),
    [
        ([100.009, 0.00009, nan, inf], True),
        ([100, 0.009, nan, inf], False),
        ([100.011, 0, nan, inf], False),
        ([100, nan, nan, inf], False),
        ([100, 0, 0, inf], False),
        ([100, 0, nan, -inf], False),
        ([100, 0, nan, 3e38], False),
    ],
)
def test_floats_match_within_a_share_of_their_scale(actual, same):
    expected = np.float32([100, 0, nan, inf])
    assert passes(actual, expected, default_tolerance(expected)) == same


def test_integers_match_exactly_however_large():
    expected = np.int64([2**62, 5])
    assert passes([2**62, 5], expected, default_tolerance(expected))
    assert not passes([2**62 + 1, 5], expected, default_tolerance(expected))


def test_a_tie_excuses_only_its_own_element():
    expected = np.zeros(20, np.int64)
    first, second = np.eye(20, dtype=np.int64)[:2]
    (tolerance,) = noise_tolerances(expected, [(expected, first)])
    assert tolerance.is_conclusive
    assert passes(first, expected, tolerance)
    assert not passes(second, expected, tolerance)


def test_noise_loosens_only_as_far_as_it_reaches():
    expected = np.ones(4, np.float32)
    (tolerance,) = noise_tolerances(expected, [(expected, expected + 1e-4)])
    assert tolerance.is_conclusive
    assert passes(expected + 3e-4, expected, tolerance)
    assert not passes(expected + 1e-3, expected, tolerance)


def test_overwhelming_noise_is_inconclusive_but_still_catches_gross_errors():
    expected = np.float32([1e-9])
    (tolerance,) = noise_tolerances(expected, [(expected, expected + 1e-7)])
    assert not tolerance.is_conclusive
    assert not passes([0.5], expected, tolerance)
    assert not passes([nan], expected, tolerance)
