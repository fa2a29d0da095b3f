"""Picks the reader for a model."""

import os
import sys
from pathlib import Path

import onnx

from glowbridge.errors import UsageError
from glowbridge.frontend.onnx_model import from_file, from_proto
from glowbridge.frontend.source import Source
from glowbridge.options import ModelOptions


def load_model(model: object, example_inputs: object, options: ModelOptions) -> Source:
    """Read a path, a `ModelProto` or an `nn.Module`, leaving it as the caller had it."""
    if isinstance(model, str | os.PathLike):
        return from_file(Path(model), example_inputs)
    if isinstance(model, onnx.ModelProto):
        return from_proto(model, example_inputs)
    # Whoever holds a module has imported torch; nobody else needs it installed.
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from glowbridge.frontend.pytorch import from_module

        return from_module(model, example_inputs, options)
    raise UsageError(
        f"a model is a path, an onnx.ModelProto or a torch.nn.Module, not {type(model).__name__}"
    )
