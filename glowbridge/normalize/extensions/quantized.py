"""Decomposes the quantized `com.microsoft` operators that ONNX Runtime's quantizer writes.

Most become a float operator between DequantizeLinear and QuantizeLinear. Among their inputs, each
quantized tensor is followed by its scale and its zero point.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from glowbridge.graph.network import shape_of
from glowbridge.graph.schemas import shape_mismatch
from glowbridge.graph.values import constant, dtype_of, integers
from glowbridge.normalize.extensions.fused import MICROSOFT, WINDOW
from glowbridge.normalize.extensions.registry import Call, decomposition, unsupported
from glowbridge.normalize.extensions.transformers import attend, embed

_POOLING = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")
_ONE_AXIS_SOFTMAX = 13  # From this opset on, Softmax works along one axis alone.


def _scalar_if_single(call: Call, value: ir.Value | None) -> ir.Value | None:
    is_single = value is not None and math.prod(shape_of(value)) == 1
    return call.builder.reshape(value, ()) if value and is_single else value


def _dequantized(
    call: Call, levels: ir.Value, scale: ir.Value, zero: ir.Value | None = None, axis: int = 1
) -> ir.Value:
    params = (_scalar_if_single(call, value) for value in (scale, zero))
    return call.op("DequantizeLinear", levels, *params, axis=axis)


def _as_float(call: Call, at: int, axis: int = 1) -> ir.Value:
    """Dequantizes input `at` with the scale and the zero point that follow it."""
    return _dequantized(call, call.input(at), call.input(at + 1), call.optional(at + 2), axis)


def _quantized(call: Call, real: ir.Value, scale_at: int, like: int = 0) -> list[ir.Value]:
    """Quantizes `real` with the scale at `scale_at`, by default to the type of input `like`."""
    zero = call.optional(scale_at + 1) or constant(0, dtype_of(call.input(like)))
    params = (_scalar_if_single(call, value) for value in (call.input(scale_at), zero))
    return [call.op("QuantizeLinear", real, *params)]


def _channels_first(call: Call, x: ir.Value) -> ir.Value:
    last = len(shape_of(x)) - 1
    if not call.attribute("channels_last", 0):
        return x
    return call.op("Transpose", x, perm=[0, last, *range(1, last)])


def _channels_back(call: Call, x: ir.Value) -> ir.Value:
    if not call.attribute("channels_last", 0):
        return x
    return call.op("Transpose", x, perm=[0, *range(2, len(shape_of(x))), 1])


@decomposition(MICROSOFT, "QuantizeLinear", "DequantizeLinear")
def _conversion(call: Call) -> list[ir.Value]:
    params = (_scalar_if_single(call, value) for value in (call.input(1), call.optional(2)))
    return [call.op(call.node.op_type, call.input(0), *params, **call.attributes("axis"))]


@decomposition(MICROSOFT, "QLinearSigmoid", "QLinearLeakyRelu")
def _unary(call: Call) -> list[ir.Value]:
    operator = call.node.op_type.removeprefix("QLinear")
    return _quantized(call, call.op(operator, _as_float(call, 0), **call.attributes("alpha")), 3)


@decomposition(MICROSOFT, "QLinearAdd", "QLinearMul")
def _binary(call: Call) -> list[ir.Value]:
    operator = call.node.op_type.removeprefix("QLinear")
    return _quantized(call, call.op(operator, _as_float(call, 0), _as_float(call, 3)), 6)


@decomposition(MICROSOFT, "QLinearWhere")
def _where(call: Call) -> list[ir.Value]:
    chosen = call.op("Where", call.input(0), _as_float(call, 1), _as_float(call, 4))
    return _quantized(call, chosen, 7, like=1)


@decomposition(MICROSOFT, "QLinearConcat")
def _concat(call: Call) -> list[ir.Value]:
    parts = [_as_float(call, at) for at in range(2, max(len(call.operands), 3), 3)]
    return _quantized(call, call.op("Concat", *parts, axis=call.attribute("axis", 0)), 0, like=2)


@decomposition(MICROSOFT, "QLinearAveragePool", "QLinearGlobalAveragePool")
def _average(call: Call) -> list[ir.Value]:
    operator = call.node.op_type.removeprefix("QLinear")
    x = _channels_first(call, _as_float(call, 0))
    [levels] = _quantized(call, call.op(operator, x, **call.attributes(*_POOLING)), 3)
    return [_channels_back(call, levels)]


@decomposition(MICROSOFT, "QLinearSoftmax")
def _softmax(call: Call) -> list[ir.Value]:
    x, axis = _as_float(call, 0), call.attribute("axis", -1)
    shape = shape_of(x)
    if call.attribute("opset", _ONE_AXIS_SOFTMAX) < _ONE_AXIS_SOFTMAX:
        x, axis = call.op("Flatten", x, axis=axis), -1
    [levels] = _quantized(call, call.op("Softmax", x, axis=axis), 3)
    return [call.builder.reshape(levels, shape)]


@decomposition(MICROSOFT, "QLinearConv")
def _convolution(call: Call) -> list[ir.Value]:
    x, others = _channels_first(call, call.input(0)), map(call.input, range(1, 8))
    y = call.op("QLinearConv", x, *others, call.optional(8), **call.attributes(*WINDOW))
    return [_channels_back(call, y)]


@decomposition(MICROSOFT, "QGemm")
def _gemm(call: Call) -> list[ir.Value]:
    """The int32 bias has the scale of the accumulators, so `alpha` applies to it too."""
    columns = 0 if call.attribute("transB", 0) else 1
    a, b, alpha = _as_float(call, 0), _as_float(call, 3, columns), call.attribute("alpha", 1.0)
    if len(shape_of(b)) != 2:
        raise shape_mismatch([b], "its weights should be a matrix")
    if bias := call.optional(6):
        bias = call.op("Expand", bias, integers([shape_of(b)[columns]]))
        bias = _dequantized(call, bias, call.op("Mul", call.input(1), call.input(4)), axis=-1)
    y = call.op("Gemm", a, b, bias, alpha=alpha, beta=alpha, **call.attributes("transA", "transB"))
    return _quantized(call, y, 7) if call.optional(7) else [y]


def _scaled_sums(call: Call, a: list[ir.Value | None], b: list[ir.Value | None]) -> ir.Value:
    """Multiplies two (integers, scale, zero point) triples, and returns the product as floats."""
    sums = call.op("MatMulInteger", a[0], b[0], *(_scalar_if_single(call, x[2]) for x in (a, b)))
    real = call.op("Cast", sums, to=ir.DataType.FLOAT)
    return call.op("Mul", real, call.op("Mul", *(_scalar_if_single(call, x[1]) for x in (a, b))))


def _triple(call: Call, levels: int, scale: int, zero: int) -> list[ir.Value | None]:
    """Returns the inputs at these indices: a tensor's integers, scale and zero point."""
    return [call.input(levels), call.input(scale), call.optional(zero)]


