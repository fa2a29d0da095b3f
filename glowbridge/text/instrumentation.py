"""Edited copies of a network, for what changing its inputs can't show."""

from collections.abc import Callable

import onnx
from onnx import numpy_helper

from glowbridge.graph.network import Network
from glowbridge.graph.onnx_runtime.session import Session
from glowbridge.graph.protos import NodeEmitter, expose
from glowbridge.graph.serialization import to_onnx
from glowbridge.text.feeder import Arrays
from glowbridge.text.graph_queries import (
    dynamic_quantization_parameters,
    embedding_lookups,
    label_scores,
)

_PREFIX = "glowbridge.probe."


def instrumented(network: Network, sample: Arrays) -> Callable[[Arrays], Arrays]:
    """It also gives the scores behind its labels, and quantizes at the ranges of `sample`."""
    model = _with_scores(network)
    graph, output_count = model.graph, len(model.graph.output)
    if names := dynamic_quantization_parameters(network):
        expose(graph, names)
        measured = Session(model).run(sample)
        del graph.output[output_count:]
        graph.initializer.extend(numpy_helper.from_array(measured[name], name) for name in names)
        for node in graph.node:
            node.output[:] = [_PREFIX + name if name in names else name for name in node.output]
    return Session(model).run


def with_other_embedding(
    network: Network, tokens: str, token: int, other: int
) -> Callable[[Arrays], Arrays]:
    """`token` gets the embedding of `other`. A layer that compares ids still sees `token`."""
    index_types = {
        node.outputs[0].name: indices.dtype.numpy()
        for node, _ in embedding_lookups(network, tokens)
        if (indices := node.inputs[1]) is not None and indices.dtype is not None
    }
    model = _with_scores(network)
    emit = NodeEmitter(_PREFIX)
    for node in emit.visit(model.graph):
        if (dtype := index_types.get(node.output[0])) is not None:
            is_token = emit("Equal", node.input[1], emit.constant(token, dtype))
            node.input[1] = emit("Where", is_token, emit.constant(other, dtype), node.input[1])
    return Session(model).run


def _with_scores(network: Network) -> onnx.ModelProto:
    """It has the original's outputs, which lifted state is not, and the scores behind them."""
    model = to_onnx(network)
    lifted = {state.output for state in network.states if state.lifted_from is not None}
    names = [output.name for output in model.graph.output if output.name not in lifted]
    del model.graph.output[:]
    expose(model.graph, dict.fromkeys([*names, *label_scores(network)]))
    return model
