"""Works out when each layer of a chain computes which rows, and how large its line buffers are.

Every layer computes `band` rows at a time, once in its `period` of steps. A layer after a stride of
2 has twice the period of the one before. Its band `n` runs at step `n * period`, and starts at row
`n * band + lead`, where `n` may be negative. The leads are just large enough that each row is ready
when it is read, so no row is computed twice.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fractions import Fraction

from glowbridge.backends.builtin.ir.primitives import IntegerConvolution
from glowbridge.backends.builtin.ir.views import Buffer
from glowbridge.backends.builtin.passes.rows.layers import Access, RowLayer

_SLACK = 16  # The integer kernels may read this many elements past their input's last one.

_User = tuple[int, Access]  # a layer's index in the chain, and how it touches a buffer


@dataclass(frozen=True)
class LineBuffer:
    """The part of a tensor that is in memory, in elements.

    After step 0, it holds the tensor from `first` on. It slides by `distance` after every `period`
    steps, and `kept` of its elements are still needed then.
    """

    first: int
    size: int
    period: int
    distance: int
    kept: int
    is_carried: bool  # If not, each band is read in the step that writes it.
    users: range  # from its first layer to its last


@dataclass(frozen=True)
class Chain:
    """Consecutive layers that can run depth first."""

    layers: Sequence[RowLayer]
    periods: Sequence[int]
    users: dict[Buffer, list[_User]]  # for each buffer that the chain writes
    private: Collection[Buffer]  # those of them that nothing else uses

    def leads(self, band: int) -> list[int]:
        """Return the row at which each layer's band 0 starts."""
        leads = [0] * len(self.layers)
        for index in reversed(range(len(self.layers))):
            needed = [
                (self._last_read(reader, read, index, leads[reader], band) - own.low) // own.pitch
                for own in self.layers[index].accesses
                if own.is_write
                for reader, read in self.users[own.buffer]
                if reader > index and not read.is_write
            ]
            leads[index] = max(needed) + 1 - band if needed else 0
        return leads

    def _last_read(self, reader: int, read: Access, writer: int, lead: int, band: int) -> int:
        """Return the last element that the writer must have reached with its band 0."""
        own, other = self.periods[reader], self.periods[writer]
        # A reader that runs more often goes on while the writer waits for its next turn.
        further = band * read.pitch * (other - math.gcd(own, other)) // own
        return (lead + band - 1) * read.pitch + read.high + further

    def line_buffers(self, band: int) -> dict[Buffer, LineBuffer]:
        """Return one for each private tensor, unless that would be as large as the tensor."""
        leads = self.leads(band)
        found = {buffer: self._line_buffer(buffer, leads, band) for buffer in self.private}
        return {buffer: lines for buffer, lines in found.items() if lines.size < buffer.size}

    def _line_buffer(self, buffer: Buffer, leads: Sequence[int], band: int) -> LineBuffer:
        users = self.users[buffer]
        periods = [self.periods[index] for index, _ in users]
        period = math.lcm(*periods)
        distance = period // periods[0] * band * users[0][1].pitch
        first = min((leads[index] + band) * x.pitch + x.low for index, x in users)
        ends = [((leads[index] + band - 1) * x.pitch + x.high + 1, x) for index, x in users]
        kept = max(max(end for end, x in ends if x.is_write) - first, 0)
        size = max(end for end, _ in ends) + distance - first
        if any(isinstance(self.layers[index].primitive, IntegerConvolution) for index, _ in users):
            size += _SLACK
        is_carried = kept > 0 or len(set(periods)) > 1
        span = range(users[0][0], users[-1][0] + 1)
        return LineBuffer(first, size, period, distance, kept, is_carried, span)


def make_chain(layers: Sequence[RowLayer], private: Collection[Buffer]) -> Chain | None:
    """Return None unless the layers are connected and can keep pace with each other.

    `private` holds the activations that no other layer uses.
    """
    written = {layer.primitive.out.buffer for layer in layers}
    pooled = {layer.primitive.out.buffer for layer in layers if layer.totals}
    users: defaultdict[Buffer, list[_User]] = defaultdict(list)
    for index, layer in enumerate(layers):
        if not written.isdisjoint(layer.needs_whole):
            return None
        for access in layer.accesses:
            if access.buffer in written:
                users[access.buffer].append((index, access))
    if not pooled.isdisjoint(users) or not (periods := _periods(layers, users)):
        return None
    return Chain(layers, periods, dict(users), [buffer for buffer in users if buffer in private])


def _periods(layers: Sequence[RowLayer], users: dict[Buffer, list[_User]]) -> list[int] | None:
    """Return the least periods with which all users of a tensor move through it equally fast."""
    periods, reached = {0: Fraction(1)}, [0]
    for index in reached:
        for own in layers[index].accesses:
            for other, access in users.get(own.buffer, ()):
                period = periods[index]
                if access.pitch != own.pitch:
                    period *= Fraction(access.pitch, own.pitch)
                if other not in periods:
                    periods[other] = period
                    reached.append(other)
                elif periods[other] != period:
                    return None
    if len(reached) < len(layers):
        return None
    scale = math.lcm(*(period.denominator for period in periods.values()))
    return [int(periods[index] * scale) for index in range(len(layers))]
