"""Chooses where the seeded inputs are exactly zero, as in a pause or an image's black border.

Random noise never holds a zero, so by itself it can't show what a bundle does with `0 / 0`,
`log(0)` or a tie.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from glowbridge.core.arrays import Array

_Shape = tuple[int, ...]
_ALL_ZEROS_CALL = 8  # The all-zero call comes no later than this, the fewest calls on the host.
_PAUSES = 16  # Each of a stream's two pauses is this many times shorter than the stream.


@dataclass(frozen=True)
class ZeroPattern:
    name: str
    # Returns true where an input of the given shape is to be zero.
    mask: Callable[[Generator, _Shape], Array]


def _along(axis: int, shape: _Shape, chosen: Array) -> Array:
    return chosen.reshape(-1, *[1] * (len(shape) - 1 - axis))


def _stretch(random: Generator, shape: _Shape, leading: bool) -> Array:
    """A mask of the start or the end of one axis. Longer axes are likelier to be time."""
    weights = np.array([max(size - 1, 0) for size in shape], float)
    if not weights.any():
        return np.asarray(False)
    axis = int(random.choice(len(shape), p=weights / weights.sum()))
    chosen = np.arange(shape[axis]) < max(int(shape[axis] * random.uniform(0.2, 0.6)), 1)
    return _along(axis, shape, chosen if leading else chosen[::-1])


def _gaps(random: Generator, shape: _Shape) -> Array:
    """A mask with every kind of gap at once, for when the budget allows only one such sample."""
    mask = _stretch(random, shape, leading=False) | (random.random(shape) < 0.05)
    for axis, size in enumerate(shape):
        if size > 1:  # A whole channel, frame or row.
            mask = mask | _along(axis, shape, np.arange(size) == random.integers(size))
    return np.asarray(mask)


ALL_ZEROS = ZeroPattern("made all zeros", lambda _random, _shape: np.asarray(True))
_GAPS = ZeroPattern("with some channels, frames and elements zero", _gaps)
_LEADING = ZeroPattern("with zeros at the start", lambda r, s: _stretch(r, s, leading=True))
_TRAILING = ZeroPattern("with zeros at the end", lambda r, s: _stretch(r, s, leading=False))
_SPARSE = ZeroPattern("with most elements zero", lambda r, s: np.asarray(r.random(s) < 0.8))
# The length, eleven, is coprime with the sampler's number of distributions, so every pair of them
# occurs eventually.
_ROTATION = (None, _GAPS, None, None, _LEADING, None, _TRAILING, None, None, _SPARSE, None)


def for_calls(count: int) -> list[ZeroPattern | None]:
    """The zero pattern of each call.

    Two calls include a partly zero one, and three an all-zero one.
    """
    zero_patterns = _rotating(count)
    if count > 2:
        zero_patterns[min(count, _ALL_ZEROS_CALL) - 1] = ALL_ZEROS
    return zero_patterns


def for_steps(count: int) -> list[ZeroPattern | None]:
    """The zero pattern of each step. A stream pauses midway and at its end, once it has state."""
    pause = max(count // _PAUSES, 1)
    zero_patterns = [None] * (pause - 1) + _rotating(count - pause + 1)
    if count > 2:
        zero_patterns[-pause:] = [ALL_ZEROS] * pause
    if count > 4:
        zero_patterns[count // 2 : count // 2 + pause] = [ALL_ZEROS] * pause
    return zero_patterns


def _rotating(count: int) -> list[ZeroPattern | None]:
    return [_ROTATION[index % len(_ROTATION)] for index in range(count)]
