"""Tells the user of a model with causal convolutions which flag streams it."""

import shlex

import onnx_ir as ir

from glowbridge.graph.network import Network, describe_layer, shape_of
from glowbridge.graph.values import name_of, pad_amounts
from glowbridge.normalize.stream.network import trace_network
from glowbridge.normalize.stream.window_rules import windows_of

_TRIAL_LENGTH = 2  # An axis of one position can't be followed.


def suggest_stream(network: Network) -> str | None:
    """Returns a notice if the model has a causal convolution along an axis of an input."""
    graph = network.model.graph
    if network.lengths or not any(map(_causal_axes, graph)):
        return None
    for value in graph.inputs:
        name = name_of(value)
        is_state = any(state.input == name for state in network.states)
        for axis, size in reversed([*enumerate(shape_of(value))]):
            if is_state or size < _TRIAL_LENGTH:
                continue
            _, timeline = trace_network(network, {name: axis})
            for node, layer in timeline.layers.items():
                if layer.input.axis in _causal_axes(node):
                    flag = f"--stream {shlex.quote(f'{name}={axis}')}"
                    return (
                        f"{describe_layer(node)} pads for a causal convolution, and each call pads "
                        f"afresh. To run a long signal block by block, add {flag}"
                        f"{' --window N' if timeline.blockers else ''}."
                    )
    return None


def _causal_axes(node: ir.Node) -> list[int]:
    """Returns the axes on which a node pads only the start, or pads the end to crop it again."""
    if node.op_type == "Pad":
        amounts = enumerate(pad_amounts(node) or ())
        # A pad before a sum is a delay, as in the overlap-add of an inverse STFT.
        is_read = any(x.op_type not in ("Slice", "Add") for x in node.outputs[0].consumers())
        return [axis for axis, (before, after) in amounts if is_read and before > 0 == after]
    if node.op_type != "Conv":
        return []
    is_cropped = any(reader.op_type == "Slice" for reader in node.outputs[0].consumers())
    return [
        axis
        for axis, (window, end) in enumerate(zip(*windows_of(node), strict=True), start=2)
        if window.pad > 0 and window.pad >= window.span() - window.stride
        if end == 0 or (is_cropped and window.pad >= window.span() - 1)
    ]
