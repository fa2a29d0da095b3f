"""Chooses the run-time lengths at which a bundle is verified."""

import itertools
from collections.abc import Iterator, Mapping

from numpy.random import Generator

from glowbridge.core.arrays import Array
from glowbridge.graph.lengths import Extent, lowest, size_at
from glowbridge.graph.loaded_model import Layout
from glowbridge.graph.network import Network, shape_of


def random_lengths(network: Network, random: Generator) -> Iterator[dict[str, int]]:
    """Yield lengths for ever: first the longest, and then random ones, none of which is 0."""
    longest = {length.name: length.high for length in network.lengths}
    yield longest
    while True:
        yield longest | {
            name: int(random.integers(max(values[0], 1), values[-1], endpoint=True))
            for name, values in _free_lengths(network).items()
        }


def _free_lengths(network: Network) -> dict[str, range]:
    """The values of each length that can vary. A state's lengths are those of its reset value."""
    states = {state.input for state in network.states}
    shapes = (shape_of(value) for value in network.model.graph.inputs if value.name in states)
    pinned = set(itertools.chain(*shapes))
    return {n.name: range(n.low, n.high + 1) for n in network.lengths if n.extent not in pinned}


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
