"""Serializes a model whose weights are in the weight store as one self-contained ONNX file.

The protobuf library would hold three copies of the weights to do that. So the library encodes all
the small fields, and the weights are written in between them. The bytes are the same either way.
A model that is too large for one file gets a second one for its weights, as ONNX external data.
"""

import io
from typing import Any

import onnx
from onnx.external_data_helper import uses_external_data

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import ModelError
from glowbridge.graph.protos import copy_model
from glowbridge.graph.weight_store import large_store, stored_arrays

_LENGTH_DELIMITED = 2  # This is protobuf's wire type for bytes and for nested messages.
_MAX_FILE_BYTES = onnx.checker.MAXIMUM_PROTOBUF
_DATA_ALIGNMENT = 64
DATA_SUFFIX = ".data"  # The weights' file is named as the model's, with this added.
_Pieces = list[bytes | memoryview]


def serialize_with_weights(model: onnx.ModelProto) -> bytes:
    """The model's bytes, with its stored weights inside."""
    if sum(map(len, pieces := _model_pieces(model))) > _MAX_FILE_BYTES:
        raise ModelError(
            "the model is needed as one ONNX file here, and is past its limit of 2 GiB"
        )
    return _joined(pieces)


def serialize_as_files(model: onnx.ModelProto, name: str) -> dict[str, bytes]:
    """The contents of the ONNX file `name` and, if it needs one, of its data file."""
    if sum(map(len, pieces := _model_pieces(model))) <= _MAX_FILE_BYTES:
        return {name: _joined(pieces)}
    model, stored = copy_model(model), stored_arrays(model)
    pieces, size = [], 0
    for tensor in filter(uses_external_data, model.graph.initializer):
        weights, padding = _raw(stored[tensor.name]), bytes(-size % _DATA_ALIGNMENT)
        pieces += [padding, weights]
        place = {
            "location": name + DATA_SUFFIX,
            "offset": size + len(padding),
            "length": len(weights),
        }
        size += len(padding) + len(weights)
        tensor.ClearField("external_data")
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
    return {name: model.SerializeToString(deterministic=True), name + DATA_SUFFIX: _joined(pieces)}


def _model_pieces(model: onnx.ModelProto) -> _Pieces:
    model, stored = copy_model(model), stored_arrays(model)
    model.DiscardUnknownFields()
    tensors = [_tensor_pieces(tensor, stored) for tensor in model.graph.initializer]
    return _with_field(model, "graph", [_with_field(model.graph, "initializer", tensors)])


def _raw(array: Array) -> memoryview:
    return array.reshape(-1).view("uint8").data


def _joined(pieces: _Pieces) -> bytes:
    stream = io.BytesIO()
    for piece in pieces:
        stream.write(piece)
        if store := large_store():
            store.drop_pages()
    return stream.getvalue()


def _tensor_pieces(tensor: onnx.TensorProto, stored: Arrays) -> _Pieces:
    if not uses_external_data(tensor):
        return [tensor.SerializeToString(deterministic=True)]
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
    return _with_field(tensor, "raw_data", [[_raw(stored[tensor.name])]])


def _with_field(message: Any, name: str, values: list[_Pieces]) -> _Pieces:
    """The encoding of a message, with the encoded `values` in place of its field `name`."""
    number = message.DESCRIPTOR.fields_by_name[name].number
    message.ClearField(name)
    whole = message.SerializeToString(deterministic=True)
    for field in message.DESCRIPTOR.fields:
        if field.number > number:
            message.ClearField(field.name)
    split = message.ByteSize()  # Fields are written in the order of their numbers.
    pieces: _Pieces = [whole[:split]]
    for value in values:
        pieces += [_varint(number << 3 | _LENGTH_DELIMITED), _varint(sum(map(len, value))), *value]
    return [*pieces, whole[split:]]


def _varint(number: int) -> bytes:
    """Seven bits in each byte, the lowest first, with the top bit set in all but the last."""
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + _varint(rest) if rest else bytes([low])
