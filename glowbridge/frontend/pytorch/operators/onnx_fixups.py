"""Passes over the ONNX that either exporter wrote, which restore details of PyTorch's semantics."""

import re

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ShapeInferencePass

from glowbridge.graph.editor import insert_before
from glowbridge.graph.onnx_runtime.negative_indices import INDEXING
from glowbridge.graph.traits import RESHAPES

MARKER_DOMAIN = "glowbridge"  # the domain of the node that marks indices as non-negative

# The ATen operators that refuse a negative index, as they appear in a node's metadata.
_STRICT = re.compile(
    r"target=torch\.ops\.aten\.(embedding|gather|index_select|scatter(_add|_reduce)?"
    r"|_?embedding_bag\w*|nll_loss\w*|cross_entropy_loss)\."
)
_DATA_MOVEMENT = RESHAPES | {"Cast", "Expand", "Slice"}


def take_strict_lookups(model: ir.Model) -> list[ir.Node]:
    """Returns the nodes for which PyTorch refuses a negative index, which ONNX would wrap.

    It also removes the marker nodes that `torchscript.py` inserted.
    """
    found = []
    for node in list(model.graph.all_nodes()):
        if node.domain == MARKER_DOMAIN:
            [indices], [marked] = node.inputs, node.outputs
            assert indices is not None and node.graph is not None
            found += _lookups_of(marked)
            marked.replace_all_uses_with(indices)
            node.graph.remove(node, safe=True)
        elif node.op_type in INDEXING:
            source = node.metadata_props.get("pkg.torch.onnx.fx_node", "")
            found += [node] if _STRICT.search(source) and not _reads_shape(node) else []
    model.opset_imports.pop(MARKER_DOMAIN, None)
    return found


def _lookups_of(indices: ir.Value) -> list[ir.Node]:
    """The indexing nodes that receive `indices`, directly or through casts and reshapes."""
    found = []
    for node, slot in indices.uses():
        if node.op_type in INDEXING and slot == 1:
            found.append(node)
        elif node.op_type in _DATA_MOVEMENT and slot == 0:
            found += _lookups_of(node.outputs[0])
    return found


def _reads_shape(node: ir.Node) -> bool:
    """Whether this is the exporter's own Gather of a dimension, whose index may be negative."""
    producer = node.inputs[0] and node.inputs[0].producer()
    return bool(producer and producer.op_type == "Shape")


def fill_clip_bounds(model: ir.Model) -> None:
    """Sets each missing bound of a float Clip to infinity.

    Without a bound, `torch.clamp` lets infinities through, but Clip limits them to the largest
    finite value.
    """
    clips = [
        node
        for node in model.graph.all_nodes()
        if node.op_type == "Clip" and sum(value is not None for value in node.inputs) < 3
    ]
    if any(_element_type(clip) is None for clip in clips):
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for clip in clips:
        dtype = _element_type(clip)
        if dtype is None or not dtype.is_floating_point():
            continue
        clip.resize_inputs(3)
        for slot, bound in ((1, -np.inf), (2, np.inf)):
            if clip.inputs[slot] is None:
                value = ir.tensor(np.array(bound, dtype.numpy()))
                constant = ir.node("Constant", [], {"value": value})
                clip.replace_input_with(slot, insert_before(clip, constant))


def _element_type(clip: ir.Node) -> ir.DataType | None:
    values = (value for value in (*clip.inputs, *clip.outputs) if value is not None)
    return next((value.dtype for value in values if value.dtype is not None), None)
