"""Pairs each state input that a model has with the output that holds its next value.

The user's `--state` flags come first, then the pairs recorded in the model's metadata, then what
the graph proves, and then matching names. An equal shape alone never makes a pair; it only gets a
notice.
"""

import shlex
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from glowbridge.core.errors import UsageError
from glowbridge.core.strings import format_shape, listing
from glowbridge.graph.network import State, is_open, shape_of
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, Recurrence
from glowbridge.graph.traits import RESHAPES, WEIGHTED
from glowbridge.graph.values import dtype_of, name_of, source_before
from glowbridge.normalize.context import PassContext
from glowbridge.normalize.state.naming import names_match, sounds_like_state
from glowbridge.normalize.state.successors import find_successors

_MAX_SUGGESTIONS = 4


def pair_states(ctx: PassContext) -> None:
    graph = ctx.graph
    pairs = dict(ctx.options.state_pairs)
    _check_flags(graph, pairs)
    recorded, ctx.states = {state.input: state for state in ctx.states}, []
    for state in recorded.values():
        if state.output not in pairs.values():
            pairs.setdefault(state.input, state.output)
    # A streamed input is a signal, however much an output looks like its next value.
    candidates = _matching_outputs(graph)
    candidates.update({name: [] for name in ctx.options.stream})
    successors = find_successors(
        graph, [value for value in graph.inputs if candidates[name_of(value)]]
    )
    for name, outputs in successors.items():
        free = [output for output in outputs if output not in pairs.values()]
        if name not in pairs and free:
            # Several successors are copies of one another, so any of them would do.
            pairs[name] = max(free, key=lambda output: names_match(name, output))

    data = _data_inputs(graph)
    named = {
        name: [out for out in outputs if out not in pairs.values() and names_match(name, out)]
        for name, outputs in candidates.items()
        if name not in pairs and (name not in data or sounds_like_state(name))
    }
    claimed = [output for outputs in named.values() for output in outputs]
    for name, outputs in named.items():
        if len(outputs) == 1 and claimed.count(outputs[0]) == 1:
            pairs[name] = outputs[0]

    for value in graph.inputs:
        if (name := name_of(value)) in pairs:
            zeros = np.zeros(shape_of(value), dtype_of(value))
            reset = recorded[name].reset if name in recorded else zeros
            ctx.states.append(State(name, pairs[name], reset))
            if pairs[name] in successors.get(name, ()):
                ctx.proven_states.add(name)


def _data_inputs(graph: ir.Graph) -> set[str]:
    """Returns the inputs that hold data to process, where `audio_out` is not the next `audio`.

    Such an input feeds the sequence of a recurrent layer that has no state yet, or is the only
    input of a model that has layers with weights.
    """
    if len(graph.inputs) == 1:
        has_weights = any(node.op_type in WEIGHTED for node in graph)
        return {name_of(graph.inputs[0])} if has_weights else set()
    sequences: set[ir.Value | None] = set()
    for node in reversed(graph):
        if not sequences.isdisjoint(node.outputs):
            sequences.update(node.inputs)
        if node.op_type in RECURRENT_OPERATORS:
            layer = Recurrence.of(node)
            if layer.initial_h is None or layer.initial_h.const_value is not None:
                sequences.add(layer.x)
    return {name_of(value) for value in graph.inputs if value in sequences}


def report_uncarried(ctx: PassContext) -> None:
    """Adds one notice for the inputs that could be state, with the flag that would make one so."""
    if len(ctx.graph.inputs) <= len(ctx.states) + 1:
        return  # A model's only data input is never state.
    timed = ctx.options.time_axes or ctx.stream_axes
    settled_inputs = {state.input for state in ctx.states} | {*timed, *ctx.options.stream}
    settled_outputs = {state.output for state in ctx.states}
    # An output that returns another input, such as a mask, is rarely meant for the next call.
    returned = {name_of(x) for x in ctx.graph.outputs if _copied_from(x).is_graph_input()}
    found = {}
    for name, outputs in _matching_outputs(ctx.graph).items():
        unlikely = settled_outputs if sounds_like_state(name) else settled_outputs | returned
        free = [output for output in outputs if output not in unlikely]
        if free and name not in settled_inputs:
            flags = (f"--state {shlex.quote(f'{name}={out}')}" for out in free[:_MAX_SUGGESTIONS])
            found[name] = list(flags)
    if not found:
        return
    first, *rest = sorted(found, key=sounds_like_state, reverse=True)
    others = listing((f"{name!r} ({found[name][0]})" for name in rest), most=3)
    ctx.notices.append(
        f"input {first!r} has the shape and type of an output, but is not carried from step to "
        f"step. If it is state, add {' or '.join(found[first])}."
        + (f" The same goes for {others}." if rest else "")
    )


def _type_and_shape(value: ir.Value) -> str:
    return f"{dtype_of(value).name} {format_shape(shape_of(value))}"


def _matching_outputs(graph: ir.Graph) -> dict[str, list[str]]:
    """Maps each input to the outputs of its shape and type, except for mere copies of it."""
    by_type: dict[str, list[ir.Value]] = {}
    for output in graph.outputs:
        if not is_open(output):  # A state has a fixed shape.
            by_type.setdefault(_type_and_shape(output), []).append(output)
    return {
        name_of(value): [
            name_of(output)
            for output in by_type.get(_type_and_shape(value), [])
            if not output.is_graph_input() and _copied_from(output) is not value
        ]
        for value in graph.inputs
    }


def _copied_from(value: ir.Value) -> ir.Value:
    return source_before(value, {*RESHAPES, "Cast"})


def _check_flags(graph: ir.Graph, pairs: Mapping[str, str]) -> None:
    inputs = {name_of(value): _type_and_shape(value) for value in graph.inputs}
    outputs = {name_of(value): _type_and_shape(value) for value in graph.outputs}
    for source, target in pairs.items():
        flag = f"--state {source}={target}"
        for role, name, known in (("input", source, inputs), ("output", target, outputs)):
            if name not in known:
                choices = ", ".join(f"{other!r} ({text})" for other, text in known.items())
                raise UsageError(f"{flag}: there is no {role} {name!r}; the {role}s are {choices}")
        if inputs[source] != outputs[target]:
            raise UsageError(
                f"{flag}: the input is {inputs[source]} and the output is {outputs[target]}, "
                "but a state keeps its shape and type"
            )
        if any(is_open(value) for value in graph.inputs if value.name == source):
            raise UsageError(
                f"{flag}: the input is {inputs[source]}, but a state has a fixed shape. "
                "Give its --dim one size"
            )
        if list(pairs.values()).count(target) > 1:
            raise UsageError(f"{flag}: the output {target!r} is paired with several inputs")
