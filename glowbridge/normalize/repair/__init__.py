"""Repairs what exporters are known to get wrong, where only one meaning is possible.

This is normalize's first stage. A repaired model keeps its layers, opset and weights, so it can
still serve as the reference.
"""

import onnx
import onnx_ir as ir

from glowbridge.normalize.context import RepairContext
from glowbridge.normalize.parsing import parse
from glowbridge.normalize.repair.annotations import drop_annotations, open_negative_dimensions
from glowbridge.normalize.repair.attributes import fit_attribute_lengths
from glowbridge.normalize.repair.structure import (
    drop_undeclared_state,
    make_node_names_unique,
    remove_weight_inputs,
    sort_nodes,
)
from glowbridge.options import ModelOptions

_REPAIRS = (
    sort_nodes,
    make_node_names_unique,
    remove_weight_inputs,
    drop_undeclared_state,
    fit_attribute_lengths,
    open_negative_dimensions,
    drop_annotations,
)


def repair(proto: onnx.ModelProto, options: ModelOptions) -> RepairContext:
    """Parses the model and applies every repair. `proto` isn't changed."""
    ctx = RepairContext(parse(proto), options)
    for fix in _REPAIRS:
        fix(ctx)
    return ctx


def repaired_onnx(proto: onnx.ModelProto, options: ModelOptions) -> onnx.ModelProto:
    """Returns the model with its repairs and no other change."""
    return ir.serde.serialize_model(repair(proto, options).model)
