"""Widens an ONNX model that is stored in bfloat16 to float32.

NumPy has no such type, and ONNX Runtime computes little in it. Widening keeps every weight exactly,
so the back end stores them in 16 bits again.
"""

from collections.abc import Iterator

import numpy as np
import onnx
from google.protobuf.message import Message  # type: ignore[import-untyped]
from onnx import TensorProto, numpy_helper

from glowbridge.core.errors import ModelError
from glowbridge.graph.protos import copy_model, walk

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type", "precision")
_NOTICE = "the model is computed in float32, so its bfloat16 inputs and outputs are float32 too."


def without_bfloat16(model: onnx.ModelProto) -> tuple[onnx.ModelProto, tuple[str, ...]]:
    """Returns a widened copy and its notices, or `model` itself if it has no bfloat16 weights."""
    attributes = (x for node in walk(model.graph.node) for x in node.attribute)
    inner = (tensor for x in attributes for tensor in (x.t, *x.g.initializer))
    if all(x.data_type != TensorProto.BFLOAT16 for x in (*model.graph.initializer, *inner)):
        return model, ()
    for message in _messages(wide := copy_model(model)):
        if isinstance(message, TensorProto) and message.data_type == TensorProto.BFLOAT16:
            _widen(message)
        elif isinstance(message, onnx.TypeProto.Tensor):
            message.elem_type = _wide_type(message.elem_type)
        elif isinstance(message, onnx.AttributeProto) and message.HasField("i"):
            message.i = _wide_type(message.i) if message.name in _TYPE_ATTRIBUTES else message.i
    ports = (*model.graph.input, *model.graph.output)
    has_changed = any(x.type.tensor_type.elem_type == TensorProto.BFLOAT16 for x in ports)
    return wide, (_NOTICE,) * has_changed


def _wide_type(element: int) -> int:
    return TensorProto.FLOAT if element == TensorProto.BFLOAT16 else element


def _widen(tensor: TensorProto) -> None:
    try:
        content = numpy_helper.to_array(tensor).astype(np.float32)
    except ValueError as error:
        raise ModelError(
            f"the data of the tensor {tensor.name!r} doesn't fit its shape. Export the model again"
        ) from error
    tensor.CopyFrom(numpy_helper.from_array(content, tensor.name))


def _messages(message: Message) -> Iterator[Message]:
    """Yields `message` and all those inside it, but nothing inside a tensor."""
    yield message
    for field, content in () if isinstance(message, TensorProto) else message.ListFields():
        if field.message_type is not None:
            for child in [content] if isinstance(content, Message) else content:
                yield from _messages(child)
