"""What a divisor must be, and when its reciprocal may stand in, which is faster but less exact."""

import numpy as np
import onnx_ir as ir

from glowbridge.backends.builtin.ir.builder import Builder, UnsupportedError, constant
from glowbridge.backends.builtin.ir.expressions import is_integer, load
from glowbridge.backends.builtin.ir.functions import NOT_EQUAL
from glowbridge.backends.builtin.ir.primitives import CheckRange
from glowbridge.backends.builtin.ir.views import FLOAT, View
from glowbridge.bundle.compiled import Status

# These blur the last bit anyway.
_INEXACT = {"Conv", "ConvTranspose", "MatMul", "Gemm", "GlobalAveragePool", "AveragePool"}
_INEXACT |= {"Erf", "Tanh", "Sigmoid", "Softmax"}
# These hand it on, and don't turn it into a step as Floor, Cast or a comparison could.
_CONTINUOUS = {"Add", "Mul", "Relu", "Reshape", "Transpose", "Concat", "MaxPool"}
_MAX_VISITED = 16


def require_nonzero(build: Builder, divisor: View) -> None:
    """An integer divisor of zero ends the run, or if it is known now the compilation."""
    if not is_integer(divisor.dtype):
        return
    if not divisor.is_constant:
        is_nonzero = build.map(NOT_EQUAL(load(divisor), 0), divisor.shape)
        build.emit(CheckRange(is_nonzero, 1, 1, Status.DIVISION_BY_ZERO))
    elif not divisor.array().all():
        raise UnsupportedError("it divides integers by zero", "Correct the model")


def safe_reciprocal(divisor: View, quotient: ir.Value) -> View | None:
    """The reciprocal, if nothing that reads `quotient` depends on its last bit."""
    if not divisor.is_constant or divisor.dtype != FLOAT or divisor.size != 1:
        return None
    if not 2**-100 < abs(divisor.array().item()) < 2**100 or not _tolerates_rounding(quotient):
        return None
    return constant(np.asarray(np.reciprocal(divisor.array())))


def _tolerates_rounding(value: ir.Value) -> bool:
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
