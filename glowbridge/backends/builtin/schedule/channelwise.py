"""Schedules float depthwise convolutions, and pooling, for the kernels of `channelwise.hpp`."""

from glowbridge.backends.builtin.ir.calls import Aggregate, Call, Descriptor
from glowbridge.backends.builtin.ir.cpp import C_TYPES
from glowbridge.backends.builtin.ir.expressions import COSTLY, cost
from glowbridge.backends.builtin.ir.primitives import Channelwise
from glowbridge.backends.builtin.ir.views import FLOAT, is_static
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.overlap import allow_overlap
from glowbridge.backends.builtin.schedule.packing import pack
from glowbridge.backends.builtin.schedule.windows import Axis, window_axes
from glowbridge.targets import Target

_MAX_UNROLLED_TAPS = 7


def schedule_channelwise(primitive: Channelwise, context: Context) -> Call:
    x, channels = primitive.x, primitive.out.shape[-1]
    rows, line = window_axes(x, primitive.out, primitive.windows, count=2)
    if (line.outputs, line.taps, line.pad) == (1, 1, 0):
        rows, line = line, rows  # Tiles run along lines, so a trivial line trades places.
    arguments: tuple[int, ...]
    if context.for_speed:
        # Eight sums cover the latency of a multiply-add, but each has its own copy of the epilogue.
        pixels, vectors = line.tile_width(4 if cost(primitive.expr) >= COSTLY else 8), 1
        taps = line.taps if line.taps <= _MAX_UNROLLED_TAPS else 0
        if is_static(line.inputs, line.outputs):
            kernel, arguments = "channelwise", (pixels, taps, *_line_tiles(line, pixels))
        else:
            kernel, arguments = "channelwise_any_width", (pixels, taps)
            context.note_tiles(line.outputs, pixels)
    else:
        pixels, vectors = 1, _shared_vectors(channels, context.target)
        kernel, arguments = "shared_channelwise", (vectors,)

    window = Aggregate(primitive.kind)
    if x.dtype != FLOAT:
        window = Aggregate(f"Integer{primitive.kind}", (C_TYPES[x.dtype],))
    if primitive.weights:
        matrix = context.build.reshape(primitive.weights, (1, rows.taps * line.taps, channels))
        window = Aggregate(primitive.kind, members=(pack(matrix, vectors, 1, context),))
    shape = Descriptor("ChannelwiseShape", (x.shape[0], x.strides[0], rows, line, channels))
    call = Call(kernel, (shape, x, window, context.epilogue(primitive)), arguments)
    return allow_overlap(call, x, primitive.out, primitive.windows, pixels, context)


def _shared_vectors(channels: int, target: Target) -> int:
    """Returns a tile's width in vectors, so that eight channels share each tap's address."""
    if channels % target.lanes:
        return 1  # The kernel's wide tile holds only whole vectors.
    return min(max(8 // target.lanes, 1), target.registers // 2)


def _line_tiles(line: Axis, pixels: int) -> tuple[int, ...]:
    """Returns how many tiles of a line touch its left edge and no edge, and the pixels left."""
    reach = (pixels - 1) * line.stride + (line.taps - 1) * line.dilation
    starts = [tile * pixels * line.stride - line.pad for tile in range(line.outputs // pixels)]
    left = sum(start < 0 for start in starts)
    inner = sum(start >= 0 and start + reach < line.inputs for start in starts)
    return left, inner, line.outputs % pixels
