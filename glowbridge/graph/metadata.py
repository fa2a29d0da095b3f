"""Removes what an exporter wrote about its own machine from a model that users will pass on.

Doc strings and metadata hold paths, user names, source lines and stack traces. They can be
attached to nearly every kind of ONNX message, and none of them changes what a model computes.
"""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx.external_data_helper import uses_external_data

from glowbridge.graph.protos import copy_model
from glowbridge.graph.wire_format import serialize_as_files, serialize_with_weights

_OWN_PREFIX = "glowbridge."  # Our own marks in node metadata do change what is compiled.
_REMOVED = ("doc_string", "training_info")
# These only label a model, and some exporters put the path of their input there.
_LABELS = {
    onnx.GraphProto: ("name",),
    onnx.ModelProto: ("producer_name", "producer_version", "domain"),
}


def serialize_without_metadata(model: onnx.ModelProto) -> bytes:
    """Returns the bytes of the model, ready to be shipped. `model` isn't changed."""
    return serialize_with_weights(_without_metadata(model))


def files_without_metadata(model: onnx.ModelProto, name: str) -> dict[str, bytes]:
    """Returns the same as the file `name`, with a data file beside it if the model is large."""
    return serialize_as_files(_without_metadata(model), name)


def _without_metadata(given: onnx.ModelProto) -> onnx.ModelProto:
    model = copy_model(given)
    for message in _messages(model):
        fields = message.DESCRIPTOR.fields_by_name
        for name in _REMOVED:
            if name in fields:
                message.ClearField(name)
        if "external_data" in fields and not uses_external_data(message):
            message.ClearField("external_data")  # This is where the data was before it was read in.
        if "metadata_props" in fields:
            entries = message.metadata_props
            for index in reversed(range(len(entries))):
                if not entries[index].key.startswith(_OWN_PREFIX):
                    del entries[index]
        for name in _LABELS.get(type(message), ()):
            if "/" in (label := str(getattr(message, name))) or "\\" in label:
                setattr(message, name, "model")
    return model


def _messages(model: onnx.ModelProto) -> Iterator[Any]:
    """Yields each message before those inside it. `ListFields` would copy the weights."""
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        yield message
        for field in message.DESCRIPTOR.fields:
            if field.message_type is None or field.message_type is onnx.TypeProto.DESCRIPTOR:
                continue
            if field.is_repeated:
                pending += getattr(message, field.name)
            elif message.HasField(field.name):
                pending.append(getattr(message, field.name))
