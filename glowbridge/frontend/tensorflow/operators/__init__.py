"""Converts the TensorFlow Lite operators that tf2onnx lacks or gets wrong. It does the others."""

from glowbridge.frontend.tensorflow.operators import arithmetic, movement, recurrent  # noqa: F401
from glowbridge.frontend.tensorflow.operators.registry import Layer, apply_rule

__all__ = ["Layer", "apply_rule"]
