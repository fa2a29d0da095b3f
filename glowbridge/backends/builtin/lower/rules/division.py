"""Helpers for the Div and Mod rules.

They check integer divisors for zero, and decide when a division may become a multiplication by the
reciprocal, which is faster but can differ in the last bit.
"""

import numpy as np
import onnx_ir as ir

from glowbridge.backends.builtin.ir.builder import Builder, UnsupportedError, constant
from glowbridge.backends.builtin.ir.expressions import is_integer, load
from glowbridge.backends.builtin.ir.functions import NOT_EQUAL
from glowbridge.backends.builtin.ir.primitives import CheckRange
from glowbridge.backends.builtin.ir.views import FLOAT, View
from glowbridge.bundle.compiled import Status

# The results of these operators are inexact in the last bit anyway.
_INEXACT = {"Conv", "ConvTranspose", "MatMul", "Gemm", "GlobalAveragePool", "AveragePool"}
_INEXACT |= {"Erf", "Tanh", "Sigmoid", "Softmax"}
# These pass a small error on. Floor, Cast or a comparison could turn it into a large one.
_CONTINUOUS = {"Add", "Mul", "Relu", "Reshape", "Transpose", "Concat", "MaxPool"}
_MAX_VISITED = 16


def require_nonzero(build: Builder, divisor: View) -> None:
    """Check an integer divisor for zero, now if it is constant and otherwise at run time."""
    if not is_integer(divisor.dtype):
        return
    if not divisor.is_constant:
        is_nonzero = build.map(NOT_EQUAL(load(divisor), 0), divisor.shape)
        build.emit(CheckRange(is_nonzero, 1, 1, Status.DIVISION_BY_ZERO))
    elif not divisor.array().all():
        raise UnsupportedError("it divides integers by zero", "Correct the model")


def safe_reciprocal(divisor: View, quotient: ir.Value) -> View | None:
    """Return `1 / divisor`, or None if a reader of `quotient` may depend on its last bit."""
    if not divisor.is_constant or divisor.dtype != FLOAT or divisor.size != 1:
        return None
    if not 2**-100 < abs(divisor.array().item()) < 2**100 or not _tolerates_rounding(quotient):
        return None
    return constant(np.asarray(np.reciprocal(divisor.array())))


def _tolerates_rounding(value: ir.Value) -> bool:
    """Return whether every path from `value` soon ends in an inexact operator."""
    pending = [value]
    for _ in range(_MAX_VISITED):
        value = pending.pop()
        readers = [node for node in value.consumers() if node.op_type not in _INEXACT]
        if value.is_graph_output() or any(node.op_type not in _CONTINUOUS for node in readers):
            return False
        pending += [node.outputs[0] for node in readers]
        if not pending:
            return True
    return False
