"""Computes an expanding pointwise layer and the window that reads it in strips of rows.

The tensor between them is then never whole. Rows that two strips share are computed twice.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from glowbridge.backends.builtin.builder import allocate
from glowbridge.backends.builtin.expressions import replace_views
from glowbridge.backends.builtin.primitives import Channelwise, MatMul, Primitive, Producer
from glowbridge.backends.builtin.views import View

_ROWS = 1  # the axis, in (batch, rows, columns, channels)
_STRIPS = 8
# Strips cost code and time, so they must need at most this share of the tensor that they avoid.
_WORTHWHILE = 0.75

_P = TypeVar("_P", bound=Producer)


@dataclass(frozen=True)
class _Pair:
    expand: MatMul
    slide: Channelwise

    def strips(self) -> Iterator[tuple[range, range]]:
        """The rows of the result, and those of the middle tensor that they read."""
        window, height = self.slide.windows[0], self.slide.out.shape[_ROWS]
        step = -(-height // _STRIPS)
        for first in range(0, height, step):
            rows = range(first, min(first + step, height))
            low, high = window.positions(rows[0])[0], window.positions(rows[-1])[-1]
            yield rows, range(max(low, 0), min(high + 1, self.slide.x.shape[_ROWS]))

    @property
    def whole_bytes(self) -> int:
        return self.expand.out.buffer.nbytes

    @property
    def striped_bytes(self) -> int:
        ends = (self.expand.a.buffer, self.slide.out.buffer)
        tallest = max(len(read) for _, read in self.strips())
        strip = self.whole_bytes // self.slide.x.shape[_ROWS] * tallest
        return strip + sum(end.nbytes for end in ends if end.role == "activation")

    def split(self) -> Iterator[Primitive]:
        expand, slide = self.expand, self.slide
        window, line = slide.windows
        for rows, read in self.strips():
            strip = allocate(slide.x.select(_ROWS, read).shape, slide.x.dtype)
            a, b = (view.select(_ROWS, read) for view in (expand.a, expand.b))
            yield replace(_on_rows(expand, read), out=strip, a=a, b=b)
            pad = read.start - window.positions(rows.start).start
            yield replace(_on_rows(slide, rows), x=strip, windows=(replace(window, pad=pad), line))


def in_strips(primitives: list[Primitive]) -> list[Primitive]:
    """Split the pairs whose middle tensor would otherwise be the largest thing in memory."""
    pairs = sorted(_pairs(primitives), key=lambda pair: -pair.whole_bytes)
    middles = {pair.expand.out.buffer for pair in pairs}
    others = {view.buffer for primitive in primitives for view in primitive.writes()} - middles
    needed = max((buffer.nbytes for buffer in others if buffer.role == "activation"), default=0)
    replacements: dict[Primitive, list[Primitive]] = {}
    for pair in pairs:
        if pair.whole_bytes > needed:
            replacements |= {pair.expand: [], pair.slide: list(pair.split())}
            needed = max(needed, pair.striped_bytes)
    return [new for primitive in primitives for new in replacements.get(primitive, [primitive])]


def _pairs(primitives: list[Primitive]) -> Iterator[_Pair]:
    reads = Counter(view.buffer for primitive in primitives for view in primitive.reads())
    for expand, slide in pairwise(primitives):
        if not (isinstance(expand, MatMul) and isinstance(slide, Channelwise)):
            continue
        middle, pair = expand.out, _Pair(expand, slide)
        if (
            (middle, middle.rank, middle.shape[0]) == (slide.x, 4, 1)
            and (middle.buffer.role, reads[middle.buffer]) == ("activation", 1)
            and middle.covers_buffer
            and expand.b.is_constant
            and all(read for _, read in pair.strips())
            and pair.striped_bytes <= _WORTHWHILE * pair.whole_bytes
        ):
            yield pair


def _on_rows(producer: _P, rows: range) -> _P:
    def select(view: View) -> View:
        return view.select(_ROWS, rows)

    return replace(producer, out=select(producer.out), expr=replace_views(producer.expr, select))
