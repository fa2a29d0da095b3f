"""Searches for the ways to cut a program into chains, from the fastest to the smallest.

For a limit on the bytes in use, dynamic programming finds the chains and bands that add the fewest
instructions. The bytes are estimates here, and the memory planner gives the true figure later.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from glowbridge.backends.builtin.ir import primitives as p
from glowbridge.backends.builtin.ir.calls import Call
from glowbridge.backends.builtin.ir.entry_points import entry_points_of
from glowbridge.backends.builtin.ir.program import Program
from glowbridge.backends.builtin.ir.views import Buffer
from glowbridge.backends.builtin.passes.rows import costs
from glowbridge.backends.builtin.passes.rows.chains import Chain, make_chain
from glowbridge.backends.builtin.passes.rows.layers import RowLayer, row_layers
from glowbridge.bundle.compiled import aligned
from glowbridge.options import BuildOptions

_MAX_LAYERS = 40  # in one chain
_MAX_BANDS = 1024  # of one layer
_MAX_EDGE_BANDS = 16  # Each band that reads padding has a call of its own in the code.
_NEXT_LIMIT = 0.93  # Each plan needs at most this share of the one before, or is the least.


@dataclass(frozen=True, eq=False)
class Segment:
    """The primitives from `start` to before `end`: a chain, or one that runs whole."""

    start: int
    end: int
    peak_bytes: int
    added_instructions: float = 0
    chain: Chain | None = None
    band: int = 0


class Search:
    """`calls` holds what each primitive becomes if it runs whole."""

    def __init__(
        self, program: Program, calls: Mapping[p.Primitive, Sequence[Call]], options: BuildOptions
    ) -> None:
        primitives, self._options = program.primitives, options
        self._layers = row_layers(primitives)
        self._entry_points = list(entry_points_of(program).values())
        self._lifetimes: dict[Buffer, range] = {}
        for index, primitive in enumerate(primitives):
            for buffer in _activations(primitive):
                start = self._lifetimes[buffer].start if buffer in self._lifetimes else index
                self._lifetimes[buffer] = range(start, index + 1)
        self._born: defaultdict[int, list[Buffer]] = defaultdict(list)
        changes = [0] * (len(primitives) + 1)
        for buffer, life in self._lifetimes.items():
            self._born[life.start].append(buffer)
            changes[life.start + 1] += aligned(buffer.nbytes)
            changes[life.stop] -= aligned(buffer.nbytes)
        self._crossing = list(accumulate(changes))  # the bytes that are live before each primitive
        self._scratch = [self._scratch_bytes(calls[each]) for each in primitives]
        self._whole = [
            Segment(i, i + 1, self._whole_bytes(i, calls[each][-1]))
            for i, each in enumerate(primitives)
        ]
        self._chains: dict[tuple[int, int], list[Segment]] = {}
        self._costs: dict[tuple[RowLayer, int], float] = {}

    def plans(self) -> Iterator[list[Segment]]:
        """Yield the chains of ever smaller plans."""
        peak = max((each.peak_bytes for each in self._whole), default=0)
        while peak:
            found = self._cheapest(int(peak * _NEXT_LIMIT)) or self._least(peak)
            if not found:
                return
            yield [each for each in found if each.chain]
            peak = max(each.peak_bytes for each in found)

    def _least(self, peak: int) -> list[Segment] | None:
        least = None
        while found := self._cheapest(peak - 1):
            least, peak = found, max(each.peak_bytes for each in found)
        return least

    def _cheapest(self, limit: int) -> list[Segment] | None:
        """Return the segments that add the fewest instructions, of those that keep to the limit."""
        if any(x.peak_bytes > limit and not self._layers[x.start] for x in self._whole):
            return None
        best: dict[int, tuple[float, Segment | None]] = {0: (0, None)}  # by where they end
        for start in range(len(self._whole)):
            for segment in self._segments_from(start, limit) if start in best else ():
                cost = best[start][0] + segment.added_instructions
                if segment.peak_bytes <= limit and cost < best.get(segment.end, (math.inf,))[0]:
                    best[segment.end] = cost, segment
        found, end = [], len(self._whole)
        while end in best and (last := best[end][1]):
            found.append(last)
            end = last.start
        return found[::-1]

    def _segments_from(self, start: int, limit: int) -> Iterator[Segment]:
        """Yield the segments that start here, but no chain that a shorter one would beat."""
        yield self._whole[start]
        crossing, is_needed = self._crossing, False

        def fits_whole(index: int) -> bool:
            return self._whole[index].peak_bytes <= limit

        if fits_whole(start) and crossing[start + 1] <= crossing[start]:
            return
        for end in range(start + 1, min(start + _MAX_LAYERS, len(self._whole)) + 1):
            last = end - 1
            if not self._layers[last] or self._entry_points[last] != self._entry_points[start]:
                return
            is_needed = is_needed or not fits_whole(last)
            is_too_long = fits_whole(last) and crossing[last] <= crossing[end]
            if is_needed and not is_too_long and crossing[end] < limit and last > start:
                if (start, end) not in self._chains:
                    self._chains[start, end] = list(self._chain_segments(start, end))
                yield from self._chains[start, end]

    def _chain_segments(self, start: int, end: int) -> Iterator[Segment]:
        """Yield the chain with each height of band that saves memory."""
        born = [buffer for index in range(start, end) for buffer in self._born[index]]
        private = {buffer for buffer in born if self._lifetimes[buffer].stop <= end}
        layers = [layer for layer in self._layers[start:end] if layer]
        if not (chain := make_chain(layers, private)):
            return
        totals = sum(aligned(layer.totals.buffer.nbytes) for layer in layers if layer.totals)
        whole = self._crossing[start] + sum(aligned(buffer.nbytes) for buffer in born) + totals
        most = max(each.peak_bytes for each in self._whole[start:end])
        rows = max(layer.rows for layer in layers)
        margin = max(sum(x.window.margins(x.input_rows, x.rows)) / x.window.stride for x in layers)
        for band in (1 << i for i in range(rows.bit_length() - 1)):
            if rows > band * _MAX_BANDS or margin > band * _MAX_EDGE_BANDS:
                continue
            segment = self._with_band(start, chain, band, whole)
            if segment.peak_bytes >= most:
                return
            yield segment

    def _with_band(self, start: int, chain: Chain, band: int, whole_bytes: int) -> Segment:
        """`whole_bytes` is what the chain would need without line buffers, apart from scratch."""
        carried, added, passing = whole_bytes, 0.0, []
        for index, layer in enumerate(chain.layers, start):
            if (layer, band) not in self._costs:
                self._costs[layer, band] = costs.added_by_bands(layer, band, self._options)
            added += self._costs[layer, band]
            fixed, for_all_rows = self._scratch[index]
            passing.append(fixed + for_all_rows * min(band + 2, layer.rows) // layer.rows)
        for buffer, lines in chain.line_buffers(band).items():
            size, slides = aligned(lines.size * buffer.dtype.itemsize), buffer.size / lines.distance
            carried += size * lines.is_carried - aligned(buffer.nbytes)
            for index in () if lines.is_carried else lines.users:
                passing[index] += size
            if lines.kept:
                moved = slides * lines.kept * buffer.dtype.itemsize
                added += costs.added_by_slides(moved, slides, self._options)
        return Segment(start, start + len(passing), carried + max(passing), added, chain, band)

    def _scratch_bytes(self, calls: Sequence[Call]) -> tuple[int, int]:
        """Return the scratch that any band needs, and the copies and padding that grow with it."""
        buffers = {view.buffer for call in calls for view in call.views()}
        own = (b for b in buffers if b.role == "activation" and b not in self._lifetimes)
        size = sum(aligned(buffer.nbytes) for buffer in own)
        return (0, size) if len(calls) > 1 or calls[-1].kernel == "micro_depthwise" else (size, 0)

    def _whole_bytes(self, index: int, call: Call) -> int:
        born, shared = self._born[index], 0
        if call.result and call.result.buffer in born:
            operands = [(view, 0) for view in call.may_overwrite]
            for view, distance in [*operands, *filter(None, [call.may_overlap])]:
                if self._lifetimes.get(view.buffer, range(0)).stop == index + 1:
                    overlap = aligned(call.result.buffer.nbytes) - aligned(distance)
                    shared = max(shared, min(overlap, aligned(view.buffer.nbytes)))
        new = sum(aligned(buffer.nbytes) for buffer in born)
        return self._crossing[index] + new + sum(self._scratch[index]) - shared


def _activations(primitive: p.Primitive) -> list[Buffer]:
    views = (*primitive.reads(), *primitive.writes())
    return [view.buffer for view in views if view.buffer.role == "activation"]
