"""Schedules `channelwise.hpp`."""

from glowbridge.backends.builtin.calls import Aggregate, Call, Descriptor
from glowbridge.backends.builtin.cpp import template
from glowbridge.backends.builtin.expressions import COSTLY, cost
from glowbridge.backends.builtin.primitives import Channelwise
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.packing import pack
from glowbridge.backends.builtin.schedule.trailing import trailing
from glowbridge.backends.builtin.schedule.windows import Axis, window_axes

_MAX_UNROLLED_TAPS = 7


def schedule_channelwise(primitive: Channelwise, context: Context) -> Call:
    x, channels = primitive.x, primitive.out.shape[-1]
    rows, line = window_axes(x, primitive.out, primitive.windows, count=2)
    window = Aggregate(primitive.kind)
    if primitive.weights:
        matrix = context.build.reshape(primitive.weights, (1, rows.taps * line.taps, channels))
        window = Aggregate(primitive.kind, members=(pack(matrix, 1, 0, context),))

    # Eight sums cover the latency of a multiply-add, but each has its own copy of the epilogue.
    most_pixels = 4 if cost(primitive.expr) >= COSTLY else 8
    tiles = _line_tiles(line, most_pixels) if context.for_speed else (1, 0, 0, 0, 0)
    shape = Descriptor("ChannelwiseShape", (x.shape[0], x.strides[0], rows, line, channels))
    call = Call(template("channelwise", *tiles), (shape, x, window, context.epilogue(primitive)))
    call.multiply_adds = primitive.out.size * rows.taps * line.taps if primitive.weights else 0
    return trailing(call, x, primitive.out, primitive.windows, tiles[0], context)


def _line_tiles(line: Axis, most_pixels: int) -> tuple[int, ...]:
    """The kernel's template arguments."""
    even = (n for n in range(most_pixels, most_pixels // 2, -1) if line.outputs % n == 0)
    pixels = next(even, min(most_pixels, line.outputs))
    reach = (pixels - 1) * line.stride + (line.taps - 1) * line.dilation
    starts = [tile * pixels * line.stride - line.pad for tile in range(line.outputs // pixels)]
    lead = sum(start < 0 for start in starts)
    inside = sum(start >= 0 and start + reach < line.inputs for start in starts)
    taps = line.taps if line.taps <= _MAX_UNROLLED_TAPS else 0
    return pixels, taps, lead, inside, line.outputs % pixels
