"""Lowering rules for the integer layers that QDQ fusion makes (see `graph/integer_layers.py`).

Most compute int32 sums and requantize them to 8 bits. Activations are lookup tables.
"""

import functools
import math
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir import integer_functions as i
from glowbridge.backends.builtin.ir.builder import allocate, constant, preferred_layout
from glowbridge.backends.builtin.ir.expressions import ADD, Expr, Literal, Load, load
from glowbridge.backends.builtin.ir.primitives import Requantize
from glowbridge.backends.builtin.ir.views import INT32, INT64, View
from glowbridge.backends.builtin.lower.rules import integer_products
from glowbridge.backends.builtin.lower.rules.layer import Layer, rule
from glowbridge.backends.builtin.lower.rules.windows import unfold
from glowbridge.core.arrays import Array
from glowbridge.graph import integer_layers as layers
from glowbridge.graph.integer_layers import DOMAIN, SOFTMAX_SHIFT, QuantizedProduct
from glowbridge.graph.values import required
from glowbridge.graph.windows import read_windows

_T = TypeVar("_T")
_MAX_COMPOSED = 16  # consecutive lookup tables that are merged into one


def _parameters(node: ir.Node, kind: type[_T]) -> _T:
    parameters = layers.parameters_of(node)
    assert isinstance(parameters, kind)
    return parameters


def _requantized(layer: Layer, sums: View) -> View:
    record = _parameters(layer.node, QuantizedProduct)
    out = allocate(sums.shape, layer.dtype, preferred_layout([sums], sums.rank))
    layer.build.emit(Requantize(out, sums, record.factor, record.clamp))
    return out


@rule(f"{DOMAIN}.Conv", f"{DOMAIN}.MatMul", lengths=True)
def _product(layer: Layer) -> View:
    record = _parameters(layer.node, QuantizedProduct)
    x, weights = (
        integer_products.Operand(view, constant(np.asarray(zero, view.dtype)))
        for view, zero in zip(layer.inputs, record.zero_points, strict=True)
    )
    sums = integer_products.convolution if layer.node.op_type == "Conv" else integer_products.matmul
    return _requantized(layer, sums(layer, x, weights, constant(record.bias.reshape(-1))))


@rule(f"{DOMAIN}.Mul", lengths=True)
def _multiply(layer: Layer) -> View:
    zeros = _parameters(layer.node, QuantizedProduct).zero_points
    a, b = map(i.minus_zero_point, layer.inputs, map(int, zeros))
    return _requantized(layer, layer.map(i.MULTIPLY(a, b)))


@rule(f"{DOMAIN}.ReduceMean", f"{DOMAIN}.AveragePool", lengths=True)
def _average(layer: Layer) -> View:
    build, x, axes = layer.build, layer.input(0), list(layer.attribute("axes", ()))
    zero = int(_parameters(layer.node, QuantizedProduct).zero_points[0])
    if layer.node.op_type == "AveragePool":
        windows, _ = read_windows(layer.node)
        axes = [x.rank + axis for axis in range(len(windows))]
        x = unfold(build, x, dict(enumerate(windows, start=2)), layer.shape, zero)
    total = build.reduce(i.ADD, 0, i.int_cast(load(x)), x.shape, axes)
    sums = build.map(
        i.add_constant(load(total), -zero * math.prod(x.shape[axis] for axis in axes)), total.shape
    )
    return _requantized(layer, build.reshape(sums, layer.shape))


def _clamped(layer: Layer, clamp: layers.ZeroPointAndClamp, result: Expr) -> View:
    """Add the output's zero point to `result`, and clamp it to the output's range."""
    return layer.map(i.clamp(i.add_constant(result, clamp.zero_point), clamp, layer.dtype))


@rule(f"{DOMAIN}.Sum", lengths=True)
def _weighted_sum(layer: Layer) -> View:
    record = _parameters(layer.node, layers.QuantizedAdd)
    terms = zip(layer.inputs, record.multipliers, strict=True)
    total = functools.reduce(i.ADD, (i.MULTIPLY(i.int_cast(load(x)), m) for x, m in terms))
    offset = (1 << (record.shift - 1)) - int(np.dot(record.zero_points, record.multipliers))
    return _clamped(layer, record.clamp, i.SHIFT_RIGHT(i.add_constant(total, offset), record.shift))


def _table_load(table: Array, index: Expr) -> Expr:
    return Load(table.dtype, constant(table).at(0, 0), index)


@rule(f"{DOMAIN}.Lookup", lengths=True)
def _lookup(layer: Layer) -> View:
    """Compose a chain of lookup tables into one, and index it with the input."""
    source, results = _table_of(layer.node)
    for _ in range(_MAX_COMPOSED):
        before = source.producer()
        if before is None or (before.domain, before.op_type) != (DOMAIN, "Lookup"):
            break
        source, indices = _table_of(before)
        results = results[indices.astype(int) - np.iinfo(indices.dtype).min]
    x = layer.view_of(source)
    return layer.map(_table_load(results, i.minus_zero_point(x, np.iinfo(x.dtype).min)))


def _table_of(node: ir.Node) -> tuple[ir.Value, Array]:
    return required(node.inputs[0]), _parameters(node, layers.LookupTable).results


@rule(f"{DOMAIN}.Softmax", lengths=True)
def _softmax(layer: Layer) -> View:
    record, build = _parameters(layer.node, layers.QuantizedSoftmax), layer.build
    x, axes = layer.input(0), [layer.axis(-1)]
    peak = build.reduce(i.MAX, -128, i.int_cast(load(x)), x.shape, axes)
    power = f.cast(_table_load(record.powers, load(peak) - i.int_cast(load(x))), INT64)
    total = build.reduce(ADD, 0, power, x.shape, axes)
    reciprocal = build.map(Literal(INT64, record.gain) / load(total), total.shape)
    levels = i.SHIFT_RIGHT(power * load(reciprocal) + (1 << (SOFTMAX_SHIFT - 1)), SOFTMAX_SHIFT)
    return _clamped(layer, record.clamp, f.cast(levels, INT32))
