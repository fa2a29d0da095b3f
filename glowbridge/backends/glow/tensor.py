"""Defines `Tensor`, with which the Glow rules write arithmetic as Python expressions.

It emits only the operators and types that Glow has kernels for. Glow computes in float32, int32 and
bool; it would narrow int64 silently, so here that is explicit. It takes ranks 1 to 6. A value of
another rank only comes from a Reshape, which the next Reshape bypasses, so none is left at the end.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from glowbridge.core.arrays import Array
from glowbridge.graph.builder import Builder
from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.schemas import Refusal
from glowbridge.graph.values import constant, dtype_of, required

MAX_RANK = 6
FLOAT, INT, BOOL = np.dtype(np.float32), np.dtype(np.int32), np.dtype(np.bool_)
_COMPUTED_AS = {FLOAT: FLOAT, INT: INT, np.dtype(np.int64): INT, BOOL: BOOL}

Operand: TypeAlias = "Tensor | Array | float"


def computed_type(dtype: np.dtype) -> np.dtype:
    """Returns the type in which Glow computes a tensor of this type, or refuses it."""
    if dtype not in _COMPUTED_AS:
        raise Refusal(
            f"Glow has no kernels for {dtype.name}",
            "Export the model with only float32, int32, int64 and bool, or use --backend builtin",
        )
    return _COMPUTED_AS[dtype]


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in the lowered graph. Its methods and operators add nodes through `builder`."""

    builder: Builder
    value: ir.Value

    @property
    def shape(self) -> tuple[int, ...]:
        return static_shape(self.value)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return dtype_of(self.value)

    @property
    def content(self) -> Array | None:
        return constant_of(self.value)

    def emit(self, op_type: str, *others: "Tensor | ir.Value", **attributes: Any) -> "Tensor":
        """Adds an operator exactly as given, with this tensor as its first input."""
        values = [other.value if isinstance(other, Tensor) else other for other in others]
        return Tensor(self.builder, self.builder.op(op_type, self.value, *values, **attributes))

    def as_tensor(self, operand: Operand, dtype: DTypeLike | None = None) -> "Tensor":
        """Makes a number or an array into a constant, by default of this tensor's type."""
        if isinstance(operand, Tensor):
            return operand
        return Tensor(self.builder, constant(operand, dtype or self.dtype))

    def before_reshape(self) -> "Tensor":
        """Returns the input of the Reshape that produced this tensor, or else the tensor itself."""
        producer = self.value.producer()
        if producer is None or producer.op_type != "Reshape":
            return self
        return Tensor(self.builder, required(producer.inputs[0]))

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        if self.shape == tuple(shape):
            return self
        return Tensor(self.builder, self.builder.reshape(self.before_reshape().value, shape))

    def map(self, op_type: str, *others: Operand, **attributes: Any) -> "Tensor":
        """Applies an element-wise operator. Plain numbers take the type of the last tensor."""
        typed = next((x for x in reversed(others) if isinstance(x, Tensor)), self)
        operands = [self, *map(typed.as_tensor, others)]
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        if not all(1 <= x.rank <= MAX_RANK for x in operands):
            operands = _within_rank(operands, shape)
        return operands[0].emit(op_type, *operands[1:], **attributes).reshape(shape)

    def cast(self, dtype: np.dtype) -> "Tensor":
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return ~self.equals(0)
        return self.map("Cast", to=ir.DataType.from_numpy(dtype))

    def equals(self, other: Operand) -> "Tensor":
        return ~self.map("Xor", other) if self.dtype == BOOL else self.map("Equal", other)

    def where(self, chosen: Operand, otherwise: Operand) -> "Tensor":
        """Returns `chosen` where this is true, else `otherwise`. One must be a tensor."""
        typed = next(x for x in (chosen, otherwise) if isinstance(x, Tensor))
        chosen, otherwise = typed.as_tensor(chosen), typed.as_tensor(otherwise)
        if typed.dtype == FLOAT:
            return self.map("Where", chosen, otherwise)
        if typed.dtype == BOOL:
            return self & chosen | ~self & otherwise
        return self.cast(INT) * chosen + (~self).cast(INT) * otherwise

    def maximum(self, other: "Tensor | float") -> "Tensor":
        return self.map("Max", other) if self.dtype == FLOAT else (self < other).where(other, self)

    def minimum(self, other: "Tensor | float") -> "Tensor":
        return self.map("Min", other) if self.dtype == FLOAT else (self > other).where(other, self)

    def __add__(self, other: Operand) -> "Tensor":
        return self.map("Add", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.map("Sub", other) if self.dtype == FLOAT else self + -self.as_tensor(other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self.map("Mul", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        """Divides. Integers round towards zero, and give 0 for a divisor of 0."""
        divisor = self.as_tensor(other)
        known = divisor.content
        if self.dtype == FLOAT or (known is not None and (known > 0).all()):
            return self.map("Div", divisor)
        traps = divisor.equals(0) | divisor.equals(-1)  # A CPU's division can trap on these.
        return traps.where(self * divisor, self.map("Div", traps.where(1, divisor)))

    def __neg__(self) -> "Tensor":
        return self.map("Neg") if self.dtype == FLOAT else self * -1

    def __abs__(self) -> "Tensor":
        return self.map("Abs") if self.dtype == FLOAT else self.maximum(-self)

    def __lt__(self, other: "Tensor | float") -> "Tensor":
        return self.map("Less", other)

    def __gt__(self, other: "Tensor | float") -> "Tensor":
        return self.as_tensor(other) < self

    def __and__(self, other: Operand) -> "Tensor":
        return self.map("And", other)

    def __or__(self, other: Operand) -> "Tensor":
        return self.map("Or", other)

    def __invert__(self) -> "Tensor":
        return self.map("Not")


def _within_rank(operands: list[Tensor], shape: tuple[int, ...]) -> list[Tensor]:
    """Reshapes the operands to ranks that Glow takes, by merging axes that broadcast alike."""
    if len(shape) <= MAX_RANK:
        return [x.reshape(x.shape or (1,)) for x in operands]
    lengths = zip(*((1,) * (len(shape) - x.rank) + x.shape for x in operands), strict=True)
    long_axes = (axis for axis in lengths if max(axis) > 1)
    runs = itertools.groupby(long_axes, lambda axis: [n > 1 for n in axis])
    merged = [np.prod(list(run), axis=0) for _, run in runs]
    if len(merged) > MAX_RANK:
        raise Refusal(
            f"it broadcasts over more than Glow's limit of {MAX_RANK} axes", "Use --backend builtin"
        )
    return [x.reshape([int(run[i]) for run in merged] or [1]) for i, x in enumerate(operands)]
