"""Schedules `attention.hpp`."""

import math

from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.calls import Call, Descriptor
from glowbridge.backends.builtin.ir.cpp import template
from glowbridge.backends.builtin.ir.primitives import Attention
from glowbridge.backends.builtin.ir.views import FLOAT
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.functors import Space, functor
from glowbridge.backends.builtin.schedule.matmul import matmul_shape
from glowbridge.backends.builtin.schedule.weights import prepared

# Enough rows to repay bringing each panel of keys or values into the first-level cache.
_BLOCK_ROWS = 24


def schedule_attention(primitive: Attention, context: Context) -> Call:
    *batch, rows, _ = primitive.queries.shape
    queries, keys, values = (
        context.build.reshape(view, (math.prod(batch), *view.shape[-2:]))
        for view in (primitive.queries, primitive.keys, primitive.values)
    )
    scoring, mixing = (prepared(view, rows, context) for view in (keys, values))
    # Whole tiles of both products in every block but the last.
    unit = math.lcm(scoring.tiling.rows, mixing.tiling.rows)
    block = min(unit * (max(_BLOCK_ROWS // unit, 1) if context.for_speed else 1), rows)
    scores = allocate((block, keys.shape[-1]), FLOAT)

    shapes = (
        matmul_shape(queries, scoring, keys.shape[-1], block),
        matmul_shape(scores.insert_axis(0), mixing, values.shape[-1], block),
    )
    space = Space(range(len(batch) + 1), [len(batch) + 1], vectorized=True)
    operands = (
        Descriptor("AttentionShape", shapes),
        queries,
        scoring.form(block, context),
        mixing.form(block, context),
        scores,
        functor(primitive.score, None, space, fixed=context.for_speed),
        context.epilogue(primitive),
    )
    kernel = template("attention", str(scoring.tiling), str(mixing.tiling))
    return Call(kernel, operands, multiply_adds=rows * (keys.size + values.size))
