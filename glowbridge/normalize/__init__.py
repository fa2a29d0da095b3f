"""Turns ONNX as exporters write it into a static, folded graph whose state is named."""

from glowbridge.normalize.analysis import Analysis, analyze_blocked, analyze_network
from glowbridge.normalize.passes import normalize

__all__ = ["Analysis", "analyze_blocked", "analyze_network", "normalize"]
