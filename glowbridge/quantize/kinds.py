"""What a float layer would be among integer ones."""

from collections.abc import Mapping
from enum import Enum, auto

import onnx_ir as ir

from glowbridge.graph.axes import ELEMENTWISE, moved_operands
from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.values import operand, required
from glowbridge.quantize.fusion.layers import LAYERS
from glowbridge.quantize.weights import is_roundable, weights_of

BIAS = 2  # among the operands of Conv and Gemm


class Kind(Enum):
    PRODUCT = auto()  # of a tensor and weights: what quantizing is for
    BIAS = auto()  # the Add that completes a MatMul
    CLAMP = auto()  # a Relu or Clip that the layer before it can apply
    MOVE = auto()  # rearranges or picks elements, so it loses nothing
    FUNCTION = auto()  # element-wise on one tensor; a run of these becomes one table
    ARITHMETIC = auto()


def is_product(node: ir.Node) -> bool:
    if node.op_type not in ("Conv", "Gemm", "MatMul") or not variables(node):
        return False
    bias = operand(node, BIAS)
    return [w.index for w in weights_of(node)] == [1] and (bias is None or is_roundable(bias))


def kind_of(
    node: ir.Node, earlier: Mapping[ir.Node, Kind], arguments: Mapping[ir.Value, ir.Value]
) -> Kind | None:
    """`arguments` has the tensor that each result of an earlier FUNCTION is a function of."""
    if is_product(node):
        return Kind.PRODUCT
    tensors = variables(node)
    if moved := moved_operands(node):
        return (
            Kind.MOVE if tensors and set(tensors) <= set(moved) and _are_ordinary(moved) else None
        )
    if not tensors or not _are_ordinary(rounded_operands(node, Kind.ARITHMETIC)):
        return None
    before = tensors[0].producer()
    if len(tensors) == 1 and before is not None and before in earlier and sole_reader(tensors[0]):
        if node.op_type in ("Relu", "Clip") and earlier[before] is not Kind.FUNCTION:
            return Kind.CLAMP
        if earlier[before] is Kind.PRODUCT and _adds_bias(node, before):
            return Kind.BIAS
    if node.op_type in ELEMENTWISE and len({arguments.get(x, x) for x in tensors}) == 1:
        scalars = all(set(static_shape(x)) <= {1} for x in node.inputs if x and x not in tensors)
        if scalars and static_shape(tensors[0]) == static_shape(node.outputs[0]):
            return Kind.FUNCTION
    is_arithmetic = node.op_type in (*LAYERS, "MatMul") and len(node.inputs) <= 2
    return Kind.ARITHMETIC if is_arithmetic else None


def rounded_operands(node: ir.Node, kind: Kind) -> list[ir.Value]:
    """Its operands that are int8 with one scale, constants among them."""
    if kind is Kind.MOVE:
        return moved_operands(node)
    if kind is Kind.ARITHMETIC:
        return [x for x in node.inputs if x and x.dtype == ir.DataType.FLOAT]
    return variables(node)


def variables(node: ir.Node) -> list[ir.Value]:
    """Its operands that hold data and aren't constants."""
    indexed = node.op_type.startswith("Gather")
    return [x for x in node.inputs[: 1 if indexed else None] if x and x.const_value is None]


def sole_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def _are_ordinary(operands: list[ir.Value]) -> bool:
    return all(constant_of(x) is None or is_roundable(x) for x in operands)


def _adds_bias(node: ir.Node, product: ir.Node) -> bool:
    if node.op_type != "Add" or product.op_type != "MatMul" or len(product.outputs[0].uses()) > 1:
        return False
    shape = static_shape(product.outputs[0])
    addend = static_shape(required(next(x for x in node.inputs if x is not product.outputs[0])))
    per_column = addend[-1:] == shape[-1:] and set(addend[:-1]) <= {1}
    return per_column and static_shape(node.outputs[0]) == shape
