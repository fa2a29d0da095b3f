"""Finds the states that are key-value caches, which a back end can update in place.

Each step stores one entry at the current length, and then increments the length. Nothing but that
store reads the cache's input. Writing in place is safe: the entry lies past the length until a step
succeeds, and any later call overwrites it before reading it.
"""

from collections import Counter
from dataclasses import replace

import onnx_ir as ir

from glowbridge.graph.network import Cache, State, shape_of
from glowbridge.graph.traits import RESHAPES
from glowbridge.graph.values import integers_of, name_of, required, source_before
from glowbridge.normalize.context import PassContext


def find_caches(ctx: PassContext) -> None:
    ends = {name_of(value): value for value in (*ctx.graph.inputs, *ctx.graph.outputs)}
    lengths = {
        ends[state.input]
        for state in ctx.states
        if _counts_steps(ends[state.input], ends[state.output])
    }

    def marked(state: State) -> State:
        before, after = ends[state.input], ends[state.output]
        length = _stored_at(before, after)
        if length is None or length not in lengths:
            return state
        return replace(state, cache=Cache(name_of(length), shape_of(before)[0]))

    ctx.states = [marked(state) for state in ctx.states]
    for cache, count in Counter(state.cache for state in ctx.states if state.cache).items():
        ctx.notices.append(
            f"{count} state tensors are a cache with room for {cache.capacity} steps, "
            f"which {cache.length!r} counts."
        )


def _counts_steps(before: ir.Value, after: ir.Value) -> bool:
    """Returns whether `after` is `before` plus 1."""
    node = after.producer()
    if node is None or node.op_type != "Add" or before not in node.inputs:
        return False
    return any(integers_of(value) == [1] for value in node.inputs if value is not before)


def _stored_at(before: ir.Value, after: ir.Value) -> ir.Value | None:
    """Returns the scalar index, if `after` is `before` with one entry replaced."""
    node = after.producer()
    if node is None or node.op_type != "ScatterElements" or list(before.uses()) != [(node, 0)]:
        return None
    index, entry = required(node.inputs[1]), (1, *shape_of(before)[1:])
    replaces = node.attributes.get_string("reduction", "none") == "none"
    is_entry = node.attributes.get_int("axis", 0) == 0 and shape_of(index) == entry
    if not (replaces and is_entry) or before.is_graph_output():
        return None
    index = source_before(index, {*RESHAPES, "Expand"})
    return index if set(shape_of(index)) <= {1} else None
