"""Lowering rules for DFT and STFT.

A float32 transform whose length has only the factors 2, 3 and 5 is an FFT. Any other is a matrix
product with a table of sines and cosines, which is split once into two smaller ones if it is long.
"""

import math

import numpy as np

from glowbridge.backends.builtin.ir.builder import Builder, UnsupportedError, allocate, constant
from glowbridge.backends.builtin.ir.expressions import RESULT, load
from glowbridge.backends.builtin.ir.primitives import Fourier, MatMul
from glowbridge.backends.builtin.ir.views import FLOAT, View
from glowbridge.backends.builtin.lower.rules.layer import Layer, invalid_layer, rule
from glowbridge.backends.builtin.lower.rules.matmul import batched_matmul
from glowbridge.backends.builtin.lower.rules.windows import unfold
from glowbridge.core.arrays import Array
from glowbridge.graph.fourier_basis import MAX_FFT, has_fft
from glowbridge.graph.windows import Window

# An unsplit transform's matrix grows with the length squared, up to 64 MB for a real signal.
_MAX_PLAIN = 4096
_MIN_FACTORED, _MAX_FACTORED = 192, 16384
_MIN_FACTOR, _MAX_FACTOR = 4, 1024


@rule("DFT", lengths=True)
def _dft(layer: Layer) -> View:
    x = layer.float_input(0)
    axis = layer.integers(2, [-2])[0] % x.rank
    inverse, onesided = (bool(layer.attribute(name, 0)) for name in ("inverse", "onesided"))
    layer.require_static(x.shape[axis], x.shape[-1], what="transformed axis")
    default = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = layer.integers(1, [default])[0]
    signals = x.move_axis(axis, -2)
    return _transform(layer.build, signals, length, inverse, onesided).move_axis(-2, axis)


@rule("STFT", lengths=True)
def _stft(layer: Layer) -> View:
    build, x, window = layer.build, layer.float_input(0), layer.optional_input(2)
    hop = layer.integers(1)[0]
    length = layer.integers(3, [window.size if window else x.shape[1]])[0]
    layer.require_static(length, x.shape[2], what="frames")
    if hop < 1 or not 0 < length <= x.shape[1] or (window and window.shape != (length,)):
        raise invalid_layer(f"its window and its frames of {length} don't fit its signal {x.shape}")
    shape = (x.shape[0], (x.shape[1] - length) // hop + 1, x.shape[2])
    frames = unfold(build, x, {1: Window(length, hop)}, shape).move_axis(-1, -2)
    return _transform(build, frames, length, False, bool(layer.attribute("onesided", 1)), window)


def _transform(
    build: Builder, x: View, length: int, inverse: bool, onesided: bool, window: View | None = None
) -> View:
    """Transform (..., samples, 1 or 2 parts) times `window`, cut or padded with zeros to `length`.

    The parts are the real and the imaginary one.
    """
    if length < 1 or x.shape[-1] not in (1, 2):
        raise invalid_layer(f"it can't transform the shape {x.shape} to a length of {length}")
    half, to_real = length // 2 + 1, inverse and onesided
    x = x.slice(-2, range(min(x.shape[-2], half if to_real else length)))
    bins = half if onesided and not inverse else length
    is_fft = x.dtype == FLOAT and has_fft(length)
    real_fft = is_fft and length % 2 == 0 and x.shape[-1] == (2 if inverse else 1)
    real_fft &= to_real or not inverse
    if to_real and not real_fft:  # A bin counts for its mirror image too, unless it is its own.
        window = constant(np.where(2 * np.arange(x.shape[-2]) % length, 2, 1).astype(x.dtype))
    if not is_fft:
        if window:
            x = build.store(allocate(x.shape, x.dtype), load(x) * load(window.expand_rank(2)))
        return _transform_by_matmul(build, x, length, inverse, bins, to_real)

    computed = half if real_fft and not inverse else bins
    out = allocate((*x.shape[:-2], 1 if to_real else 2, computed), FLOAT)
    expr = RESULT * ((2 if real_fft else 1) / length) if inverse else RESULT
    build.emit(Fourier(out, x.move_axis(-1, -2), window, length, inverse, real_fft, expr=expr))
    if computed < bins:  # The other bins of a real signal are conjugates, in reverse.
        mirrored = out.slice(-1, range(half - 2, 0, -1))
        signs = constant(np.array([[1], [-1]], FLOAT))
        out = build.concat([out, build.map(load(mirrored) * load(signs), mirrored.shape)], -1)
    return out.move_axis(-1, -2)


def _transform_by_matmul(
    build: Builder, x: View, length: int, inverse: bool, bins: int, to_real: bool
) -> View:
    inner = _inner_factor(length) if x.dtype == FLOAT else 1
    if length > (_MAX_FACTORED if inner > 1 else _MAX_PLAIN):
        raise UnsupportedError(
            f"its length of {length} is over the limit of {_MAX_PLAIN}. In float32, the limit is "
            f"{_MAX_FACTORED} with two factors of up to {_MAX_FACTOR}, and {MAX_FFT} with no "
            "prime factor but 2, 3 and 5",
            "Use such a length, or cut the model after it and transform the signal yourself",
        )
    *outer, samples, parts = x.shape
    twiddles = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length)
    # For each phase, this is the complex multiplication by its twiddle factor, as a 2x2 matrix.
    table = np.array([[twiddles.real, twiddles.imag], [-twiddles.imag, twiddles.real]], x.dtype)
    last = table[:, : 1 if to_real else 2] / (length if inverse else 1)
    signals = build.reshape(x, (math.prod(outer), samples, parts))
    if inner > 1:
        spectra = _cooley_tukey(build, signals, inner, bins, table[:parts], last)
    else:
        phases = np.outer(range(samples), range(bins))
        spectra = _dft_matmul(build, signals.move_axis(1, 2), last[:parts], phases)
    return build.reshape(spectra.move_axis(1, 2), (*outer, bins, last.shape[1]))


