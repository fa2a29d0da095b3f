"""The arithmetic of quantized layers in plain NumPy, for the integer reference.

It deliberately shares no code with a back end, not even the window arithmetic, since it is what the
back ends are checked against.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.integer_layers import (
    KNOT_BITS,
    NORMALIZED_BITS,
    SOFTMAX_SHIFT,
    WIDE_POWER_BITS,
    FixedPointMultiplier,
    InterpolatedTable,
    LookupTable,
    QuantizedAdd,
    QuantizedNormalization,
    QuantizedProduct,
    QuantizedResize,
    QuantizedSoftmax,
    parameters_of,
)
from glowbridge.graph.network import shape_of
from glowbridge.graph.values import dtype_of


def integer_layer(node: ir.Node, operands: Sequence[Array], shape: Sequence[int]) -> Array:
    """Compute one fused integer layer exactly as its fixed-point parameters specify.

    `shape` is that of its result in this call.
    """
    record = parameters_of(node)
    wide = [operand.astype(np.int64) for operand in operands]
    match record:
        case LookupTable():
            return np.asarray(record.results[wide[0] - np.iinfo(operands[0].dtype).min])
        case InterpolatedTable():
            segment, within = np.divmod(wide[0] - np.iinfo(operands[0].dtype).min, 256)
            spacing = 1 << record.steps[segment]
            index = record.starts[segment] + within // spacing
            left, right = record.knots[index].astype(np.int64), record.knots[index + 1]
            between = left + (right - left) * (within % spacing) // spacing
            return rounded(between, KNOT_BITS).astype(dtype_of(node.outputs[0]))
        case QuantizedProduct():
            centred = [x - zero for x, zero in zip(wide, record.zero_points, strict=True)]
            sums, factor = _sums(node, shape, *centred) + record.bias, record.factor
            levels = scaled(sums, factor)
        case QuantizedAdd():
            terms = zip(wide, record.zero_points, record.multipliers, strict=True)
            levels = rounded(sum((x - zero) * times for x, zero, times in terms), record.shift)
        case QuantizedSoftmax():
            axis = node.attributes.get_int("axis", -1)
            high, low = np.divmod(wide[0].max(axis, keepdims=True) - wide[0], 256)
            powers = record.powers.astype(np.int64)[low]
            if record.coarse_powers is not None:
                powers = rounded(powers * record.coarse_powers[high], WIDE_POWER_BITS)
            fractions = record.gain // powers.sum(axis, keepdims=True)
            levels = rounded(powers * fractions, SOFTMAX_SHIFT)
        case QuantizedNormalization():
            normalized = _normalized(wide[0], node.attributes.get_int("axis", -1), record)
            levels = rounded(normalized * record.gain + record.offset, record.shift)
        case QuantizedResize():
            sums = wide[0] - record.zero_point
            for each in record.axes:
                taps = np.moveaxis(sums, each.axis, -1)[..., each.positions]
                sums = np.moveaxis((taps * each.weights).sum(-1), -1, each.axis)
            levels = rounded(sums, record.shift) if record.shift else sums
        case _:
            raise AssertionError(f"{node.op_type} has several results")
    clamped = np.clip(levels + record.clamp.zero_point, record.clamp.low, record.clamp.high)
    return np.asarray(clamped, dtype_of(node.outputs[0])).reshape(shape)


def quantize(node: ir.Node, x: Array, scale: Array, zero: Array | None = None) -> Array:
    with np.errstate(all="ignore"):
        levels = np.rint(x / _aligned(node, scale)) + _aligned(node, zero)
        return np.asarray(_within_type(node, levels), dtype_of(node.outputs[0]))


def dequantize(node: ir.Node, x: Array, scale: Array, zero: Array | None = None) -> Array:
    levels = x.astype(np.int64) - _aligned(node, zero)
    return np.asarray(levels.astype(np.float32) * _aligned(node, scale))


def unrounded(node: ir.Node, x: Array, scale: Array, zero: Array | None = None) -> Array:
    """The result of a QuantizeLinear before it is rounded, in quantization levels."""
    with np.errstate(all="ignore"):
        levels = x.astype(np.float64) / _aligned(node, scale) + _aligned(node, zero)
    return _within_type(node, levels)


def _within_type(node: ir.Node, levels: Array) -> Array:
    limits = np.iinfo(dtype_of(node.outputs[0]))
    return np.asarray(np.clip(levels, limits.min, limits.max))


def _aligned(node: ir.Node, parameter: Array | None) -> Array:
    """Reshape a scale or a zero point so that it broadcasts against the node's result."""
    if parameter is None or parameter.size == 1:
        return np.zeros((), np.int8) if parameter is None else parameter.reshape(())
    shape = shape_of(node.outputs[0])
    axis = node.attributes.get_int("axis", 1) % len(shape)
    if block := node.attributes.get_int("block_size", 0):
        return parameter.take(np.arange(shape[axis]) // block, axis)
    return parameter.reshape(-1, *[1] * (len(shape) - 1 - axis))


def rounded(product: Array | int, shift: Array | int) -> Array:
    """Shift right, rounding to the nearest integer with ties upward."""
    return np.asarray((product + (np.int64(1) << (shift - 1))) >> shift)


def scaled(sums: Array, factor: FixedPointMultiplier) -> Array:
    """Apply a fixed-point multiplier. A sum too large for that in 64 bits saturates anyway."""
    shifted = np.clip(sums >> factor.pre_shift, -(2**38), 2**38)
    return rounded(shifted * factor.multiplier, factor.shift)


def _normalized(x: Array, axis: int, record: QuantizedNormalization) -> Array:
    """Subtract the mean and divide by the deviation, along the axes from `axis` on."""

    def inverse_root(variance: int) -> int:
        doublings = (62 - variance.bit_length()) // 2
        return 2**61 // math.isqrt(variance * 4**doublings) << doublings >> 7

    axes, count = tuple(range(axis % x.ndim, x.ndim)), math.prod(x.shape[axis:])
    total, squares = x.sum(axes, keepdims=True), np.square(x).sum(axes, keepdims=True)
    variances = (count * squares - total**2) * 4**record.root_bits + record.epsilon
    inverses = np.array([*map(inverse_root, variances.ravel().tolist())], np.int64)
    product = (count * x - total) * inverses.reshape(total.shape)
    return np.asarray(product >> 54 - record.root_bits - NORMALIZED_BITS)


def _sums(node: ir.Node, shape: Sequence[int], x: Array, *others: Array) -> Array:
    """The layer's accumulators, from operands whose zero points were already subtracted."""
    match node.op_type:
        case "Conv":
            return _convolve(node, shape, x, others[0])
        case "MatMul":
            return _matmul(x, others[0])
        case "Mul":
            return np.asarray(x * others[0])
        case "AveragePool":
            kernel = node.attributes["kernel_shape"].as_ints()
            return np.asarray(sum(_taps(node, shape, x, kernel)))
        case "ReduceMean":
            axes = tuple(node.attributes["axes"].as_ints())
            return np.asarray(x.sum(axes)).reshape(shape)
    raise AssertionError(f"{node.op_type} is no integer layer")


def _matmul(a: Array, b: Array) -> Array:
    """Multiply in float64, which is much faster and still exact.

    Fusion accepts no layer whose sums could come near 2**53.
    """
    return np.asarray(a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)


def _convolve(node: ir.Node, shape: Sequence[int], x: Array, weights: Array) -> Array:
    groups, (depth, *kernel) = node.attributes.get_int("group", 1), weights.shape[1:]
    filters = weights.reshape(groups, -1, depth, math.prod(kernel))
    products = (
        _matmul(filters[..., tap], under.reshape(len(x), groups, depth, math.prod(shape[2:])))
        for tap, under in enumerate(_taps(node, shape, x, kernel))
    )
    return np.asarray(sum(products)).reshape(shape)


def _taps(node: ir.Node, shape: Sequence[int], x: Array, kernel: Sequence[int]) -> Iterator[Array]:
    """For each kernel position, yield the input under it in every window. Padding is zeros."""
    rank, mode = len(kernel), node.attributes.get_string("auto_pad", "NOTSET")
    counts = np.array(shape[2:])
    strides = np.array(node.attributes.get_ints("strides", [1] * rank))
    dilations = np.array(node.attributes.get_ints("dilations", [1] * rank))
    spans = (counts - 1) * strides + 1
    beyond = np.maximum(spans + (np.array(kernel) - 1) * dilations - x.shape[2:], 0)
    before = node.attributes.get_ints("pads", [0] * rank)[:rank]
    if mode.startswith("SAME"):
        before = [(math.floor if mode == "SAME_UPPER" else math.ceil)(n / 2) for n in beyond]
    padded = np.pad(x, [(0, 0), (0, 0), *zip(before, beyond, strict=True)])
    for tap in np.ndindex(*kernel):
        starts = tap * dilations
        yield padded[:, :, *map(slice, starts, starts + spans, strides)]
