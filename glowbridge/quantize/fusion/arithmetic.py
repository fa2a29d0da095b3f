"""QDQ fusion rules for Add, Sub, Mul, averages and Softmax, and the table of all such rules.

Each rule computes a layer's fixed-point parameters and emits the integer layer, or raises
`CannotFuse`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.editor import derived_node
from glowbridge.graph.integer_layers import (
    SOFTMAX_SHIFT,
    WIDE_POWER_BITS,
    QuantizedAdd,
    QuantizedProduct,
    QuantizedSoftmax,
)
from glowbridge.graph.lengths import Extent, lengths_in
from glowbridge.graph.network import shape_of
from glowbridge.graph.onnx_runtime.evaluation import evaluate_operator
from glowbridge.graph.values import integers_of, operand
from glowbridge.quantize.fusion.context import FusionContext
from glowbridge.quantize.fusion.normalization import fuse_layer_normalization
from glowbridge.quantize.fusion.resize import fuse_resize
from glowbridge.quantize.fusion.values import (
    INT32_MAX,
    SCALE_TOO_SMALL,
    CannotFuse,
    OutputSpec,
    QuantizedValue,
    unbroadcast,
)

_SUM_BITS = 22  # A Sum's multipliers add up to this many bits, so that it fits in 32.
_MIN_SUM_SHIFT = 10  # With less, rounding the multipliers could cost one level.
_WIDE_SUM_BITS, _MIN_WIDE_SUM_SHIFT = 28, 18  # These replace them if an operand has 16 bits.
_POWER_BITS = 24
_OPEN_DIVISOR = "what it divides by depends on a run-time length"


def emit_scaled_sum(
    context: FusionContext,
    node: ir.Node,
    terms: Sequence[tuple[int, QuantizedValue]],
    output: OutputSpec,
    shape: tuple[int, ...] | None = None,
) -> ir.Value:
    """Emits the sum of one or two `terms`, each of which is a sign and a quantized value."""
    factors = [sign * float(term.params.scale) / output.scale for sign, term in terms]
    is_wide = any(term.is_wide for _, term in terms)
    bits, least = (_WIDE_SUM_BITS, _MIN_WIDE_SUM_SHIFT) if is_wide else (_SUM_BITS, _MIN_SUM_SHIFT)
    shift = min(bits - math.frexp(sum(map(abs, factors)))[1], 30)
    if shift < least:
        raise CannotFuse(SCALE_TOO_SMALL)
    zeros = tuple(int(term.params.zero_point) for _, term in terms)
    multipliers = tuple(round(x * 2**shift) for x in factors)
    layer = derived_node(node, "Sum", [x.integers for _, x in terms], output.dtype, shape=shape)
    return context.emit(layer, QuantizedAdd(zeros, multipliers, shift, output.clamp))


def _add(context: FusionContext, node: ir.Node, output: OutputSpec) -> ir.Value:
    if len(node.inputs) > 2:
        raise CannotFuse("it has more than two operands")
    signs = (1, -1 if node.op_type == "Sub" else 1)
    terms = list(zip(signs, map(context.activation, node.inputs), strict=False))
    return emit_scaled_sum(context, node, terms, output)


def _multiply(context: FusionContext, node: ir.Node, output: OutputSpec) -> ir.Value:
    a, b = map(context.activation, node.inputs)
    factor = output.multiplier(a.params.scale * b.params.scale / output.scale)
    zeros = a.params.zero_point, b.params.zero_point
    layer = derived_node(node, "Mul", [a.integers, b.integers], output.dtype)
    bias = _no_bias(a.span * b.span)
    return context.emit(layer, QuantizedProduct(zeros, bias, factor, output.clamp))


def _no_bias(bound: int) -> Array:
    """Returns a bias of zero, in a type that holds sums of up to `bound`."""
    return np.zeros((), np.int32 if bound <= INT32_MAX else np.int64)


def _average(context: FusionContext, node: ir.Node, output: OutputSpec) -> ir.Value:
    x = context.activation(node.inputs[0])
    shape = shape_of(x.integers)
    axes = _averaged_axes(node, shape)
    counts = _window_divisors(node, shape) if axes is None else math.prod(shape[a] for a in axes)
    if isinstance(counts, Extent):
        raise CannotFuse(_OPEN_DIVISOR)
    if int(np.max(counts)) * x.span > INT32_MAX:
        raise CannotFuse("its sums could overflow 32 bits")
    if axes is None:
        layer = derived_node(node, "AveragePool", [x.integers], output.dtype, node.attributes)
    else:
        attributes = {"axes": axes, "keepdims": int(node.attributes.get_int("keepdims") != 0)}
        layer = derived_node(node, "ReduceMean", [x.integers], output.dtype, attributes)
    zeros = (x.params.zero_point,)
    factor = output.multiplier(x.params.scale / output.scale / counts)
    return context.emit(layer, QuantizedProduct(zeros, _no_bias(0), factor, output.clamp))


def _averaged_axes(node: ir.Node, shape: tuple[int, ...]) -> list[int] | None:
    """Returns the axes that are averaged whole, or None for a window that slides or is padded."""
    if node.op_type == "ReduceMean":
        axes = integers_of(operand(node, 1))
        is_identity = node.attributes.get_int("noop_with_empty_axes") == 1
        if not axes and (is_identity or operand(node, 1) is not None):
            raise CannotFuse("it doesn't list its axes")
        return sorted({axis % len(shape) for axis in axes or range(len(shape))})
    whole = tuple(node.attributes.get_ints("kernel_shape", shape[2:])) == shape[2:]
    single = set(shape_of(node.outputs[0])[2:]) == {1}
    padded = any(node.attributes.get_ints("pads", ()))
    return list(range(2, len(shape))) if whole and single and not padded else None


def _window_divisors(pool: ir.Node, shape: tuple[int, ...]) -> Array:
    """Returns what each window's sum is divided by, found by pooling a tensor of ones."""
    if lengths_in(shape[2:]):
        number, numbers = pool.attributes.get_int, pool.attributes.get_ints
        if number("ceil_mode") or (any(numbers("pads", ())) and not number("count_include_pad")):
            raise CannotFuse(_OPEN_DIVISOR)
        return np.array(math.prod(numbers("kernel_shape", ())))
    ones = np.ones((1, 1, *shape[2:]), np.float32)
    window = {k: a for k, a in pool.attributes.items() if k != "count_include_pad"}
    sums = evaluate_operator("LpPool", [ones], {**window, "p": 1})
    averages = evaluate_operator("AveragePool", [ones], pool.attributes)
    result = shape_of(pool.outputs[0])[2:]
    if not (sums and averages and sums[0].shape[2:] == averages[0].shape[2:] == result):
        raise CannotFuse("ONNX and its runtime disagree on its windows")
    return unbroadcast(np.rint(np.where(sums[0] > 0, sums[0] / np.maximum(averages[0], 1e-30), 1)))


