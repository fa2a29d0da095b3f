"""Schedules a loop over rows, and the kernel of `line_buffer.hpp`."""

from collections.abc import Callable
from dataclasses import replace

from glowbridge.backends.builtin.ir.calls import ROW_LOOP, Body, Call
from glowbridge.backends.builtin.ir.primitives import Primitive
from glowbridge.backends.builtin.ir.row_loop import RowLoop, SlideRows
from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.schedule.context import Context


def schedule_row_loop(
    loop: RowLoop, context: Context, calls_of: Callable[[Primitive, Context], list[Call]]
) -> Call:
    context.is_in_row_loop = True
    # A call in the loop may not overwrite an operand, since a later step may read that again.
    calls = tuple(
        replace(
            call,
            steps=steps,
            may_overwrite=(),
            may_overlap=None,
            multiply_adds=call.multiply_adds * steps.count,
        )
        for stage, steps in loop.stages()
        for call in calls_of(stage, context)
    )
    context.is_in_row_loop = False
    # As the loop's own operands, the carried buffers stay live throughout it.
    return Call(ROW_LOOP, (Body(calls), *(View.dense(b, [b.size]) for b in loop.carried)))


def schedule_slide(slide: SlideRows, _context: Context) -> Call:
    size, distance = (n * slide.out.dtype.itemsize for n in (slide.out.size, slide.kept.offset))
    word = "uint8_t" if size % 4 or distance % 4 else "uint32_t"
    return Call("slide_rows", (slide.out, slide.kept, size), (word,))
