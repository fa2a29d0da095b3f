"""Float constants that the model stores as 8-bit integers.

They keep that form from the file to the weight packer, so that a kernel that can read int8 weights
gets them as they are. Any other reader dequantizes the part that it needs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glowbridge.core.arrays import Array

_INT8 = np.iinfo(np.int8)


class Int8Constant(NamedTuple):
    """Stands for `(values - zero_point) * scale`, where the three arrays broadcast together."""

    values: Array
    zero_point: Array
    scale: Array

    def dequantize(self) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self._minus_zero_point() * self.scale)

    def per_channel(self, shared: Sequence[int]) -> "Int8Constant | None":
        """The same numbers with one scale and zero point along the `shared` axes, if they have one.

        The zero point is 0 wherever the values allow it, because kernels are faster without one.
        """
        if not self.values.size:
            return None
        axes, magnitude, levels = tuple(shared), np.abs(self.scale), self._minus_zero_point()
        np.negative(levels, out=levels, where=self.scale < 0)
        scale = magnitude.max(axes, keepdims=True)
        lowest, highest = levels.min(axes, keepdims=True), levels.max(axes, keepdims=True)
        # A zero, such as padding, is the same number at any scale.
        has_one_scale = np.isfinite(scale).all() and np.all((magnitude == scale) | (levels == 0))
        if not has_one_scale or np.any(highest - lowest > _INT8.max - _INT8.min):
            return None
        zero_point = np.minimum(_INT8.max - highest, 0) + np.maximum(_INT8.min - lowest, 0)
        values = (levels + zero_point).astype(np.int8)
        return Int8Constant(values, zero_point.astype(np.float32), scale)

    def _minus_zero_point(self) -> Array:
        return np.asarray(np.subtract(self.values, self.zero_point, dtype=np.int16))
