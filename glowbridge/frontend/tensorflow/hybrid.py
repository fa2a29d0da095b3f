"""Handles TensorFlow Lite's dynamic range quantization: int8 weights between float tensors.

TensorFlow Lite quantizes the input of such a hybrid layer at run time, in a way that depends on the
kernel. Here the input stays float, which is what that rounding approximates.
"""

import copy
from typing import Any

import numpy as np
from tensorflow.lite.python import schema_py_generated as schema

from glowbridge.frontend.tensorflow.interpreter import operator_codes

NOTICE = (
    "layers with int8 weights and float inputs read those inputs as they are, where TensorFlow "
    "Lite first rounds them to 8 bits. The reference is TensorFlow Lite with the weights as floats."
)
_OPERATORS = schema.BuiltinOperator
_WEIGHTED_OPERATORS = {
    *(_OPERATORS.CONV_2D, _OPERATORS.DEPTHWISE_CONV_2D, _OPERATORS.TRANSPOSE_CONV),
    *(_OPERATORS.FULLY_CONNECTED, _OPERATORS.BATCH_MATMUL),
}
_WEIGHTS = 1  # the position of the weights among each of these operators' inputs


def hybrid_layers(model: Any) -> list[tuple[Any, Any]]:
    """Returns each hybrid operator with its subgraph."""
    codes = operator_codes(model)
    return [
        (graph, layer)
        for graph in model.subgraphs
        for layer in graph.operators
        if codes[layer.opcodeIndex] in _WEIGHTED_OPERATORS
        and graph.tensors[layer.inputs[_WEIGHTS]].type == schema.TensorType.INT8
        and graph.tensors[layer.outputs[0]].type == schema.TensorType.FLOAT32
    ]


def leave_inputs_float(model: Any) -> None:
    """Clears `asymmetricQuantizeInputs`, with which tf2onnx would round inputs in its own way."""
    for _, layer in hybrid_layers(model):
        if hasattr(layer.builtinOptions, "asymmetricQuantizeInputs"):
            layer.builtinOptions.asymmetricQuantizeInputs = False


def with_float_weights(model: Any) -> Any:
    """Returns a copy with the hybrid layers' weights dequantized, to serve as the reference."""
    model = copy.deepcopy(model)
    for graph, layer in hybrid_layers(model):
        weights = copy.copy(graph.tensors[layer.inputs[_WEIGHTS]])
        qparams, shape = weights.quantization, weights.shape
        along = [-1 if axis == qparams.quantizedDimension else 1 for axis in range(len(shape))]
        levels = np.frombuffer(model.buffers[weights.buffer].data, np.int8).reshape(shape)
        real = (levels - np.reshape(qparams.zeroPoint, along)) * np.reshape(qparams.scale, along)
        buffer = schema.BufferT()
        buffer.data = np.frombuffer(real.astype(np.float32).tobytes(), np.uint8)
        weights.type, weights.quantization = schema.TensorType.FLOAT32, None
        weights.buffer, layer.inputs = len(model.buffers), list(layer.inputs)
        layer.inputs[_WEIGHTS] = len(graph.tensors)
        model.buffers.append(buffer)
        graph.tensors.append(weights)
    return model
