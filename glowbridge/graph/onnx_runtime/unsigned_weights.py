"""Makes int8 weights uint8 in ONNX Runtime's copy of a model, so that its products are exact.

On x86 without VNNI, it multiplies uint8 by int8 with an instruction that saturates at 16 bits. With
both operands unsigned it doesn't, and adding 128 to an operand and to its zero point leaves the
real values unchanged.
"""

import numpy as np
import onnx
from onnx import TensorProto

from glowbridge.graph.protos import NodeEmitter, copy_model, walk

_PREFIX = "glowbridge.unsigned."
_Slots = tuple[int, int]  # The input indices of an operand and of its zero point.

# Each operator's activations and weights. The activations are None where the operator quantizes
# them to uint8 itself.
_PRODUCTS: dict[str, tuple[_Slots | None, _Slots]] = {
    "MatMulInteger": ((0, 2), (1, 3)),
    "ConvInteger": ((0, 2), (1, 3)),
    "QLinearMatMul": ((0, 2), (3, 5)),
    "QLinearConv": ((0, 2), (3, 5)),
    "QGemm": ((0, 2), (3, 5)),
    "MatMulIntegerToFloat": ((0, 4), (1, 5)),
    "DynamicQuantizeMatMul": (None, (1, 3)),
    "QAttention": ((0, 6), (1, 7)),
}


def with_unsigned_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a rewritten copy of the model, or `model` itself if it has no integer product."""
    if not any(node.op_type in _PRODUCTS for node in walk(model.graph.node)):
        return model
    copy = copy_model(model)
    _Rewriter().rewrite(copy.graph)
    return copy


class _Rewriter:
    def __init__(self) -> None:
        self._types: dict[str, int] = {}
        self._emit = NodeEmitter(_PREFIX)

    def rewrite(self, graph: onnx.GraphProto) -> None:
        declared = (*graph.input, *graph.value_info)
        self._types.update((value.name, value.type.tensor_type.elem_type) for value in declared)
        self._types.update((tensor.name, tensor.data_type) for tensor in graph.initializer)
        for node in self._emit.visit(graph):
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.rewrite(attribute.g)
                elif node.op_type == "Constant":
                    self._types[node.output[0]] = attribute.t.data_type
            if node.op_type == "DynamicQuantizeLinear":
                self._types[node.output[0]] = self._types[node.output[2]] = TensorProto.UINT8
            if node.op_type in _PRODUCTS:
                first, weights = _PRODUCTS[node.op_type]
                is_unsigned = first is None or self._has_type(node, first, TensorProto.UINT8)
                if is_unsigned and self._has_type(node, weights, TensorProto.INT8):
                    self._make_unsigned(node, weights)

    def _has_type(self, node: onnx.NodeProto, slots: _Slots, element: int) -> bool:
        return any(self._types.get(node.input[s]) == element for s in slots if s < len(node.input))

    def _make_unsigned(self, node: onnx.NodeProto, slots: _Slots) -> None:
        emit = self._emit
        offset = emit.constant(128, np.int32)
        node.input.extend([""] * (max(slots) + 1 - len(node.input)))
        for slot in slots:
            shifted = offset
            if node.input[slot]:
                shifted = emit("Add", emit("Cast", node.input[slot], to=TensorProto.INT32), offset)
            node.input[slot] = emit("Cast", shifted, to=TensorProto.UINT8)
