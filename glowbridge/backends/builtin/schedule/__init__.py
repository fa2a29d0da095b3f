"""Chooses each primitive's kernel and tile, and packs its weights. One module for each family."""

import math
from collections.abc import Callable
from typing import Any

from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.calls import Body, Call
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.schedule import (
    channelwise,
    convolution,
    integer_convolution,
    matmul,
    micro,
    pointwise,
    recurrent,
    scan_sort,
)
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.options import BuildOptions

_Convolution = p.Convolution | p.Channelwise | p.IntegerConvolution | p.RequantizedConvolution


def _schedule_branch(branch: p.Branch, context: Context) -> Call:
    bodies = [Body(tuple(_schedule(block.primitives, context))) for block in branch.blocks]
    return Call("branch", (branch.condition, *bodies), fallible=True)


def _schedule_loop(loop: p.Loop, context: Context) -> Call:
    entry, trip, latch = (block.primitives for block in loop.blocks)
    body = Body(tuple(_schedule(trip + latch, context)))
    context.build.primitives += entry
    return Call("loop", (loop.trip_count, loop.counter, loop.condition, body), fallible=True)


_SCHEDULERS: dict[type[p.Primitive], Callable[[Any, Context], Call]] = {
    p.Map: pointwise.schedule_map,
    p.Reduce: pointwise.schedule_reduce,
    p.Softmax: pointwise.schedule_softmax,
    p.Standardize: pointwise.schedule_standardize,
    p.CheckRange: pointwise.schedule_check,
    p.Scatter: pointwise.schedule_scatter,
    p.Scan: scan_sort.schedule_scan,
    p.Sort: scan_sort.schedule_sort,
    p.Branch: _schedule_branch,
    p.Loop: _schedule_loop,
    p.MatMul: matmul.schedule_matmul,
    p.Attention: matmul.schedule_attention,
    p.MaskedMatMul: matmul.schedule_masked_matmul,
    p.Convolution: convolution.schedule_convolution,
    p.Channelwise: channelwise.schedule_channelwise,
    p.IntegerConvolution: integer_convolution.schedule_integer_convolution,
    p.RequantizedConvolution: micro.schedule_requantized,
    p.Recurrent: recurrent.schedule_recurrent,
}


def schedule(
    primitives: list[p.Primitive], options: BuildOptions, any_length: bool = False
) -> list[Call]:
    return _schedule(primitives, Context(options, any_length))


def _schedule(primitives: list[p.Primitive], context: Context) -> list[Call]:
    return [call for primitive in primitives for call in _calls(primitive, context)]


def _calls(primitive: p.Primitive, context: Context) -> list[Call]:
    """The primitive's own call, after any copies that bring its operands into shape."""
    context.build.layers = primitive.layers
    call = _SCHEDULERS[type(primitive)](primitive, context)
    call.layers, call.flush_denormals = primitive.layers, primitive.flush_denormals
    if isinstance(primitive, p.Producer):
        call.result, call.may_overwrite = primitive.out, _overwritable(primitive)
    if isinstance(primitive, _Convolution) and primitive.weights:
        call.multiply_adds = primitive.out.size * math.prod(primitive.weights.shape[:-1])
    copies, context.build.primitives = context.build.primitives, []
    return [*(made for copy in copies for made in _calls(copy, context)), call]


def _overwritable(primitive: p.Producer) -> tuple[View, ...]:
    """Buffers that are read only at the very element being written."""
    out = primitive.out
    if not out.covers_buffer:
        return ()
    reads = [view.buffer for view in primitive.reads()]
    aligned = [
        view
        for view in primitive.elementwise_reads()
        if (view.strides, view.offset, view.dtype) == (out.strides, out.offset, out.dtype)
    ]
    buffers = [view.buffer for view in aligned]
    return tuple(v for v in aligned if buffers.count(v.buffer) == reads.count(v.buffer))
