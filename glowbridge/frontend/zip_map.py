"""Drops the `ZipMap` with which scikit-learn's exporter ends a classifier.

It only pairs each score with its class label in a dictionary, which a bundle can't return.
"""

import onnx
from onnx import helper

from glowbridge.core.strings import listing
from glowbridge.graph.protos import copy_model, reads


def without_zip_maps(model: onnx.ModelProto) -> tuple[onnx.ModelProto, tuple[str, ...]]:
    """Returns a model whose outputs are the scores themselves, and a notice for each of them."""
    if not any(map(_is_zip_map, model.graph.node)):
        return model, ()
    model, notices = copy_model(model), []
    read = {name for node in model.graph.node for name in reads(node)}
    outputs = {value.name: value for value in model.graph.output if value.name not in read}
    for node in filter(_is_zip_map, model.graph.node):
        if (name := node.output[0]) not in outputs:
            continue
        labels = [
            label
            for attribute in node.attribute
            for label in (*attribute.ints, *(x.decode(errors="replace") for x in attribute.strings))
        ]
        node.CopyFrom(helper.make_node("Identity", node.input, node.output, node.name))
        outputs[name].type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
        notices.append(
            f"the final ZipMap is dropped, so output {name!r} is a tensor and not a list of "
            f"dictionaries. Its columns are the classes {listing(map(repr, labels))}."
        )
    if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))  # Identity needs one.
    return model, tuple(notices)


def _is_zip_map(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type, len(node.output)) == ("ai.onnx.ml", "ZipMap", 1)
