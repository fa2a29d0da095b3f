"""Merges consecutive Transposes into one, and bypasses those that move nothing."""

import onnx_ir as ir

from glowbridge.graph.editor import redirect
from glowbridge.graph.values import permutation, required


def merge_transposes(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type != "Transpose":
            continue
        order = permutation(node)
        earlier = required(node.inputs[0]).producer()
        if earlier is not None and earlier.op_type == "Transpose":
            order = [permutation(earlier)[axis] for axis in order]
            node.replace_input_with(0, earlier.inputs[0])
            node.attributes.add(ir.AttrInt64s("perm", order))
        if order == sorted(order):
            redirect(node.outputs[0], required(node.inputs[0]))
