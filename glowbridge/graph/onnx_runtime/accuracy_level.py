"""Makes `MatMulNBits` compute in full precision in ONNX Runtime's copy of a model.

Its `accuracy_level` allows a runtime to round the input, and doesn't say how. ONNX Runtime does so
differently on each kind of CPU, so only the exact result can serve as a reference.
"""

import onnx

from glowbridge.graph.protos import copy_model, walk


def with_full_accuracy(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a rewritten copy of the model, or `model` itself if nothing in it may round."""
    if not _levels(model):
        return model
    for level in _levels(copy := copy_model(model)):
        level.i = 0
    return copy


def _levels(model: onnx.ModelProto) -> list[onnx.AttributeProto]:
    products = (node for node in walk(model.graph.node) if node.op_type == "MatMulNBits")
    return [x for node in products for x in node.attribute if x.name == "accuracy_level" and x.i]
