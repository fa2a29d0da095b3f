"""Schedules `masked.hpp`."""

import math

from glowbridge.backends.builtin.ir.calls import Call, Descriptor
from glowbridge.backends.builtin.ir.primitives import MaskedMatMul
from glowbridge.backends.builtin.schedule.context import Context


def schedule_masked(primitive: MaskedMatMul, context: Context) -> Call:
    *batch, rows, depth = primitive.a.shape
    count, columns, build = math.prod(batch), primitive.b.shape[-1], context.build
    a = build.contiguous(primitive.a)
    b = primitive.b.move_axis(-1, -2) if primitive.masks_columns else primitive.b
    b = build.reshape(b, (count, *b.shape[-2:]))
    shape = Descriptor("MaskedShape", (count, rows, depth, columns, *b.strides[:2]))
    kernel = "masked_columns" if primitive.masks_columns else "masked_depth"
    operands = (shape, a, b, primitive.mask, primitive.out)
    return Call(kernel, operands, result=primitive.out, multiply_adds=primitive.out.size * depth)
