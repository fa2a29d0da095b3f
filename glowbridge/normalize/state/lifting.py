"""Lifts the state of recurrent layers that start from a constant into graph inputs and outputs.

The constant becomes the reset value, so a run after a reset computes what the model did. State is
lifted if the model reads it from an undeclared tensor, if the user asks for it, or if consecutive
steps then equal one long run.
"""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from glowbridge.core.errors import UsageError
from glowbridge.core.strings import listing
from glowbridge.graph.cleanup import UniqueNames
from glowbridge.graph.editor import add_output, set_operand
from glowbridge.graph.lengths import Extent
from glowbridge.graph.network import State, constant_of, describe_layer, shape_of
from glowbridge.graph.recurrence import (
    RECURRENT_OPERATORS,
    Recurrence,
    initial_state,
    sequence_length,
    state_parts,
)
from glowbridge.graph.values import dtype_of, input_shape, name_of, operand, source_before
from glowbridge.normalize.context import PassContext
from glowbridge.normalize.state.streaming import NotStreamable, find_time_axis
from glowbridge.options import ALL_LAYERS


def lift_states(ctx: PassContext) -> None:
    if ctx.options.no_state or ctx.options.stream:  # A stream carries state in its own way.
        return
    layers = [node for node in ctx.graph if node.op_type in RECURRENT_OPERATORS]
    undeclared = {node: parts for node in layers if (parts := _undeclared_parts(ctx, node))}
    liftable = _liftable(ctx, [node for node in layers if node not in undeclared], layers)
    chosen = _choose(ctx, liftable, undeclared)
    names = UniqueNames(map(name_of, (*ctx.graph.inputs, *ctx.graph.outputs)))
    counts: Counter[str] = Counter()
    for node in layers:
        if node in undeclared:
            _lift(ctx, node, undeclared[node], names)
        elif node in liftable:
            # Layers that aren't chosen count too, so that a name always means the same layer.
            prefix = f"{node.op_type.lower()}{counts[node.op_type] or ''}"
            counts[node.op_type] += 1
            if node in chosen:
                preferred = {part: f"{prefix}_{part}" for part in state_parts(node)}
                _lift(ctx, node, preferred, names)
            else:
                ctx.unlifted_layers[name_of(node)] = sequence_length(node)


def report_time_axis(ctx: PassContext) -> None:
    """Says how the steps join up, as only the user knows whether a lone layer runs along time."""
    axes, inputs = ctx.options.time_axes or ctx.stream_axes, map(name_of, ctx.graph.inputs)
    along = listing(f"axis {axes[name]} of input {name!r}" for name in inputs if name in axes)
    if along and any(state.lifted_from for state in ctx.states):
        ctx.notices.append(
            f"steps join up along {along}, as the pieces of one long sequence. If each call is a "
            "whole sequence, pass --no-state to make it start afresh."
        )


def _undeclared_parts(ctx: PassContext, node: ir.Node) -> dict[str, str]:
    """Maps "h" or "c" to the tensor that the layer reads it from, if the model never defines it."""
    return {
        part: name
        for part, (index, _) in state_parts(node).items()
        if (name := ctx.undeclared_state.get((name_of(node), index)))
    }


def _liftable(
    ctx: PassContext, nodes: Sequence[ir.Node], layers: Sequence[ir.Node]
) -> list[ir.Node]:
    """Returns those of `nodes` whose whole state could be lifted. The others get a notice."""
    # These are the weights of cells that the model calls again on their own earlier result.
    continued = {_weights(node) for node in layers if _starts_from_a_result(node)}
    liftable = []
    for node in nodes:
        is_constant = [x is None or x.const_value is not None for x in initial_state(node)]
        if not any(is_constant):
            continue
        if Recurrence.of(node).has_reverse:
            obstacle = "it reads its sequence backwards"
        elif isinstance(input_shape(node)[1 - node.attributes.get_int("layout", 0)], Extent):
            obstacle = "its batch size is a run-time length"
        elif ctx.states:
            obstacle = (
                "the model passes state of its own, so no more is added. To carry this layer's "
                "too, export it as an input and an output"
            )
        elif continued and _weights(node) in continued:
            obstacle = "it is the first turn of a loop, whose state only the model can pass on"
        elif not all(is_constant):
            obstacle = "the model supplies only a part of its state"
        else:
            liftable.append(node)
            continue
        ctx.notices.append(f"{describe_layer(node)} starts afresh in each call: {obstacle}.")
    return liftable


