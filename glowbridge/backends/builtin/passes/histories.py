"""The pass that gives each reader of a stream's history only the positions that it needs.

Lowering joins a ring's whole past and the block in one tensor. Here each reader gets a short one of
its own, and fusion then removes the whole one and lets the block's producer write in place.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.builder import Builder, allocate
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import Buffer, TapRuns, View, is_static
from glowbridge.graph.lengths import lowest, maximum, minimum
from glowbridge.graph.windows import Window
from glowbridge.options import BuildOptions

_Windowed = p.Convolution | p.Channelwise | p.IntegerConvolution


def narrow_histories(program: Program, _options: BuildOptions) -> list[p.Primitive]:
    build = Builder()
    reads: dict[View, p.ReadHistory] = {}
    histories: dict[Buffer, _History] = {}  # by the buffer of the whole tensor

    def narrowed(gathered: set[Buffer], view: View) -> View:
        history = histories.get(view.buffer)
        return history.span(view, is_gathered=view.buffer in gathered) if history else view

    for primitive in program.primitives:
        if isinstance(primitive, _Windowed) and (history := histories.get(primitive.x.buffer)):
            history.split_taps(primitive)
        primitive.replace_views(partial(narrowed, set(_gathered(primitive))))
        build.primitives.append(primitive)
        if isinstance(primitive, p.ReadHistory):
            reads[primitive.ring] = primitive
        elif isinstance(primitive, p.AppendHistory):
            whole = reads[primitive.ring]
            histories[whole.out.buffer] = _History(build, whole, primitive.block)
    return _with_appends_delayed(build.primitives)


def _gathered(primitive: p.Primitive) -> Iterator[Buffer]:
    """Yield the buffers that it reads at places which are known only at run time."""
    members = (member for each in p.flatten([primitive]) for member in vars(each).values())
    for expr in (member for member in members if isinstance(member, e.Expr)):
        yield from (node.view.buffer for node in e.loads(expr) if node.offset)


class _History:
    """Copies parts of one ring and its block. Positions count from the oldest in the ring."""

    def __init__(self, build: Builder, whole: p.ReadHistory, block: View) -> None:
        self._build, self._whole, self._block = build, whole, block
        self._size, self._width = whole.ring.shape
        self._copies: dict[tuple[int, int, Window], View] = {}

    def span(self, view: View, is_gathered: bool) -> View:
        """Return a view of the whole tensor, moved to a copy of the positions that it spans."""
        if is_gathered:
            return self._moved(view, 0, self._size + self._block.shape[0], Window())
        return self._moved(view, *self._positions(view), Window())

    def _positions(self, view: View) -> tuple[int, int]:
        """Return the first position that the view can touch, and how many it spans from there."""
        reaches = [((n - 1) * step, step) for n, step in zip(view.shape, view.strides, strict=True)]
        start = view.offset + sum(reach for reach, step in reaches if step < 0)
        last = view.offset + sum(reach for reach, step in reaches if step > 0)
        first = max(lowest(start), 0) // self._width
        return first, maximum(last // self._width + 1 - first, 0)

    def split_taps(self, layer: _Windowed) -> None:
        """Give a window that is dilated along time one run of positions for each of its taps."""
        x = layer.x
        if self._width not in x.strides[1:-1] or not is_static(x.offset):
            return
        axis = x.strides.index(self._width, 1)
        window, (first, spanned) = layer.windows[axis - 1], self._positions(x.at(axis, 0))
        count = x.shape[axis] - (window.span() - 1)
        dilation = min(window.dilation, int(count))
        is_unpadded = not window.pad and window.span(layer.out.shape[axis]) - x.shape[axis] <= 0
        only_last_reads_block = first + (window.taps - 2) * window.dilation + dilation <= self._size
        is_sparse = window.taps > 1 and 0 < lowest(count) < window.dilation
        if is_unpadded and only_last_reads_block and is_sparse and spanned == 1:
            x = x.narrow(axis, 0, (window.taps - 1) * dilation + count)
            layer.x = self._moved(x, first, count, Window(window.taps, dilation=window.dilation))
            windows = list(layer.windows)
            windows[axis - 1] = replace(window, dilation=dilation)
            layer.windows = tuple(windows)

    def _moved(self, view: View, first: int, count: int, window: Window) -> View:
        key = first, count, window
        if key not in self._copies:
            self._copies[key] = self._copy(*key)
        copy = self._copies[key]
        offset = copy.offset + view.offset - first * self._width
        return replace(view, buffer=copy.buffer, offset=offset)

    def _copy(self, first: int, count: int, window: Window) -> View:
        """Return `count` positions for each tap of `window`, as rows.

        Runs that overlap stay as they are, and others move as close together as their bound lets
        them. After a shorter block, the gaps between them hold no values.
        """
        if first >= self._size:
            return self._block.narrow(0, first - self._size, count)
        build, whole, early = self._build, self._whole, window.taps - 1
        build.layers = whole.layers
        pitch = min(window.dilation, int(count))
        out = allocate((early * pitch + count, self._width), whole.out.dtype)
        layout = TapRuns(window.taps, pitch, count, self._width)
        out.buffer.tap_runs = layout if early and lowest(count) < pitch else None
        runs, last = layout.parts(out, 0)
        build.emit(replace(whole, out=runs, first=first, spacing=window.dilation))

        # Only the last tap's run can reach into the block.
        first += early * window.dilation
        in_ring = max(self._size - first, 0)
        past = last.narrow(0, 0, minimum(count, in_ring))
        build.emit(replace(whole, out=past.insert_axis(0), first=first))
        in_block = maximum(count - in_ring, 0)
        new = self._block.narrow(0, max(first - self._size, 0), in_block)
        build.store(last.narrow(0, in_ring, in_block), e.load(new))
        return out


def _with_appends_delayed(primitives: list[p.Primitive]) -> list[p.Primitive]:
    """Move each append behind its ring's last read, and behind all that can end the run.

    So a step that returns an error has changed no ring.
    """
    fallible = (i for i, x in enumerate(primitives) if isinstance(x, p.CheckRange | p.ControlFlow))
    last_check = max(fallible, default=0)
    last_read = {x.ring: i for i, x in enumerate(primitives) if isinstance(x, p.ReadHistory)}
    places = {
        x: (max(i, last_check, last_read[x.ring]), 1) if isinstance(x, p.AppendHistory) else (i, 0)
        for i, x in enumerate(primitives)
    }
    return sorted(primitives, key=places.__getitem__)
