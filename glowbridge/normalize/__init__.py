"""Turns ONNX as exporters write it into a static, folded graph whose state is named."""

from glowbridge.normalize.export import to_onnx
from glowbridge.normalize.passes import normalize
from glowbridge.normalize.repair import repaired_onnx
from glowbridge.normalize.unroll import unroll

__all__ = ["normalize", "repaired_onnx", "to_onnx", "unroll"]
