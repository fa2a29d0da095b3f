"""Proves from the graph that N short steps equal one long run, and finds each tensor's time axis.

The time axis is traced back from the recurrent layers to the inputs, then forward through the whole
graph with the operators' axis rules. A layer that can't be shown to treat the time steps
independently makes the model not streamable.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import onnx_ir as ir

from glowbridge.core.notices import RoutineNotice
from glowbridge.graph.axes import takes_last
from glowbridge.graph.builder import FROM_SHAPE
from glowbridge.graph.network import constant_of, describe_layer, is_open, shape_of, sizes_of
from glowbridge.graph.recurrence import (
    RECURRENT_OPERATORS,
    Recurrence,
    initial_state,
    sequence_length,
)
from glowbridge.graph.symbolic.elements import follows_from_lengths
from glowbridge.graph.traits import ELEMENTWISE, follow_axis
from glowbridge.graph.values import name_of
from glowbridge.normalize.context import PassContext
from glowbridge.normalize.state.successors import MOVES


class _Boundary(Enum):
    """Marks a value that belongs to one end of the sequence, and has no time axis."""

    START = auto()  # It is state from before the first position.
    END = auto()  # It is computed from the last position alone.


# A value's role is its time axis or its boundary. A value without a role is the same at all times.
_Roles = dict[ir.Value, int | _Boundary]
_MIXES = "mixes or depends on the positions of the sequence"
_MAX_GUESSES = 16  # Each guess at the time axis takes one walk through the graph.


class NotStreamable(Exception):
    """The model can't be shown to stream. The message names the first layer that prevents it."""


def _blocked_by(node: ir.Node, cause: str = _MIXES) -> NotStreamable:
    return NotStreamable(f"{describe_layer(node)} {cause}")


@dataclass(frozen=True)
class TimeAxis:
    axes: dict[str, int]  # The time axis of each input and output that has one.
    layers: list[ir.Node]  # The recurrent layers that run along it.


def find_stream_axes(ctx: PassContext) -> None:
    """Records the time axes of a model whose recurrent layers carry state, or why it has none."""
    carried = _fed_by_state(ctx)
    if not carried or ctx.options.time_axes is not None:
        return
    try:
        found = find_time_axis(ctx, carried)
    except NotStreamable as obstacle:
        notice = f"short steps may not equal one long run: {obstacle}."
        # A model that passes its own state is already written as one step.
        is_lifted = any(state.lifted_from for state in ctx.states)
        ctx.notices.append(notice if is_lifted else RoutineNotice(notice))
        return
    ctx.stream_axes.update(found.axes)
    # A short step stops every recurrent layer early, so all of them have to run along time.
    layers = sum(node.op_type in RECURRENT_OPERATORS for node in ctx.graph)
    # With a run-time length, the caller shortens a step by setting that.
    is_fixed = not any(map(is_open, ctx.graph.inputs))
    ctx.allows_short_steps = len(found.layers) == layers and is_fixed


def find_time_axis(
    ctx: PassContext, candidates: Sequence[ir.Node], liftable: Collection[ir.Node] = ()
) -> TimeAxis:
    """Returns the one axis along which the model streams, among those that `candidates` run along.

    The `liftable` layers count as carrying their state. Raises `NotStreamable` if there is none.
    """
    try:
        return _trace(ctx, candidates, liftable)
    except NotStreamable as obstacle:
        first = obstacle
    # Some layers may run along another axis, such as frequency, and start afresh in each frame.
    by_length = defaultdict(list)
    for layer in candidates:
        by_length[sequence_length(layer)].append(layer)
    guesses = dict.fromkeys([*map(tuple, by_length.values()), *((node,) for node in candidates)])
    found: dict[tuple[ir.Node, ...], TimeAxis] = {}
    for guess in list(guesses)[:_MAX_GUESSES]:
        try:
            axis = _trace(ctx, guess, liftable)
        except NotStreamable:
            continue
        found.setdefault(tuple(axis.layers), axis)
    if not found:
        raise first
    # A recurrent layer with a sequence length of 1 is only of use if it runs along time.
    single = [axis for layers, axis in found.items() if sequence_length(layers[0]) == 1]
    best = single or list(found.values())
    if len(best) > 1:
        one, other = (describe_layer(axis.layers[0]) for axis in best[:2])
        raise NotStreamable(f"{one} and {other} run along different axes, and either may be time")
    return best[0]


