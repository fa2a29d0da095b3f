"""Quantizes weights to 4 bits, with a float16 scale for each block along the depth.

Sixteen levels are so few that the scale matters. Each block tries several, and keeps the one with
the least error. A scale may be negative, so that the block's largest weight gets the level -8
whatever its sign.
"""

import numpy as np

from glowbridge.core.arrays import Array

BLOCK = 32
_LOWEST, _HIGHEST = -8, 7
# Each trial maps the block's largest weight to one of these, before rounding and clipping.
_PEAK_LEVELS = (-8.0, -8.4, -8.8, -7.7, -7.4, -7.1, -6.8, 7.0, 7.4)
_CHUNK = 2048  # So many blocks stay in the cache for all their trials.


def quantize_blocks(weights: Array, axis: int) -> tuple[Array, Array]:
    """Returns int8 levels from -8 to 7, and float32 scales with one for each block along `axis`."""
    rows = np.moveaxis(weights, axis, -1)
    *outer, depth = rows.shape
    blocks = np.pad(rows, [*[(0, 0)] * len(outer), (0, -depth % BLOCK)]).reshape(-1, BLOCK)
    levels, scales = np.empty(blocks.shape, np.int8), np.empty(len(blocks), np.float32)
    limits, largest = np.finfo(np.float16), max(blocks.max(), -blocks.min())
    fits_float16 = float(limits.smallest_normal) <= largest / -_LOWEST <= float(limits.max) / 2
    for start in range(0, len(blocks), _CHUNK):
        part = slice(start, start + _CHUNK)
        chunk = np.ascontiguousarray(blocks[part].T)
        scales[part] = _best_scales(chunk)
        if fits_float16:
            scales[part] = scales[part].astype(np.float16)
        # A block of zeros gets a scale of 0, so its levels don't matter.
        levels[part] = _levels(chunk / np.where(scales[part], scales[part], 1)).T
    levels, scales = levels.reshape(*outer, -1)[..., :depth], scales.reshape(*outer, -1)
    return np.moveaxis(levels, -1, axis), np.moveaxis(scales, -1, axis)


def _best_scales(blocks: Array) -> Array:
    """Returns the scale with the least squared error, for each column of `blocks`."""
    low, high = blocks.min(axis=0), blocks.max(axis=0)
    peak = np.where(-low > high, low, high)
    unit = blocks / np.where(peak, peak, 1)
    best, best_gain = np.zeros_like(peak), np.zeros_like(peak)
    for peak_level in _PEAK_LEVELS:
        levels = _levels(unit * np.float32(peak_level))
        # For these levels, least squares gives the scale, and how much of the signal it explains.
        correlation = np.einsum("ij,ij->j", unit, levels)
        scale = correlation / np.maximum(np.einsum("ij,ij->j", levels, levels), 1)
        gain = scale * correlation
        best, best_gain = np.where(gain > best_gain, scale, best), np.maximum(gain, best_gain)
    return np.asarray(best * peak)


def _levels(scaled: Array) -> Array:
    return np.asarray(np.rint(scaled, out=scaled).clip(_LOWEST, _HIGHEST, out=scaled))
