"""Makes ONNX Runtime refuse a negative index where PyTorch does.

ONNX counts a negative index from the end, so the PyTorch front end marks the nodes that must not,
and the back ends read that mark. ONNX Runtime doesn't, so this rewrites its copy of the model to
replace a negative index with one that is out of range.
"""

import numpy as np
import onnx

from glowbridge.graph.network import NO_NEGATIVE_INDICES
from glowbridge.graph.protos import NodeEmitter, copy_model, walk

_LOSSES = frozenset({"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"})
# The operators that can have the mark. The indices are the second operand of each.
INDEXING = _LOSSES | {"Gather", "GatherElements", "ScatterElements"}
_OUT_OF_RANGE = 2**31 - 1


def refusing_negative_indices(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a rewritten copy of the model, or `model` itself if it has no marked node."""
    if not any(map(_is_marked, walk(model.graph.node))):
        return model
    copy = copy_model(model)
    _rewrite(copy.graph, NodeEmitter("glowbridge.indices."))
    return copy


def _is_marked(node: onnx.NodeProto) -> bool:
    keys = (entry.key for entry in node.metadata_props)
    return node.op_type in INDEXING and NO_NEGATIVE_INDICES in keys


def _rewrite(graph: onnx.GraphProto, emit: NodeEmitter) -> None:
    for node in emit.visit(graph):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rewrite(attribute.g, emit)
        if _is_marked(node):
            indices = emit("Cast", node.input[1], to=onnx.TensorProto.INT64)
            is_refused = emit("Less", indices, emit.constant(0, np.int64))
            for ignored in (a.i for a in node.attribute if a.name == "ignore_index"):
                is_other = emit("Not", emit("Equal", indices, emit.constant(ignored, np.int64)))
                is_refused = emit("And", is_refused, is_other)
            invalid = emit.constant(_OUT_OF_RANGE, np.int64)
            node.input[1] = emit("Where", is_refused, invalid, indices)
