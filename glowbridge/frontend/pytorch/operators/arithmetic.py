"""Builds rounded division and remainder from ONNX operators, as PyTorch computes them.

PyTorch's exporters divide integers as float32, truncate where PyTorch takes the floor, or take the
floor of a quotient that is already rounded, so that `1.0 // 0.1` gives 10 and not 9. Both exporters
use the translations here.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import torch

from glowbridge.frontend.pytorch.operators.formulas import Value


@dataclass(frozen=True)
class Division:
    """Emits the divisions of two operands of type `dtype`, through either exporter."""

    op: Callable[..., Value]  # emits a node, given its type, inputs and integer attributes
    constant: Callable[[np.ndarray], Value]
    dtype: np.dtype

    def remainder(self, a: Value, b: Value) -> Value:
        """`torch.remainder`. The result has the divisor's sign, but a zero has the dividend's."""
        if self.dtype.kind != "f":
            return self.op("Mod", a, b)
        rest = self.op("Mod", a, b, fmod=1)
        return self.op("Where", self._signs_differ(rest, b), self.op("Add", rest, b), rest)

    def floor(self, a: Value, b: Value) -> Value:
        """`torch.div` with `rounding_mode="floor"`."""
        if self.dtype.kind == "f":
            return self._floor_of_floats(a, b)
        op, quotient = self.op, self.op("Div", a, b)
        if self.dtype.kind == "u":
            return quotient
        # The TorchScript exporter can fold these operators, as it must when they compute a shape.
        sign = op("Sub", self._number(1), op("Mul", self._number(2), self._one_if_negative(b)))
        rest = op("Mul", op("Sub", a, op("Mul", quotient, b)), sign)
        return op("Sub", quotient, self._one_if_negative(rest))

    def trunc(self, a: Value, b: Value) -> Value:
        """`torch.div` with `rounding_mode="trunc"`."""
        op, quotient = self.op, self.op("Div", a, b)
        if self.dtype.kind != "f":
            return quotient
        return op("Where", self._is_negative(quotient), op("Ceil", quotient), op("Floor", quotient))

    def _floor_of_floats(self, a: Value, b: Value) -> Value:
        op, zero = self.op, self._number(0)
        rest, plain = op("Mod", a, b, fmod=1), op("Div", a, b)
        nearly_whole = op("Div", op("Sub", a, rest), b)
        nearly_whole = op("Sub", nearly_whole, self._as_number(self._signs_differ(rest, b)))
        below = op("Floor", nearly_whole)
        rounds_up = op("Less", self._number(0.5), op("Sub", nearly_whole, below))
        whole = op("Add", below, self._as_number(rounds_up))
        special = op("Or", op("Equal", b, zero), op("Equal", nearly_whole, zero))
        # A zero takes the quotient's sign, and a zero divisor gives an infinity or NaN.
        signed = op("Mul", plain, self._as_number(op("Equal", b, zero)))
        return op("Where", op("Not", special), whole, signed)

    def _signs_differ(self, rest: Value, b: Value) -> Value:
        is_nonzero = self.op("Not", self.op("Equal", rest, self._number(0)))
        differ = self.op("Xor", self._is_negative(rest), self._is_negative(b))
        return self.op("And", is_nonzero, differ)

    def _number(self, number: float) -> Value:
        return self.constant(np.array(number, self.dtype))

    def _is_negative(self, x: Value) -> Value:
        return self.op("Less", x, self._number(0))

    def _one_if_negative(self, x: Value) -> Value:
        return self._as_number(self._is_negative(x))

    def _as_number(self, truth: Value) -> Value:
        return self.op("Cast", truth, to=onnx.helper.np_dtype_to_tensor_dtype(self.dtype))


def result_type(*operands: Any) -> np.dtype:
    """PyTorch's promoted type for two operands: numbers, or tensors as `(dtype, is_scalar)`."""
    a, b = (
        torch.ones(() if x[1] else (1,), dtype=x[0]) if isinstance(x, tuple) else x
        for x in operands
    )
    return torch.empty(0, dtype=torch.result_type(a, b)).numpy().dtype
