"""The smallest edits that let the model as given serve as a reference."""

from collections.abc import Iterable, Iterator

import onnx
from onnx import helper

from glowbridge.network import Network

_STANDARD_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7  # that ONNX Runtime runs
_IR_VERSION = 10  # has functions and every element type that a bundle can hold
_INITIAL_H = 5  # a recurrent layer's initial state starts at this input, its final one at output 1


def with_oldest_versions(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same graph under the oldest opset in which each of its operators is the same one."""
    copy = _copy(model)
    copy.ir_version = min(copy.ir_version, _IR_VERSION)
    imports = [*copy.opset_import, *(entry for f in copy.functions for entry in f.opset_import)]
    standard = [entry for entry in imports if entry.domain in _STANDARD_DOMAINS]
    current = max((entry.version for entry in standard), default=_OLDEST_OPSET)
    nodes = _walk([*copy.graph.node, *(node for f in copy.functions for node in f.node)])
    operators = {node.op_type for node in nodes if node.domain in _STANDARD_DOMAINS}
    introduced = [
        onnx.defs.get_schema(operator, current).since_version
        for operator in operators
        if onnx.defs.has(operator, current)
    ]
    for entry in standard:
        entry.version = max([_OLDEST_OPSET, *introduced])
    return copy


def with_state_exposed(model: onnx.ModelProto, network: Network) -> onnx.ModelProto | None:
    """`model` with the network's lifted state as inputs and outputs, if its layers can be found."""
    copy = _copy(model)
    graph = copy.graph
    values = {value.name: value for value in network.model.graph.inputs}
    taken = {name for node in graph.node for name in (*node.input, *node.output)}
    for state in network.states:
        if state.lifted_from is None:
            continue
        layers = [node for node in graph.node if node.name == state.lifted_from]
        slots = [
            slot
            for user, slot in values[state.input].uses()
            if layers and user.op_type == layers[0].op_type and slot >= _INITIAL_H
        ]
        if len(layers) != 1 or len(slots) != 1 or {state.input, state.output} & taken:
            return None
        layer, slot = layers[0], slots[0]
        result = slot - _INITIAL_H + 1
        layer.input.extend([""] * (slot + 1 - len(layer.input)))
        layer.output.extend([""] * (result + 1 - len(layer.output)))
        layer.input[slot] = state.input
        if layer.output[result]:
            graph.node.append(helper.make_node("Identity", [layer.output[result]], [state.output]))
        else:
            layer.output[result] = state.output
        element = helper.np_dtype_to_tensor_dtype(state.reset.dtype)
        graph.input.append(helper.make_tensor_value_info(state.input, element, state.reset.shape))
        graph.output.append(helper.make_tensor_value_info(state.output, element, state.reset.shape))
    return copy


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _walk(graph.node)
