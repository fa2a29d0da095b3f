"""Schedules the kernels of `selection.hpp` and `roi_align.hpp`."""

from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.calls import Call, Descriptor
from glowbridge.backends.builtin.ir.expressions import load
from glowbridge.backends.builtin.ir.primitives import FindTrue, NonMaxSuppression, RoiAlign
from glowbridge.backends.builtin.ir.views import INT64
from glowbridge.backends.builtin.schedule.axes import count, split
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.functors import Space, functor


def schedule_find_true(primitive: FindTrue, context: Context) -> Call:
    mask, out = primitive.mask, primitive.out
    rows, columns = split(range(mask.rank), [mask])
    shape = Descriptor("FindShape", (count(mask.shape, rows), count(mask.shape, columns), out.size))
    space = Space(rows, columns, vectorized=False)
    test = functor(load(mask), None, space, static=context.for_speed)
    return Call("find_true", (shape, test, out, primitive.count), result=out)


def schedule_suppression(primitive: NonMaxSuppression, _context: Context) -> Call:
    boxes, scores, out = primitive.boxes, primitive.scores, primitive.out
    members = (*scores.shape, out.shape[0], boxes.strides[0], *scores.strides)
    operands = (
        Descriptor("SuppressionShape", members),
        boxes,
        scores,
        primitive.most,
        primitive.max_overlap,
        primitive.min_score,
        allocate([int(scores.shape[2])], INT64),
        out,
        primitive.count,
    )
    return Call("non_max_suppression", operands, result=out)


def schedule_roi_align(primitive: RoiAlign, context: Context) -> Call:
    x, out = primitive.x, primitive.out
    axes = [(x.shape[axis], out.shape[axis], x.strides[axis]) for axis in (1, 2)]
    shape = Descriptor(
        "RoiAlignShape", (out.shape[0], x.strides[0], *axes, x.shape[3], primitive.samples)
    )
    operands = shape, x, primitive.regions, primitive.images, context.epilogue(primitive)
    return Call("roi_align", operands, (primitive.is_max,))
