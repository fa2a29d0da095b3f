"""Decides whether N short steps equal one long run, and along which axis of each tensor.

The time axis is traced back from the recurrent layers to the inputs, then forward through the whole
graph. Whatever can't be shown to keep the steps apart counts as being in the way.
"""

from enum import Enum, auto

import onnx_ir as ir

from glowbridge.network import describe_layer, static_shape
from glowbridge.normalize.builder import FROM_SHAPE
from glowbridge.normalize.draft import Draft
from glowbridge.normalize.state.axes import ELEMENTWISE, UNBOUNDED, follow_axis
from glowbridge.normalize.state.lift import state_parts
from glowbridge.normalize.state.successors import MOVES
from glowbridge.normalize.values import integers_of, name_of, operand, required, slice_ranges
from glowbridge.recurrence import RECURRENT_OPERATORS, Recurrence


class _Moment(Enum):
    START = auto()  # state from before the first position
    END = auto()  # made from the last position alone


# A value's time axis, or its moment. A value that has no role is the same at all times.
_Roles = dict[ir.Value, int | _Moment]
_MIXES = "mixes or depends on the positions of the sequence"


class _Obstacle(Exception):
    def __init__(self, node: ir.Node, cause: str = _MIXES) -> None:
        super().__init__(f"{describe_layer(node)} {cause}")


def find_stream_axes(draft: Draft) -> None:
    graph = draft.graph
    layers = [node for node in graph if node.op_type in RECURRENT_OPERATORS]
    if not draft.states or (not layers and any(state.cache for state in draft.states)):
        return
    state_inputs = {state.input for state in draft.states}
    tensors = {name_of(value): value for value in (*graph.inputs, *graph.outputs)}
    try:
        axes = _trace_back(graph, layers)
        roles: _Roles = {value: axes[value] for value in graph.inputs if value in axes}
        roles |= {tensors[name]: _Moment.START for name in state_inputs}
        for node in graph:
            _advance(node, roles)
        _check_outputs(draft, roles)
    except _Obstacle as obstacle:
        draft.notices.append(f"short steps may not equal one long run: {obstacle}.")
        return
    for name, value in tensors.items():
        if isinstance(role := roles.get(value), int):
            draft.stream_axes[name] = role


def _check_outputs(draft: Draft, roles: _Roles) -> None:
    carried = {state.output: state.input for state in draft.states}
    for output in draft.graph.outputs:
        node, role = output.producer(), roles.get(output)
        is_next = carried.get(name_of(output)) in draft.proven_states and role is _Moment.END
        if node is not None and output.name in carried and not is_next:
            raise _Obstacle(node, f"makes {output.name!r}, which is no recurrent layer's state")
        if node is not None and role is _Moment.START:
            raise _Obstacle(node, "returns the state from before the step")


def _trace_back(graph: ir.Graph, layers: list[ir.Node]) -> dict[ir.Value, int]:
    axes = {layer.x: int(layer.batch_first) for layer in map(Recurrence.of, layers)}
    for node in reversed(graph):
        wanted = next((axes[output] for output in node.outputs if output in axes), None)
        if wanted is None or node.op_type in RECURRENT_OPERATORS:
            continue
        origins = {
            value: axis
            for index, value in enumerate(node.inputs)
            if value is not None and value.const_value is None
            for axis in reversed(range(len(static_shape(value))))
            if follow_axis(node, index, axis) == wanted
        }
        if not origins:
            raise _Obstacle(node, "makes a recurrent layer's sequence axis, or works along it")
        for value, axis in origins.items():
            axes.setdefault(value, axis)
    return axes


def _advance(node: ir.Node, roles: _Roles) -> None:
    if node.op_type in RECURRENT_OPERATORS:
        _recur(node, roles)
        return
    given = {index: roles[value] for index, value in enumerate(node.inputs) if value in roles}
    timed = {index: role for index, role in given.items() if isinstance(role, int)}
    result: int | _Moment
    if not given:
        return
    if all(role is _Moment.END for role in given.values()) or _takes_last(node, given):
        result = _Moment.END
    elif all(role is _Moment.START for role in given.values()) and node.op_type in MOVES:
        result = _Moment.START
    elif timed == given:
        result = _time_axis(node, timed)
    else:
        raise _Obstacle(node, "uses state outside a recurrent layer")
    if not all(
        _is_timeless(node, index, result) for index in set(range(len(node.inputs))) - set(given)
    ):
        raise _Obstacle(node)
    roles.update(dict.fromkeys(node.outputs, result))


def _time_axis(node: ir.Node, timed: dict[int, int]) -> int:
    axes = {follow_axis(node, index, axis) for index, axis in timed.items()}
    axis = axes.pop()
    if axis is None or axes or (len(timed) > 1 and node.op_type not in {*ELEMENTWISE, "Concat"}):
        raise _Obstacle(node)
    return axis


def _is_timeless(node: ir.Node, index: int, result: int | _Moment) -> bool:
    """Whether an operand without a role would act alike on every position of a longer sequence."""
    value = node.inputs[index]
    if value is None:
        return True
    if node.op_type == "Concat":
        return result is _Moment.END and FROM_SHAPE not in value.meta
    if node.op_type not in ELEMENTWISE and (node.op_type, index) != ("Gemm", 2):
        return True
    if FROM_SHAPE in value.meta:
        return False
    if isinstance(result, _Moment):
        return True
    from_end = len(static_shape(node.outputs[0])) - result
    return from_end > len(static_shape(value)) or static_shape(value)[-from_end] == 1


def _takes_last(node: ir.Node, given: dict[int, int | _Moment]) -> bool:
    axis = given.get(0)
    if len(given) != 1 or not isinstance(axis, int):
        return False
    if node.op_type == "Slice":
        taken = (slice_ranges(node) or {}).get(axis, slice(0))
        return (taken.start, taken.step) == (-1, 1) and taken.stop >= UNBOUNDED
    rank = len(static_shape(required(node.inputs[0])))
    is_along_time = node.op_type == "Gather" and node.attributes.get_int("axis", 0) % rank == axis
    return is_along_time and integers_of(node.inputs[1]) == [-1]


def _recur(node: ir.Node, roles: _Roles) -> None:
    layer = Recurrence.of(node)
    time = int(layer.batch_first)
    starts = [operand(node, index) for index, _ in state_parts(node).values()]
    weights = (layer.input_weights, layer.state_weights, layer.bias, layer.peepholes)
    if any(direction.reverse for direction in layer.directions):
        raise _Obstacle(node, "reads its sequence backwards")
    if not all(start is not None and roles.get(start) is _Moment.START for start in starts):
        raise _Obstacle(node, "has state that is not carried")
    if roles.get(layer.x) != time or any(value in roles for value in weights):
        raise _Obstacle(node, "doesn't run along the time axis of the inputs")
    if layer.lengths is not None:
        is_whole = set(integers_of(layer.lengths) or []) == {static_shape(layer.x)[time]}
        if not (is_whole and FROM_SHAPE in layer.lengths.meta):
            raise _Obstacle(node, "has sequence lengths of its own")
    roles.update(dict.fromkeys(node.outputs[1:], _Moment.END))
    roles[node.outputs[0]] = time
