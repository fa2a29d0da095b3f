"""Turns a float network into a quantized ONNX model, and measures what that costs in accuracy."""

from glowbridge.quantize.accuracy import Accuracy, Comparison, LayerLoss, compare_outputs
from glowbridge.quantize.fusion import fuse_qdq
from glowbridge.quantize.limits import ON_REAL_SAMPLES, ON_SEEDED_SAMPLES, WITH_MARGIN
from glowbridge.quantize.quantizer import Quantizer
from glowbridge.quantize.running import Run, open_model
from glowbridge.quantize.samples import Samples, read_samples
from glowbridge.quantize.widening import Grade, find_layers_to_keep

__all__ = [
    "ON_REAL_SAMPLES",
    "ON_SEEDED_SAMPLES",
    "WITH_MARGIN",
    "Accuracy",
    "Comparison",
    "Grade",
    "LayerLoss",
    "Quantizer",
    "Run",
    "Samples",
    "compare_outputs",
    "find_layers_to_keep",
    "fuse_qdq",
    "open_model",
    "read_samples",
]
