"""Translates the `quantized_decomposed` operators, which `convert_pt2e` writes, to ONNX's QDQ form.

The dynamo exporter's own translations ignore `quant_min` and `quant_max`, and fail on a scale that
is computed at run time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.ao.quantization.fx._decomposed  # Importing it defines the operators.
from onnxscript import opset18

from glowbridge.frontend.pytorch.operators.formulas import Value
from glowbridge.graph.quantization import EIGHT_BIT_TYPES

_op: Any = opset18  # Its functions add nodes to the graph while the exporter runs.
_decomposed = torch.ops.quantized_decomposed
_SCALAR = "glowbridge.scalar"  # In a value's `meta`, the float32 scalar that it was made from.


def _constant(number: float, dtype: Any = np.float32) -> Value:
    return _op.Constant(value=ir.tensor(np.array(number, dtype)))


def _scalar(operand: Any, dtype: ir.DataType = ir.DataType.FLOAT) -> Value:
    """Makes a scalar of a Python number, or of a tensor with one element."""
    if not isinstance(operand, ir.Value):
        return _constant(operand, dtype.numpy())
    if _SCALAR in operand.meta:
        operand = operand.meta[_SCALAR]
    elif operand.shape is None or operand.shape.rank():
        operand = _op.Squeeze(operand)
    return _op.Cast(operand, to=dtype)


def _quantize(
    input: Value, scale: Any, zero_point: Any, quant_min: Any, quant_max: Any, dtype: int
) -> Value:
    element, step, zero = ir.DataType(dtype), _scalar(scale), _scalar(zero_point)
    x, bounds = _op.Cast(input, to=ir.DataType.FLOAT), (quant_min, quant_max)
    if element.numpy() not in EIGHT_BIT_TYPES:  # This opset's QuantizeLinear has no other type.
        levels = _op.Add(_op.Round(_op.Mul(x, _op.Reciprocal(step))), zero)
        return _op.Cast(_op.Clip(levels, *map(_scalar, bounds)), to=element)
    if isinstance(quant_min, ir.Value) or bounds != (element.min, element.max):
        # A Clip of the real values can become the clamp of an integer layer.
        x = _op.Clip(x, *(_op.Mul(_op.Sub(_scalar(bound), zero), step) for bound in bounds))
    return _op.QuantizeLinear(x, step, _scalar(zero_point, element))


def _dequantize(
    input: Value,
    scale: Any,
    zero_point: Any,
    quant_min: Any,
    quant_max: Any,
    dtype: int,
    *,
    out_dtype: int = -1,
) -> Value:
    element = ir.DataType(dtype)
    if element.numpy() in EIGHT_BIT_TYPES or (element == ir.DataType.INT32 and zero_point == 0):
        real = _op.DequantizeLinear(input, _scalar(scale), _scalar(zero_point, element))
    else:
        levels = _op.Sub(_op.Cast(input, to=ir.DataType.FLOAT), _scalar(zero_point))
        real = _op.Mul(levels, _scalar(scale))
    return real if out_dtype in (-1, None) else _op.Cast(real, to=out_dtype)


def _choose_parameters(
    input: Value, quant_min: int, quant_max: int, eps: float, dtype: int
) -> tuple[Value, ...]:
    """Spreads the levels over a range that holds every value of the input, and zero."""
    low = _op.Min(_op.ReduceMin(input, keepdims=0), _constant(0))
    high = _op.Max(_op.ReduceMax(input, keepdims=0), _constant(0))
    scale = _op.Max(_op.Div(_op.Sub(high, low), _constant(quant_max - quant_min)), _constant(eps))
    return _parameters(scale, _op.Round(_op.Sub(_constant(quant_min), _op.Div(low, scale))))


def _choose_symmetric_parameters(
    input: Value, quant_min: int, quant_max: int, eps: float, dtype: int
) -> tuple[Value, ...]:
    largest = _op.ReduceMax(_op.Abs(input), keepdims=0)
    scale = _op.Max(_op.Div(largest, _constant((quant_max - quant_min) / 2)), _constant(eps))
    return _parameters(scale, _constant(128 if dtype == ir.DataType.UINT8 else 0))


def _parameters(scale: Value, zero_point: Value) -> tuple[Value, ...]:
    """Gives the scalars PyTorch's types and shape, which `_scalar` then bypasses."""
    results = []
    for scalar, dtype in ((scale, ir.DataType.DOUBLE), (zero_point, ir.DataType.INT64)):
        results.append(_op.Unsqueeze(_op.Cast(scalar, to=dtype), [0]))
        results[-1].meta[_SCALAR] = scalar
    return tuple(results)


_OVERLOADS = ("default", "tensor", "tensor2")
QUANTIZATION: dict[Any, Callable[..., Any]] = {
    **{getattr(_decomposed.quantize_per_tensor, name): _quantize for name in _OVERLOADS},
    **{getattr(_decomposed.dequantize_per_tensor, name): _dequantize for name in _OVERLOADS},
    _decomposed.choose_qparams.tensor: _choose_parameters,
    _decomposed.choose_qparams_symmetric.tensor: _choose_symmetric_parameters,
}
