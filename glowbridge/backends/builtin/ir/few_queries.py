"""Says when attention has so few queries that it should read its keys and values in place.

Fusion and the scheduler both ask. `cache_attention.hpp` has the kernel.
"""

from glowbridge.backends.builtin.ir.primitives import Attention
from glowbridge.backends.builtin.ir.views import is_static
from glowbridge.graph.lengths import lowest
from glowbridge.targets import Target

_MOST_ROWS = 4  # With more, a transposed copy of the keys repays its cost.
_MOST_ROWS_ON_A_CACHE = 8  # A cache is long, so the limit is that their sums fit in the registers.


def reads_in_place(attention: Attention, target: Target, for_speed: bool) -> bool:
    """Whether it does so at its fewest rows, which for a decoder are those of one token."""
    queries, keys, values = attention.queries, attention.keys, attention.values
    (*batch, rows, depth), width, lanes = queries.shape, values.shape[-1], target.lanes
    if not batch or not is_static(*batch, depth, width):
        return False
    is_dense = queries.strides[-1] == keys.strides[-2] == values.strides[-1] == 1
    if not is_dense or depth % lanes or width % lanes or keys.is_constant or values.is_constant:
        return False
    if keys.buffer.alias_of and values.buffer.alias_of:
        return for_speed and 0 < lowest(rows) <= _MOST_ROWS_ON_A_CACHE
    return lanes > 1 and is_static(rows) and 0 < rows <= _MOST_ROWS
