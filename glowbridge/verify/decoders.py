"""Checks a decoder's steps against one long run of the original, which has no cache."""

from collections.abc import Callable, Sequence

import numpy as np

from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import InputError
from glowbridge.graph.onnx_runtime.session import attempt
from glowbridge.runtime import Bundle
from glowbridge.verify.inputs import Sample
from glowbridge.verify.noise import Noise, StreamNoise
from glowbridge.verify.references import Reference
from glowbridge.verify.report import Check
from glowbridge.verify.tally import Mismatch, Tally

_SEQUENCE_AXIS = 1


def check_decoding(
    bundle: Bundle,
    run_sequence: Callable[[Arrays], Arrays],
    stepping: Reference,
    samples: Sequence[Sample],
    noise: Noise,
) -> Check:
    """The cache starts full of NaNs, which show if anything past its length is used."""
    loaded, steps = noise.loaded, [sample.arrays for sample in samples]
    joined = {key: np.concatenate([s[key] for s in steps], _SEQUENCE_AXIS) for key in steps[0]}
    whole = attempt(run_sequence, joined)
    original = Reference("transformers", run_sequence)
    tally = Tally("steps against one long run", original, loaded.network)
    drift = StreamNoise(noise, stepping, loaded.resets)
    stale = {s.input: np.full_like(s.reset, np.nan) for s in loaded.network.states if s.cache}
    bundle.reset()
    for index, arrays in enumerate(steps):
        drift.record(arrays)
        expected = {name: array.take([index], _SEQUENCE_AXIS) for name, array in whole.items()}
        try:
            tally.add(bundle.step(arrays, **({} if index else stale)), expected, drift.trials)
        except (Mismatch, InputError) as error:
            return tally.result(f"{error} (step {index + 1})")
    return tally.result()