@decomposition(MICROSOFT, "MatMulIntegerToFloat")
def _integer_matmul(call: Call) -> list[ir.Value]:
    if dtype_of(call.input(2)) != np.float32:
        raise unsupported("scales that aren't float32")
    return [call.plus(_scaled_sums(call, _triple(call, 0, 2, 4), _triple(call, 1, 3, 5)), 6)]


@decomposition(MICROSOFT, "DynamicQuantizeMatMul")
def _dynamic_matmul(call: Call) -> list[ir.Value]:
    x = _dynamically_quantized(call, call.input(0))
    return [call.plus(_scaled_sums(call, x, _triple(call, 1, 2, 3)), 4)]


def _dynamically_quantized(call: Call, x: ir.Value) -> list[ir.Value | None]:
    """Returns the results of DynamicQuantizeLinear, which the back ends have only in parts."""
    zero, one, top = (call.scalar(number, x) for number in (0, 1, 255))
    low = call.op("Min", call.op("ReduceMin", x, keepdims=0), zero)
    span = call.op("Sub", call.op("Max", call.op("ReduceMax", x, keepdims=0), zero), low)
    scale = call.op("Where", call.op("Equal", span, zero), one, call.op("Div", span, top))
    level = call.op("Clip", call.op("Sub", zero, call.op("Div", low, scale)), zero, top)
    zero_point = call.op("Cast", call.op("Round", level), to=ir.DataType.UINT8)
    return [call.op("QuantizeLinear", x, scale, zero_point), scale, zero_point]


@decomposition(MICROSOFT, "QAttention")
def _attention(call: Call) -> list[ir.Value]:
    packed = call.plus(_scaled_sums(call, _triple(call, 0, 3, 6), _triple(call, 1, 4, 7)), 2)
    return attend(call, packed, mask=call.optional(5), past=call.optional(8), offsets=None)


@decomposition(MICROSOFT, "QEmbedLayerNormalization")
def _embedding(call: Call) -> Sequence[ir.Value | None]:
    """The inputs are its five tables, then their scales, then their zero points."""
    tables = [
        _dequantized(call, table, call.input(at + 6), call.optional(at + 11)) if table else None
        for at, table in enumerate(map(call.optional, range(2, 7)), 2)
    ]
    return embed(replace(call, operands=[*call.operands[:2], *tables, call.optional(7)]))
