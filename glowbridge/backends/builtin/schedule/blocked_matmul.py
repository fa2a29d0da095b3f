"""Chooses the cache blocks of a product whose weights come from memory (`blocked_matmul.hpp`)."""

from glowbridge.backends.builtin.ir.builder import allocate
from glowbridge.backends.builtin.ir.calls import Call, Descriptor, Functor
from glowbridge.backends.builtin.ir.views import FLOAT, View, is_static
from glowbridge.backends.builtin.schedule.context import Context
from glowbridge.backends.builtin.schedule.tiling import even_block, fits_in_cache
from glowbridge.backends.builtin.schedule.weights import Weights
from glowbridge.bundle.compiled import aligned

_GROUP = 4  # The panels in a group, which is `gb::kStreams`.
_FEW_TILES = 4  # This is `gb::kFewTiles`.
# Longer ranges save little more, and leave less of the L1 cache to a core's other thread.
_MOST_DEPTH = 128
# A block has one row for this many bytes of the L2 cache, and 3/8 of those bytes hold its sums.
_CACHE_BYTES_PER_ROW = 4096
_SUMS_PER_ROW = 384


def needs_blocks(a: View, weights: Weights, context: Context) -> bool:
    """Returns whether an `a` of (count, rows, depth) times uncached weights is worth blocking."""
    (count, rows, depth), target = a.shape, context.target
    is_possible = count == 1 and a.strides[2] == 1 and weights.depth_step and not weights.row_pitch
    if not (is_possible and context.blocks_for_caches and int(rows) > 1):
        return False
    if weights.coding or not is_static(rows) or rows <= _FEW_TILES * weights.tiling.rows:
        return True
    # The plain kernel is smaller, and as fast while its panels are short and `a` stays cached.
    is_short = 4 * depth * weights.tiling.vectors * target.lanes <= 2 * target.l1_cache_bytes
    return not (is_short and fits_in_cache(rows * depth, target))


def schedule_blocked(
    a: View, weights: Weights, columns: int, epilogue: Functor, context: Context
) -> Call:
    (_, rows, depth), tiling, target = a.shape, weights.tiling, context.target
    panel = tiling.vectors * target.lanes
    # The rest of the L1 cache is for the rows and sums that pass through it.
    fitting = target.l1_cache_bytes * 5 // 8 // (4 * panel)
    most_depth = fitting if depth <= fitting else min(fitting, _MOST_DEPTH)
    block_depth = min(even_block(depth, most_depth, weights.depth_step), depth)
    most_rows = aligned(target.cache_bytes // _CACHE_BYTES_PER_ROW, tiling.rows)
    block_rows = min(max(most_rows, tiling.rows), aligned(int(rows), tiling.rows))
    group = _GROUP * panel
    groups = 1 if int(rows) <= _FEW_TILES * tiling.rows else max(_SUMS_PER_ROW // group, 1)
    block_columns = min(groups * group, aligned(columns, group))
    context.note_tiles(rows, block_rows, _FEW_TILES * tiling.rows)

    product = weights.shape_of_product(a, columns, block_rows)
    operands = (
        Descriptor("BlockedMatMulShape", (product, block_columns, block_depth)),
        a,
        weights.blocked_reader(block_depth, context),
        allocate((block_rows, block_depth), FLOAT),
        allocate((block_rows, block_columns), FLOAT) if block_depth < depth else None,
        epilogue,
    )
    return Call("blocked_matmul", operands, (tiling.template,))
