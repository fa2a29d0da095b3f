"""Reads each kind of model and returns it as ONNX, otherwise as it was given."""

from glowbridge.frontend.loader import has_signatures, is_model_folder, load_model

__all__ = ["has_signatures", "is_model_folder", "load_model"]
