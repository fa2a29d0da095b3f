"""Proves that PMADDUBSW is exact for given weights, and splits off those for which it isn't.

The instruction adds two products of an unsigned byte and a weight, and saturates at 16 bits.
`exact_matmul.hpp` adds two such results, so a 16-bit sum has four weights: those of the rows 0, 1,
4 and 5 of every eight, or of the rows 2, 3, 6 and 7.
"""

import numpy as np

from glowbridge.core.arrays import Array

# Whatever the inputs are, a sum fits if its weights of each sign add up to no more than this.
_LIMIT = np.iinfo(np.int16).max // 255


def split_outliers(matrix: Array) -> tuple[Array, Array, Array]:
    """Returns three matrices that add up to `matrix`, whose depth must be a multiple of 8.

    No sum of four weights of the first can overflow, nor any pair of the others.
    """
    usual = matrix.reshape(-1, 2, 2, 2, matrix.shape[1]).copy()  # (eights, group, sum, pair, ...)
    singles, pairs = np.zeros_like(usual), np.zeros_like(usual)
    singles[:, :, :, 1] = usual[:, :, :, 1] * _may_overflow(usual, axes=(3,))
    usual -= singles
    pairs[:, 1] = usual[:, 1] * _may_overflow(usual, axes=(1, 3))[:, :, None]
    usual -= pairs
    return usual.reshape(matrix.shape), singles.reshape(matrix.shape), pairs.reshape(matrix.shape)


def share_of_outliers(matrix: Array, lanes: int) -> float:
    """Estimates the share of a matrix's vectors of weights that have an outlier."""
    sums = _may_overflow(matrix.reshape(-1, 2, 2, 2, matrix.shape[1]), axes=(1, 3))
    vectors = np.logical_or.reduceat(sums.any(axis=1), range(0, matrix.shape[1], lanes), axis=1)
    return float(vectors.mean())


def _may_overflow(weights: Array, axes: tuple[int, ...]) -> Array:
    positive = np.maximum(weights, 0).sum(axes, np.int16)
    negative = np.minimum(weights, 0).sum(axes, np.int16)
    return np.asarray((positive > _LIMIT) | (negative < -_LIMIT))
