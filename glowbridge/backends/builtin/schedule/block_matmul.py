"""Schedules the integer products of activations that are quantized in blocks, and packs weights.

The kernels are in `quantize_blocks.hpp`, `block_matmul.hpp` and `block_weights.hpp`.
"""

import math
from typing import NamedTuple, cast

import numpy as np

from glowbridge.backends.builtin.ir.builder import constant
from glowbridge.backends.builtin.ir.calls import Aggregate, Call, Descriptor
from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.ir.integer_functions import int_cast
from glowbridge.backends.builtin.ir.primitives import BlockMatMul, GatherColumns, QuantizeBlocks
from glowbridge.backends.builtin.ir.views import HALF, View
from glowbridge.backends.builtin.isa.dot_products import Dot, block_dot_product
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.core.arrays import Array

_MOST_ROWS = 6
_MOST_ROWS_FOR_SIZE = 2


class _Packed(NamedTuple):
    struct: Aggregate
    dot: Dot
    vectors: int


def schedule_quantize_blocks(primitive: QuantizeBlocks, _context: Context) -> Call:
    x, scales = primitive.x, primitive.scales
    operands = Descriptor("LoopShape", scales.shape), x, primitive.levels, scales, primitive.sums
    return Call("quantize_blocks", operands, (x.shape[1] // scales.shape[1],))


def schedule_block_matmul(primitive: BlockMatMul, context: Context) -> Call:
    levels, target = primitive.levels, context.target
    (rows, depth), columns = levels.shape, primitive.weights.shape[1]
    weights, dot, vectors = _packed(primitive.weights, primitive.block, context)
    if levels.dtype != dot.input:  # `legalize` doesn't look inside branches and loops.
        levels = context.build.map(int_cast(load(levels), dot.input), levels.shape)
    # The registers hold the sums, the weights, an input, and products that wait to be added.
    others = vectors + dot.instructions - 1 + min(vectors, dot.at_once)
    most = _MOST_ROWS if context.for_speed else _MOST_ROWS_FOR_SIZE
    height = max(min((target.registers - others) // vectors, most, int(rows)), 1)
    # The blocks of rows are equal, and leave most of the cache to the weights and the result.
    blocks = math.ceil(int(rows) * depth * levels.dtype.itemsize / (target.cache_bytes // 2))
    block_rows = math.ceil(int(rows) / blocks / height) * height
    context.note_tiles(rows, height, block_rows)
    inputs = Aggregate(
        "QuantizedRows",
        (C_TYPES[levels.dtype], primitive.block),
        (levels, primitive.scales, primitive.sums),
    )
    shape = Descriptor("BlockMatMulShape", (rows, columns, block_rows))
    return Call(
        "block_matmul",
        (shape, inputs, weights, context.epilogue(primitive)),
        (height, columns % (vectors * target.lanes) > 0),
        multiply_adds=primitive.out.size * depth,
    )


def schedule_gather_columns(primitive: GatherColumns, context: Context) -> Call:
    weights, dot, _ = _packed(primitive.weights, primitive.block, context)
    shape = Descriptor("LoopShape", (primitive.columns.size, primitive.out.shape[-1]))
    operands = shape, primitive.columns, weights, context.epilogue(primitive)
    return Call("gather_columns", operands, (dot.parts,))


def _packed(weights: View, block: int, context: Context) -> _Packed:
    """Packs the weights once, for all the products and gathers that read them."""
    dot = block_dot_product(context.target, weights.buffer.narrow_bits, block)
    if (key := (_Packed, weights, dot)) not in context.prepared:
        context.prepared[key] = _pack(weights, dot, context)
    return cast(_Packed, context.prepared[key])


def _pack(weights: View, dot: Dot, context: Context) -> _Packed:
    matrix, lanes = weights.narrow_matrix(), context.target.lanes
    assert matrix is not None
    depth, columns = weights.shape
    vectors = min(4 if context.target.registers >= 32 else 2, -(-columns // lanes))

    def panels(rows: Array) -> Array:
        """Returns (panels, rows, columns of a panel)."""
        whole = np.broadcast_to(rows, (len(rows), columns))
        padded = np.pad(whole, [(0, 0), (0, -columns % (vectors * lanes))])
        return padded.reshape(len(rows), -1, vectors * lanes).swapaxes(0, 1)

    offset = 8 if matrix.bits == 4 else 128 if dot.has_unsigned_weights else 0
    stored = panels(matrix.values.view(np.uint8) + np.uint8(offset))
    groups = stored.reshape(len(stored), -1, dot.parts, dot.group // dot.parts, vectors, lanes)
    groups = groups.transpose(0, 1, 4, 2, 5, 3)
    if matrix.bits == 4:
        groups = groups[:, 0::2] | groups[:, 1::2] << 4
    scales = _narrowest(matrix.scale) if matrix.block < depth else matrix.scale
    zero_points = constant(panels(matrix.zero_point)) if matrix.zero_point.any() else None
    layout = matrix.bits, offset, depth, matrix.block, vectors
    struct = Aggregate(
        "BlockWeights",
        (dot.struct, *layout, C_TYPES[scales.dtype], zero_points is not None),
        (constant(groups.view(np.int8)), constant(panels(scales)), zero_points),
    )
    return _Packed(struct, dot, vectors)


def _narrowest(scales: Array) -> Array:
    with np.errstate(over="ignore"):
        halves = scales.astype(HALF)
    return halves if np.array_equal(halves, scales) else scales
