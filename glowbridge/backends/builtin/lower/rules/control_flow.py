"""Lowering rules for If, Loop and Scan, which become Branch and Loop primitives.

Normalization has already made sure that every branch and iteration gives the same shapes.
"""

from collections.abc import Callable, Sequence

import numpy as np

from glowbridge.backends.builtin.ir.builder import Builder, allocate, constant
from glowbridge.backends.builtin.ir.expressions import Expr, Load, load
from glowbridge.backends.builtin.ir.integer_functions import int_cast
from glowbridge.backends.builtin.ir.primitives import Block, Branch, Loop
from glowbridge.backends.builtin.ir.views import INT64, View, compute_type
from glowbridge.backends.builtin.lower.rules.layer import Layer, declared_type, rule
from glowbridge.backends.builtin.lower.rules.scatter import scatter
from glowbridge.graph.lengths import maximum
from glowbridge.graph.network import shape_of

# Given the counter and the state, a body returns the next state, then a row for each stack.
_Body = Callable[[View, list[View]], list[View]]


@rule("If", lengths=True)
def _branch(layer: Layer) -> list[View]:
    build, outputs = layer.build, layer.node.outputs
    outs = [allocate(shape_of(y), compute_type(declared_type(y))) for y in outputs]
    blocks = []
    for name in ("then_branch", "else_branch"):
        with build.block(outs) as block:
            results = layer.inline(layer.node.attributes[name].as_graph(), [])
            for out, result in zip(outs, results, strict=True):
                build.store(out, load(result))
        blocks.append(block)
    build.emit(Branch(outs, tuple(blocks), layer.input(0)))
    return outs


@rule("Loop", lengths=True)
def _loop(layer: Layer) -> list[View]:
    body = layer.node.attributes["body"].as_graph()

    def iteration(counter: View, state: list[View]) -> list[View]:
        return layer.inline(body, [counter.broadcast(shape_of(body.inputs[0])), *state])

    trip_count = maximum(layer.sizes(0)[0], 0)
    return emit_loop(layer.build, trip_count, layer.inputs[1:], iteration, conditional=True)[1:]


@rule("Scan", lengths=True)
def _scan(layer: Layer) -> list[View]:
    build, body = layer.build, layer.node.attributes["body"].as_graph()
    carried = len(layer.inputs) - layer.attribute("num_scan_inputs", 1)

    def orientations(side: str, count: int) -> list[tuple[int, int]]:
        axes, flips = (
            layer.attribute(f"scan_{side}_{x}", [0] * count) for x in ("axes", "directions")
        )
        return list(zip(axes, flips, strict=True))

    sequences = []
    scanned = layer.inputs[carried:]
    for x, (axis, flip) in zip(scanned, orientations("input", len(scanned)), strict=True):
        sequences.append((x.flip(axis) if flip else x).move_axis(axis, 0))

    def iteration(counter: View, state: list[View]) -> list[View]:
        items = [Load(x.dtype, *row_of(x, counter)) for x in sequences]
        return layer.inline(body, [*state, *(build.map(x, x.view.shape) for x in items)])

    results = emit_loop(
        build, sequences[0].shape[0], layer.inputs[:carried], iteration, conditional=False
    )
    stacks = results[carried:]
    return results[:carried] + [
        (y.flip(0) if flip else y).move_axis(0, axis)
        for y, (axis, flip) in zip(stacks, orientations("output", len(stacks)), strict=True)
    ]


def row_of(stack: View, counter: View) -> tuple[View, Expr]:
    """Return the view and the run-time offset of row `counter` of `stack`."""
    return stack.at(0, 0), int_cast(load(counter)) * stack.strides[0]


def _copies(build: Builder, pairs: Sequence[tuple[View, View]]) -> Block:
    with build.block([out for out, _ in pairs]) as block:
        for out, source in pairs:
            build.store(out, load(source))
    return block


def emit_loop(
    build: Builder, trip_count: int, initial: list[View], iteration: _Body, *, conditional: bool
) -> list[View]:
    """Emit a Loop, and return its final state, followed by its stacked outputs.

    If `conditional`, the first state is the condition for going on.
    """
    counter = allocate((), INT64)
    state = [allocate(x.shape, x.dtype, x.memory_order) for x in initial]
    entry = _copies(build, list(zip(state, initial, strict=True)))
    carries, stacks = [], []
    with build.block() as body:
        results = iteration(counter, state)
        for old, new in zip(state, results, strict=False):
            # It goes through a copy, because a new state may be a view of an old one.
            if new != old:
                next_state = allocate(old.shape, old.dtype, old.memory_order)
                carries.append((old, build.store(next_state, load(new))))
        for item in results[len(state) :]:
            stack = allocate((trip_count, *item.shape), item.dtype)
            stacks.append(scatter(build, stack, None, lambda out: row_of(out, counter), load(item)))
        body.results += [*(next_state for _, next_state in carries), *stacks]
    condition = state[0] if conditional else constant(np.array(True))
    blocks = entry, body, _copies(build, carries)
    build.emit(Loop([*state, *stacks], blocks, trip_count, counter, condition))
    return [*state, *stacks]