def _inner_factor(length: int) -> int:
    """Return a factor near the square root, a multiple of 8 if possible, or 1 for no split."""
    if not _MIN_FACTORED <= length <= _MAX_FACTORED:
        return 1
    least = max(_MIN_FACTOR, math.ceil(length / _MAX_FACTOR))
    factors = [n for n in range(least, math.isqrt(length) + 1) if length % n == 0]
    return max(factors, key=lambda n: (n % 8 == 0, n), default=1)


def _dft_matrices(table: Array, phases: Array) -> Array:
    """Return (..., parts, samples, result parts, bins), for `phases` of (..., samples, bins)."""
    return np.moveaxis(table[..., phases % table.shape[-1]], (0, 1), (-4, -2))


def _dft_matmul(build: Builder, x: View, table: Array, phases: Array) -> View:
    """Transform (..., signals, parts, samples) to (..., signals, result parts, bins)."""
    matrices, depth = _dft_matrices(table, phases), math.prod(x.shape[-2:])
    parts, bins = matrices.shape[-2:]
    weights = constant(matrices.reshape(*phases.shape[:-2], depth, parts * bins))
    result = batched_matmul(build, build.reshape(x, (*x.shape[:-2], depth)), weights)
    return build.reshape(result, (*x.shape[:-2], parts, bins))


def _cooley_tukey(
    build: Builder, x: View, inner: int, bins: int, first: Array, last: Array
) -> View:
    """Transform (signals, samples, parts) to (signals, parts, bins) in two stages.

    Sample `a * inner + b` meets bin `c + d * outer` at a phase of `a * inner * c + b * bin`. The
    first stage sums over `a`, and the second over `b`, with a matrix for each `c`.
    """
    (signals, samples, parts), outer = x.shape, first.shape[-1] // inner
    a, b, c, d = map(np.arange, (-(-samples // inner), inner, outer, -(-bins // outer)))
    x = build.pad(x.move_axis(1, 2), [(0, 0), (0, 0), (0, -samples % inner)])
    depth = parts * len(a)
    matrices = _dft_matrices(first, np.outer(a * inner, c))
    left = matrices.transpose(3, 2, 0, 1).reshape(2 * outer, depth)
    # With the constant on the left, `b` stays contiguous for the second stage.
    halfway = allocate((signals, outer, 2, inner), x.dtype)
    rows = build.reshape(halfway, (signals, 2 * outer, inner))
    right = build.reshape(x, (signals, depth, inner))
    build.emit(MatMul(rows, constant(left).insert_axis(0, signals), right))

    phases = b[:, None] * np.add.outer(c, d * outer)[:, None, :]
    spectra = _dft_matmul(build, halfway.move_axis(1, 0), last, phases).move_axis(0, -1)
    return build.reshape(spectra, (signals, last.shape[1], len(d) * outer)).slice(2, range(bins))
