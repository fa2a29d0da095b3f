"""Lays 8-bit weights out in the order that a dot product reads them."""

from glowbridge.backends.builtin.ir.views import View
from glowbridge.backends.builtin.isa.dot_products import Dot
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.packing import pack, whole_vectors
from glowbridge.backends.builtin.schedule.tiling import Tiling


def pack_groups(matrices: View, dot: Dot, tiling: Tiling, context: Context) -> tuple[View, int]:
    """Each of (count, runs, length of a run, columns), and the depth once runs are whole groups."""
    count, runs, length, columns = matrices.shape
    padded = context.build.pad(matrices, [(0, 0), (0, 0), (0, -length % dot.group), (0, 0)])
    depth = runs * padded.shape[2]
    joined = context.build.reshape(padded, (count, depth, columns))
    return pack(joined, tiling.vectors, tiling.tail_vectors, context, dot.group, dot.parts), depth


def pack_bias(bias: View, groups: int, context: Context) -> View:
    rows = context.build.reshape(bias, (groups, bias.size // groups))
    return context.build.contiguous(whole_vectors(rows, context))
