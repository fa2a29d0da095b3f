"""Reads an ONNX file or `ModelProto`, with its external data, and explains why a bad one fails."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped]

from glowbridge.core.arrays import Array
from glowbridge.core.errors import ModelError, UsageError
from glowbridge.core.reads import note_read
from glowbridge.frontend.bfloat16 import without_bfloat16
from glowbridge.frontend.class_labels import with_numbered_classes
from glowbridge.graph.consistency import MAX_TENSOR_BYTES, weight_too_large
from glowbridge.graph.source import Source
from glowbridge.graph.weight_store import TOO_MANY_INLINE_WEIGHTS, store_raw_data

_OLDEST_OPSET = 7
_MAX_BYTES = onnx.checker.MAXIMUM_PROTOBUF


def from_file(path: Path, example_inputs: object) -> Source:
    return _source(read_onnx(path), path.stem, example_inputs)


def read_onnx(path: Path) -> onnx.ModelProto:
    """Returns the model in a file. Its external weights go into it, or into the weight store."""
    proto = _parse(path)
    _check(proto, str(path))
    _load_external_data(proto, path)
    return proto


def from_proto(proto: onnx.ModelProto, example_inputs: object) -> Source:
    """Wraps a `ModelProto`, which must hold all of its weights itself."""
    _check(proto, "the ModelProto")
    for tensor in _external_tensors(proto):
        raise ModelError(
            f"the ModelProto keeps tensor {tensor.name!r} in an external file. "
            "Pass the model's path, or load it with its external data"
        )
    return _source(proto, proto.graph.name or "model", example_inputs)


def _source(proto: onnx.ModelProto, name: str, example_inputs: object) -> Source:
    proto, widening = without_bfloat16(proto)
    proto, labels, notices = with_numbered_classes(proto)
    examples = name_examples(proto, example_inputs)
    return Source(proto, name, "onnx", examples, notices=(*widening, *notices), labels=labels)


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ModelError(f"{path} is not an ONNX model, which is a file of at most 2 GiB")
        return onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise ModelError(f"can't read {path}: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(
            f"{path} is truncated or is not an ONNX model. Download or export it again"
        ) from error


def _check(proto: onnx.ModelProto, subject: str) -> None:
    if not proto.graph.output or not proto.opset_import:
        lack = "opset" if proto.graph.output else "graph with outputs"
        raise ModelError(
            f"{subject} is truncated or is not an ONNX model: it has no {lack}. "
            "Download or export it again"
        )
    newest = onnx.defs.onnx_opset_version()
    for opset in proto.opset_import:
        if opset.domain in ("", "ai.onnx") and not _OLDEST_OPSET <= opset.version <= newest:
            raise ModelError(
                f"{subject} uses opset {opset.version}. "
                f"Export it with an opset from {_OLDEST_OPSET} to {newest}"
            )


def _external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Yields every tensor under `message`, at any depth, whose data is in another file."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for field, content in message.ListFields():
            if field.message_type is not None:
                for child in [content] if isinstance(content, Message) else content:
                    yield from _external_tensors(child)


def _load_external_data(proto: onnx.ModelProto, path: Path) -> None:
    room = _MAX_BYTES
    initializers = {id(tensor): tensor for tensor in proto.graph.initializer}
    for tensor in _external_tensors(proto):
        entries = {entry.key: entry.value for entry in tensor.external_data}
        subject = f"{path} keeps tensor {tensor.name!r} in {entries.get('location', '')!r}"
        try:
            data = _read_span(path, entries, subject)
        except (OSError, ValueError, RuntimeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise ModelError(
                f"{subject}, which can't be read: {cause}. Put the data file beside the model"
            ) from error
        if id(tensor) in initializers and store_raw_data(tensor, data):
            continue
        if (room := room - len(data)) < 0:
            raise ModelError(f"{path} has {TOO_MANY_INLINE_WEIGHTS}")
        tensor.raw_data = data
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _read_span(model: Path, entries: Mapping[str, str], subject: str) -> bytes:
    """Reads one tensor's bytes from a file in the model's folder."""
    folder = model.parent.resolve()
    location = Path(os.path.normpath(folder / entries.get("location", "")))
    file = location.resolve()
    # A download cache makes the model and its data symlinks into one store. That store then counts
    # as the model's folder.
    is_cached = location.is_symlink() and file.parent == model.resolve().parent
    if not (file.is_relative_to(folder) or (is_cached and location.is_relative_to(folder))):
        raise ModelError(f"{subject}, outside the model's folder. Save the two together")
    size = file.stat().st_size
    offset = int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if not file.is_file() or not 0 <= offset <= offset + length <= size:
        raise ModelError(f"{subject}, which is too short ({size} bytes). Copy the data file again")
    if length >= MAX_TENSOR_BYTES:
        raise ModelError(f"{subject}. {weight_too_large(length)}")
    note_read(location)
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read(length)


def name_examples(proto: onnx.ModelProto, examples: object) -> dict[str, Array]:
    """Returns the example inputs as arrays, keyed by the names of the graph's inputs."""
    if examples is None:
        return {}
    weights = {tensor.name for tensor in proto.graph.initializer}
    names = [value.name for value in proto.graph.input if value.name not in weights]
    listing = f"the model's inputs are {', '.join(map(repr, names))}"
    if not isinstance(examples, Mapping):
        arrays = examples if isinstance(examples, tuple | list) else [examples]
        if len(arrays) > len(names):
            raise UsageError(f"there are {len(arrays)} example inputs, but {listing}")
        examples = dict(zip(names, arrays, strict=False))
    named = {}
    for name, example in examples.items():
        if name not in names:
            raise UsageError(f"there is an example input {name!r}, but {listing}")
        try:
            named[name] = np.asarray(example)
        except (ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"the example input {name!r} is not an array: {error}") from error
    return named
