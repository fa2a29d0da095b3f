"""Converts between real values and a bundle's quantized tensors, for `convert=True`.

It doesn't use the graph layer's formulas, because running a bundle shouldn't have to import ONNX.
"""

import numpy as np

from glowbridge.bundle.manifest import Manifest, Tensor
from glowbridge.core.arrays import Array
from glowbridge.core.errors import InputError


def quantized(tensor: Tensor, real: Array) -> Array:
    """Round real values to the input's integers. Those outside its range saturate."""
    if np.isnan(real).any():
        raise InputError(f"input {tensor.name!r} holds NaN, which {tensor.dtype} can't represent")
    with np.errstate(over="ignore"):
        levels = np.rint(real.astype(np.float32) / np.float32(tensor.scale))
    limits = np.iinfo(tensor.dtype)
    levels = np.clip(levels + (tensor.zero_point or 0), limits.min, limits.max)
    return np.asarray(levels, tensor.dtype)


def dequantized(manifest: Manifest, outputs: dict[str, Array]) -> dict[str, Array]:
    """Return the outputs with float32 values in place of the quantized ones."""
    converted = dict(outputs)
    for tensor in manifest.outputs:
        if tensor.scale is not None and tensor.name in outputs:
            levels = outputs[tensor.name].astype(np.float32) - (tensor.zero_point or 0)
            converted[tensor.name] = np.asarray(levels * tensor.scale, np.float32)
    return converted
