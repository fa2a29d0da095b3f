"""Picks the reader for a model. PyTorch and TensorFlow are imported only for their own models."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import onnx

from glowbridge.errors import ToolError, UsageError
from glowbridge.frontend.cutting import cut
from glowbridge.frontend.formats import Format, identify
from glowbridge.frontend.onnx_model import from_file, from_proto
from glowbridge.frontend.source import Source
from glowbridge.frontend.tensorflow.reader import from_tensorflow_file
from glowbridge.options import ModelOptions

_EXTRAS = {
    "torch": ("torch", "onnxscript", "safetensors"),
    "tensorflow": ("tensorflow", "tf2onnx"),
}


def load_model(model: object, example_inputs: object, options: ModelOptions) -> Source:
    """Read a path, a `ModelProto` or an `nn.Module`, leaving it as the caller had it."""
    if isinstance(model, str | os.PathLike):
        source = _read_file(Path(model), example_inputs, options)
    else:
        source = _read_object(model, example_inputs, options)
    return cut(source, options)


def _read_file(path: Path, example_inputs: object, options: ModelOptions) -> Source:
    found = identify(path)
    subject = f"{path} is {found.value}"
    if found not in (Format.CHECKPOINT, Format.SAFETENSORS):
        _refuse_module_flag(subject, options)
    if found is Format.ONNX:
        return from_file(path, example_inputs)
    if found in (Format.TFLITE, Format.FROZEN_GRAPH):
        _require("tensorflow", subject)
        return from_tensorflow_file(path, found, example_inputs, options)
    _require("torch", subject)
    from glowbridge.frontend.pytorch.files import from_pytorch_file

    return from_pytorch_file(path, found, example_inputs, options)


def _read_object(model: object, example_inputs: object, options: ModelOptions) -> Source:
    subject = f"the model is a {type(model).__name__}"
    if isinstance(model, onnx.ModelProto):
        _refuse_module_flag(subject, options)
        return from_proto(model, example_inputs)
    # Whoever holds a module has imported torch.
    if (torch := sys.modules.get("torch")) and isinstance(model, torch.nn.Module):
        _refuse_module_flag(subject, options)
        _require("torch", subject)
        from glowbridge.frontend.pytorch.module import from_module

        return from_module(model, example_inputs, options)
    raise UsageError(
        f"a model is a path, an onnx.ModelProto or a torch.nn.Module, not {type(model).__name__}"
    )


def _refuse_module_flag(subject: str, options: ModelOptions) -> None:
    if options.module:
        raise UsageError(f"{subject}, which holds its own layers. Leave out --module")


def _require(extra: str, subject: str) -> None:
    if missing := [package for package in _EXTRAS[extra] if find_spec(package) is None]:
        raise ToolError(
            f"{subject}, and reading it needs {' and '.join(missing)}. "
            f"Run: pip install 'glowbridge[{extra}]'"
        )
