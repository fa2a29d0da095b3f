"""Primitives for Fourier transforms, and for the ring buffers of streams."""

from dataclasses import dataclass, field

from glowbridge.backends.builtin.ir.expressions import Expr
from glowbridge.backends.builtin.ir.primitives.base import WRITTEN, Primitive, Producer
from glowbridge.backends.builtin.ir.views import View
from glowbridge.graph.windows import Window


@dataclass(eq=False)
class Fourier(Producer):
    """The unscaled DFT of `x` times `window`, padded with zeros to `length`, or its inverse.

    `x` and `out` are (*batch, parts, positions), with one part for real numbers and two for complex
    ones. `length` has no prime factor but 2, 3 and 5. If `is_real`, it is even, the spectrum has
    only its first `length // 2 + 1` bins, and the inverse gives half of the sum.

    If `samples` is given, it is computed in place of `x`, which is then one of the views it loads.
    """

    x: View
    window: View | None
    length: int
    inverse: bool
    is_real: bool
    samples: Expr | None = None


@dataclass(eq=False)
class Spectrogram(Producer):
    """A real, forward Fourier that keeps one number of each bin: (*batch, bins).

    The two Arguments of `level` are a bin's parts. The levels are then multiplied by any `filters`,
    which are a banded matrix of (bins, columns).
    """

    x: View
    window: View | None
    length: int
    level: Expr
    filters: View | None = None
    part: int | None = None  # It is set if the level is just the real part (0), or the other (1).
    samples: Expr | None = None


@dataclass(eq=False)
class OverlapAdd(Primitive):
    """Sums the real, inverse Fouriers of `x` times `scales` into a signal of (batch, samples).

    `x` is (batch, frames, parts, bins). Each frame is multiplied by `window`, and placed as
    `placement` says, without its padding.
    """

    out: View = field(metadata=WRITTEN)
    x: View
    scales: View
    length: int
    window: View
    placement: Window


@dataclass(eq=False)
class ReadHistory(Primitive):
    """Copies runs of a stream's past from a ring buffer to `out`, of (runs, positions, elements).

    Run `i` starts `first + i * spacing` positions after the oldest. Each run is contiguous.
    """

    out: View = field(metadata=WRITTEN)
    ring: View  # contiguous (positions, elements)
    cursor: View  # an int32, which `history.hpp` explains
    initial: View  # what the ring holds after a reset, in its shape
    first: int
    spacing: int


@dataclass(eq=False)
class GatherHistory(Primitive):
    """Copies `positions` of a ring followed by its `block` to `out`, of (positions, elements).

    They are valid int32s that count from the oldest. The other fields are those of ReadHistory.
    """

    out: View = field(metadata=WRITTEN)
    ring: View
    cursor: View
    initial: View
    block: View
    positions: View


@dataclass(eq=False)
class AppendHistory(Primitive):
    """Replaces a ring's oldest positions with the contiguous `block`, of (positions, elements)."""

    ring: View = field(metadata=WRITTEN)
    cursor: View = field(metadata=WRITTEN)
    block: View
