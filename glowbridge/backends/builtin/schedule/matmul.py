"""Schedules `matmul.hpp`."""

import math

from glowbridge.backends.builtin.ir.calls import Call, Descriptor, Numbers
from glowbridge.backends.builtin.ir.cpp import template
from glowbridge.backends.builtin.ir.primitives import MatMul
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.overlap import allow_overlap
from glowbridge.backends.builtin.schedule.tiling import block_rows
from glowbridge.backends.builtin.schedule.weights import Weights, prepared
from glowbridge.graph.windows import Window


def schedule_matmul(primitive: MatMul, context: Context) -> Call:
    a, b, build = primitive.a, primitive.b, context.build
    *batch, rows, depth = a.shape
    columns, count = b.shape[-1], math.prod(batch)
    if b.pitch(range(len(batch))) == 0:
        b = b.permute([b.rank - 2, b.rank - 1]).insert_axis(0)
        if a.pitch(range(a.rank - 1)) is not None:
            rows, count = rows * count, 1
    else:
        b = build.reshape(b, (count, depth, columns))
    a = build.reshape(a, (count, rows, depth))

    weights = prepared(b, rows, context)
    block = _block_rows(weights, rows, columns, context)
    shape = Descriptor("MatMulShape", matmul_shape(a, weights, columns, block))
    operands = (shape, a, weights.form(block, context), context.epilogue(primitive))
    call = Call(template("matmul", str(weights.tiling)), operands)
    call.multiply_adds = primitive.out.size * depth
    out = primitive.out.reshape((count, rows, columns))
    return allow_overlap(call, a, out, [Window()], block, context) if out else call


def matmul_shape(a: View, b: Weights, columns: int, block: int) -> Numbers:
    """The members of `MatMulShape`, for an `a` of (count, rows, depth)."""
    (count, rows, depth), (a_batch, a_row, a_step) = a.shape, a.strides
    return rows, columns, depth, block, a_row, a_step, b.row_pitch, count, a_batch, b.batch_pitch


def _block_rows(weights: Weights, rows: int, columns: int, context: Context) -> int:
    tiling, target = weights.tiling, context.target
    # Bytes are widened again for each block, which makes any matrix as dear as a large one.
    widened = weights.coding and context.for_speed
    floats = target.cache_bytes if widened else weights.depth * columns
    most = block_rows(tiling, weights.depth, floats, target) // tiling.rows
    tiles = math.ceil(rows / tiling.rows)
    # Blocks of one size, since a short last one would wait for its weights.
    return math.ceil(tiles / math.ceil(tiles / most)) * tiling.rows
