"""Chooses the blocks in which a signal is given, and checks that a bad one changes nothing."""

import zlib
from collections.abc import Iterator
from itertools import repeat

import numpy as np

from glowbridge import runtime
from glowbridge.bundle.compiled import Status
from glowbridge.bundle.manifest import Manifest
from glowbridge.runtime.regions import RegionRunner
from glowbridge.runtime.streams import stream_of
from glowbridge.verify.lengths.refusals import with_regions

_FULL_EVERY = 4  # One signal in this many comes in full blocks.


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
