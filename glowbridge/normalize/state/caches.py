"""Finds the states that are key-value caches, which a back end can update in place.

Each step stores its entries at the current length, and then adds their number to the length.
Nothing but that store reads the cache's input. Writing in place is safe: the entries lie past the
length until a step succeeds, and any later call overwrites them before reading them.
"""

from collections import Counter
from dataclasses import replace

import onnx_ir as ir

from glowbridge.graph.lengths import Extent
from glowbridge.graph.network import Cache, State, is_open, shape_of, sizes_of
from glowbridge.graph.traits import RESHAPES
from glowbridge.graph.values import integers_of, name_of, required, source_before
from glowbridge.normalize.context import PassContext


def find_caches(ctx: PassContext) -> None:
    ends = {name_of(value): value for value in (*ctx.graph.inputs, *ctx.graph.outputs)}
    counters = {
        state.input: count
        for state in ctx.states
        if (count := _increment(ends[state.input], ends[state.output]))
    }

    def marked(state: State) -> State:
        before, after = ends[state.input], ends[state.output]
        for length, count in counters.items():
            if _stores_at(before, after, ends[length], count):
                return replace(state, cache=Cache(length, shape_of(before)[0], count))
        return state

    ctx.states = [marked(state) for state in ctx.states]
    for cache, count in Counter(state.cache for state in ctx.states if state.cache).items():
        ctx.notices.append(
            f"{count} state tensors are a cache with room for {cache.capacity} entries, "
            f"which {cache.length!r} counts."
        )


def _increment(before: ir.Value, after: ir.Value) -> int | None:
    """Returns what `after` adds to `before`, if that is 1 or a run-time length of at least 1."""
    other = _other_term(after, before)
    sizes = other and sizes_of(other)
    if not sizes or len(sizes) > 1 or set(shape_of(before)) - {1}:
        return None
    return sizes[0] if sizes[0] == 1 or (isinstance(sizes[0], Extent) and sizes[0].low) else None


def _other_term(total: ir.Value, term: ir.Value) -> ir.Value | None:
    node = total.producer()
    if node is None or node.op_type != "Add" or term not in node.inputs:
        return None
    return next((value for value in node.inputs if value is not term), None)


def _stores_at(before: ir.Value, after: ir.Value, length: ir.Value, count: int) -> bool:
    """Returns whether `after` is `before` with the `count` entries from `length` on replaced."""
    node = after.producer()
    if node is None or node.op_type != "ScatterElements" or list(before.uses()) != [(node, 0)]:
        return False
    index, entries = required(node.inputs[1]), (count, *shape_of(before)[1:])
    replaces = node.attributes.get_string("reduction", "none") == "none"
    is_whole = node.attributes.get_int("axis", 0) == 0 and shape_of(index) == entries
    if not (replaces and is_whole) or before.is_graph_output() or is_open(before):
        return False
    positions = source_before(index, {*RESHAPES, "Expand"})
    steps = _other_term(positions, length)
    if count == 1:
        return positions is length or integers_of(steps) == [0]
    return steps is not None and shape_of(steps) == (count,) and _counts_from_zero(steps)


def _counts_from_zero(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or node.op_type != "Range":
        return False
    return integers_of(node.inputs[0]) == [0] and integers_of(node.inputs[2]) == [1]
