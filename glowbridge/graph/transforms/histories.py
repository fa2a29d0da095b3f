"""Turns a step network into plain ONNX, in which each history is a pair of state tensors."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from glowbridge.graph.axes import UNBOUNDED
from glowbridge.graph.cleanup import UniqueNames, to_model
from glowbridge.graph.editor import add_output, editable_copy, insert_before, new_node, replace_node
from glowbridge.graph.network import Network, State, constant_of, shape_of
from glowbridge.graph.streams import DOMAIN, History, is_history
from glowbridge.graph.values import dtype_of, integers, name_of, operand, required


def expand_histories(network: Network) -> Network:
    """Returns a network without `glowbridge.History`. Each step of it moves all the history."""
    if not any(map(is_history, network.model.graph)):
        return network
    graph, states = editable_copy(network), [*network.states]
    names = UniqueNames(map(name_of, (*graph.inputs, *graph.outputs)))
    for node in [*filter(is_history, graph)]:
        history, block, layer = History.of(node), required(node.inputs[0]), name_of(node)
        shape = [history.size if at == history.axis else n for at, n in enumerate(shape_of(block))]
        initial = constant_of(operand(node, 1))
        reset = np.full(shape, history.fill if initial is None else initial, dtype_of(block))
        past = ir.val(names.claim("history"), block.dtype, shape)
        older = past
        if restarts := operand(node, 2):
            choice = new_node("Where", [restarts, node.inputs[1], past], layer, shape, block.dtype)
            older = insert_before(node, choice)
        joined = new_node(
            "Concat",
            [older, block],
            layer,
            shape_of(node.outputs[0]),
            block.dtype,
            axis=history.axis,
        )
        bounds = map(integers, ([-history.size], [UNBOUNDED], [history.axis]))
        newest = new_node("Slice", [*joined.outputs, *bounds], layer, shape, block.dtype)
        graph.inputs.append(past)
        node.prepend([joined, newest])
        replace_node(node, joined.outputs[0])
        states.append(State(name_of(past), names.claim(f"{past.name}_next"), reset, layer))
        add_output(graph, states[-1].output, newest.outputs[0])
    del graph.opset_imports[DOMAIN]
    return replace(network, model=to_model(graph), states=tuple(states))
