"""The pass that tiles a float convolution and the depthwise layer or pool after it by rows.

The two run in turn on each strip of rows, so the tensor between them is never stored whole. That
saves RAM for `--optimize size`, and cache misses for `speed`. Rows that two strips share are
computed twice.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.expressions import replace_views
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import View
from glowbridge.bundle.compiled import aligned
from glowbridge.options import BuildOptions
from glowbridge.targets import Target

_ROWS = 1  # the axis of rows in (batch, rows, columns, channels)

# These apply for size. Strips cost code and time, so they must save a good part of the memory.
_STRIPS = 8
_MAX_MEMORY_RATIO = 0.75

# These apply for speed.
_MIN_CACHE_MULTIPLE = 8  # A smaller tensor is still in a nearby cache when it is read.
_MAX_STRIPS = 48
_MAX_RECOMPUTED = 0.02  # At most this fraction of the rows is computed twice.
_TILE_ROWS = 4  # A strip has a multiple of this many rows, so that Winograd's tiles fill it.

_P = TypeVar("_P", bound=p.Producer)
_W = TypeVar("_W", p.Convolution, p.Channelwise)


@dataclass(frozen=True)
class _Pair:
    """Two consecutive layers that can be computed in strips."""

    producer: p.MatMul | p.Convolution
    consumer: p.Channelwise
    strip_rows: int  # counted in the result

    def strips(self) -> Iterator[tuple[range, range]]:
        """Yield each strip's rows of the result, and the rows of the middle tensor it reads."""
        height = self.consumer.out.shape[_ROWS]
        for first in range(0, height, self.strip_rows):
            rows = range(first, min(first + self.strip_rows, height))
            yield rows, _rows_read(self.consumer, rows)

    @property
    def is_splittable(self) -> bool:
        """False if a strip would read nothing but padding."""
        producer = self.producer
        return all(
            read and (isinstance(producer, p.MatMul) or _rows_read(producer, read))
            for _, read in self.strips()
        )

    @property
    def whole_bytes(self) -> int:
        return self.producer.out.buffer.nbytes

    @property
    def row_bytes(self) -> int:
        return self.whole_bytes // self.consumer.x.shape[_ROWS]

    @property
    def split_bytes(self) -> int:
        """The RAM that the pair needs once it is split: its input, its output and one strip."""
        source = self.producer.a if isinstance(self.producer, p.MatMul) else self.producer.x
        ends = (source.buffer, self.consumer.out.buffer)
        strip = self.row_bytes * max(len(read) for _, read in self.strips())
        return strip + sum(end.nbytes for end in ends if end.role == "activation")

    def split(self) -> Iterator[p.Primitive]:
        """Yield the two layers' primitives for each strip."""
        producer, consumer = self.producer, self.consumer
        for rows, read in self.strips():
            strip = allocate(consumer.x.slice(_ROWS, read).shape, consumer.x.dtype)
            if isinstance(producer, p.MatMul):
                a, b = (view.slice(_ROWS, read) for view in (producer.a, producer.b))
                yield replace(_on_rows(producer, read), out=strip, a=a, b=b)
            else:
                yield replace(_window_on_rows(producer, read), out=strip)
            yield replace(_window_on_rows(consumer, rows), x=strip)


def split_into_strips(program: Program, options: BuildOptions) -> list[p.Primitive]:
    for_speed = options.optimize == "speed"
    replacements: dict[p.Primitive, list[p.Primitive]] = {}
    for pair in _pairs_for_cache(program, options.target) if for_speed else _pairs_for_ram(program):
        replacements |= {pair.producer: [], pair.consumer: list(pair.split())}
    return [new for old in program.primitives for new in replacements.get(old, [old])]


def _pairs_for_ram(program: Program) -> Iterator[_Pair]:
    """Choose the pointwise layers whose result would otherwise be the largest activation."""
    pairs = [
        pair
        for pair in _pairs(program)
        if isinstance(pair.producer, p.MatMul)
        and pair.is_splittable
        and pair.split_bytes <= _MAX_MEMORY_RATIO * pair.whole_bytes
    ]
    middles = {pair.producer.out.buffer for pair in pairs}
    others = {view.buffer for each in program.primitives for view in each.writes()} - middles
    needed = max((buffer.nbytes for buffer in others if buffer.role == "activation"), default=0)
    for pair in sorted(pairs, key=lambda pair: -pair.whole_bytes):
        if pair.whole_bytes > needed:
            yield pair
            needed = max(needed, pair.split_bytes)


def _pairs_for_cache(program: Program, target: Target) -> Iterator[_Pair]:
    """Choose the layers whose result would leave the cache, if their strips hardly overlap."""
    for whole in _pairs(program):
        consumer = whole.consumer
        rows_in_cache = target.cache_bytes // 2 // (whole.row_bytes * consumer.windows[0].stride)
        strip_rows = max(rows_in_cache, -(-consumer.out.shape[_ROWS] // _MAX_STRIPS))
        multiple = -(-_TILE_ROWS // consumer.windows[0].stride)
        pair = replace(whole, strip_rows=aligned(strip_rows, multiple))
        computed = sum(len(read) for _, read in pair.strips())
        if (
            pair.whole_bytes > _MIN_CACHE_MULTIPLE * target.cache_bytes
            and computed <= (1 + _MAX_RECOMPUTED) * consumer.x.shape[_ROWS]
            and pair.is_splittable
        ):
            yield pair


def _pairs(program: Program) -> Iterator[_Pair]:
    single_use = program.single_use_buffers()
    for producer, consumer in pairwise(program.primitives):
        if not (
            isinstance(producer, p.MatMul | p.Convolution) and isinstance(consumer, p.Channelwise)
        ):
            continue
        middle = producer.out
        if (
            # The consumer reads the whole result, which is one image with two spatial axes.
            (middle, middle.rank, middle.shape[0]) == (consumer.x, 4, 1)
            and middle.buffer in single_use
            and middle.covers_buffer
            and all(view.is_static for view in (*producer.reads(), middle, consumer.out))
            and (producer.b if isinstance(producer, p.MatMul) else producer.weights).is_constant
        ):
            yield _Pair(producer, consumer, strip_rows=-(-consumer.out.shape[_ROWS] // _STRIPS))


def _rows_read(layer: p.Convolution | p.Channelwise, rows: range) -> range:
    window = layer.windows[0]
    low, high = window.positions(rows[0])[0], window.positions(rows[-1])[-1]
    return range(max(low, 0), min(high + 1, layer.x.shape[_ROWS]))


def _window_on_rows(layer: _W, rows: range) -> _W:
    read, (window, columns) = _rows_read(layer, rows), layer.windows
    moved = replace(window, pad=read.start - window.positions(rows.start).start)
    return replace(_on_rows(layer, rows), x=layer.x.slice(_ROWS, read), windows=(moved, columns))


def _on_rows(producer: _P, rows: range) -> _P:
    def select(view: View) -> View:
        return view.slice(_ROWS, rows)

    return replace(producer, out=select(producer.out), expr=replace_views(producer.expr, select))
