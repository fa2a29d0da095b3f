"""Rewrites `nonzero(x).shape[0]` as a sum during flattening.

A model that needs only the number of elements then has no run-time length.
"""

import onnx_ir as ir

from glowbridge.graph.builder import Builder
from glowbridge.graph.network import shape_of
from glowbridge.graph.traits import Trait, has_trait
from glowbridge.graph.values import constant, integers
from glowbridge.normalize.sequences import AnyValues


def is_only_counted(node: ir.Node, operands: AnyValues) -> bool:
    """Returns whether a node of the user's model is a NonZero of which only the shape is read."""
    if node.op_type != "NonZero" or node.domain or len(operands) != 1 or len(node.outputs) != 1:
        return False
    [x], [found] = operands, node.outputs
    is_data = isinstance(x, ir.Value) and bool(x.shape) and x.const_value is None
    is_counted = all(has_trait(reader, Trait.READS_SHAPE) for reader in found.consumers())
    return is_data and is_counted and not found.is_graph_output()


def count_nonzero(builder: Builder, node: ir.Node, operand: ir.Value) -> ir.Value | None:
    """Returns the output of `node` if it is a Shape or Size of a NonZero, and otherwise None."""
    source = operand.producer()
    if not has_trait(node, Trait.READS_SHAPE) or source is None or source.op_type != "NonZero":
        return None
    if len(source.inputs) != 1 or (x := source.inputs[0]) is None or not x.shape:
        return None
    flags = builder.op("Cast", builder.op("Cast", x, to=ir.DataType.BOOL), to=ir.DataType.INT64)
    count, rank = builder.op("ReduceSum", flags, keepdims=0), len(shape_of(x))
    if node.op_type == "Size":
        return builder.op("Mul", count, constant(rank, "int64"))
    axes = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
    sizes = [integers([rank]), builder.reshape(count, (1,))][axes]
    return builder.concat(sizes or [integers([])], 0)
