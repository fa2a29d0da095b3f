"""Turns a chain of layers into a RowLoop, whose tensors live in line buffers.

A stream's ring buffer wraps around, and its readers get a copy in order. A line buffer slides its
few rows back instead, so that the kernels read it in place.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.calls import Motion, Steps
from glowbridge.backends.builtin.ir.row_loop import RowLoop, SlideRows
from glowbridge.backends.builtin.ir.views import Buffer, View
from glowbridge.backends.builtin.passes.rows.chains import Chain, LineBuffer
from glowbridge.backends.builtin.passes.rows.layers import RowLayer

_Stage = tuple[p.Primitive, Steps]


def loop_over_rows(chain: Chain, band: int) -> list[p.Primitive]:
    """Return the primitives that replace the chain: the loop, and the end of any global pool."""
    lines = chain.line_buffers(band)
    storage = {buffer: Buffer(buffer.dtype, each.size) for buffer, each in lines.items()}
    by_layer = [
        list(_stages(layer, lead, period, band, lines, storage))
        for layer, lead, period in zip(chain.layers, chain.leads(band), chain.periods, strict=True)
    ]
    stages = [stage for own in by_layer for stage in own]
    for buffer, each in lines.items():
        times = [steps for index, _ in chain.users[buffer] for _, steps in by_layer[index]]
        names = chain.layers[each.users.start].primitive.layers
        stages += _slide(storage[buffer], each, times, names)

    # The steps are counted from 0, or from as near it as keeps each stage's place in its period.
    cycle = math.lcm(*chain.periods)
    start = min(steps.first for _, steps in stages) // cycle * cycle
    outs = [layer.totals or layer.primitive.out for layer in chain.layers]
    outs = [out for out in outs if out.buffer not in lines]
    carried = [storage[buffer] for buffer, each in lines.items() if each.is_carried]
    loop = RowLoop(
        outs,
        tuple(p.Block([primitive], []) for primitive, _ in stages),
        tuple(replace(steps, first=steps.first - start) for _, steps in stages),
        tuple(dict.fromkeys([*carried, *(out.buffer for out in outs)])),
        layers=tuple(dict.fromkeys(name for x in chain.layers for name in x.primitive.layers)),
    )
    return [loop, *(_finish_pool(x.primitive, x.totals) for x in chain.layers if x.totals)]


def _stages(
    layer: RowLayer,
    lead: int,
    period: int,
    band: int,
    lines: Mapping[Buffer, LineBuffer],
    storage: Mapping[Buffer, Buffer],
) -> Iterator[_Stage]:
    """Yield one stage for each run of bands that differ only in where they are."""

    def rows(n: int) -> range:
        return range(max(n * band + lead, 0), min((n + 1) * band + lead, layer.rows))

    def form(n: int) -> tuple[int, ...]:
        own, start = rows(n), n * band + lead
        read, is_first_total = layer.rows_read(own), bool(layer.totals) and own.start == 0
        cut = own.start - start, read.start - start * layer.window.stride
        return *cut, len(own), len(read), is_first_total

    for _, run in groupby(range(-lead // band, (layer.rows - 1 - lead) // band + 1), form):
        first, *others = run
        count, motions = 1 + len(others), {}
        moves: dict[Buffer, tuple[Buffer, int]] = {}
        for buffer, pitch in {x.buffer: x.pitch * band for x in layer.accesses}.items():
            motion, shift = Motion(pitch, 0, count), 0
            if buffer in lines:
                cycle = lines[buffer].period // period
                slides, place = divmod(first - 1, cycle)
                motion = Motion(pitch, place, cycle) if count > 1 else motion
                shift = -lines[buffer].first - slides * lines[buffer].distance
            target = storage.get(buffer, buffer)
            moves[buffer] = target, shift + (motion.places - 1 - motion.first) * pitch
            if motion.places > 1:
                motions[target] = motion
        yield _moved(layer.band(rows(first)), moves), Steps(first * period, count, period, motions)


def _moved(primitive: p.Primitive, moves: Mapping[Buffer, tuple[Buffer, int]]) -> p.Primitive:
    def move(view: View) -> View:
        buffer, shift = moves.get(view.buffer, (view.buffer, 0))
        return replace(view, buffer=buffer, offset=view.offset + shift)

    primitive.replace_views(move)
    return primitive


def _slide(
    buffer: Buffer, lines: LineBuffer, uses: list[Steps], layers: tuple[str, ...]
) -> list[_Stage]:
    """Return the stage that slides a line buffer, between its first use and its last."""
    first = -(-min(steps.first for steps in uses) // lines.period)
    end = -(-max(steps.last for steps in uses) // lines.period)
    if not lines.kept or first >= end:
        return []
    out = View.dense(buffer, [lines.kept])
    slide = SlideRows(out, replace(out, offset=lines.distance), layers=layers)
    return [(slide, Steps(first * lines.period, end - first, lines.period, {}))]


def _finish_pool(pool: p.Primitive, totals: View) -> p.Map:
    """Apply a reduction's epilogue to its totals."""
    assert isinstance(pool, p.Reduce)
    done: dict[e.Expr, e.Expr] = {}
    for node in e.walk(pool.expr):
        if isinstance(node, e.Apply):
            done[node] = replace(node, operands=tuple(done[x] for x in node.operands))
        elif isinstance(node, e.Load):
            done[node] = replace(node, offset=node.offset and done[node.offset])
        else:
            done[node] = e.load(totals) if isinstance(node, e.Argument) else node
    expr, flushes = done[pool.expr], pool.flush_denormals
    return p.Map(pool.out, expr=expr, layers=pool.layers, flush_denormals=flushes)
