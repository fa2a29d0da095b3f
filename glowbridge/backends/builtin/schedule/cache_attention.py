"""Schedules the attention of a single token, which `cache_attention.hpp` computes in place."""

import copy
import math
from dataclasses import dataclass

from glowbridge.backends.builtin.ir import expressions as e
from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.calls import Call, Descriptor
from glowbridge.backends.builtin.ir.few_queries import reads_in_place
from glowbridge.backends.builtin.ir.primitives import Attention, Primitive
from glowbridge.backends.builtin.ir.views import FLOAT, View, is_static
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.functors import Space, functor
from glowbridge.graph.lengths import is_less, lowest

_PARTS = (4, 2, 1)  # how many runs of positions may be read side by side
_SPARE_REGISTERS = 4


@dataclass(eq=False)
class CacheAttention(Attention):
    """An Attention with a fixed number of rows, which reads its keys and values in place."""


def split_by_rows(primitive: Primitive, context: Context) -> list[Primitive]:
    """Returns the primitives that do the work of this one.

    A decoder's attention becomes one for a block of tokens and one for a single token. In each run,
    the one that doesn't apply has no heads, so it does nothing.
    """
    if not isinstance(primitive, Attention) or not reads_in_place(
        primitive, context.target, context.for_speed
    ):
        return [primitive]
    rows, token = primitive.queries.shape[-2], CacheAttention(**vars(primitive))
    if is_static(rows):
        return [token]

    def first_rows(view: View) -> View:
        return view.narrow(view.rank - 2, 0, lowest(rows))

    token.out, token.queries = first_rows(token.out), first_rows(token.queries)
    token.score, token.expr = (e.replace_views(x, first_rows) for x in (token.score, token.expr))
    is_block = is_less(lowest(rows), rows)
    return [_only_if(is_block, primitive), _only_if(1 - is_block, token)]


def _only_if(condition: int, attention: Attention) -> Attention:
    """Returns a copy whose batch is empty where the run-time size `condition` is 0."""
    *batch, _, _ = attention.queries.shape
    axis = next((axis for axis, size in enumerate(batch) if size > 1), 0)
    narrowed = copy.copy(attention)
    narrowed.replace_views(lambda view: view.narrow(axis, 0, batch[axis] * condition))
    return narrowed


def schedule_cache_attention(primitive: CacheAttention, context: Context) -> Call:
    *batch, rows, depth = primitive.queries.shape
    heads, (positions, width) = math.prod(batch), primitive.values.shape[-2:]
    transposed = primitive.keys.permute([*range(len(batch)), len(batch) + 1, len(batch)])
    queries, keys, values = (
        _by_head(view, heads, context) for view in (primitive.queries, transposed, primitive.values)
    )
    pitches = [pitch for view in (queries, keys, values) for pitch in view.strides[:2]]
    space = Space(range(len(batch) + 1), [len(batch) + 1], vectorized=True)
    arguments = (
        Descriptor("CacheAttentionShape", (heads, positions, depth, width, *pitches)),
        queries,
        keys,
        values,
        allocate((int(heads) * rows, int(positions)), FLOAT),
        allocate((int(heads) * rows, width), FLOAT),
        functor(primitive.score, None, space, static=True),
        context.epilogue(primitive),
    )
    target = context.target
    most = min(max((target.registers - _SPARE_REGISTERS) // rows, 1), target.lanes)
    parts = next(count for count in _PARTS if count <= most)
    work = heads * rows * positions * (depth + width)
    return Call("cache_attention", arguments, (rows, parts), multiply_adds=work)


def _by_head(view: View, heads: int, context: Context) -> View:
    """Merges the batch's axes. The last axis stays contiguous, even if that takes a copy."""
    shape = (heads, *view.shape[-2:])
    return view.reshape(shape) or context.build.reshape(context.build.contiguous(view), shape)
