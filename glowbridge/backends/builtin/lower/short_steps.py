"""Makes a streamable network's time axis a run-time length, so that it can take short steps.

Only the shapes of its values change. Lowering takes the sizes of a Reshape or an Expand from its
result, so their operands may keep the compiled length.
"""

from dataclasses import replace

import onnx_ir as ir

from glowbridge.graph.axes import takes_last
from glowbridge.graph.editor import set_operand
from glowbridge.graph.lengths import Length
from glowbridge.graph.network import Network, is_open, shape_of, to_ir_shape
from glowbridge.graph.quantization import quantization_at
from glowbridge.graph.recurrence import RECURRENT_OPERATORS, Recurrence
from glowbridge.graph.subgraphs import subgraphs
from glowbridge.graph.traits import follow_axis
from glowbridge.graph.values import required

_SEQUENCE_LENGTHS = 4  # the index of that input of a recurrent layer


def with_open_time_axis(network: Network) -> Network | None:
    """Return a copy in which time is the one run-time length, or None if steps can't be short."""
    if not network.allows_short_steps or any(map(subgraphs, network.model.graph)):
        return None
    graph, given = network.model.graph.clone(), network.stream_axes
    axes = {x: given[x.name] for x in graph.inputs if x.name and x.name in given}
    for node in graph:
        if (found := _time_axes(node, axes)) is None:
            return None
        axes |= found
    sizes = {shape_of(value)[axis] for value, axis in axes.items()}
    is_fixed = not any(is_open(output) for node in graph for output in node.outputs)
    if not is_fixed or len(sizes) != 1 or sizes == {1}:
        return None

    length = Length("step", 1, sizes.pop())
    for value, axis in axes.items():
        shape = list(shape_of(value))
        shape[axis] = length.extent
        value.shape = to_ir_shape(shape)
    for node in graph:
        # In a streamable network, this input can only restate the compiled length.
        if node.op_type in RECURRENT_OPERATORS and Recurrence.of(node).lengths:
            set_operand(node, _SEQUENCE_LENGTHS, None)
    model = ir.Model(graph, ir_version=network.model.ir_version)
    return replace(network, model=model, lengths=(length,))


def _time_axes(node: ir.Node, axes: dict[ir.Value, int]) -> dict[ir.Value, int] | None:
    """Return the time axis of each output that has one, or None if the node mixes positions."""
    timed = next((index for index, value in enumerate(node.inputs) if value in axes), None)
    if timed is None:
        return {}
    axis = axes[required(node.inputs[timed])]
    if node.op_type in RECURRENT_OPERATORS:
        return {node.outputs[0]: axis}
    if node.op_type in ("QuantizeLinear", "DequantizeLinear") and quantization_at(node, 1):
        return {node.outputs[0]: axis}
    if timed == 0 and takes_last(node, axis):
        return {}
    result = follow_axis(node, timed, axis)
    return None if result is None else dict.fromkeys(node.outputs, result)
