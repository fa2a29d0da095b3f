"""Checks a language model's steps, which use a KV cache, against one long run without a cache."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import InputError
from glowbridge.graph.decoders import earlier_tokens
from glowbridge.graph.onnx_runtime.session import guarded
from glowbridge.runtime import Bundle
from glowbridge.verify.comparison.comparator import Comparator, Mismatch
from glowbridge.verify.comparison.noise import NoiseEstimator, StreamNoiseEstimator
from glowbridge.verify.inputs.sampler import Sampler
from glowbridge.verify.references.loading import Reference
from glowbridge.verify.report import Check

_SEQUENCE_AXIS = 1
# The numbers of tokens in consecutive steps, as far as the bundle's block and its cache allow.
_BLOCKS = (1, 1, 3, 1, 7, 2, 1, 1000, 1, 1, 13, 1, 5, 1, 30, 1)


def check_decoding(
    bundle: Bundle,
    run_sequence: Callable[[Arrays], Arrays],
    stateful: Reference,
    count: int,
    noise: NoiseEstimator,
) -> Check:
    """Feed tokens in `count` blocks of mixed lengths, and compare with `run_sequence` on them all.

    The cache starts full of NaNs, which show up if the bundle reads past the cache's length.
    """
    loaded, earlier = noise.loaded, earlier_tokens(noise.loaded.network)
    most = int(loaded.inputs[earlier][1][_SEQUENCE_AXIS]) + 1 if earlier else 1
    blocks = [*itertools.islice(_blocks(most, bundle.manifest.capacity or 0), count)]
    samples = [*Sampler(loaded, seed=3).samples(max(block.stop for block in blocks))]
    given = loaded.source.text and loaded.source.text.source
    fixed = {given.name: samples[0].arrays[given.name]} if given else {}  # an encoder's input
    [name] = loaded.inputs.keys() - {earlier, *fixed, *loaded.resets}
    tokens = np.concatenate([sample.arrays[name] for sample in samples], _SEQUENCE_AXIS)
    whole = guarded(run_sequence, {name: tokens, **fixed})
    original = Reference("transformers", run_sequence)
    comparator = Comparator("steps against one long run", original, loaded.network)
    stale = {s.input: np.full_like(s.reset, np.nan) for s in loaded.network.states if s.cache}
    for block in blocks:
        if block.start == 0:
            drift = StreamNoiseEstimator(noise, stateful, loaded.resets)
            bundle.reset()
        arrays = {name: tokens.take(block[-1:], _SEQUENCE_AXIS), **fixed}
        if earlier:
            arrays[earlier] = tokens[:, block.start : block.stop - 1]
        drift.record(arrays)
        expected = {key: array.take(block[-1:], _SEQUENCE_AXIS) for key, array in whole.items()}
        try:
            actual = bundle.step(arrays, **({} if block.start else stale))
            comparator.add(actual, expected, drift.trials)
        except (Mismatch, InputError) as error:
            return comparator.result(f"{error} (a step of {len(block)} after {block.start} tokens)")
    return comparator.result()


def _blocks(most: int, capacity: int) -> Iterator[range]:
    """Yield the positions of each step's tokens. They start from 0 again once the cache is full."""
    start = 0
    for size in itertools.cycle(_BLOCKS):
        stop = min(start + min(size, most), capacity)
        yield range(start, stop)
        start = stop % capacity
