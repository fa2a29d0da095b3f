"""Widens a large model's narrow weights once, in ONNX Runtime's copy of the model.

A reference runs without graph optimization, so it would dequantize and transpose every weight on
every call, which takes many times as long as a decoder's step. The floats go to the weight store,
where all sessions of a job share them.
"""

import hashlib
import math
from collections.abc import Callable

import numpy as np
import onnx
from onnx import helper

from glowbridge.core.arrays import Array
from glowbridge.graph.protos import copy_model, reads, set_nodes
from glowbridge.graph.weight_store import WeightStore, store_raw_data

_OPERATORS = ("DequantizeLinear", "Cast", "Transpose")
_MIN_ELEMENTS = 1 << 16


def with_weights_widened(
    model: onnx.ModelProto, store: WeightStore, run: Callable[[onnx.ModelProto], Array]
) -> onnx.ModelProto:
    """Returns a copy with those nodes folded, or `model` itself. `run` gives a model's output."""
    ports = {value.name for value in (*model.graph.input, *model.graph.output)}
    constants = {x.name: x for x in model.graph.initializer if x.name not in ports}
    nodes, folded = [], []
    for node in model.graph.node:
        is_foldable = node.op_type in _OPERATORS and _reads_only_weights(node, constants)
        if is_foldable and node.output[0] not in ports:
            operands = [constants[name] for name in dict.fromkeys(node.input) if name]
            if (result := _fold(model, node, operands, store, run)) is not None:
                constants[result.name] = result
                folded.append(result)
                continue
        nodes.append(node)
    if not folded:
        return model
    needed = ports.union(*map(reads, nodes))
    tensors = [x for x in (*model.graph.initializer, *folded) if x.name in needed]
    edited = copy_model(model)
    set_nodes(edited.graph, nodes)
    del edited.graph.initializer[:]
    edited.graph.initializer.extend(tensors)
    return edited


def _reads_only_weights(node: onnx.NodeProto, constants: dict[str, onnx.TensorProto]) -> bool:
    names = [name for name in node.input if name]
    if node.domain or not names or any(name not in constants for name in names):
        return False
    dims = constants[names[0]].dims
    return len(dims) > 1 and math.prod(dims) >= _MIN_ELEMENTS


def _fold(
    model: onnx.ModelProto,
    node: onnx.NodeProto,
    operands: list[onnx.TensorProto],
    store: WeightStore,
    run: Callable[[onnx.ModelProto], Array],
) -> onnx.TensorProto | None:
    """Returns the node's result as a tensor in the store, if the store takes its type."""
    graph = helper.make_graph(
        [node], "weights", [], [onnx.ValueInfoProto(name=node.output[0])], operands
    )
    alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    key = hashlib.sha256(alone.SerializeToString()).digest()
    if key not in store.folded:
        content = np.ascontiguousarray(run(alone))
        element = helper.np_dtype_to_tensor_dtype(content.dtype)
        tensor = onnx.TensorProto(name=node.output[0], data_type=element, dims=content.shape)
        data = content.reshape(-1).view(np.uint8).data
        is_stored = content.dtype.kind == "f" and store_raw_data(tensor, data)
        store.folded[key] = tensor if is_stored else None
    return store.folded[key]
