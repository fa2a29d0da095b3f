"""Finds the primitives that each entry point runs.

They keep their order and their memory, so all entry points share one copy of the code and weights.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

from glowbridge.backends.builtin.ir.primitives import Primitive
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import Buffer


def entry_points_of(program: Program) -> dict[Primitive, tuple[str, ...]]:
    """Return the names of the entry points that run each primitive, beside the plain one."""
    entry_points = program.network.entry_points
    owners = {output: name for name, outputs in entry_points.items() for output in outputs}
    found: dict[Primitive, tuple[str, ...]] = dict.fromkeys(program.primitives, ())
    for name in entry_points:
        wanted = {buffer for buffer in program.outputs if owners.get(str(buffer.name)) == name}
        given = {buffer for buffer in program.outputs if buffer.name in owners} - wanted
        for primitive in _Slicer(program.primitives, given).needed_for(wanted):
            found[primitive] += (name,)
    return found


class _Slicer:
    """Follows dependencies backward, as far as the inputs and the buffers that are `given`."""

    def __init__(self, primitives: Sequence[Primitive], given: Set[Buffer]) -> None:
        self._checks = [primitive for primitive in primitives if not primitive.writes()]
        self._writers: defaultdict[Buffer, list[Primitive]] = defaultdict(list)
        for primitive in primitives:
            for buffer in {view.buffer for view in primitive.writes()} - given:
                self._writers[buffer].append(primitive)

    def needed_for(self, outputs: Set[Buffer]) -> set[Primitive]:
        needed, sources = self._slice(p for buffer in outputs for p in self._writers[buffer])
        # A check has no result to follow, but it can guard only work that has all of its sources.
        for check in self._checks:
            primitives, its_sources = self._slice([check])
            if its_sources <= sources:
                needed |= primitives
        return needed

    def _slice(self, last: Iterable[Primitive]) -> tuple[set[Primitive], set[Buffer]]:
        """Return these primitives with all that they depend on, and the buffers they start from."""
        pending = list(last)
        found, read = set(pending), set()
        while pending:
            buffers = {view.buffer for view in pending.pop().reads() if not view.is_constant}
            writers = {p for buffer in buffers - read for p in self._writers[buffer]} - found
            read |= buffers
            found |= writers
            pending += writers
        return found, {buffer for buffer in read if not self._writers[buffer]}
