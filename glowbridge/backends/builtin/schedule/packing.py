"""Lays weights out in the order that a tile reads them; `tile.hpp` describes it."""

from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.schedule.context import Context


def whole_vectors(view: View, context: Context) -> View:
    """Pad the last axis with zeros."""
    margins = [(0, 0)] * (view.rank - 1) + [(0, -view.shape[-1] % context.target.lanes)]
    return context.build.pad(view, margins)


def pack(
    matrices: View,
    vectors: int,
    tail_vectors: int,
    context: Context,
    group: int = 1,
    parts: int = 1,
) -> View:
    """Pack each of (count, depth, columns): now if they are constant, or else on every run.

    A lane may hold a `group` of neighbours along the depth, spread over `parts` vectors.
    """
    key = (matrices, vectors, tail_vectors, group, parts)
    if key in context.packed:
        return context.packed[key]
    padded, lanes = whole_vectors(matrices, context), context.target.lanes
    count, depth, columns = padded.shape
    out = allocate([padded.size], padded.dtype)
    pieces, first, share = [], 0, group // parts
    for width in (n * lanes for n in (vectors, tail_vectors) if n):
        panels = (columns - first) // width
        shape = (count, depth // group, parts, share, panels, width // lanes, lanes)
        down = width * group, lanes * share, 1
        strides = (depth * columns, *down, depth * width, lanes * group, share)
        source = padded.slice(2, range(first, first + panels * width))
        pieces.append(
            (View(out.buffer, shape, strides, first * depth), context.build.reshape(source, shape))
        )
        first += panels * width
    context.build.assemble(out, pieces)
    if out.is_constant:
        context.packed[key] = out
    return out
