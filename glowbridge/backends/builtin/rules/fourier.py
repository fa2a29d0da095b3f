"""Fourier transforms, as products with a matrix of sines and cosines."""

import numpy as np

from glowbridge.backends.builtin.builder import Builder, UnsupportedError, allocate, constant
from glowbridge.backends.builtin.expressions import load
from glowbridge.backends.builtin.primitives import Window
from glowbridge.backends.builtin.rules.layer import Layer, misfit, rule
from glowbridge.backends.builtin.rules.products import product
from glowbridge.backends.builtin.rules.windows import slide
from glowbridge.backends.builtin.views import View

# The matrix grows with the square of the length: at this one, to 64 MB for a real signal.
MAX_LENGTH = 4096


@rule("DFT")
def _dft(layer: Layer) -> View:
    x = layer.reals(0)
    axis = layer.integers(2, [-2])[0] % x.rank
    inverse, onesided = (bool(layer.attribute(name, 0)) for name in ("inverse", "onesided"))
    default = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = layer.integers(1, [default])[0]
    signals = x.move_axis(axis, -2)
    return _transform(layer.build, signals, length, inverse, onesided).move_axis(-2, axis)


@rule("STFT")
def _stft(layer: Layer) -> View:
    build, x, window = layer.build, layer.reals(0), layer.optional(2)
    step, length = (
        layer.integers(1)[0],
        layer.integers(3, [window.size if window else x.shape[1]])[0],
    )
    if step < 1 or not 0 < length <= x.shape[1] or (window and window.shape != (length,)):
        raise misfit(f"its window and its frames of {length} don't fit its signal {x.shape}")
    shape = (x.shape[0], (x.shape[1] - length) // step + 1, x.shape[2])
    frames = slide(build, x, {1: Window(length, step)}, shape).move_axis(-1, -2)
    if window:
        out = allocate(frames.shape, x.dtype)
        frames = build.store(out, load(frames) * load(window.extend(2)))
    return _transform(build, frames, length, False, bool(layer.attribute("onesided", 1)))


def _transform(build: Builder, x: View, length: int, inverse: bool, onesided: bool) -> View:
    """Of (..., samples, 1 or 2 parts), cut or padded with zeros to `length`."""
    if length > MAX_LENGTH:
        cause = f"its length of {length} is over the limit of {MAX_LENGTH}"
        raise UnsupportedError(cause, "Cut the model after it, and transform the signal yourself")
    if length < 1 or x.shape[-1] not in (1, 2):
        raise misfit(f"it can't transform the shape {x.shape} to a length of {length}")
    half, to_real = length // 2 + 1, inverse and onesided
    samples = np.arange(min(x.shape[-2], half if to_real else length))
    bins = np.arange(half if onesided and not inverse else length)

    turn = np.exp((2j if inverse else -2j) * np.pi * np.arange(length) / length)
    turn /= length if inverse else 1
    # What the real and the imaginary part of a sample add to those of a bin, at each phase.
    parts = np.array([[turn.real, turn.imag], [-turn.imag, turn.real]], x.dtype)
    parts = parts[: x.shape[-1], : 1 if to_real else 2]
    matrix = parts[..., np.multiply.outer(samples, bins) % length].transpose(2, 0, 3, 1)
    if to_real:  # each stands for its mirror image too, unless it is its own
        matrix[2 * samples % length != 0] *= 2

    outer, depth = x.shape[:-2], len(samples) * x.shape[-1]
    rows = build.reshape(x.select(-2, range(len(samples))), (*(outer or (1,)), depth))
    spectra = product(build, rows, constant(matrix.reshape(depth, len(bins) * parts.shape[1])))
    return build.reshape(spectra, (*outer, *matrix.shape[2:]))
