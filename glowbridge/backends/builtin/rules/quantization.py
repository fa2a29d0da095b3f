"""Quantized operators. Sums of integers are exact; the float kernels form them where they can."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from glowbridge.backends.builtin import functions as f
from glowbridge.backends.builtin.builder import Builder, UnsupportedError, constant
from glowbridge.backends.builtin.expressions import Expr, load
from glowbridge.backends.builtin.rules.convolution import convolve
from glowbridge.backends.builtin.rules.gather import take
from glowbridge.backends.builtin.rules.layer import Layer, declared_type, misfit, rule
from glowbridge.backends.builtin.rules.products import matmul
from glowbridge.backends.builtin.views import FLOAT, HALF, INT32, DType, Shape, View

_EXACT_IN_FLOAT = 1 << 24
_LARGEST_STEP = 255  # of an 8-bit value from its zero point


def _aligned(layer: Layer, index: int, shape: Shape, axis: int) -> View | None:
    """A scale or zero point, made to broadcast against `shape`."""
    view = layer.optional(index)
    if view is None or view.size == 1:
        return view and view.permute(())
    block, given = layer.attribute("block_size", 0), view.shape
    if -len(shape) <= axis < len(shape):
        length = shape[axis]
        if block > 0 and view.rank == len(shape) and given[axis] == -(-length // block):
            view = take(layer.build, view, np.arange(length) // block, axis % len(shape))
        elif view.rank == 1:
            view = view.extend(len(shape) - axis % len(shape))
        pairs = zip(view.shape[::-1], shape[::-1], strict=False)
        if view.rank <= len(shape) and all(own in (1, full) for own, full in pairs):
            return view
    raise misfit(f"its scale or zero point {given} doesn't fit axis {axis} of {shape}")


def _scale(layer: Layer, index: int, shape: Shape, axis: int) -> View:
    return _aligned(layer, index, shape, axis) or layer.input(index)


def _centred(build: Builder, x: View, zero: View | None, dtype: DType) -> View:
    """Weights stay constants, so that they can be packed ahead of time."""
    zero = zero or constant(np.zeros((), x.dtype))
    if x.is_constant and zero.is_constant:
        return constant(np.subtract(x.array(), zero.array(), dtype=dtype))
    return build.map(f.cast(load(x), dtype) - f.cast(load(zero), dtype), x.shape)


def _quantized(layer: Layer, steps: Expr, zero: View | None) -> View:
    whole = f.ROUND(steps)
    return layer.map(
        f.cast(whole + f.cast(load(zero), whole.dtype) if zero else whole, layer.dtype)
    )


@rule("QuantizeLinear")
def _quantize(layer: Layer) -> View:
    x, axis = layer.input(0), layer.attribute("axis", 1)
    steps = f.cast(load(x), FLOAT) / f.cast(load(_scale(layer, 1, x.shape, axis)), FLOAT)
    precision = declared_type(layer.node.inputs[1])
    if stated := layer.attribute("precision", 0):
        precision = ir.DataType(stated).numpy()
    if precision not in (FLOAT, HALF):
        raise UnsupportedError(f"it divides in float32 or float16, not {precision}")
    return _quantized(layer, f.rounded_to(steps, precision), _aligned(layer, 2, x.shape, axis))


@rule("DequantizeLinear")
def _dequantize(layer: Layer) -> View:
    x, axis = layer.input(0), layer.attribute("axis", 1)
    steps = _centred(layer.build, x, _aligned(layer, 2, x.shape, axis), FLOAT)
    scale = _scale(layer, 1, x.shape, axis)
    if steps.is_constant and scale.is_constant:
        with np.errstate(all="ignore"):
            return constant(np.asarray(steps.array() * scale.array()))
    return layer.map(load(steps) * load(scale))


def _exact_sums(
    layer: Layer,
    operands: Sequence[tuple[View, View | None]],
    summed: tuple[int, ...],
    multiply: Callable[[View, View], View],
) -> Expr:
    """As int32. Operands come with their zero points; `summed` are axes of the second."""
    weights, zero = operands[1]
    largest = _LARGEST_STEP * math.prod(weights.shape[axis] for axis in summed)
    if weights.is_constant and (zero is None or zero.is_constant):
        centred = _centred(layer.build, weights, zero, INT32).array()
        largest = int(np.abs(centred).sum(summed).max(initial=0))
    dtype = FLOAT if largest * _LARGEST_STEP <= _EXACT_IN_FLOAT else INT32
    a, b = (_centred(layer.build, *operand, dtype) for operand in operands)
    return f.cast(load(multiply(a, b)), INT32)


def _matmul_sums(layer: Layer, b: View, a_zero: int, b_zero: int) -> Expr:
    a = layer.input(0)
    operands = (a, _aligned(layer, a_zero, a.shape, -2)), (b, _aligned(layer, b_zero, b.shape, -1))
    return _exact_sums(layer, operands, (max(b.rank - 2, 0),), partial(matmul, layer))


def _convolution_sums(layer: Layer, weights: View, x_zero: int, weights_zero: int) -> Expr:
    x = layer.input(0)
    zeros = _aligned(layer, x_zero, x.shape, 0), _aligned(layer, weights_zero, weights.shape, 0)
    operands = (x, zeros[0]), (weights, zeros[1])
    summed = tuple(range(1, weights.rank))
    return _exact_sums(layer, operands, summed, partial(convolve, layer, bias=None))


@rule("MatMulInteger")
def _integer_matmul(layer: Layer) -> View:
    return layer.map(_matmul_sums(layer, layer.input(1), 2, 3))


@rule("ConvInteger")
def _integer_convolution(layer: Layer) -> View:
    return layer.map(_convolution_sums(layer, layer.input(1), 2, 3))


@rule("QLinearMatMul")
def _quantized_matmul(layer: Layer) -> View:
    sums = _matmul_sums(layer, layer.input(3), 2, 5)
    return _requantized(layer, sums, axes=(-2, -1))


@rule("QLinearConv")
def _quantized_convolution(layer: Layer) -> View:
    sums = _convolution_sums(layer, layer.input(3), 2, 5)
    if bias := _aligned(layer, 8, layer.shape, 1):
        sums += load(bias)
    return _requantized(layer, sums, axes=(0, 1))


def _requantized(layer: Layer, sums: Expr, axes: tuple[int, int]) -> View:
    """`axes` are those of the output along which each operand's scale may vary."""
    shape = layer.shape
    first, second = (
        load(_scale(layer, i, shape, axis)) for i, axis in zip((1, 4), axes, strict=True)
    )
    factor = first * second / load(_scale(layer, 6, shape, axes[0]))
    return _quantized(layer, f.cast(sums, FLOAT) * factor, _aligned(layer, 7, shape, axes[0]))
