"""The memory planner, which packs blocks with known sizes and lifetimes into one arena.

It knows nothing of tensors. A block may reuse an operand's memory in place, or overlap it in part
where the kernel's writes stay behind its reads.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from glowbridge.backends.builtin.memory.placement import InterferenceGraph, first_fit, search
from glowbridge.bundle.compiled import aligned

_SEARCHES = 12


@dataclass(frozen=True)
class Block:
    """An allocation that is live from call `first` to call `last`, both included."""

    size: int
    first: int
    last: int
    # The indices of the blocks that call `first` can overwrite in place with this one.
    may_overwrite: tuple[int, ...] = ()
    # A block that this one may overlap, and the least distance that it must start below it.
    may_overlap: tuple[int, int] | None = None


@dataclass(frozen=True)
class Plan:
    offsets: tuple[int, ...]
    size: int
    lower_bound: int  # for any placement of these blocks, after in-place merging
    peak: int  # the call at which the most bytes are live


_ORDERS: tuple[Callable[[Block], tuple[int, int]], ...] = (
    lambda block: (-block.size, block.first),
    lambda block: (block.first, -block.size),
    lambda block: (-block.size * (block.last - block.first + 1), block.first),
    lambda block: (-block.last, -block.size),
)


def plan(blocks: Sequence[Block], alignment: int) -> Plan:
    """Try several greedy placements, then bisect on the arena's size with a search."""
    merged, merged_into = _merge_overwrites(blocks, alignment)
    graph, peak_size, peak = _interference_graph(merged)
    bound = _bound_for_overlap_chains(graph, peak_size, alignment)
    orders = [sorted(range(len(merged)), key=[*map(key, merged)].__getitem__) for key in _ORDERS]
    greedy = (first_fit(graph, order, ceiling) for order in orders for ceiling in (None, bound))
    best = next(greedy)
    while graph.arena_size(best) > bound and (offsets := next(greedy, None)):
        best = min(best, offsets, key=graph.arena_size)

    floor = ceiling = bound
    for _ in range(_SEARCHES):
        if floor >= graph.arena_size(best):
            break
        if found := search(graph, orders[-1], ceiling) or search(graph, orders[1], ceiling):
            best = found
        else:
            floor = ceiling + alignment
        ceiling = (floor + graph.arena_size(best)) // (2 * alignment) * alignment
    return Plan(tuple(best[target] for target in merged_into), graph.arena_size(best), bound, peak)


def _merge_overwrites(blocks: Sequence[Block], alignment: int) -> tuple[list[Block], list[int]]:
    """Merge each block with one that it may overwrite and that dies as it is written.

    Return the merged blocks, and for each given block the index of the one that it is part of.
    """
    merged: list[Block] = []
    merged_into = [0] * len(blocks)
    taken: set[int] = set()

    def claim(other: int, call: int) -> bool:
        free = blocks[other].first < blocks[other].last == call and other not in taken
        if free:
            taken.add(other)
        return free

    for index in sorted(range(len(blocks)), key=lambda i: blocks[i].first):
        block = blocks[index]
        size = aligned(block.size, alignment)
        for other in block.may_overwrite:
            if claim(other, block.first):
                target = merged_into[index] = merged_into[other]
                size = max(size, merged[target].size)
                merged[target] = replace(merged[target], size=size, last=block.last)
                break
        else:
            overlap = None
            if block.may_overlap and claim(block.may_overlap[0], block.first):
                other, distance = block.may_overlap
                overlap = merged_into[other], min(aligned(distance, alignment), size)
            merged_into[index] = len(merged)
            merged.append(Block(size, block.first, block.last, may_overlap=overlap))
    return merged, merged_into


def _interference_graph(blocks: Sequence[Block]) -> tuple[InterferenceGraph, int, int]:
    """Return the graph, the most bytes that are live at one call, and that call.

    The blocks must be in the order of their first calls.
    """
    neighbours: list[list[int]] = []
    live: list[int] = []
    peak_size = peak = shared = 0
    for index, block in enumerate(blocks):
        live = [other for other in live if blocks[other].last >= block.first]
        neighbours.append(list(live))
        for other in live:
            neighbours[other].append(index)
        live.append(index)
        if index and blocks[index - 1].first < block.first:
            shared = 0
        if block.may_overlap:
            other, distance = block.may_overlap
            shared += min(block.size - distance, blocks[other].size)
        if (needed := sum(blocks[other].size for other in live) - shared) > peak_size:
            peak_size, peak = needed, block.first
    overlaps = [dict([block.may_overlap] if block.may_overlap else []) for block in blocks]
    return InterferenceGraph([b.size for b in blocks], neighbours, overlaps), peak_size, peak


def _bound_for_overlap_chains(graph: InterferenceGraph, peak_size: int, alignment: int) -> int:
    """Return a lower bound on the arena: the least size from `peak_size` up that fits each chain.

    In a chain of overlapping blocks, each starts lower than the one before, until there is room to
    start above it again.
    """
    links = [(later, *link) for later, own in enumerate(graph.overlaps) for link in own.items()]

    def holds_chains(arena: int) -> bool:
        reach: dict[int, tuple[int, int]] = {}  # the lowest and highest offset of a block
        for later, earlier, distance in reversed(links):
            low, high = reach.get(later, (0, arena - graph.sizes[later]))
            size = graph.sizes[earlier]
            fits_below, fits_above = size <= high, low + distance + size <= arena
            if not (fits_below or fits_above):
                return False
            highest = (arena if fits_above else high) - size
            reach[earlier] = 0 if fits_below else low + distance, highest
        return True

    arenas = range(peak_size, 2 * peak_size + alignment, alignment)
    return arenas[bisect_left(arenas, True, key=holds_chains)]