def _fed_by_state(ctx: PassContext) -> list[ir.Node]:
    """Returns the recurrent layers whose initial state comes from state inputs."""
    names = {state.input for state in ctx.states}
    reached = {value for value in ctx.graph.inputs if value.name in names}
    for node in ctx.graph:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    layers = (node for node in ctx.graph if node.op_type in RECURRENT_OPERATORS)
    return [node for node in layers if not reached.isdisjoint(initial_state(node))]


def _trace(ctx: PassContext, guess: Sequence[ir.Node], liftable: Collection[ir.Node]) -> TimeAxis:
    """Traces the sequence axis of the layers in `guess` through the whole graph."""
    graph = ctx.graph
    tensors = {name_of(value): value for value in (*graph.inputs, *graph.outputs)}
    axes = _trace_back(graph, guess)
    roles: _Roles = {value: axes[value] for value in graph.inputs if value in axes}
    roles |= {tensors[state.input]: _Boundary.START for state in ctx.states}
    along = []
    for node in graph:
        if node.op_type not in RECURRENT_OPERATORS:
            _visit(node, roles)
        elif _visit_recurrent(node, roles, node in liftable):
            along.append(node)
    for node in guess:
        if node not in along:
            raise _blocked_by(node, "doesn't run along the time axis of the inputs")
    _check_outputs(ctx, roles)
    found = {name: roles.get(value) for name, value in tensors.items()}
    return TimeAxis({name: role for name, role in found.items() if isinstance(role, int)}, along)


def _check_outputs(ctx: PassContext, roles: _Roles) -> None:
    carried = {state.output: state.input for state in ctx.states}
    for output in ctx.graph.outputs:
        node, role = output.producer(), roles.get(output)
        is_next = carried.get(name_of(output)) in ctx.proven_states and role is _Boundary.END
        if node is not None and output.name in carried and not is_next:
            raise _blocked_by(node, f"makes {output.name!r}, which is no recurrent layer's state")
        if node is not None and role is _Boundary.START:
            raise _blocked_by(node, "returns the state from before the step")


def _trace_back(graph: ir.Graph, layers: Sequence[ir.Node]) -> dict[ir.Value, int]:
    """Returns the axis of each earlier value that becomes the sequence axis of `layers`."""
    axes = {layer.x: int(layer.batch_first) for layer in map(Recurrence.of, layers)}
    for node in reversed(graph):
        wanted = {output: axes[output] for output in node.outputs if output in axes}
        if not wanted:
            continue
        if node.op_type in RECURRENT_OPERATORS:
            layer, batches = Recurrence.of(node), _batch_axes(node)
            is_batch = all(batches[output] == axis for output, axis in wanted.items())
            # The traced axis is this layer's batch axis or its sequence axis. They are the first
            # two axes of `x`, in the order that `batch_first` gives.
            axes.setdefault(layer.x, int(layer.batch_first != is_batch))
            continue
        origins = {
            value: axis
            for index, value in enumerate(node.inputs)
            if value is not None and value.const_value is None and not follows_from_lengths(value)
            for axis in reversed(range(len(shape_of(value))))
            if follow_axis(node, index, axis) == next(iter(wanted.values()))
        }
        if not origins:
            raise _blocked_by(node, "makes a recurrent layer's sequence axis, or works along it")
        for value, axis in origins.items():
            axes.setdefault(value, axis)
    return axes


def _batch_axes(node: ir.Node) -> dict[ir.Value, int]:
    """Maps each output of a recurrent layer to its batch axis."""
    # The outputs are Y, Y_h and Y_c.
    axes = (0, 0, 0) if Recurrence.of(node).batch_first else (2, 1, 1)
    return dict(zip(node.outputs, axes, strict=False))


