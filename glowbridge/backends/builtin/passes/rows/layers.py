"""Describes a primitive as rows that can be computed separately, and cuts a band of them from it.

A row is one index along the outermost axis: a line of an image, a sample of a signal, or a token.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.views import Buffer, View, is_static
from glowbridge.graph.windows import Window

Windowed = p.Convolution | p.Channelwise | p.IntegerConvolution | p.RequantizedConvolution
Splittable = Windowed | p.Map | p.Reduce | p.MatMul | p.Standardize | p.Softmax


@dataclass(frozen=True)
class Access:
    """Row `r` of a layer touches the elements `r * pitch + low` to `r * pitch + high` of a buffer.

    That includes any padding, as if the buffer went on past its ends.
    """

    buffer: Buffer
    pitch: int
    low: int
    high: int
    is_write: bool = False


@dataclass(frozen=True, eq=False)
class RowLayer:
    primitive: Splittable
    axis: int | None  # It is None for a border of padding that lies within one row.
    rows: int
    accesses: tuple[Access, ...]
    needs_whole: frozenset[Buffer]  # those of which each row may read any element
    # If the rows are what it reduces, as in a global pool, this holds its running totals.
    totals: View | None = None

    @property
    def window(self) -> Window:
        if isinstance(self.primitive, Windowed) and self.axis:
            return self.primitive.windows[self.axis - 1]
        return Window()

    @property
    def input_rows(self) -> int:
        if isinstance(self.primitive, Windowed) and self.axis:
            return self.primitive.x.shape[self.axis]
        return self.rows

    def rows_read(self, rows: range) -> range:
        """Return the rows of a window's input that these rows need, without its padding."""
        low, high = self.window.positions(rows[0])[0], self.window.positions(rows[-1])[-1]
        return range(max(low, 0), min(high + 1, self.input_rows))

    def band(self, rows: range) -> p.Primitive:
        """Return a new primitive that computes only these rows."""
        whole, axis = self.primitive, self.axis
        if axis is None:
            return replace(whole)

        def select(view: View) -> View:
            return view.slice(axis, rows)

        if isinstance(whole, p.Reduce) and self.totals:
            reduced = list(whole.reduced)
            reduced[axis - whole.out.rank] = len(rows)
            own = e.Argument(self.totals.dtype)
            total = whole.combine(own, e.load(self.totals)) if rows.start else own
            term = e.replace_views(whole.term, select)
            return replace(whole, out=self.totals, term=term, reduced=tuple(reduced), expr=total)
        band = replace(whole, out=select(whole.out))
        if isinstance(band, p.Producer):
            band.expr = e.replace_views(band.expr, select)
        if isinstance(band, p.Reduce):
            band.term = e.replace_views(band.term, select)
        elif isinstance(band, p.MatMul):
            band.a, band.b = select(band.a), select(band.b) if axis < band.b.rank - 2 else band.b
        elif isinstance(band, Windowed) and axis:
            read, windows = self.rows_read(rows), list(band.windows)
            pad = read.start - self.window.positions(rows.start).start
            windows[axis - 1] = replace(self.window, pad=pad)
            band.x, band.windows = band.x.slice(axis, read), tuple(windows)
        elif not isinstance(band, p.Map):
            band.x = select(band.x)
        return band


def row_layers(primitives: Sequence[p.Primitive]) -> list[RowLayer | None]:
    """Describe each primitive by its rows, or give None if it must run whole."""
    row_pitches: defaultdict[Buffer, int] = defaultdict(int)
    for view in (view for primitive in primitives for view in primitive.writes()):
        row_pitches[view.buffer] = max((row_pitches[view.buffer], *view.strides))
    return [
        _border(each, row_pitches[each.out.buffer]) or _layer(each)
        if isinstance(each, Splittable) and _is_plain(each)
        else None
        for each in primitives
    ]


def _is_plain(primitive: Splittable) -> bool:
    """Whether its shapes are fixed, its weights constant, and its result not updated in place."""
    out, views = primitive.out, [primitive.out, *primitive.reads()]
    sizes = primitive.sizes()
    if isinstance(primitive, Windowed):
        sizes += [window.pad for window in primitive.windows]
    weights = [getattr(primitive, name, None) for name in ("weights", "bias", "b")]
    data = [getattr(primitive, name, None) for name in ("x", "a")]
    return (
        is_static(*sizes)
        and out.buffer.role in ("activation", "output")
        and not out.buffer.alias_of
        and all(view.size and not (view.buffer.used or view.buffer.tap_runs) for view in views)
        and all(view.is_constant for view in weights if view)
        and not any(view.is_constant for view in data if view)
    )