def _softmax(context: FusionContext, node: ir.Node, output: OutputSpec) -> ir.Value:
    x = context.activation(node.inputs[0])
    gain = round(2**SOFTMAX_SHIFT / output.scale)
    length = shape_of(x.integers)[node.attributes.get_int("axis", -1)]
    bits = WIDE_POWER_BITS if x.is_wide or output.is_wide else _POWER_BITS
    # Each power is rounded, and all of those errors together must stay below half a level.
    if gain >= 2**62 or (1 + x.is_wide) * length / output.scale > 2**bits:
        raise CannotFuse("the scale of its result is too small for the length of its axis")
    distances = np.outer([1, 256], np.arange(256))
    powers, coarse = np.rint(np.exp(-x.params.scale * distances) * 2**bits).astype(np.int32)
    layer = derived_node(node, "Softmax", [x.integers], output.dtype, node.attributes)
    record = QuantizedSoftmax(powers, gain, output.clamp, coarse if x.is_wide else None)
    return context.emit(layer, record)


FUSION_RULES: dict[str, Callable[[FusionContext, ir.Node, OutputSpec], ir.Value]] = {
    **dict.fromkeys(("Add", "Sub", "Sum"), _add),
    "Mul": _multiply,
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "ReduceMean"), _average),
    "Softmax": _softmax,
    "LayerNormalization": fuse_layer_normalization,
    "Resize": fuse_resize,
}
