"""Schedules the product with a banded constant matrix, whose kernel is in `banded_matmul.hpp`."""

import math

from glowbridge.backends.builtin.ir.bands import Bands
from glowbridge.backends.builtin.ir.builder import constant
from glowbridge.backends.builtin.ir.calls import Aggregate, Call, Descriptor
from glowbridge.backends.builtin.ir.primitives import MatMul
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.schedule.context import Context


def schedule_banded(primitive: MatMul, bands: Bands, context: Context) -> Call:
    *outer, depth = primitive.a.shape
    a = context.build.reshape(primitive.a, (math.prod(outer), depth))
    a = a if a.strides[1] == 1 else context.build.contiguous(a)
    shape = Descriptor("BandedShape", (a.shape[0], a.strides[0]))
    operands = (shape, a, banded_matrix(primitive.b, bands, context), context.epilogue(primitive))
    return Call("banded_matmul", operands, multiply_adds=a.shape[0] * bands.weights.size)


def banded_matrix(b: View, bands: Bands, context: Context) -> Aggregate:
    spans, weights = (
        context.packed.setdefault((name, b), constant(array)) for name, array in vars(bands).items()
    )
    return Aggregate("BandedMatrix", (), (*b.shape[-2:], spans, weights))
