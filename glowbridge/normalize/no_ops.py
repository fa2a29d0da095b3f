"""Removes the layers that compute nothing during flattening.

These are Constant, Identity, a Cast to the same type, Dropout at inference, and a Where that always
picks one side.
"""

import numpy as np
import onnx_ir as ir

from glowbridge.graph.builder import Builder
from glowbridge.graph.network import constant_of, shape_of
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.values import constant, integers_of, operand, required


def eliminate_no_op(builder: Builder, node: ir.Node) -> list[ir.Value] | None:
    """Returns the values that replace such a layer's outputs, or None for any other layer."""
    if node.op_type == "Constant":
        return [_read_constant(node)]
    if node.op_type == "Where":
        return _constant_choice(*map(required, node.inputs))
    if node.op_type not in ("Identity", "Cast", "Dropout"):
        return None
    data = required(node.inputs[0])
    if node.op_type == "Cast" and node.attributes.get_int("to") != data.dtype:
        return None
    if node.op_type == "Dropout" and _drops(node):
        raise Refusal(
            "it drops values at random, as in training",
            "Export the model in eval mode; F.dropout needs training=self.training",
        )
    if node.op_type == "Dropout" and len(node.outputs) > 1:
        return [data, builder.op("Expand", constant(True), builder.sizes(shape_of(data), data))]
    return [data]


def _constant_choice(*operands: ir.Value) -> list[ir.Value] | None:
    """Attention's guard for fully masked rows is such a Where when the mask is constant."""
    condition = constant_of(operands[0])
    if condition is None or condition.all() != condition.any():
        return None
    chosen = operands[1 if condition.all() else 2]
    shape = shape_of(chosen)
    is_whole = all(
        len(other) <= len(shape)
        and all(a in (1, b) for a, b in zip(other[::-1], shape[::-1], strict=False))
        for other in map(shape_of, operands)
    )
    return [chosen] if is_whole else None


def _drops(dropout: ir.Node) -> bool:
    ratio, training = constant_of(operand(dropout, 1)), operand(dropout, 2)
    is_training = training is not None and integers_of(training) != [0]
    return is_training and (ratio is None or bool(ratio.any()))


def read_tensor(tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
    """Makes a constant of one of the model's tensors. Renaming it doesn't change the model."""
    try:
        if tensor.dtype == ir.DataType.STRING:
            raise Refusal(
                "it holds strings",
                "Export the model without text processing, and with integers for any class labels",
            )
        return constant(tensor.numpy(), name=name)
    except (ValueError, TypeError, AssertionError) as error:
        raise Refusal("its data doesn't match its shape and type") from error


def _read_constant(node: ir.Node) -> ir.Value:
    for name, attribute in node.attributes.items():
        if name == "value":
            return read_tensor(attribute.as_tensor())
        if name.removesuffix("s") in ("value_float", "value_int"):
            return constant(attribute.value, np.float32 if "float" in name else np.int64)
    raise Refusal("it holds no dense tensor of numbers")
