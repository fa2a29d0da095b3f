"""Schedules the reads and appends of a stream's ring buffers, for the kernels of `history.hpp`."""

from glowbridge.backends.builtin.ir.calls import Call, Descriptor
from glowbridge.backends.builtin.ir.primitives import AppendHistory, GatherHistory, ReadHistory
from glowbridge.backends.builtin.schedule.context import Context


def schedule_read(read: ReadHistory, _context: Context) -> Call:
    out, (runs, count, _) = read.out, read.out.shape
    members = read.ring.shape, read.first, runs, read.spacing, count, out.strides[0]
    shape = Descriptor("RingRuns", (*members, *read.initial.strides))
    operands = read.ring, read.cursor, read.initial, out
    return Call("read_history", (shape, *operands), result=out)


def schedule_gather(read: GatherHistory, _context: Context) -> Call:
    shape = Descriptor("RingPicks", (read.ring.shape, read.out.shape[0], *read.initial.strides))
    operands = read.ring, read.cursor, read.initial, read.block, read.positions, read.out
    return Call("gather_history", (shape, *operands), result=read.out)


def schedule_append(append: AppendHistory, _context: Context) -> Call:
    shape = Descriptor("RingBlock", (append.ring.shape, append.block.shape[0]))
    return Call("append_history", (shape, append.block, append.ring, append.cursor))
