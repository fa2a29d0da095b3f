"""Makes ONNX Runtime refuse a negative index where PyTorch does.

ONNX counts a negative index from the end, so an export marks the nodes that must not. The back ends
read that mark. For ONNX Runtime, such an index is replaced with one that is out of range.
"""

from itertools import count

import numpy as np
import onnx
from onnx import helper, numpy_helper

from glowbridge.graph.network import NO_NEGATIVE_INDICES
from glowbridge.graph.protos import walk

_LOSSES = frozenset({"NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"})
# The operators that can have the mark. The indices are the second operand of each.
INDEXING = _LOSSES | {"Gather", "GatherElements", "ScatterElements"}
_OUT_OF_RANGE = 2**31 - 1


def refusing_negative_indices(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` itself if it has no marked node, or else a copy."""
    if not any(map(_is_marked, walk(model.graph.node))):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    _rewrite(copy.graph, count())
    return copy


def _is_marked(node: onnx.NodeProto) -> bool:
    return node.op_type in INDEXING and any(
        entry.key == NO_NEGATIVE_INDICES for entry in node.metadata_props
    )


def _rewrite(graph: onnx.GraphProto, numbers: "count[int]") -> None:
    nodes: list[onnx.NodeProto] = []

    def emit(operator: str, *inputs: str, **attributes: object) -> str:
        name = f"glowbridge.indices.{next(numbers)}"
        nodes.append(helper.make_node(operator, inputs, [name], **attributes))  # type: ignore[arg-type]
        return name

    def number(value: int) -> str:
        return emit("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rewrite(attribute.g, numbers)
        if _is_marked(node):
            indices = emit("Cast", node.input[1], to=onnx.TensorProto.INT64)
            is_refused = emit("Less", indices, number(0))
            for ignored in (a.i for a in node.attribute if a.name == "ignore_index"):
                is_other = emit("Not", emit("Equal", indices, number(ignored)))
                is_refused = emit("And", is_refused, is_other)
            node.input[1] = emit("Where", is_refused, number(_OUT_OF_RANGE), indices)
        nodes.append(node)
    rewritten = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(rewritten.node)
