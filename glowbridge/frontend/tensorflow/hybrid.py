"""Handles TensorFlow Lite's dynamic range quantization: int8 weights between float tensors.

TensorFlow Lite quantizes the input of such a hybrid layer at run time, in a way that depends on the
kernel. Here the input stays float, which is what that rounding approximates.
"""

import copy
from collections.abc import Sequence
from typing import Any

from tensorflow.lite.python import schema_py_generated as schema

from glowbridge.frontend.tensorflow import flatbuffer

NOTICE = (
    "layers with int8 weights and float inputs read those inputs as they are, where TensorFlow "
    "Lite first rounds them to 8 bits. The reference is TensorFlow Lite with the weights as floats."
)
# The positions of each operator's weights among its inputs.
_WEIGHTS: dict[str, Sequence[int]] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"), range(1, 2)),
    **dict.fromkeys(("FULLY_CONNECTED", "BATCH_MATMUL"), range(1, 2)),
    "SVDF": range(1, 3),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (*range(1, 12), 16),
}


def hybrid_weights(model: Any) -> list[tuple[Any, Any, int]]:
    """Returns the subgraph, the operator and the position of each hybrid layer's weights."""
    return [
        (graph, layer, place)
        for graph in model.subgraphs
        for layer in graph.operators
        for place in _WEIGHTS.get(flatbuffer.operator_name(model, layer), ())
        if layer.inputs[place] != flatbuffer.ABSENT
        and graph.tensors[layer.inputs[place]].type == schema.TensorType.INT8
        and graph.tensors[layer.outputs[0]].type == schema.TensorType.FLOAT32
    ]


def with_float_weights(model: Any) -> Any:
    """Returns a copy with the hybrid layers' weights dequantized, to serve as the reference."""
    model = copy.deepcopy(model)
    for graph, layer, place in hybrid_weights(model):
        weights = graph.tensors[layer.inputs[place]]
        if (real := flatbuffer.dequantized(model, weights)) is not None:
            layer.inputs[place] = flatbuffer.add_tensor(graph, weights, weights.name)
            graph.tensors[-1].quantization = None
            flatbuffer.set_constant(model, graph.tensors[-1], real)
    return model
