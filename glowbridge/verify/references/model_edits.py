"""Minimal edits that let the user's ONNX model serve as a reference.

They relabel its opset, expose its state or inner tensors, or drop its declared shapes. None uses
the compiler's passes, since those are what is being checked.
"""

from collections.abc import Collection, Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper

from glowbridge.graph.network import Network
from glowbridge.graph.protos import NodeEmitter, copy_model, expose, layer_name, walk
from glowbridge.graph.recurrence import DYNAMIC_LSTM
from glowbridge.verify.references.inlining import inline_layers

_STANDARD_DOMAINS = ("", "ai.onnx")
_PREFIX = "glowbridge.inner."
_OLDEST_OPSET = 7  # This is the oldest opset that ONNX Runtime runs.
_IR_VERSION = 10  # This version has functions, and every element type that a bundle can hold.
_DYNAMIC_LSTM_OPERANDS = 12  # LSTM's eight, then a scale and a zero point for each of W and R.
# A recurrent layer's initial state starts at this input, and its final state at output 1.
_INITIAL_H = 5


def with_oldest_versions(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy labelled with the oldest opset in which each of its operators means the same."""
    copy = copy_model(model)
    copy.ir_version = min(copy.ir_version, _IR_VERSION)
    imports = [*copy.opset_import, *(entry for f in copy.functions for entry in f.opset_import)]
    standard = [entry for entry in imports if entry.domain in _STANDARD_DOMAINS]
    current = max((entry.version for entry in standard), default=_OLDEST_OPSET)
    nodes = walk([*copy.graph.node, *(node for f in copy.functions for node in f.node)])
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
    """A copy with the lifted state as inputs and outputs, or None if its layers can't be found."""
    copy = copy_model(model)
    graph = copy.graph
    lifted = [state for state in network.states if state.lifted_from is not None]
    if network.noise:  # `SeededSession` counts the steps itself.
        lifted = [state for state in lifted if (state.input, state.output) != network.noise.step]
    if lifted:
        inline_layers(copy, {str(state.lifted_from) for state in lifted})
    layers = [[n for n in graph.node if layer_name(n) == state.lifted_from] for state in lifted]
    outputs = {value.name for value in graph.output}
    added = {name for state in lifted for name in (state.input, state.output)} - outputs
    weights = {tensor.name for tensor in graph.initializer}
    # `--const` feeds such an input.
    if any(value.name in added - weights for value in graph.input):
        return None
    _rename_inner_tensors(graph, added)
    values = {value.name: value for value in network.model.graph.inputs}
    for state, found in zip(lifted, layers, strict=True):
        slots = [
            slot
            for user, slot in values[state.input].uses()
            if found and user.op_type == found[0].op_type and slot >= _INITIAL_H
        ]
        if len(found) != 1 or len(slots) != 1:
            return None
        element = helper.np_dtype_to_tensor_dtype(state.reset.dtype)
        layer, slot = found[0], slots[0]
        layer.input.extend([""] * (slot + 1 - len(layer.input)))
        layer.input[slot] = state.input
        graph.input.append(helper.make_tensor_value_info(state.input, element, state.reset.shape))
        if state.output in outputs:
            continue
        result = slot - _INITIAL_H + 1
        layer.output.extend([""] * (result + 1 - len(layer.output)))
        if _runs_backwards(layer):  # Such a layer's initial state is never advanced.
            graph.node.append(helper.make_node("Identity", [state.input], [state.output]))
        elif layer.output[result]:
            graph.node.append(helper.make_node("Identity", [layer.output[result]], [state.output]))
        else:
            layer.output[result] = state.output
        graph.output.append(helper.make_tensor_value_info(state.output, element, state.reset.shape))
    return copy


def _runs_backwards(layer: onnx.NodeProto) -> bool:
    return any(item.name == "direction" and item.s != b"forward" for item in layer.attribute)


def with_float_lstms(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with a float LSTM for each dynamically quantized one, or `model` if it has none.

    Those quantize their state inside each time step, where the bundle's integers can't be injected.
    This shares no code with the normalizing pass that does the same, and so checks it.
    """
    if not any(_is_dynamic_lstm(node) for body in _bodies(model) for node in body.node):
        return model
    copy = copy_model(model)
    emit = NodeEmitter(f"{_PREFIX}lstm.")
    for body in reversed(_bodies(copy)):  # Inner bodies go first, as `visit` copies the nodes.
        for node in emit.visit(body):
            if _is_dynamic_lstm(node):
                w = _float_weights(emit, node, 1, scale_at=8)
                r = _float_weights(emit, node, 2, scale_at=10)
                node.op_type, node.domain = "LSTM", ""
                node.input[:] = [node.input[0], w, r, *node.input[3:8]]
    return copy


def _is_dynamic_lstm(node: onnx.NodeProto) -> bool:
    """Whether to replace a node. One that lacks operands must be dead code, and is left alone."""
    return node.op_type == DYNAMIC_LSTM and len(node.input) == _DYNAMIC_LSTM_OPERANDS


def _float_weights(emit: NodeEmitter, layer: onnx.NodeProto, at: int, scale_at: int) -> str:
    """Nodes that dequantize an LSTM's weights in any opset. The last one gives the result."""
    slots = (at, scale_at, scale_at + 1)
    levels, scale, zero = (emit("Cast", layer.input[slot], to=TensorProto.FLOAT) for slot in slots)
    columns = emit.constant([0, 1, -1], np.int64)
    centred = emit("Sub", levels, emit("Reshape", zero, columns))
    return emit("Transpose", emit("Mul", centred, emit("Reshape", scale, columns)), perm=[0, 2, 1])


def _bodies(model: onnx.ModelProto) -> list[onnx.GraphProto | onnx.FunctionProto]:
    outer: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    nodes = walk(node for body in outer for node in body.node)
    return [*outer, *(a.g for node in nodes for a in node.attribute if a.HasField("g"))]


def with_dynamic_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without declared shapes, which accepts any shape that its layers do."""
    copy = copy_model(model)
    del copy.graph.value_info[:]
    for value in (*copy.graph.input, *copy.graph.output):
        value.type.tensor_type.ClearField("shape")
    return copy


def with_outputs(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """`model` with the tensors called `names` among its outputs."""
    copy = copy_model(model)
    expose(copy.graph, names)
    return copy


def _rename_inner_tensors(graph: onnx.GraphProto, names: Collection[str]) -> None:
    def renamed(name: str) -> str:
        return _PREFIX + name if name in names else name

    graphs = [graph]
    for node in walk(graph.node):
        node.input[:], node.output[:] = [*map(renamed, node.input)], [*map(renamed, node.output)]
        graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    for each in graphs:
        for value in (*each.input, *each.output, *each.value_info):
            value.name = renamed(value.name)
        for tensor in each.initializer:
            tensor.name = renamed(tensor.name)
