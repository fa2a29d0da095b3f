"""The pass that lets an FFT read a long signal where it lies, so that no float copy is made.

Each frame's samples are converted from integers, scaled or pre-emphasized as they are read. Only
the few frames that reach into the padding still read a copy, of just their own samples.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import FLOAT, Buffer, View, is_static
from glowbridge.backends.builtin.passes.fusion import remove_dead
from glowbridge.options import BuildOptions

_LEAST_BYTES = 16 << 10  # A smaller copy isn't worth the code for the frames at the ends.
_MAX_PIECES = 8
_MAX_COST = 2 * e.COSTLY  # Frames overlap, so each sample is computed several times.

_Transform = p.Fourier | p.Spectrogram
# A run of a signal's positions, and their values. The views in it have one axis, of that length.
_Piece = tuple[range, e.Expr]


def read_signals_in_place(program: Program, options: BuildOptions) -> list[p.Primitive]:
    if not any(isinstance(primitive, _Transform) for primitive in program.primitives):
        return program.primitives
    signals, result = _signals(program.primitives), []
    for primitive in program.primitives:
        is_forward = isinstance(primitive, _Transform) and not getattr(primitive, "inverse", False)
        if isinstance(primitive, _Transform) and is_forward and primitive.x.buffer in signals:
            result += _in_place(primitive, signals, options) or [primitive]
        else:
            result.append(primitive)
    return result if result == program.primitives else remove_dead(result, set())


def _signals(primitives: Sequence[p.Primitive]) -> dict[Buffer, list[_Piece]]:
    """Return the pieces of each long activation that cheap Maps write and could do without."""
    writers: defaultdict[Buffer, list[p.Primitive]] = defaultdict(list)
    for primitive in primitives:
        for view in primitive.writes():
            writers[view.buffer].append(primitive)
    signals = {}
    for buffer, own in writers.items():
        if buffer.role == "activation" and buffer.nbytes >= _LEAST_BYTES:
            pieces = [piece for each in own if (piece := _as_piece(each))]
            if len(pieces) == len(own):
                signals[buffer] = pieces
    return signals


def _as_piece(primitive: p.Primitive) -> _Piece | None:
    if not isinstance(primitive, p.Map) or not is_static(*primitive.sizes()):
        return None
    out, loads = primitive.out, e.loads(primitive.expr)
    flat = {x.view: line for x in loads if not x.offset and (line := x.view.reshape([out.size]))}
    # A ring buffer or a cache may have changed by the time that the FFT runs.
    roles = ("activation", "input", "constant")
    is_plain = all(x.view in flat and not x.offset and x.view.buffer.role in roles for x in loads)
    if not (is_plain and out.is_contiguous and out.size and e.cost(primitive.expr) < _MAX_COST):
        return None
    places = range(out.offset, out.offset + out.size)
    return places, e.replace_views(primitive.expr, flat.__getitem__)


def _expanded(piece: _Piece, signals: Mapping[Buffer, list[_Piece]]) -> Iterator[_Piece]:
    """Cut a piece wherever it crosses from one piece of a signal to the next, and inline those."""
    places, expr = piece
    read = next((x.view for x in e.loads(expr) if x.view.buffer in signals), None)
    if read is None:
        yield piece
        return
    for theirs, source in signals[read.buffer]:
        if part := _within(read, theirs):
            own = read.slice(0, part)
            first = own.offset - theirs.start
            moved = partial(View.narrow, axis=0, first=first, count=len(part), step=own.strides[0])
            inlined = _replaced(_sliced(expr, part), own, e.replace_views(source, moved))
            yield from _expanded((places[part.start : part.stop], inlined), signals)


def _within(line: View, places: range) -> range:
    """Return the indices at which a view of one axis reads these places of its buffer."""
    [step] = line.strides
    if not step:
        return range(line.size if line.offset in places else 0)
    low, high = sorted((end - line.offset) / step for end in (places[0], places[-1]))
    return range(max(math.ceil(low), 0), min(math.floor(high) + 1, line.size))


def _sliced(expr: e.Expr, part: range, axis: int = 0) -> e.Expr:
    return e.replace_views(expr, lambda view: view.slice(axis, part))


def _replaced(expr: e.Expr, view: View, value: e.Expr) -> e.Expr:
    return e.replace_loads(expr, lambda node: value if node.view == view else node)


def _in_place(
    whole: _Transform, signals: Mapping[Buffer, list[_Piece]], options: BuildOptions
) -> list[p.Primitive] | None:
    """Return the primitives that replace a transform of one real signal, if that pays."""
    x = whole.x
    long = [axis for axis in range(x.rank - 1) if x.shape[axis] != 1]
    if not is_static(*whole.sizes()) or len(long) != 1 or long[0] == x.rank - 2:
        return None
    [axis], size = long, x.shape[-1]
    count, hop = x.shape[axis], x.strides[axis]
    if hop < 1 or x.strides[-1] != 1:
        return None
    span = (count - 1) * hop + size
    line = e.load(View(x.buffer, (span,), (1,), x.offset))
    pieces = list(islice(_expanded((range(span), line), signals), _MAX_PIECES + 1))
    places, expr = max(pieces, key=lambda piece: len(piece[0]))
    inside = range(-(-places.start // hop), (places.stop - size) // hop + 1)
    views = [node.view for node in e.loads(expr)]
    is_converted = any(view.dtype != FLOAT for view in views)
    if (
        len(pieces) > _MAX_PIECES
        or 2 * len(inside) < count
        or not (is_converted or options.optimize == "size")
        or not (views and e.cost(expr) < _MAX_COST and e.is_vectorizable(expr, [0]))
    ):
        return None

    def framed(view: View, frames: range, start: int) -> View:
        """View a signal that begins at the position `start` as these frames."""
        [step], shape, strides = view.strides, list(x.shape), [0] * x.rank
        shape[axis], strides[axis], strides[-1] = len(frames), hop * step, step
        offset = view.offset + (frames.start * hop - start) * step
        return View(view.buffer, tuple(shape), tuple(strides), offset)

    samples = e.replace_views(expr, lambda view: framed(view, inside, places.start))
    result: list[p.Primitive] = [_frames(whole, axis, inside, samples)]
    for frames in filter(None, (range(inside.start), range(inside.stop, count))):
        needed = range(frames.start * hop, frames[-1] * hop + size)
        copy = allocate([len(needed)], FLOAT)
        result += _copies(copy, needed, pieces, whole.layers)
        result.append(_frames(whole, axis, frames, e.load(framed(copy, frames, needed.start))))
    return result


def _copies(
    copy: View, needed: range, pieces: Sequence[_Piece], layers: tuple[str, ...]
) -> Iterator[p.Map]:
    """Yield the Maps that fill `copy` with the `needed` positions of a signal."""
    for places, expr in pieces:
        start, stop = max(places.start, needed.start), min(places.stop, needed.stop)
        if start < stop:
            values = _sliced(expr, range(start - places.start, stop - places.start))
            yield p.Map(
                copy.narrow(0, start - needed.start, stop - start), expr=values, layers=layers
            )


def _frames(whole: _Transform, axis: int, frames: range, samples: e.Expr) -> _Transform:
    """Return the transform of only these frames, whose values are `samples`."""
    part = replace(whole, out=whole.out.slice(axis, frames), expr=_sliced(whole.expr, frames, axis))
    part.x = e.loads(samples)[0].view
    part.samples = None if isinstance(samples, e.Load) else samples
    if isinstance(part, p.Spectrogram):
        part.level = _sliced(part.level, frames, axis)
    return part
