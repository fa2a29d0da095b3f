"""What the integers of a quantized tensor stand for."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.integer_layers import ZeroPointAndClamp
from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.quantization import BYTES
from glowbridge.graph.values import dtype_of, operand, required


class StaysFloat(Exception):
    """Its text is the reason, as the report gives it."""


@dataclass(frozen=True)
class Quantized:
    """The real tensor `(integers - zero) * scale`. Both arrays broadcast against the integers."""

    integers: ir.Value
    scale: Array  # float64
    zero: Array  # int64

    @property
    def is_uniform(self) -> bool:
        return self.scale.ndim == self.zero.ndim == 0

    def real(self, integers: Array) -> Array:
        return np.asarray((integers - self.zero) * self.scale)


@dataclass(frozen=True)
class Wanted:
    """The integers that a QuantizeLinear asks for."""

    dtype: np.dtype
    scale: float
    steps: ZeroPointAndClamp

    def round(self, real: Array) -> Array:
        """As QuantizeLinear does, which divides in float32. NaN gives the lowest."""
        with np.errstate(all="ignore"):
            whole = np.rint(np.asarray(real, np.float32) / np.float32(self.scale))
        held = np.fmin(np.fmax(whole + self.steps.zero, self.steps.low), self.steps.high)
        return np.asarray(held, self.dtype)

    def within(self, low: float, high: float) -> "Wanted":
        """What to ask of the operand of a Clip."""
        bounds = self.round(np.array([min(low, high), high]))
        return Wanted(self.dtype, self.scale, ZeroPointAndClamp(self.steps.zero, *map(int, bounds)))

    @property
    def is_clipped(self) -> bool:
        return self.steps.high - self.steps.low < 255


def squeezed(array: Array) -> Array:
    """With a length of 1 along each axis where it doesn't vary; a scalar if it never does."""
    for axis in range(array.ndim):
        first = array.take([0], axis)
        array = first if array.strides[axis] == 0 or (array == first).all() else array
    return array.reshape(()) if array.size == 1 else array


def read_grid(node: ir.Node, integers: ir.Value) -> Quantized:
    """From the operands of a QuantizeLinear or DequantizeLinear."""
    shape, axis = static_shape(integers), node.attributes.get_int("axis", 1)
    given = [operand(node, 1), operand(node, 2)]
    if any(value is not None and value.const_value is None for value in given):
        raise StaysFloat("its scale is only known at run time")
    scale, zero = (np.zeros(()) if x is None else x for x in map(constant_of, given))
    if dtype_of(required(given[0])) != np.float32 or dtype_of(integers).kind not in "iu":
        raise StaysFloat("it doesn't convert between float32 and whole bytes")
    if not all(shape) or not (np.isfinite(scale) & (scale > 0)).all():
        raise StaysFloat("it is empty, or its scale isn't a positive number")

    def along_axis(array: Array) -> Array:
        if array.size == 1:
            return array.reshape(())
        if array.ndim > 1 or not -len(shape) <= axis < len(shape) or array.size != shape[axis]:
            raise StaysFloat("it is quantized in blocks")
        return squeezed(array.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape))))

    return Quantized(
        integers, along_axis(scale).astype(np.float64), along_axis(zero).astype(np.int64)
    )


def wanted_by(quantize: ir.Node) -> Wanted:
    dtype = dtype_of(quantize.outputs[0])
    if dtype not in BYTES:
        raise StaysFloat(f"its result is {dtype}, not 8-bit integers")
    grid = read_grid(quantize, quantize.outputs[0])
    if not grid.is_uniform:
        raise StaysFloat("its result has a scale for each channel")
    limits = np.iinfo(dtype)
    return Wanted(
        dtype, float(grid.scale), ZeroPointAndClamp(int(grid.zero), limits.min, limits.max)
    )
