"""Chooses the run-time lengths at which a bundle is verified."""

from collections.abc import Iterator, Mapping, Sequence

from numpy.random import Generator

from glowbridge.core.arrays import Array
from glowbridge.graph.lengths import Extent, lengths_in, lowest, size_at
from glowbridge.graph.loaded_model import Layout
from glowbridge.graph.network import Network, shape_of

# The bytes with which the memory beyond a run-time length is filled. The first makes every float a
# NaN. The second makes huge floats, which a maximum can't drop, and indices out of range.
NAN_BYTE, HUGE_BYTE = 0xFF, 0x7E


def random_lengths(network: Network, random: Generator) -> Iterator[dict[str, int]]:
    """Yield lengths for ever: first the longest, and then random ones, none of which is 0.

    The steps of a stream must join into one long run, so there only the time axis varies.
    """
    longest = {length.name: length.high for length in network.lengths}
    free = _values(network)
    for value in network.model.graph.inputs if network.streamable and network.states else ():
        time = network.stream_axes.get(str(value.name))
        for length in lengths_in(n for axis, n in enumerate(shape_of(value)) if axis != time):
            free.pop(length.name, None)
    yield longest
    while True:
        yield longest | {
            # Squaring favours short lengths, which are cheap and leave room for computed ones.
            name: max(values[int(len(values) * random.random() ** 2)], 1)
            for name, values in free.items()
        }


def edge_lengths(network: Network, tile_edges: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
    """Return the lengths at which faults are likeliest, with the most telling first.

    They are the shortest, the longest, those around each tile's edge, and then those around powers
    of two. Each length goes through these in its own order, so that a mix-up of two of them shows.
    """
    longest = {length.name: length.high for length in network.lengths}
    free = _values(network)
    shortest = {name: values[0] for name, values in free.items()}
    wanted = {name: _edges(values, tile_edges.get(name, ())) for name, values in free.items()}
    chosen = [shortest, longest]
    for turn in range(max(map(len, wanted.values()), default=0)):
        lengths: dict[str, int] = {}
        for number, (name, values) in enumerate(wanted.items()):
            lengths[name] = values[(turn + number) % len(values)]
        chosen.append(lengths)
    chosen += [shortest | {name: longest[name]} for name in free]
    return list({tuple(lengths.values()): lengths for lengths in chosen}.values())


def _edges(values: range, tile_edges: Sequence[int]) -> list[int]:
    powers = (2**power for power in range(1, values[-1].bit_length()))
    around = [edge + step for edge in (*tile_edges, *powers) for step in (1, -1, 0)]
    found = (n for n in (values[0] + 1, values[-1] - 1, *around) if n in values)
    return list(dict.fromkeys(found))


def _values(network: Network) -> dict[str, range]:
    return {length.name: range(length.low, length.high + 1) for length in network.lengths}


def value_at(size: int, lengths: Mapping[str, int]) -> int:
    """Return a size at the given lengths. A length that the model computes counts as its least."""
    if not isinstance(size, Extent):
        return size
    return size_at(size, {length.name: length.low for length in size.lengths} | dict(lengths))


def fits(array: Array, layout: Layout) -> bool:
    """Whether an array has an input's type, and a shape within its bounds."""
    dtype, shape = layout
    pairs = zip(array.shape, shape, strict=False)
    is_within = all(lowest(size) <= given <= size for given, size in pairs)
    return array.dtype == dtype and array.ndim == len(shape) and is_within


def describe(lengths: Mapping[str, int]) -> str:
    """Return the words that follow a sample's number in a message, such as " at seq=7"."""
    return " at " * bool(lengths) + ", ".join(f"{name}={n}" for name, n in lengths.items())
