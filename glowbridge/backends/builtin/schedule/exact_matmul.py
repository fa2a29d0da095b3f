"""Schedules a large int8 matrix product with int32 sums for `exact_matmul.hpp`."""

import math
from typing import cast

import numpy as np

from glowbridge.backends.builtin.ir.builder import constant
from glowbridge.backends.builtin.ir.calls import Aggregate, Call
from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.primitives import IntegerConvolution
from glowbridge.backends.builtin.ir.views import INT32, View
from glowbridge.backends.builtin.isa.dot_products import Dot
from glowbridge.backends.builtin.isa.saturation import split_outliers
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.integer_matmul import (
    in_groups,
    integer_matmul,
    panel_vectors,
)
from glowbridge.core.arrays import Array


def schedule_exact_matmul(primitive: IntegerConvolution, dot: Dot, context: Context) -> Call:
    build, target, x = context.build, context.target, primitive.x
    depth, columns = primitive.weights.shape[-2:]
    x = build.contiguous(build.reshape(x, (math.prod(x.shape[:-1]), depth)))
    if (key := (schedule_exact_matmul, primitive.weights)) not in context.prepared:
        context.prepared[key] = _pack(primitive.weights.array().reshape(depth, -1), dot, context)
    data, outliers = cast(tuple[View, Aggregate], context.prepared[key])
    vectors = panel_vectors(columns, target)
    bias = build.contiguous(build.pad(primitive.bias, [(0, -columns % (vectors * target.lanes))]))
    operands = (
        Aggregate("DenseRows", (C_TYPES[x.dtype],), (x,)),
        Aggregate("ExactWeights", (dot.struct, depth, vectors), (data, bias, outliers)),
    )
    return integer_matmul(primitive, x, operands, dot, context, groups=1 + dot.has_narrow_sums)


def _pack(matrix: Array, dot: Dot, context: Context) -> tuple[View, Aggregate]:
    if not dot.has_narrow_sums:
        packed = constant(in_groups(matrix, dot, context.target))
        return packed, Aggregate("Outliers", (), (None, None, None))
    usual, *rest = (in_groups(part, dot, context.target) for part in split_outliers(matrix))
    # This has the axes (vectors of columns, parts of the split, groups of rows, bytes).
    panels, groups, vectors = usual.shape[:3]
    others = np.moveaxis(np.stack(rest), (1, 3), (0, 1)).reshape(panels * vectors, 2, groups, -1)
    is_listed = others.any(axis=-1)
    starts = np.cumsum([0, *is_listed.sum(axis=(1, 2))], dtype=INT32)
    rows = (np.nonzero(is_listed)[2] * dot.group).astype(INT32)
    lists = (constant(x) if x.size else None for x in (starts, rows, others[is_listed]))
    return constant(usual), Aggregate("Outliers", (), tuple(lists))
