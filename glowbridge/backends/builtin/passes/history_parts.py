"""The long tensors that `narrow_histories` replaces with copies of the positions that are read.

Each is a sequence of rows, one for each position, which count from the oldest.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.builder import Builder, allocate
from glowbridge.backends.builtin.ir.views import INT32, Buffer, TapRuns, View, is_static
from glowbridge.graph.lengths import lowest, maximum, minimum
from glowbridge.graph.windows import Window

Windowed = p.Convolution | p.Channelwise | p.IntegerConvolution


class LongTensor(ABC):
    """Its methods return None, or change nothing, where a copy would save nothing."""

    def __init__(self, buffer: Buffer, width: int) -> None:
        self.buffer, self.width = buffer, width
        self.copies: dict[tuple[int, int, Window], View] = {}

    def narrowed(self, view: View, indexed: tuple[int, int] = (1, 0)) -> View | None:
        """Return the view in a copy. `indexed` is a further axis, along which it is gathered."""
        if not (rows := self._in_rows(view)) or (indexed[1] and rows.strides != view.strides):
            return None
        axis = max(range(rows.rank), key=rows.strides.__getitem__, default=None)
        if axis is not None and not indexed[1] and rows.strides[axis] % self.width == 0:
            # A pool's view has an axis of taps, which may lie far apart.
            window = Window(rows.shape[axis], dilation=rows.strides[axis] // self.width)
            first, count = self._positions(rows.at(axis, 0))
            if is_static(window.taps, rows.offset) and 0 < int(count) < window.dilation // 2:
                strides = [*rows.strides]
                strides[axis] = int(count) * self.width
                if moved := self._moved(
                    replace(rows, strides=tuple(strides)), first, count, window
                ):
                    return moved
        reached = replace(
            rows, shape=(*rows.shape, indexed[0]), strides=(*rows.strides, indexed[1])
        )
        return self._moved(rows, *self._positions(reached), Window())

    def split_taps(self, layer: Windowed) -> None:
        """Give a window that is dilated along time one run of positions for each of its taps."""
        x = self._in_rows(layer.x)
        if not x or self.width not in x.strides[1:-1] or not is_static(x.offset):
            return
        axis = x.strides.index(self.width, 1)
        window = layer.windows[axis - 1]
        if (
            window.pad > 0
            or not window.span(layer.out.shape[axis]) - window.pad - x.shape[axis] <= 0
        ):
            return
        x = x.narrow(axis, -window.pad, x.shape[axis] + window.pad)
        first, spanned = self._positions(x.at(axis, 0))
        count = x.shape[axis] - (window.span() - 1)
        if window.taps > 1 and 0 < lowest(count) < window.dilation and spanned == 1:
            dilation = min(window.dilation, int(count))
            x = x.narrow(axis, 0, (window.taps - 1) * dilation + count)
            if moved := self._moved(x, first, count, Window(window.taps, dilation=window.dilation)):
                windows = list(layer.windows)
                windows[axis - 1] = replace(window, dilation=dilation, pad=0)
                layer.x, layer.windows = moved, tuple(windows)

    def _in_rows(self, view: View) -> View | None:
        """Return the view as it would be with time outermost in the buffer."""
        return view

    def _positions(self, view: View) -> tuple[int, int]:
        """Return the first position that the view can touch, and how many it spans from there."""
        reaches = [((n - 1) * step, step) for n, step in zip(view.shape, view.strides, strict=True)]
        start = view.offset + sum(reach for reach, step in reaches if step < 0)
        last = view.offset + sum(reach for reach, step in reaches if step > 0)
        first = max(lowest(start), 0) // self.width
        return first, maximum(last // self.width + 1 - first, 0)

    def _moved(self, view: View, first: int, count: int, window: Window) -> View | None:
        key = first, count, window
        if not (copy := self.copies.get(key) or self._copy(*key)):
            return None
        self.copies[key] = copy
        offset = copy.offset + view.offset - first * self.width
        return replace(view, buffer=copy.buffer, offset=offset)

    @abstractmethod
    def _copy(self, first: int, count: int, window: Window) -> View | None:
        """Return `count` positions for each tap of `window`, as rows."""

    def _allocate(self, count: int, window: Window) -> tuple[View, TapRuns]:
        """Runs that overlap stay as they are, and others move as close as their bound lets them.

        After a shorter block, the gaps between them hold no values.
        """
        pitch, early = min(window.dilation, int(count)), window.taps - 1
        out = allocate((early * pitch + count, self.width), self.buffer.dtype)
        layout = TapRuns(window.taps, pitch, count, self.width)
        out.buffer.tap_runs = layout if early and lowest(count) < pitch else None
        return out, layout


class History(LongTensor):
    """A ring's positions, followed by the block's."""

    def __init__(self, build: Builder, whole: p.ReadHistory, block: View) -> None:
        super().__init__(whole.out.buffer, whole.ring.shape[1])
        self._build, self._whole, self._block, self._size = build, whole, block, whole.ring.shape[0]

    def gathered(self, load: e.Load) -> e.Expr | None:
        """Return a Load from a copy of just the positions that a gather along time picks."""
        view, offset, build, whole = load.view, load.offset, self._build, self._whole
        if not (load.indexed and load.indexed[1] == self.width and isinstance(offset, e.Apply)):
            return None
        axes = [axis for axis in range(view.rank) if e.varying(offset, [axis])]
        first, spanned = self._positions(view)
        count = view.shape[axes[0]] if axes else 1
        if len(axes) > 1 or spanned != 1 or 2 * int(count) > int(load.indexed[0]):
            return None

        def along_indices(x: View) -> View:
            return View(x.buffer, (count,), (x.strides[axes[0]] if axes else 0,), x.offset)

        build.layers = whole.layers
        positions = allocate([count], INT32)
        build.store(positions, e.replace_views(offset.operands[0], along_indices) + first)
        out = allocate((count, self.width), view.dtype)
        ring = whole.ring, whole.cursor, whole.initial
        build.emit(p.GatherHistory(out, *ring, self._block, positions))
        strides = (self.width if at in axes else step for at, step in enumerate(view.strides))
        return e.load(
            View(out.buffer, view.shape, tuple(strides), view.offset - first * self.width)
        )

    def _copy(self, first: int, count: int, window: Window) -> View | None:
        if first >= self._size and window.taps == 1:
            return self._block.narrow(0, first - self._size, count)
        # Only the last tap's run may reach into the block.
        last_first = first + (window.taps - 1) * window.dilation
        if window.taps > 1 and last_first - max(window.dilation - int(count), 0) > self._size:
            return None
        build, whole, (out, layout) = self._build, self._whole, self._allocate(count, window)
        build.layers = whole.layers
        runs, last = layout.parts(out, 0)
        build.emit(replace(whole, out=runs, first=first, spacing=window.dilation))
        in_ring = max(self._size - last_first, 0)
        past = last.narrow(0, 0, minimum(count, in_ring))
        build.emit(replace(whole, out=past.insert_axis(0), first=last_first))
        in_block = maximum(count - in_ring, 0)
        new = self._block.narrow(0, max(last_first - self._size, 0), in_block)
        build.store(last.narrow(0, in_ring, in_block), e.load(new))
        return out


class MappedHistory(LongTensor):
    """What Maps make of each position of a long tensor, such as its dequantized values.

    A copy runs the Maps again, on just the positions that are read.
    """

    def __init__(self, rows: View, maps: Sequence[p.Map], emit: Callable[[p.Map], None]) -> None:
        super().__init__(rows.buffer, rows.shape[0] * rows.shape[2])
        self._rows, self._maps, self._emit = rows, maps, emit

    @classmethod
    def of(cls, maps: Sequence[p.Map], time: View, emit: Callable[[p.Map], None]) -> Self | None:
        """`maps` fill a buffer, in which `time` is the vector along time.

        The result is None unless each of them covers that whole axis.
        """
        (length,), (stride,) = time.shape, time.strides
        outer, rest = divmod(time.buffer.size, int(length) * stride)
        if rest:
            return None
        rows = View(time.buffer, (outer, int(length), stride), (stride, outer * stride, 1))
        outs = [rows.compose(x.out) for x in maps]
        if not all(
            out and (length, outer * stride) in zip(out.shape, out.strides, strict=True)
            for out in outs
        ):
            return None
        return cls(rows, [replace(x, out=y) for x, y in zip(maps, outs, strict=True) if y], emit)

    def _in_rows(self, view: View) -> View | None:
        return view if self._rows.shape[0] == 1 else self._rows.compose(view)

    def _copy(self, first: int, count: int, window: Window) -> View | None:
        if 2 * window.taps * int(count) > self._rows.shape[1]:
            return None
        out, layout = self._allocate(count, window)
        for original in self._maps:
            axis = original.out.strides.index(self.width)
            targets = layout.parts(replace(original.out, buffer=out.buffer), axis)
            for part, target in enumerate(targets):

                def source(view: View, part: int = part, axis: int = axis) -> View:
                    spread = replace(layout, pitch=window.dilation)
                    return spread.parts(view.narrow(axis, first, view.shape[axis] - first), axis)[
                        part
                    ]

                if target.size:
                    self._emit(
                        replace(original, out=target, expr=e.replace_views(original.expr, source))
                    )
        return out
