"""Normalize: turns ONNX as exporters write it into a static, folded graph with named state.

It runs between the front end and the back ends. `passes.py` lists its stages in order.
"""

from glowbridge.normalize.analysis import Analysis, analyze_blocked, analyze_network
from glowbridge.normalize.passes import normalize

__all__ = ["Analysis", "analyze_blocked", "analyze_network", "normalize"]
