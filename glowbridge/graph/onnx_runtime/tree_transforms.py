"""Moves the sigmoid or softmax of a tree regressor into a node of its own, for ONNX Runtime.

That runtime ignores the transform of a single target, and swaps the two in `TreeEnsemble`, whose
specification numbers them the other way round.
"""

import onnx
from onnx import helper

from glowbridge.graph.protos import copy_model
from glowbridge.graph.trees import ENSEMBLE, ML, REGRESSOR, TRANSFORMS

_OPERATORS = {"LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def with_tree_transforms_apart(model: onnx.ModelProto) -> onnx.ModelProto:
    if not any(map(_transform, model.graph.node)):
        return model
    model = copy_model(model)
    for index, node in reversed([*enumerate(model.graph.node)]):
        if operator := _transform(node):
            node.attribute.remove(next(x for x in node.attribute if x.name == "post_transform"))
            name, node.output[0] = node.output[0], f"{node.output[0]}/sums"
            model.graph.node.insert(index + 1, helper.make_node(operator, node.output, [name]))
    if not any(entry.domain in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    return model


def _transform(node: onnx.NodeProto) -> str | None:
    if node.domain == ML and node.op_type in (REGRESSOR, ENSEMBLE):
        for given in (x for x in node.attribute if x.name == "post_transform"):
            name = given.s.decode(errors="replace") or dict(enumerate(TRANSFORMS)).get(given.i, "")
            return _OPERATORS.get(name)
    return None
