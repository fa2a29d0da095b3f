"""Finds the run-time lengths at which the kernels' tiles fill up, for the manifest's plan."""

from bisect import bisect_left
from collections.abc import Sequence

from glowbridge.backends.builtin.ir.calls import Call
from glowbridge.graph.lengths import Length, lengths_in, size_at


def tile_edges(calls: Sequence[Call]) -> dict[str, tuple[int, ...]]:
    """Return the values of each of the caller's lengths that just fill a tile.

    They are those for the first tile of each size, and then those for the second and the last.
    """
    tiles = dict.fromkeys(tile for call in calls for tile in call.tiles)
    firsts = [(size, int(tile)) for size, tile in tiles]
    later = [(size, tile * n) for size, tile in firsts for n in (2, int(size) // tile)]
    edges: dict[str, dict[int, None]] = {}
    for size, full in (*firsts, *later):
        for length in lengths_in([size]):
            if not length.is_computed and (edge := _least_that_reaches(size, full, length)):
                edges.setdefault(length.name, {})[edge] = None
    return {name: tuple(values) for name, values in edges.items()}


def _least_that_reaches(size: int, goal: int, length: Length) -> int | None:
    """Return the least value of `length` at which `size` is `goal`, if the others are shortest."""
    others = {other.name: max(other.low, 1) for other in lengths_in([size])}
    values = range(length.low, length.high + 1)
    found = bisect_left(values, goal, key=lambda n: size_at(size, others | {length.name: n}))
    return values[found] if 0 < found < len(values) else None
