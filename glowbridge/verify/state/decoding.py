"""Checks a language model's steps, which use a KV cache, against one long run without a cache."""

from collections.abc import Callable, Sequence

import numpy as np

from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import InputError
from glowbridge.graph.onnx_runtime.session import guarded
from glowbridge.runtime import Bundle
from glowbridge.verify.comparison.comparator import Comparator, Mismatch
from glowbridge.verify.comparison.noise import NoiseEstimator, StreamNoiseEstimator
from glowbridge.verify.inputs.sampler import Sample
from glowbridge.verify.references.loading import Reference
from glowbridge.verify.report import Check

_SEQUENCE_AXIS = 1


def check_decoding(
    bundle: Bundle,
    run_sequence: Callable[[Arrays], Arrays],
    stateful: Reference,
    samples: Sequence[Sample],
    noise: NoiseEstimator,
) -> Check:
    """Feed the samples one token at a time, and compare with `run_sequence` on all of them.

    The cache starts full of NaNs, which show up if the bundle reads past the cache's length.
    """
    loaded, steps = noise.loaded, [sample.arrays for sample in samples]
    joined = {key: np.concatenate([s[key] for s in steps], _SEQUENCE_AXIS) for key in steps[0]}
    whole = guarded(run_sequence, joined)
    original = Reference("transformers", run_sequence)
    comparator = Comparator("steps against one long run", original, loaded.network)
    drift = StreamNoiseEstimator(noise, stateful, loaded.resets)
    stale = {s.input: np.full_like(s.reset, np.nan) for s in loaded.network.states if s.cache}
    bundle.reset()
    for index, arrays in enumerate(steps):
        drift.record(arrays)
        expected = {name: array.take([index], _SEQUENCE_AXIS) for name, array in whole.items()}
        try:
            comparator.add(bundle.step(arrays, **({} if index else stale)), expected, drift.trials)
        except (Mismatch, InputError) as error:
            return comparator.result(f"{error} (step {index + 1})")
    return comparator.result()
