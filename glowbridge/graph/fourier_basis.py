"""Recognizes the filters of a 1-D convolution as a windowed Fourier basis, from their values alone.

Any window will do, and any scale and sign for each wave.
"""

import math
from dataclasses import dataclass

import numpy as np

from glowbridge.core.arrays import Array

_MIN_FFT = 64  # A shorter transform can't fill the vectors, and is quicker as a matrix product.
MAX_FFT = 1 << 22
# An FFT is used if the convolution has at least this many times n log2(n) weights. It is then
# quicker even with the widest vectors, and its code and tables are smaller than those weights.
_MIN_WEIGHTS = 12
_FITTING_ROUNDS = 12


def has_fft(length: int) -> bool:
    """Return whether a float32 transform of this length runs as an FFT."""
    return _MIN_FFT <= length <= MAX_FFT and pow(2 * 3 * 5, length.bit_length(), length) == 0


@dataclass(frozen=True)
class FourierBasis:
    """Weights that give each bin's real or imaginary part, or both, times a scale."""

    length: int
    parts: tuple[int, ...]  # 0 is the real part, and 1 the imaginary one.
    is_interleaved: bool  # whether the channels go bin by bin, and not part by part
    window: Array
    scales: Array  # one for each channel

    def weights(self) -> Array:
        """Return the exact filters, as (channels, taps)."""
        waves = _waves(self.length, self.parts, self.is_interleaved, self.window.size)
        return np.asarray(waves * self.window * self.scales[:, None], np.float32)


def find_basis(weights: Array, tolerance: float) -> FourierBasis | None:
    """Fit (channels, taps), each of which may be off by `tolerance` times its wave's peak."""
    channels, taps = weights.shape
    for parts, is_interleaved in [((0, 1), False), ((0, 1), True), ((0,), False), ((1,), False)]:
        bins, remainder = divmod(channels, len(parts))
        length = 2 * (bins - 1)
        if remainder or taps > length or not has_fft(length):
            continue
        if weights.size < _MIN_WEIGHTS * length * math.log2(length):
            continue
        waves = _waves(length, parts, is_interleaved, taps)
        if fitted := _fit(weights.astype(np.float64), waves, tolerance):
            return FourierBasis(length, parts, is_interleaved, *fitted)
    return None


def _waves(length: int, parts: tuple[int, ...], is_interleaved: bool, taps: int) -> Array:
    roots = np.round(np.exp(-2j * np.pi * np.arange(length) / length), 15)
    waves: Array = np.stack([roots.real, roots.imag])[list(parts)]
    waves = waves[:, np.outer(range(length // 2 + 1), range(taps)) % length]
    return (waves.swapaxes(0, 1) if is_interleaved else waves).reshape(-1, taps)


def _fit(weights: Array, waves: Array, tolerance: float) -> tuple[Array, Array] | None:
    """Find a window and scales that turn `waves` into `weights`, by alternating least squares."""
    if not np.isfinite(weights).all():
        return None

    def ratio(a: Array, b: Array) -> Array:
        return a / np.where(b == 0, 1, b)

    products, squares = weights * waves, waves * waves
    scales = np.sign(products.sum(axis=1))
    for _ in range(_FITTING_ROUNDS):
        window = ratio(scales @ products, scales**2 @ squares)
        window = ratio(window, np.abs(window).max())
        scales = ratio(products @ window, squares @ window**2)
    errors = np.abs(weights - scales[:, None] * window * waves).max(axis=1)
    # The sines of the first and last bins are all zeros, so they have no peak of their own.
    peaks = np.abs(np.where(waves.any(axis=1), scales, np.median(np.abs(scales))))
    is_basis = (errors <= tolerance * peaks).all()
    return (window.astype(np.float32), scales.astype(np.float32)) if is_basis else None
