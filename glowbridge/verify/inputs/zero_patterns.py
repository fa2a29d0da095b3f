"""Where seeded inputs are exactly zero. Real signals pause and real images have black borders.

Noise never holds a zero, so it can't show what a bundle does with `0 / 0`, `log(0)` or a tie.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from glowbridge.core.arrays import Array

_Shape = tuple[int, ...]
_ALL_ZEROS_CALL = 8  # The least number of calls on the host, so it is always made there.
_PAUSES = 16  # Each of a stream's two pauses is this many times shorter than the stream.


@dataclass(frozen=True)
class ZeroPattern:
    name: str
    mask: Callable[[Generator, _Shape], Array]  # true where an input of that shape is silent


def _along(axis: int, shape: _Shape, chosen: Array) -> Array:
    return chosen.reshape(-1, *[1] * (len(shape) - 1 - axis))


def _stretch(random: Generator, shape: _Shape, leading: bool) -> Array:
    """Along one axis. The longer an axis is, the more likely it is to be time."""
    weights = np.array([max(size - 1, 0) for size in shape], float)
    if not weights.any():
        return np.asarray(False)
    axis = int(random.choice(len(shape), p=weights / weights.sum()))
    chosen = np.arange(shape[axis]) < max(int(shape[axis] * random.uniform(0.2, 0.6)), 1)
    return _along(axis, shape, chosen if leading else chosen[::-1])


def _gaps(random: Generator, shape: _Shape) -> Array:
    """Every kind at once, for when there is room for only one sample with silence."""
    silent = _stretch(random, shape, leading=False) | (random.random(shape) < 0.05)
    for axis, size in enumerate(shape):
        if size > 1:  # A whole channel, frame or row.
            silent = silent | _along(axis, shape, np.arange(size) == random.integers(size))
    return np.asarray(silent)


ALL_ZEROS = ZeroPattern("made all zeros", lambda _random, _shape: np.asarray(True))
_GAPS = ZeroPattern("with silent channels, frames and elements", _gaps)
_LEADING = ZeroPattern("with a silent start", lambda r, s: _stretch(r, s, leading=True))
_TRAILING = ZeroPattern("with a silent end", lambda r, s: _stretch(r, s, leading=False))
_SPARSE = ZeroPattern("with most elements zero", lambda r, s: np.asarray(r.random(s) < 0.8))
# Eleven shares no factor with the number of patterns, so each kind meets each pattern in time.
_ROTATION = (None, _GAPS, None, None, _LEADING, None, _TRAILING, None, None, _SPARSE, None)


def zero_patterns_for_calls(count: int) -> list[ZeroPattern | None]:
    """Two calls already have one that is partly silent, and three have one of all zeros."""
    zero_patterns = _rotating(count)
    if count > 2:
        zero_patterns[min(count, _ALL_ZEROS_CALL) - 1] = ALL_ZEROS
    return zero_patterns


def zero_patterns_for_steps(count: int) -> list[ZeroPattern | None]:
    """A stream pauses in the middle and at the end, when the state has a value to carry."""
    pause = max(count // _PAUSES, 1)
    zero_patterns = [None] * (pause - 1) + _rotating(count - pause + 1)
    if count > 2:
        zero_patterns[-pause:] = [ALL_ZEROS] * pause
    if count > 4:
        zero_patterns[count // 2 : count // 2 + pause] = [ALL_ZEROS] * pause
    return zero_patterns


def _rotating(count: int) -> list[ZeroPattern | None]:
    return [_ROTATION[index % len(_ROTATION)] for index in range(count)]
