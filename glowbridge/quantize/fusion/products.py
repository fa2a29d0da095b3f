"""Convolutions and matrix products, with the scaling and the bias that follow them."""

import math
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from glowbridge.core.arrays import Array
from glowbridge.graph.integer_layers import FixedPointMultiplier, QuantizedProduct
from glowbridge.graph.network import constant_of, static_shape
from glowbridge.graph.quantization import QuantizationParameters
from glowbridge.graph.values import dtype_of, operand
from glowbridge.quantize.fusion.editor import Editor
from glowbridge.quantize.fusion.grids import OutputSpec, QuantizedValue, StaysFloat, squeezed

PRODUCTS = frozenset({"Conv", "MatMul", "Gemm"})
_MOST_AFFINE_LAYERS = 4
_INT32_MAX = 2**31 - 1
_NEGLIGIBLE_STEPS = 0.25
_CONSTANT_FACTOR = 2.0**-12


@dataclass(frozen=True)
class Product:
    """A layer's result as `sums * unit + offset`. The arrays broadcast against that result."""

    layer: ir.Node
    x: QuantizedValue
    weights: QuantizedValue
    unit: Array
    offset: Array

    @property
    def is_convolution(self) -> bool:
        return self.layer.op_type == "Conv"

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(self.layer.attributes) if self.is_convolution else {}

    @property
    def summed(self) -> tuple[int, ...]:
        """The axes of the weights."""
        rank = len(static_shape(self.weights.integers))
        return tuple(range(1, rank)) if self.is_convolution else (max(rank - 2, 0),)

    def by_channel(self, array: Array) -> Array:
        """One number for each channel of the weights, lined up with the result's."""
        rank = len(static_shape(self.layer.outputs[0]))
        return squeezed(array.reshape(-1, *[1] * (rank - 2) * self.is_convolution))

    def varies_by_channel_alone(self, array: Array, channel_from_end: int) -> bool:
        lengths = enumerate(reversed(squeezed(array).shape))
        return all(length == 1 or place == channel_from_end for place, length in lengths)


def find_product(
    editor: Editor, node: ir.Node, budget: int = _MOST_AFFINE_LAYERS
) -> Product | None:
    """The product that `node` is, or that it scales and shifts by constants."""
    editor.require_not_kept(node)
    if node.op_type in PRODUCTS:
        return _read_product(editor, node)
    affine = _read_affine(editor, node) if budget else None
    if affine is None or (producer := affine[0].producer()) is None:
        return None
    source, gain, offset = affine
    if static_shape(source) != static_shape(node.outputs[0]):
        return None
    inner = find_product(editor, producer, budget - 1)
    return inner and replace(inner, unit=inner.unit * gain, offset=inner.offset * gain + offset)


def _read_affine(editor: Editor, node: ir.Node) -> tuple[ir.Value, Array, Array] | None:
    """The operand, what it is multiplied by, and what is added then."""
    if node.op_type not in ("Add", "Mul", "BatchNormalization") or len(node.outputs) > 1:
        return None
    variables = [x for x in node.inputs if x and editor.real_constant(x) is None]
    numbers = [x for x in map(editor.real_constant, node.inputs) if x is not None]
    if len(variables) != 1:
        return None
    if node.op_type == "Add":
        return variables[0], np.ones(()), numbers[0]
    if node.op_type == "Mul":
        return variables[0], numbers[0], np.zeros(())
    if variables[0] is not node.inputs[0]:
        return None
    shape = (-1, *[1] * (len(static_shape(variables[0])) - 2))
    scale, bias, mean, variance = (x.reshape(shape) for x in numbers)
    gain = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
    return variables[0], gain, bias - mean * gain


def _read_product(editor: Editor, node: ir.Node) -> Product:
    x, weights = editor.activation(node.inputs[0]), editor.bytes_of(node.inputs[1])
    if node.attributes.get_int("transA", 0):
        x = _transposed(editor, node, x)
    if node.attributes.get_int("transB", 0):
        weights = _transposed(editor, node, weights)
    bias = editor.real_constant(node.inputs[2]) if operand(node, 2) else np.zeros(())
    if bias is None:
        raise StaysFloat("its bias is only known at run time")
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    product = Product(node, x, weights, np.ones(()), bias * beta)
    rank = len(static_shape(weights.integers))
    channel = rank - 1 if product.is_convolution else 0 if rank > 1 else -1
    if not all(product.varies_by_channel_alone(a, channel) for a in astuple(weights.params)):
        raise StaysFloat("the scale of its weights varies along the sum")
    offset = product.by_channel(bias) if product.is_convolution else product.offset
    return replace(
        product,
        unit=product.by_channel(weights.params.scale) * x.params.scale * alpha,
        offset=offset,
    )