def _border(primitive: Splittable, pitch: int) -> RowLayer | None:
    """Recognize the padding above or below a tensor, if it is a single row."""
    out = primitive.out
    is_fill = isinstance(primitive, p.Map) and not any(any(v.strides) for v in primitive.reads())
    if not is_fill or any(not view.is_constant for view in primitive.reads()):
        return None
    low, high = _extent(out, None)
    if high - low >= pitch:
        return None
    return RowLayer(primitive, None, 1, (Access(out.buffer, pitch, low, high, True),), frozenset())


def _layer(primitive: Splittable) -> RowLayer | None:
    if (axis := _row_axis(primitive)) is None:
        return None
    out, totals = primitive.out, None
    loads = e.loads(primitive.expr) if isinstance(primitive, p.Producer) else []
    shape = out.shape
    if isinstance(primitive, p.Reduce):
        shape += primitive.reduced
        if axis >= out.rank:
            loads, totals = [], allocate(out.shape, primitive.term.dtype, out.memory_order)
        loads += e.loads(primitive.term)
    layer = RowLayer(primitive, axis, shape[axis], (), frozenset(), totals)

    # Each of these views is read one row at a time, and all others are read whole.
    moving = [(node.view, Window()) for node in loads]
    if isinstance(primitive, p.MatMul):
        moving.append((primitive.a, Window()))
    elif not isinstance(primitive, p.Map | p.Reduce):
        moving.append((primitive.x, layer.window))
    whole = primitive.reads()
    for view, _ in moving:
        whole.remove(view)
    whole += [view for view, _ in moving if not view.strides[axis]]
    accesses = [_access(view, axis, window) for view, window in moving if view.strides[axis]]
    if not totals:
        accesses.append(replace(_access(out, axis, Window()), is_write=True))

    # The loop moves all pointers into one buffer together.
    pitches = {(x.buffer, x.pitch) for x in accesses} | {(view.buffer, 0) for view in whole}
    is_regular = len(pitches) == len(dict(pitches)) and all(
        x.pitch > 0 and x.buffer.role != "iota" for x in accesses
    )
    reads_padding_only = not all(layer.rows_read(range(r, r + 1)) for r in (0, layer.rows - 1))
    if not is_regular or reads_padding_only:
        return None
    gathered = {node.view.buffer for node in loads if node.offset}
    needs_whole = frozenset({view.buffer for view in whole} | gathered)
    return replace(layer, accesses=tuple(accesses), needs_whole=needs_whole)


def _row_axis(primitive: Splittable) -> int | None:
    out = primitive.out
    if isinstance(primitive, p.Map | p.Reduce):
        # The loops are free to run in any order, so they follow the largest activation's layout.
        source = primitive.term if isinstance(primitive, p.Reduce) else primitive.expr
        views = [node.view for node in e.loads(source)]
        views = [out, *views] if isinstance(primitive, p.Map) else views
        largest = max(
            views, key=lambda v: (v.buffer.role == "activation", v.footprint), default=out
        )
        spans = [(n - 1) * abs(s) for n, s in zip(largest.shape, largest.strides, strict=True)]
        return spans.index(max(spans)) if any(spans) else None
    axis = next((axis for axis in range(out.rank - 1) if out.shape[axis] > 1), None)
    if isinstance(primitive, p.MatMul) and axis is not None and axis < out.rank - 2:
        return None if primitive.b.strides[axis] else axis
    return axis


def _access(view: View, axis: int, window: Window) -> Access:
    (low, high), pitch, taps = _extent(view, axis), view.strides[axis], window.positions(0)
    return Access(
        view.buffer, pitch * window.stride, low + taps[0] * pitch, high + taps[-1] * pitch
    )


def _extent(view: View, without: int | None) -> tuple[int, int]:
    """Return the view's lowest and highest element, at index 0 along the axis `without`."""
    axes = (axis for axis in range(view.rank) if axis != without)
    spans = [(view.shape[axis] - 1) * view.strides[axis] for axis in axes]
    return view.offset + sum(min(n, 0) for n in spans), view.offset + sum(max(n, 0) for n in spans)
