"""Checks the parts of a bundle that programs use, but that calls from Python don't go through."""

from glowbridge.verify.shipped.glow_interface import glow_interface_difference
from glowbridge.verify.shipped.headers import headers_difference
from glowbridge.verify.shipped.manifest import manifest_difference
from glowbridge.verify.shipped.weights import weights_difference

__all__ = [
    "glow_interface_difference",
    "headers_difference",
    "manifest_difference",
    "weights_difference",
]
