"""Reads the constants written in a model into values that share nothing with it."""

import numpy as np
import onnx_ir as ir

from glowbridge.normalize.schemas import Refusal
from glowbridge.normalize.values import constant

_NUMBERS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def read_tensor(tensor: ir.TensorProtocol, name: str | None = None) -> ir.Value:
    try:
        if tensor.dtype == ir.DataType.STRING:
            raise Refusal("it holds strings", "Export the model without its text processing")
        return constant(tensor.numpy(), name=name)
    except (ValueError, TypeError, AssertionError) as error:
        raise Refusal("its data doesn't match its shape and type") from error


def read_constant_node(node: ir.Node) -> ir.Value:
    for name, attribute in node.attributes.items():
        if name == "value":
            return read_tensor(attribute.as_tensor())
        if name in _NUMBERS:
            return constant(attribute.value, _NUMBERS[name])
    raise Refusal("it holds no dense tensor of numbers")