def _choose(
    ctx: PassContext, liftable: Sequence[ir.Node], undeclared: Mapping[ir.Node, object]
) -> Sequence[ir.Node]:
    """Picks the layers that `--carry-state` names, or else those that run along time."""
    asked, advice = ctx.options.carry_state, ""
    reason = "only layers that run along time carry their state"
    chosen = [node for name in asked or () for node in _named_layers(name, liftable)]
    if asked is None and liftable:
        try:
            chosen = find_time_axis(ctx, liftable, {*liftable, *undeclared}).layers
        except NotStreamable as obstacle:
            reason = f"steps are not known to equal one long run, since {obstacle}"
    elif ctx.options.time_axes is None:
        reason = "it was not asked to carry state"
    elif not chosen:
        reason = "with state carried, steps would not equal one long run of the model"
    if left := [node for node in liftable if node not in chosen]:
        if not chosen and (asked is None or ctx.options.time_axes is not None):
            flag = shlex.quote(name_of(left[0])) if len(left) == 1 else ALL_LAYERS
            advice = f" To carry state all the same, pass --carry-state {flag}."
        layers = listing(map(describe_layer, left))
        ctx.notices.append(f"each call starts afresh in {layers}: {reason}.{advice}")
    return chosen


def _named_layers(name: str, liftable: Sequence[ir.Node]) -> list[ir.Node]:
    """Returns the layers that a `--carry-state` flag names: one, a PyTorch module's, or all."""
    found = [node for node in liftable if f"{node.name}/".startswith((f"{name}/", f"{name}."))]
    if not found and name != ALL_LAYERS:
        known = listing(repr(node.name) for node in liftable) or "none"
        raise UsageError(
            f"--carry-state {name}: no forward recurrent layer of that name starts from a "
            f"constant state. The layers that it can name are: {known}"
        )
    return found or list(liftable)


def _starts_from_a_result(node: ir.Node) -> bool:
    start = Recurrence.of(node).initial_h
    return start is not None and start.producer() is not None


def _weights(node: ir.Node) -> bytes | ir.Value:
    """Returns a key that is equal for all the nodes exported from one cell in a Python loop."""
    weights = source_before(Recurrence.of(node).state_weights, ("DequantizeLinear", "Reshape"))
    return weights if weights.const_value is None else weights.const_value.tobytes()


def _lift(
    ctx: PassContext, node: ir.Node, preferred_names: Mapping[str, str], names: UniqueNames
) -> None:
    """Lifts the parts of the layer's state ("h" or "c") that `preferred_names` has a name for."""
    layer, parts = Recurrence.of(node), state_parts(node)
    first, second, _ = shape_of(layer.x)
    directions, _, hidden = shape_of(layer.state_weights)
    shape = (first, directions, hidden) if layer.batch_first else (directions, second, hidden)
    node.resize_outputs(1 + len(parts))
    for part, preferred in preferred_names.items():
        start_index, end_index = parts[part]
        reset = constant_of(operand(node, start_index))
        if reset is None:
            reset = np.zeros(shape, dtype_of(layer.x))
        input_name = names.claim(preferred)
        start, end = ir.Value(name=input_name), node.outputs[end_index]
        for value in (start, end):
            value.type, value.shape = layer.x.type, ir.Shape(shape)
        set_operand(node, start_index, start)
        ctx.graph.inputs.append(start)
        if layer.has_reverse:
            # A reverse layer's final state is of no use to the next step, so the input is kept.
            end = start
        # An author who forgot to declare the inputs may well have declared the outputs.
        if (name_of(node), start_index) in ctx.undeclared_state and end.is_graph_output():
            output_name = name_of(end)
        else:
            output_name = names.claim(f"{input_name}_out")
            add_output(ctx.graph, output_name, end)
        ctx.states.append(State(input_name, output_name, reset, lifted_from=node.name))
        ctx.proven_states.add(input_name)
