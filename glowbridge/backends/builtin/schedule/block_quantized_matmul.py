"""Schedules the integer products of activations that are quantized in blocks, and packs weights.

The kernels are in `quantize_blocks.hpp`, `block_quantized_matmul.hpp` and `block_weights.hpp`.
"""

from typing import NamedTuple, cast

import numpy as np

from glowbridge.backends.builtin.ir.builder import constant
from glowbridge.backends.builtin.ir.calls import Aggregate, Call, Descriptor
from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.ir.integer_functions import MULTIPLY, int_cast
from glowbridge.backends.builtin.ir.primitives import BlockMatMul, GatherColumns, QuantizeBlocks
from glowbridge.backends.builtin.ir.views import HALF, View
from glowbridge.backends.builtin.isa.dot_products import Dot, block_dot_product, panel_vectors
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.integer_matmul import (
    in_groups,
    in_panels,
    integer_matmul,
)
from glowbridge.core.arrays import Array


class _Packed(NamedTuple):
    struct: Aggregate
    dot: Dot
    sum_factor: int  # It turns the sum of a block's inputs into the start of the tile's sums.


def schedule_quantize_blocks(primitive: QuantizeBlocks, _context: Context) -> Call:
    x, scales = primitive.x, primitive.scales
    operands = Descriptor("LoopShape", scales.shape), x, primitive.levels, scales, primitive.sums
    return Call("quantize_blocks", operands, (x.shape[1] // scales.shape[1],))


def schedule_block_matmul(primitive: BlockMatMul, context: Context) -> Call:
    levels, sums = primitive.levels, primitive.sums
    weights, dot, sum_factor = _packed(primitive.weights, primitive.block, context)
    if sum_factor:
        sums = context.build.map(MULTIPLY(load(sums), sum_factor), sums.shape)
    if levels.dtype != dot.input:  # A reshape lies between it and its QuantizeBlocks.
        levels = context.build.map(int_cast(load(levels), dot.input), levels.shape)
    members = levels, primitive.scales, sums
    inputs = Aggregate("QuantizedRows", (C_TYPES[dot.input], primitive.block), members)
    return integer_matmul(primitive, levels, (inputs, weights), dot, context)


def schedule_gather_columns(primitive: GatherColumns, context: Context) -> Call:
    weights, dot, _ = _packed(primitive.weights, primitive.block, context)
    shape = Descriptor("LoopShape", (primitive.columns.size, primitive.out.shape[-1]))
    columns = context.build.reshape(primitive.columns, [primitive.columns.size])
    operands = shape, context.build.contiguous(columns), weights, context.epilogue(primitive)
    return Call("gather_columns", operands, (dot.parts,))


def _packed(weights: View, block: int, context: Context) -> _Packed:
    """Packs the weights once, for all the products and gathers that read them."""
    dot = block_dot_product(context.target, weights.buffer.narrow_bits, block)
    if (key := (_Packed, weights, dot)) not in context.prepared:
        context.prepared[key] = _pack(weights, dot, context)
    return cast(_Packed, context.prepared[key])


def _pack(weights: View, dot: Dot, context: Context) -> _Packed:
    matrix, target = weights.narrow_matrix(), context.target
    assert matrix is not None
    depth, columns = weights.shape

    def table(parameters: Array) -> View:
        return constant(in_panels(np.broadcast_to(parameters, (len(parameters), columns)), target))

    offset = 8 if matrix.bits == 4 else 128 if dot.has_unsigned_weights else 0
    groups = in_groups(matrix.values.view(np.uint8) + np.uint8(offset), dot, target)
    if matrix.bits == 4:
        groups = groups[:, 0::2] | groups[:, 1::2] << 4
    scales = _narrowest(matrix.scale) if matrix.block < depth else matrix.scale
    zero_points = table(matrix.zero_point) if matrix.zero_point.any() else None
    layout = matrix.bits, offset, depth, matrix.block, panel_vectors(columns, target)
    struct = Aggregate(
        "BlockWeights",
        (dot.struct, *layout, C_TYPES[scales.dtype], zero_points is not None),
        (constant(groups.view(np.int8)), table(scales), zero_points),
    )
    # Of two 16-bit sums in a lane, the upper one takes the whole correction, and still fits.
    factor = 0 if zero_points else -offset << 16 * dot.has_narrow_sums
    return _Packed(struct, dot, factor)


def _narrowest(scales: Array) -> Array:
    with np.errstate(over="ignore"):
        halves = scales.astype(HALF)
    return halves if np.array_equal(halves, scales) else scales
