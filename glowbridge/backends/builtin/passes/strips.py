"""Computes a convolution and the window that reads it in strips of rows.

The tensor between them is then never whole. Rows that two strips share are computed twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.expressions import replace_views
from glowbridge.backends.builtin.ir.primitives import (
    Channelwise,
    Convolution,
    MatMul,
    Primitive,
    Producer,
)
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import View
from glowbridge.bundle.compiled import aligned
from glowbridge.options import BuildOptions
from glowbridge.targets import Target

_ROWS = 1  # the axis, in (batch, rows, columns, channels)

# For size. Strips cost code and time, so they must need at most a share of what they avoid.
_STRIPS = 8
_WORTHWHILE = 0.75

# For speed.
_CACHES_TO_REPAY = 8  # a smaller tensor is still near when it is read
_MOST_STRIPS = 48
_MOST_RECOMPUTED = 0.02
_TILE_ROWS = 4  # so that Winograd's tiles fill a strip

_P = TypeVar("_P", bound=Producer)
_W = TypeVar("_W", Convolution, Channelwise)


@dataclass(frozen=True)
class _Pair:
    expand: MatMul | Convolution
    slide: Channelwise
    step: int  # rows of the result in a strip

    def strips(self) -> Iterator[tuple[range, range]]:
        """The rows of the result, and those of the middle tensor that they read."""
        height = self.slide.out.shape[_ROWS]
        for first in range(0, height, self.step):
            rows = range(first, min(first + self.step, height))
            yield rows, _rows_read(self.slide, rows)

    @property
    def is_splittable(self) -> bool:
        """Not where a strip would see nothing but padding."""
        expand = self.expand
        return all(
            read and (isinstance(expand, MatMul) or _rows_read(expand, read))
            for _, read in self.strips()
        )

    @property
    def whole_bytes(self) -> int:
        return self.expand.out.buffer.nbytes

    @property
    def row_bytes(self) -> int:
        return self.whole_bytes // self.slide.x.shape[_ROWS]

    @property
    def striped_bytes(self) -> int:
        source = self.expand.a if isinstance(self.expand, MatMul) else self.expand.x
        ends = (source.buffer, self.slide.out.buffer)
        strip = self.row_bytes * max(len(read) for _, read in self.strips())
        return strip + sum(end.nbytes for end in ends if end.role == "activation")

    def split(self) -> Iterator[Primitive]:
        expand, slide = self.expand, self.slide
        for rows, read in self.strips():
            strip = allocate(slide.x.slice(_ROWS, read).shape, slide.x.dtype)
            if isinstance(expand, MatMul):
                a, b = (view.slice(_ROWS, read) for view in (expand.a, expand.b))
                yield replace(_on_rows(expand, read), out=strip, a=a, b=b)
            else:
                yield replace(_window_on_rows(expand, read), out=strip)
            yield replace(_window_on_rows(slide, rows), x=strip)


def split_into_strips(program: Program, options: BuildOptions) -> list[Primitive]:
    for_speed = options.optimize == "speed"
    replacements: dict[Primitive, list[Primitive]] = {}
    for pair in _pairs_for_cache(program, options.target) if for_speed else _pairs_for_ram(program):
        replacements |= {pair.expand: [], pair.slide: list(pair.split())}
    return [new for old in program.primitives for new in replacements.get(old, [old])]


def _pairs_for_ram(program: Program) -> Iterator[_Pair]:
    """Split the pointwise layers whose result would otherwise be the largest thing in memory."""
    pairs = [
        pair
        for pair in _pairs(program)
        if isinstance(pair.expand, MatMul)
        and pair.is_splittable
        and pair.striped_bytes <= _WORTHWHILE * pair.whole_bytes
    ]
    middles = {pair.expand.out.buffer for pair in pairs}
    others = {view.buffer for p in program.primitives for view in p.writes()} - middles
    needed = max((buffer.nbytes for buffer in others if buffer.role == "activation"), default=0)
    for pair in sorted(pairs, key=lambda pair: -pair.whole_bytes):
        if pair.whole_bytes > needed:
            yield pair
            needed = max(needed, pair.striped_bytes)


def _pairs_for_cache(program: Program, target: Target) -> Iterator[_Pair]:
    """Split the layers whose result would leave the cache, where strips hardly overlap."""
    for whole in _pairs(program):
        slide = whole.slide
        fitting = target.cache_bytes // 2 // (whole.row_bytes * slide.windows[0].stride)
        step = max(fitting, -(-slide.out.shape[_ROWS] // _MOST_STRIPS))
        pair = replace(whole, step=aligned(step, -(-_TILE_ROWS // slide.windows[0].stride)))
        computed = sum(len(read) for _, read in pair.strips())
        if (
            pair.whole_bytes > _CACHES_TO_REPAY * target.cache_bytes
            and computed <= (1 + _MOST_RECOMPUTED) * slide.x.shape[_ROWS]
            and pair.is_splittable
        ):
            yield pair


def _pairs(program: Program) -> Iterator[_Pair]:
    single_use = program.single_use_buffers()
    for expand, slide in pairwise(program.primitives):
        if not (isinstance(expand, MatMul | Convolution) and isinstance(slide, Channelwise)):
            continue
        middle = expand.out
        if (
            (middle, middle.rank, middle.shape[0]) == (slide.x, 4, 1)
            and middle.buffer in single_use
            and middle.covers_buffer
            and (expand.b if isinstance(expand, MatMul) else expand.weights).is_constant
        ):
            yield _Pair(expand, slide, step=-(-slide.out.shape[_ROWS] // _STRIPS))


def _rows_read(layer: Convolution | Channelwise, rows: range) -> range:
    window = layer.windows[0]
    low, high = window.positions(rows[0])[0], window.positions(rows[-1])[-1]
    return range(max(low, 0), min(high + 1, layer.x.shape[_ROWS]))


def _window_on_rows(layer: _W, rows: range) -> _W:
    read, (window, line) = _rows_read(layer, rows), layer.windows
    moved = replace(window, pad=read.start - window.positions(rows.start).start)
    return replace(_on_rows(layer, rows), x=layer.x.slice(_ROWS, read), windows=(moved, line))


def _on_rows(producer: _P, rows: range) -> _P:
    def select(view: View) -> View:
        return view.slice(_ROWS, rows)

    return replace(producer, out=select(producer.out), expr=replace_views(producer.expr, select))
