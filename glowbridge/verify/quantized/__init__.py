"""Verifies a model that rounds its activations to integers.

One rounding that falls the other way changes all that follows it, so no tolerance on the outputs
tells a right bundle from a wrong one. The reference is therefore held to the bundle's integers
wherever the model rounds, and each layer is compared on the same input.
"""

from glowbridge.verify.quantized.layerwise import LayerwiseChecker, ProbeUnavailable
from glowbridge.verify.quantized.localization import localize_quantized
from glowbridge.verify.quantized.tensors import find_quantized_tensors

__all__ = ["LayerwiseChecker", "ProbeUnavailable", "find_quantized_tensors", "localize_quantized"]
