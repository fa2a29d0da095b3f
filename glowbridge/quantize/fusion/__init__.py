"""Finds the layers between DequantizeLinear and QuantizeLinear, and states them in integers."""

from glowbridge.quantize.fusion.rewriter import fuse_qdq

__all__ = ["fuse_qdq"]
