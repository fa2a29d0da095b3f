"""Gives a bundle a signal in blocks of random sizes, and checks that a bad one changes nothing."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, repeat

import numpy as np

from glowbridge import runtime
from glowbridge.bundle.compiled import Status
from glowbridge.bundle.manifest import Manifest
from glowbridge.core.arrays import Arrays
from glowbridge.runtime.regions import RegionRunner
from glowbridge.runtime.streams import cut, length_of, run_signal, step_through, stream_of
from glowbridge.verify.lengths.refusals import with_regions

_FULL_EVERY = 4  # One signal in this many comes in full blocks.
_INTERRUPTED_STEPS = 3  # The steps of another signal that come before a reset.
_RESULTS = 8  # The most results of one signal that are compared under `--window`.


def block_sizes(manifest: Manifest, number: int) -> Iterator[int]:
    """Yield the sizes of the blocks of the signal with this number, without end.

    Short blocks are as likely as long ones, and the shortest and the longest are common.
    """
    multiple, most = stream_of(manifest).multiple, manifest.largest_block
    if number % _FULL_EVERY == _FULL_EVERY - 1:
        yield from repeat(most)
    random, count = np.random.default_rng(number), most // multiple
    while True:
        choices = 1, count, round(count ** random.random()), 1 + int(count * random.random())
        yield multiple * choices[random.integers(len(choices))]


@dataclass(frozen=True)
class Feed:
    """A signal, and the way in which a bundle gets it."""

    signal: Arrays
    number: int  # It chooses the sizes of the blocks.
    earlier: Arrays | None  # A reset cuts this signal short first.

    def results(self, bundle: runtime.Bundle) -> dict[int, tuple[Arrays, Arrays]]:
        """Return the results to compare, each after its inputs, by where those inputs end."""
        manifest, signal = bundle.manifest, self.signal
        if self.earlier is not None:
            stop = min(
                length_of(manifest, self.earlier), _INTERRUPTED_STEPS * manifest.largest_block
            )
            bundle.reset()
            step_through(bundle, cut(manifest, self.earlier, 0, stop), block_sizes(manifest, 0))
        sizes, window = block_sizes(manifest, self.number), stream_of(manifest).window
        if window is None:
            return {length_of(manifest, signal): (signal, run_signal(bundle, signal, sizes))}
        bundle.reset()
        results = step_through(bundle, signal, sizes)
        ends = [end for end in results if end >= window]
        chosen = [ends[at] for at in np.linspace(0, len(ends) - 1, _RESULTS, dtype=int) if ends]
        return {end: (cut(manifest, signal, end - window, end), results[end]) for end in chosen}

    def result_at(self, end: int, bundle: runtime.Bundle) -> Arrays:
        return self.results(bundle)[end][1]

    def describe(self, manifest: Manifest, end: int) -> str:
        sizes = ", ".join(map(str, islice(block_sizes(manifest, self.number), 5)))
        place = f"at position {end}, " if stream_of(manifest).window else ""
        return f"{place}in blocks of {sizes} and so on"


def stream_refusal_difference(bundle: runtime.Bundle) -> str | None:
    """Describe the first step that should fail and leave the history alone, but doesn't."""
    runner = with_regions(bundle)._runner
    assert isinstance(runner, RegionRunner)
    multiple, most = stream_of(bundle.manifest).multiple, bundle.manifest.largest_block

    def mishandled(length: int, wanted: Status, when: str) -> str | None:
        before = zlib.crc32(runner.mutable.data)
        if (status := runner.step_at(length)) != wanted:
            return f"{when}, a step of {length} returns {status} and not GLOWBRIDGE_{wanted.name}"
        has_written = before != zlib.crc32(runner.mutable.data)
        return f"{when}, a step of {length} writes before it fails" if has_written else None

    runner.reset()
    for length in (0, -multiple, most + multiple, *[multiple + 1] * (multiple > 1)):
        if difference := mishandled(length, Status.BAD_LENGTH, "after a reset"):
            return difference
    runner.flush()
    difference = mishandled(multiple, Status.NOT_RESET, "after a flush")
    runner.reset()
    return difference
