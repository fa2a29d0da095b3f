"""The memory planner's placement algorithms: greedy first fit, and a backtracking search.

Both assign offsets so that blocks that are live together don't collide.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

# One search may visit this many edges. Counting them, and not seconds, keeps plans repeatable.
_SEARCH_BUDGET = 40_000


@dataclass(frozen=True)
class InterferenceGraph:
    """Blocks by index, with an edge between each two that are live at the same time."""

    sizes: Sequence[int]
    neighbours: Sequence[Sequence[int]]
    # For each block, the neighbours that it may overlap, and how far below each it must start.
    overlaps: Sequence[Mapping[int, int]]

    def arena_size(self, offsets: Mapping[int, int]) -> int:
        return max((at + self.sizes[block] for block, at in offsets.items()), default=0)

    def gaps(self, block: int, offsets: Mapping[int, int]) -> Iterator[tuple[int, int | None]]:
        """Yield each range of offsets at which `block` fits, lowest first. The last has no end."""
        occupied = [
            (offsets[n] - self._distance(block, n), offsets[n] + self._distance(n, block))
            for n in self.neighbours[block]
            if n in offsets
        ]
        low = 0
        for below, above in sorted(occupied, key=itemgetter(0)):
            if low <= below:
                yield low, below
            low = max(low, above)
        yield low, None

    def _distance(self, lower: int, upper: int) -> int:
        """Return how far below `upper` the block `lower` must start, if it lies below it."""
        return self.overlaps[lower].get(upper, self.sizes[lower])


def first_fit(
    graph: InterferenceGraph, order: Sequence[int], ceiling: int | None
) -> dict[int, int]:
    """Place the blocks in `order`, each at the lowest offset where it fits.

    Given a `ceiling`, a block that can't lie at zero tries to end at the ceiling instead. That is
    optimal for a chain of layers that don't overlap.
    """
    offsets: dict[int, int] = {}
    for block in order:
        lows = [low for low, _ in graph.gaps(block, offsets)]
        at_top = (ceiling or 0) - graph.sizes[block]
        offsets[block] = at_top if lows[0] and lows[-1] <= at_top else lows[0]
    return offsets


def search(graph: InterferenceGraph, order: Sequence[int], ceiling: int) -> dict[int, int] | None:
    """Backtrack over both ends of every gap, until all blocks fit under `ceiling`.

    It returns None if they don't, or when the budget is spent. `order` goes by time, so a block's
    placed neighbours are all that later choices depend on.
    """
    offsets: dict[int, int] = {}
    choices: list[list[int]] = []
    tried: set[tuple[int, ...]] = set()
    budget = _SEARCH_BUDGET + 4 * len(order)
    while len(offsets) < len(order):
        block = order[len(offsets)]
        budget -= 1 + len(graph.neighbours[block])
        state = (block, *(offsets[n] for n in graph.neighbours[block] if n in offsets))
        choices.append([] if state in tried else _candidate_offsets(graph, block, offsets, ceiling))
        tried.add(state)
        while not choices[-1]:
            choices.pop()
            if not choices:
                return None
            offsets.popitem()
        if budget < 0:
            return None
        offsets[order[len(offsets)]] = choices[-1].pop()
    return offsets


def _candidate_offsets(
    graph: InterferenceGraph, block: int, offsets: Mapping[int, int], ceiling: int
) -> list[int]:
    """Return both ends of each gap under `ceiling`, highest first."""
    top = ceiling - graph.sizes[block]
    ends = {
        end
        for low, high in graph.gaps(block, offsets)
        if low <= top
        for end in (low, top if high is None else min(high, top))
    }
    return sorted(ends, reverse=True)
