"""Schedules a float convolution with the fastest kernel: direct, Winograd or few-filter."""

import math
from dataclasses import replace

from glowbridge.backends.builtin.ir.calls import Call
from glowbridge.backends.builtin.ir.primitives import Convolution
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.direct_convolution import plan_direct
from glowbridge.backends.builtin.schedule.few_filters import few_filter_cycles, schedule_few_filters
from glowbridge.backends.builtin.schedule.overlap import allow_overlap
from glowbridge.backends.builtin.schedule.windows import is_padded, with_padded_input
from glowbridge.backends.builtin.schedule.winograd import schedule_winograd
from glowbridge.backends.builtin.schedule.winograd_choice import Choice

# With fewer channels, testing each tap against the edge costs more than a padded copy.
_FEW_CHANNELS = 8


def schedule_convolution(primitive: Convolution, context: Context) -> Call:
    if isinstance(choice := context.prepared.get(primitive), Choice):
        call = schedule_winograd(choice.plan, primitive, context)
        return replace(call, tradeoff=choice.tradeoff, fallback_slowdown=choice.fallback_slowdown)
    if few_filter_cycles(primitive, context) < math.inf:
        return schedule_few_filters(primitive, context)
    return _schedule_direct(primitive, context)


def _schedule_direct(primitive: Convolution, context: Context) -> Call:
    if primitive.weights.shape[-2] < _FEW_CHANNELS and context.for_speed:
        primitive = with_padded_input(primitive, context.build)
    if is_padded(primitive) and primitive.x.strides[-1] not in (0, 1):
        primitive = replace(primitive, x=context.build.contiguous(primitive.x))
    x, kernel = primitive.x, plan_direct(primitive, context)
    operands = (kernel.shape, x, kernel.zeros, kernel.weights, context.epilogue(primitive))
    call = Call("convolution", operands, kernel.template_arguments)
    if primitive.groups > 1:  # Each group reads the whole input again, so nothing can overlap it.
        return call
    return allow_overlap(call, x, primitive.out, primitive.windows, kernel.block_rows, context)
