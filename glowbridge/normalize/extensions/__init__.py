"""Operators outside ONNX's main set that published models carry, spelt in standard ones."""

from glowbridge.normalize.extensions import fused, onnx_ml, quantized, transformers
from glowbridge.normalize.extensions.recurrent import DYNAMIC_LSTM_NOTICE
from glowbridge.normalize.extensions.registry import decompose, is_extension

__all__ = [
    "DYNAMIC_LSTM_NOTICE",
    "decompose",
    "fused",
    "is_extension",
    "onnx_ml",
    "quantized",
    "transformers",
]