def _transposed(editor: Editor, node: ir.Node, matrix: QuantizedValue) -> QuantizedValue:
    old, shape = matrix.integers, static_shape(matrix.integers)[::-1]
    if (content := constant_of(old)) is not None:
        new = editor.constant(content.T)
    else:
        new = editor.add(node, "Transpose", [old], dtype_of(old), shape=shape).outputs[0]
    arrays = (squeezed(np.atleast_2d(a).T) for a in astuple(matrix.params))
    return QuantizedValue(new, QuantizationParameters(*arrays))


def _reach(product: Product) -> Array:
    """The largest size that a sum of each channel can have."""
    weights, shape = product.weights, static_shape(product.weights.integers)
    content = constant_of(weights.integers)
    if content is None or (not product.is_convolution and len(shape) != 2):
        return np.array(255 * 255 * math.prod(shape[axis] for axis in product.summed))
    sizes = np.abs(content - weights.params.zero_point.astype(np.int16)).sum(
        product.summed, np.int64
    )
    return 255 * product.by_channel(sizes)


def requantized(editor: Editor, product: Product, output: OutputSpec) -> ir.Value:
    channel = len(static_shape(product.layer.outputs[0])) - 2 if product.is_convolution else 0
    if not all(product.varies_by_channel_alone(a, channel) for a in (product.unit, product.offset)):
        raise StaysFloat("its bias or its scaling differs within a channel")
    weights, reach = product.weights.integers, _reach(product)
    factor, offset = (
        squeezed(np.asarray(a / output.scale)) for a in (product.unit, product.offset)
    )
    with np.errstate(all="ignore"):
        fits = np.abs(offset / factor) + reach < _INT32_MAX
        # A pruned channel has a bias that is huge in units of its tiny weights. It is a constant.
        idle = ~fits & (np.abs(factor) * reach < _NEGLIGIBLE_STEPS) & np.isfinite(offset)
        content = constant_of(weights)
        if content is not None and idle.any() and (product.is_convolution or content.ndim == 2):
            rows = idle.reshape(-1, *[1] * (content.ndim - 1) * product.is_convolution)
            zero = product.weights.params.zero_point.astype(content.dtype)
            weights, fits = editor.constant(np.where(rows, zero, content)), fits | idle
            factor = np.where(idle, _CONSTANT_FACTOR, factor)
            offset = np.where(idle, np.clip(offset, -512, 512), offset)
        bias = np.rint(offset / factor)
        if not fits.all():
            raise StaysFloat("its sums could overflow 32 bits")
        if not (np.abs(bias * factor - offset) <= 2 * _NEGLIGIBLE_STEPS).all():
            raise StaysFloat("its bias is finer than the steps of its sums")
    zeros = product.x.params.zero_point, product.weights.params.zero_point
    record = QuantizedProduct(
        zeros, np.asarray(bias, np.int32), FixedPointMultiplier.of(factor), output.clamp
    )
    operator, operands = (
        "Conv" if product.is_convolution else "MatMul",
        [product.x.integers, weights],
    )
    return editor.integer_layer(
        product.layer, operator, operands, output, record, product.attributes
    )


def dequantized(editor: Editor, node: ir.Node) -> ir.Value:
    """A product whose result is float still forms its sums in integers."""
    editor.require_not_kept(node)
    product = _read_product(editor, node)
    if _reach(product).max() > _INT32_MAX:
        raise StaysFloat("its sums could overflow 32 bits")
    operands = [product.x.integers, product.weights.integers]
    for source in (product.x, product.weights):
        zero = source.params.zero_point.astype(dtype_of(source.integers))
        operands.append(editor.constant(zero.reshape(-1) if zero.ndim else zero))
    operator = "ConvInteger" if product.is_convolution else "MatMulInteger"
    result = editor.add(node, operator, operands, np.int32, product.attributes).outputs[0]
    result = editor.add(node, "Cast", [result], np.float32, {"to": 1}).outputs[0]
    for operator, numbers in (("Mul", product.unit), ("Add", product.offset)):
        given = [result, editor.constant(np.asarray(numbers, np.float32))]
        result = editor.add(node, operator, given, np.float32).outputs[0]
    return result
