"""The last passes over the lowered graph, which give it the form that Glow's importer expects."""

import math

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.editor import derived_node, insert_before
from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.traits import Trait, has_trait
from glowbridge.graph.values import integers, integers_of

# The importer reads every operator in this opset's form, whatever the file declares.
OPSET = 11
IR_VERSION = 6

# Div is left out, since Glow's fast math would turn a division by a known number into an inexact
# product.
_BROADCASTING = frozenset({"Add", "Sub", "Mul", "Pow", "Max", "Min", "Less", "Equal", "Where"})
_LARGEST_SPLAT = 1e30  # Fast math also assumes that there are no infinities to compare or select.


def splat_scalars(graph: ir.Graph) -> None:
    """Replaces broadcast scalars with ConstantOfShape, or Glow would store every element."""
    for node in graph:
        shape = static_shape(node.outputs[0])
        if node.op_type not in _BROADCASTING or math.prod(shape) == 1:
            continue
        for index, value in enumerate(node.inputs):
            number = constant_of(value)
            if number is not None and _can_splat(number, node.op_type):
                sizes, fill = [integers(shape)], {"value": ir.tensor(number.reshape(1))}
                splat = derived_node(node, "ConstantOfShape", sizes, number.dtype, fill)
                node.replace_input_with(index, insert_before(node, splat))


def _can_splat(number: Array, op_type: str) -> bool:
    if number.size > 1 or number.dtype != np.float32:
        return False
    # Glow merges a Min and a Max with such bounds into a Clip, which is only safe around 0.
    low = np.finfo(np.float32).tiny if op_type == "Min" else -_LARGEST_SPLAT
    high = 0 if op_type == "Max" else _LARGEST_SPLAT
    return bool(low <= number.item() <= high)


def axes_to_attributes(graph: ir.Graph) -> None:
    """Gives the reductions their form in `OPSET`. No other operator that rules emit has changed."""
    for node in graph:
        if has_trait(node, Trait.REDUCTION):
            node.attributes.add(ir.AttrInt64s("axes", integers_of(node.inputs[1]) or []))
            node.resize_inputs(1)