def _visit(node: ir.Node, roles: _Roles) -> None:
    """Gives the outputs of a node that isn't recurrent their roles, or raises `NotStreamable`."""
    given = {index: roles[value] for index, value in enumerate(node.inputs) if value in roles}
    timed = {index: role for index, role in given.items() if isinstance(role, int)}
    result: int | _Boundary
    if all(map(follows_from_lengths, node.outputs)):
        return
    # A length may restate the shape of a sequence. Any other use sees where the step ends.
    restated = node.inputs[1] if 0 in timed and node.op_type in ("Reshape", "Expand") else None
    if any(follows_from_lengths(value) and value is not restated for value in node.inputs):
        raise _blocked_by(node)
    if not given:
        return
    if all(role is _Boundary.END for role in given.values()) or _takes_last(node, given):
        result = _Boundary.END
    elif all(role is _Boundary.START for role in given.values()) and node.op_type in MOVES:
        result = _Boundary.START
    elif timed == given:
        result = _time_axis(node, timed)
    else:
        raise _blocked_by(node, "uses state outside a recurrent layer")
    if not all(
        _is_time_invariant(node, index, result)
        for index in set(range(len(node.inputs))) - set(given)
    ):
        raise _blocked_by(node)
    roles.update(dict.fromkeys(node.outputs, result))


def _time_axis(node: ir.Node, timed: dict[int, int]) -> int:
    axes = {follow_axis(node, index, axis) for index, axis in timed.items()}
    axis = axes.pop()
    if axis is None or axes or (len(timed) > 1 and node.op_type not in {*ELEMENTWISE, "Concat"}):
        raise _blocked_by(node)
    return axis


def _is_time_invariant(node: ir.Node, index: int, result: int | _Boundary) -> bool:
    """Returns whether an input without a role acts alike on all positions of a longer sequence."""
    value = node.inputs[index]
    if value is None:
        return True
    if node.op_type == "Concat":
        return result is _Boundary.END and FROM_SHAPE not in value.meta
    # Only element-wise operands and Gemm's bias are broadcast along the result's axes.
    if node.op_type not in ELEMENTWISE and (node.op_type, index) != ("Gemm", 2):
        return True
    if FROM_SHAPE in value.meta:
        return False
    if isinstance(result, _Boundary):
        return True
    from_end = len(shape_of(node.outputs[0])) - result
    return from_end > len(shape_of(value)) or shape_of(value)[-from_end] == 1


def _takes_last(node: ir.Node, given: dict[int, int | _Boundary]) -> bool:
    """Returns whether the node selects the last position of the time axis."""
    axis = given.get(0)
    return len(given) == 1 and isinstance(axis, int) and takes_last(node, axis)


def _visit_recurrent(node: ir.Node, roles: _Roles, is_liftable: bool) -> bool:
    """Gives a recurrent layer's outputs their roles, and returns whether it runs along time."""
    layer = Recurrence.of(node)
    time = int(layer.batch_first)
    given = [value for value in node.inputs if value in roles]
    if not given:
        return False
    # Time is this layer's batch axis, so it handles each position alone.
    if given == [layer.x] and roles[layer.x] == 1 - time and _rows_start_alike(node):
        roles.update(_batch_axes(node))
        return False
    starts = initial_state(node)
    weights = (layer.input_weights, layer.state_weights, layer.bias, layer.peepholes)
    if roles.get(layer.x) != time or any(value in roles for value in weights):
        raise _blocked_by(node, "doesn't run along the time axis of the inputs")
    if layer.has_reverse:
        raise _blocked_by(node, "reads its sequence backwards")
    if not is_liftable and not all(
        start and roles.get(start) is _Boundary.START for start in starts
    ):
        raise _blocked_by(node, "has state that is not carried")
    if not _reads_whole_sequence(node):
        raise _blocked_by(node, "has sequence lengths of its own")
    roles.update(dict.fromkeys(node.outputs[1:], _Boundary.END))
    roles[node.outputs[0]] = time
    return True


def _rows_start_alike(node: ir.Node) -> bool:
    """Returns whether a layer treats all rows of its batch alike, so that the batch may be time."""
    batch = int(not Recurrence.of(node).batch_first)
    starts = [constant_of(value) for value in initial_state(node) if value is not None]
    alike = all(x is not None and (x == x.take([0], batch)).all() for x in starts)
    return alike and _reads_whole_sequence(node)


def _reads_whole_sequence(node: ir.Node) -> bool:
    lengths = Recurrence.of(node).lengths
    if lengths is None:
        return True
    is_from_shape = FROM_SHAPE in lengths.meta or follows_from_lengths(lengths)
    return set(sizes_of(lengths) or ()) == {sequence_length(node)} and is_from_shape
