"""Finds the primitives that each entry point runs.

They keep their order and their memory, so all entry points share one copy of the code and weights.
"""

from collections import defaultdict
from collections.abc import Iterable, Set

from glowbridge.backends.builtin.ir.primitives import CheckRange, Primitive
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import Buffer
from glowbridge.bundle.compiled import Status
from glowbridge.graph.lengths import lengths_in


def entry_points_of(program: Program) -> dict[Primitive, tuple[str, ...]]:
    """Return the names of the entry points that run each primitive, beside the plain one."""
    entry_points = program.network.entry_points
    owners = {output: name for name, outputs in entry_points.items() for output in outputs}
    found: dict[Primitive, tuple[str, ...]] = dict.fromkeys(program.primitives, ())
    for name in entry_points:
        wanted = {buffer for buffer in program.outputs if owners.get(str(buffer.name)) == name}
        given = {buffer for buffer in program.outputs if buffer.name in owners} - wanted
        for primitive in _Slicer(program, given).needed_for(wanted):
            found[primitive] += (name,)
    return found


class _Slicer:
    """Follows dependencies backward, as far as the inputs and the buffers that are `given`."""

    def __init__(self, program: Program, given: Set[Buffer]) -> None:
        primitives, self._lengths = program.primitives, program.lengths
        # An output's length is stored wherever it is known, so that store counts as a check.
        self._checks = [
            p for p in primitives if all(view.buffer.role == "length" for view in p.writes())
        ]
        self._writers: defaultdict[Buffer, list[Primitive]] = defaultdict(list)
        for primitive in primitives:
            for buffer in {view.buffer for view in primitive.writes()} - given:
                self._writers[buffer].append(primitive)

    def needed_for(self, outputs: Set[Buffer]) -> set[Primitive]:
        needed, sources = self._slice(p for buffer in outputs for p in self._writers[buffer])
        read = _reads(needed)
        # A check has no result to follow, but it can guard only work that has all of its sources.
        for check in self._checks:
            primitives, its_sources = self._slice([check])
            # Indices that follow from the lengths alone have no sources, and show by their readers.
            is_index = isinstance(check, CheckRange) and check.status == Status.INDEX_OUT_OF_RANGE
            is_foreign = is_index and not its_sources and _reads(primitives).isdisjoint(read)
            if its_sources <= sources and not is_foreign:
                needed |= primitives
        return needed

    def _sources(self, primitive: Primitive) -> set[Buffer]:
        """Return the buffers that it reads, including those of the computed lengths."""
        computed = (x for x in lengths_in(primitive.sizes()) if x.is_computed)
        return _reads([primitive]) | {self._lengths[length.extent] for length in computed}

    def _slice(self, last: Iterable[Primitive]) -> tuple[set[Primitive], set[Buffer]]:
        """Return these primitives with all that they depend on, and the buffers they start from."""
        pending = list(last)
        found = set(pending)
        read: set[Buffer] = set()
        while pending:
            buffers = self._sources(pending.pop())
            writers = {p for buffer in buffers - read for p in self._writers[buffer]} - found
            read |= buffers
            found |= writers
            pending += writers
        return found, {buffer for buffer in read if not self._writers[buffer]}


def _reads(primitives: Iterable[Primitive]) -> set[Buffer]:
    views = (view for primitive in primitives for view in primitive.reads())
    return {view.buffer for view in views if view.buffer.role not in ("constant", "iota")}
