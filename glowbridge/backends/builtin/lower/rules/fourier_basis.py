"""Runs a 1-D Conv or ConvTranspose as an FFT, if its weights are a windowed Fourier basis.

Many audio models write their STFT in this way. The basis is recognized from the weights' values
alone, with any window, and any scale and sign for each wave.
"""

import math
from dataclasses import dataclass

import numpy as np

from glowbridge.backends.builtin.ir.builder import allocate, constant
from glowbridge.backends.builtin.ir.expressions import RESULT, Argument, Expr, load
from glowbridge.backends.builtin.ir.primitives import Fourier, OverlapAdd, Spectrogram
from glowbridge.backends.builtin.ir.views import FLOAT, View
from glowbridge.backends.builtin.lower.rules.fourier import has_fft
from glowbridge.backends.builtin.lower.rules.layer import Layer
from glowbridge.backends.builtin.lower.rules.windows import unfold
from glowbridge.core.arrays import Array
from glowbridge.graph.lengths import maximum
from glowbridge.graph.windows import read_windows

# A weight may be this far from the fitted one, relative to its wave's peak. An FFT rounds as much.
_TOLERANCE = 4 * np.finfo(np.float32).eps
# An FFT is used if the convolution has at least this many times n log2(n) weights. It is then
# quicker even with the widest vectors, and its code and tables are smaller than those weights.
_MIN_WEIGHTS = 12
_FITTING_ROUNDS = 12


@dataclass(frozen=True)
class _Basis:
    """Weights that give each bin's real or imaginary part, or both, times a scale."""

    length: int
    parts: tuple[int, ...]  # 0 is the real part, and 1 the imaginary one.
    is_interleaved: bool  # whether the channels go bin by bin, and not part by part
    window: Array
    scales: Array  # one for each channel

    def split(self, x: View) -> View:
        """View the last axis, of channels, as (parts, bins)."""
        bins, stride = self.length // 2 + 1, x.strides[-1]
        strides = (stride, 2 * stride) if self.is_interleaved else (bins * stride, stride)
        shape = (*x.shape[:-1], len(self.parts), bins)
        return View(x.buffer, shape, (*x.strides[:-1], *strides), x.offset)


def convolve_by_fft(layer: Layer) -> View | None:
    """Lower a Conv, or return None if it is no Fourier transform."""
    if not (basis := _find_basis(layer)):
        return None
    build, bias = layer.build, layer.optional_input(2)
    batch, channels, count = layer.shape
    [window], _ = read_windows(layer.node, basis.window.shape)
    frames = unfold(build, layer.input(0), {2: window}, (batch, 1, count)).move_axis(1, 2)
    out, taper = allocate((batch, count, channels), FLOAT), constant(basis.window)
    target = basis.split(out) if len(basis.parts) == 2 else out

    def by_channel(values: View) -> Expr:
        return load((values if target is out else basis.split(values)).broadcast(target.shape))

    scales = by_channel(constant(basis.scales))
    expr = RESULT * scales + by_channel(bias) if bias else RESULT * scales
    if target is out:
        # The other part is multiplied by zero, so that the level takes both of its Arguments.
        [part] = basis.parts
        level = Argument(FLOAT, part) + Argument(FLOAT, 1 - part) * 0
        build.emit(Spectrogram(out, frames, taper, basis.length, level, part=part, expr=expr))
    else:
        build.emit(Fourier(target, frames, taper, basis.length, False, True, expr=expr))
    return out.move_axis(-1, 1)


def transpose_by_fft(layer: Layer) -> View | None:
    """Lower a ConvTranspose, or return None if it is no inverse Fourier transform."""
    if not (basis := _find_basis(layer)) or len(basis.parts) != 2:
        return None
    [window], _ = read_windows(layer.node, basis.window.shape)
    if window.pad < 0:
        return None
    spectra, bias = basis.split(layer.input(0).move_axis(1, -1)), layer.optional_input(2)
    (batch, count, *_), samples = spectra.shape, layer.shape[2]
    scales = basis.split(constant(basis.scales.copy()))
    scales.array()[:, [0, -1]] *= 2  # The inverse FFT halves the bins that have no mirror image.
    out = allocate((batch, maximum(window.span(count), window.pad + samples)), FLOAT)
    taper = constant(basis.window)
    layer.build.emit(OverlapAdd(out, spectra, scales, basis.length, taper, window))
    result = out.narrow(1, window.pad, samples).insert_axis(1)
    return layer.map(load(result) + load(bias)) if bias else result


def _find_basis(layer: Layer) -> _Basis | None:
    weights = layer.input(1)
    is_plain = weights.is_constant and weights.dtype == FLOAT and not weights.buffer.narrow_parts
    if not is_plain or weights.shape[1:-1] != (1,) or layer.attribute("group", 1) != 1:
        return None
    channels, _, taps = weights.shape
    for parts, is_interleaved in [((0, 1), False), ((0, 1), True), ((0,), False), ((1,), False)]:
        bins, remainder = divmod(channels, len(parts))
        length = 2 * (bins - 1)
        if remainder or taps > length or not has_fft(length):
            continue
        if weights.size < _MIN_WEIGHTS * length * math.log2(length):
            continue
        roots = np.round(np.exp(-2j * np.pi * np.arange(length) / length), 15)
        waves = np.stack([roots.real, roots.imag])[list(parts)]
        waves = waves[:, np.outer(range(bins), range(taps)) % length]
        waves = (waves.swapaxes(0, 1) if is_interleaved else waves).reshape(channels, taps)
        if fitted := _fit(weights.array()[:, 0].astype(np.float64), waves):
            return _Basis(length, parts, is_interleaved, *fitted)
    return None


def _fit(weights: Array, waves: Array) -> tuple[Array, Array] | None:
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
    is_basis = (errors <= _TOLERANCE * peaks).all()
    return (window.astype(FLOAT), scales.astype(FLOAT)) if is_basis else None
