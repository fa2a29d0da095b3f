"""The memory planner: lifetimes, sizes and permitted overwrites in, offsets out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Block:
    """Needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int
    # Blocks, by index, that step `first` can read while it writes this one over them.
    may_overwrite: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    offsets: tuple[int, ...]
    size: int
    lower_bound: int  # the largest sum of blocks that are live at one step


_ORDERS: tuple[Callable[[Block], tuple[int, int]], ...] = (
    lambda block: (-block.size, block.first),
    lambda block: (block.first, -block.size),
    lambda block: (-block.size * (block.last - block.first + 1), block.first),
    lambda block: (-block.last, -block.size),
)


def plan(blocks: Sequence[Block], alignment: int) -> Plan:
    """The best of several greedy placements."""
    merged, homes = _merge_overwrites(blocks, alignment)
    rivals, lower_bound = _overlaps(merged)
    best: tuple[int, list[int]] | None = None
    for key in _ORDERS:
        order = sorted(range(len(merged)), key=[key(block) for block in merged].__getitem__)
        for ceiling in (None, lower_bound):
            offsets = _place(merged, rivals, order, ceiling)
            size = max((at + b.size for at, b in zip(offsets, merged, strict=True)), default=0)
            if best is None or size < best[0]:
                best = size, offsets
        if best and best[0] == lower_bound:
            break
    assert best is not None
    return Plan(tuple(best[1][home] for home in homes), best[0], lower_bound)


def _merge_overwrites(blocks: Sequence[Block], alignment: int) -> tuple[list[Block], list[int]]:
    """Join each block to one that it may overwrite and that ends as it begins."""
    merged: list[Block] = []
    homes = [0] * len(blocks)
    overwritten: set[int] = set()
    for index in sorted(range(len(blocks)), key=lambda i: blocks[i].first):
        block = blocks[index]
        size = block.size + -block.size % alignment
        for other in block.may_overwrite:
            if blocks[other].first < blocks[other].last == block.first and other not in overwritten:
                overwritten.add(other)
                home = homes[index] = homes[other]
                size = max(size, merged[home].size)
                merged[home] = replace(merged[home], size=size, last=block.last)
                break
        else:
            homes[index] = len(merged)
            merged.append(Block(size, block.first, block.last))
    return merged, homes


def _overlaps(blocks: Sequence[Block]) -> tuple[list[list[int]], int]:
    """For blocks in order of their first step: which are live together, and the peak."""
    rivals: list[list[int]] = []
    live: list[int] = []
    peak = 0
    for index, block in enumerate(blocks):
        live = [other for other in live if blocks[other].last >= block.first]
        rivals.append(list(live))
        for other in live:
            rivals[other].append(index)
        live.append(index)
        peak = max(peak, sum(blocks[other].size for other in live))
    return rivals, peak


def _place(
    blocks: Sequence[Block], rivals: list[list[int]], order: list[int], ceiling: int | None
) -> list[int]:
    """First fit. Given a ceiling, a block that can't lie at zero tries to hang from that instead,
    which is the best there is for a chain of layers."""
    offsets: dict[int, int] = {}
    for index in order:
        size = blocks[index].size
        taken = sorted(
            (offsets[r], offsets[r] + blocks[r].size) for r in rivals[index] if r in offsets
        )
        offset = 0
        for start, end in taken:
            if offset + size <= start:
                break
            offset = max(offset, end)
        if offset and ceiling and all(end <= ceiling - size for _, end in taken):
            offset = ceiling - size
        offsets[index] = offset
    return [offsets[index] for index in range(len(blocks))]
