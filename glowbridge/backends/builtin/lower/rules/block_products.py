"""Lowering for activations that are quantized in blocks, and for their products in integers.

`quantize/fusion/blocks.py` makes the operators. With weights that the integer kernel can't read,
the activations are dequantized again and the product runs in float.
"""

import math

from glowbridge.backends.builtin.ir import functions as f
from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.ir.primitives import BlockMatMul, QuantizeBlocks
from glowbridge.backends.builtin.ir.views import FLOAT, INT8, INT32, View
from glowbridge.backends.builtin.lower.rules.layer import Layer, rule
from glowbridge.graph.integer_layers import DOMAIN
from glowbridge.graph.values import required


def _as_matrix(layer: Layer, view: View) -> View:
    rows = math.prod(view.shape[:-1])
    return layer.build.contiguous(layer.build.reshape(view, (rows, view.shape[-1])))


@rule(f"{DOMAIN}.QuantizeBlocks", lengths=True)
def _quantize(layer: Layer) -> list[View]:
    x = _as_matrix(layer, layer.input(0))
    blocks = x.shape[0], x.shape[1] // layer.attribute("block_size", 0)
    results = allocate(x.shape, INT8), allocate(blocks, FLOAT), allocate(blocks, INT32)
    layer.build.emit(QuantizeBlocks(*results, x))
    return [layer.build.reshape(view, (*layer.shape[:-1], view.shape[1])) for view in results]


@rule(f"{DOMAIN}.DequantizeBlocks", lengths=True)
def _dequantize(layer: Layer) -> View:
    levels, scales, _ = layer.inputs
    blocks = layer.build.reshape(levels, (*scales.shape, layer.attribute("block_size", 0)))
    real = f.cast(load(blocks), FLOAT) * load(scales.insert_axis(-1))
    return layer.build.reshape(layer.build.map(real, blocks.shape), layer.shape)


def _fits_blocks(weights: View, block: int) -> bool:
    """Return whether these are quantized weights that keep their scale throughout each block."""
    matrix = weights.narrow_matrix() if weights.rank == 2 and weights.buffer.narrow_parts else None
    return matrix is not None and matrix.block % block == 0


def integer_product(layer: Layer, weights: View) -> View | None:
    """Multiply the layer's first input by `weights` in integers, if both of them allow that."""
    source = required(layer.node.inputs[0]).producer()
    if source is None or source.op_type != "DequantizeBlocks" or layer.attribute("transA", 0):
        return None
    if source.graph is not layer.node.graph:  # The passes don't reach into branches and loops.
        return None
    if weights.rank == 2 and (table := layer.build.tied_table(weights.move_axis(0, 1))):
        weights = table.move_axis(0, 1)
    if not _fits_blocks(weights, source.attributes.get_int("block_size", 0)):
        return None
    levels, scales, sums = (_as_matrix(layer, layer.view_of(required(x))) for x in source.inputs)
    out = allocate(layer.shape, FLOAT)
    layer.build.emit(BlockMatMul(out, levels, scales, sums, weights))
    return out
