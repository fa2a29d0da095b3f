"""Checks steps that are shorter than the compiled length, which C callers make with `step_n`."""

from collections.abc import Iterable
from functools import partial
from itertools import cycle, pairwise

import numpy as np

from glowbridge.bundle.manifest import Steps
from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import InputError
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.runtime import Bundle
from glowbridge.verify.comparison.comparator import Comparator, Mismatch
from glowbridge.verify.comparison.noise import NoiseEstimator
from glowbridge.verify.inputs.sampler import Sample
from glowbridge.verify.references.loading import Reference
from glowbridge.verify.report import Check


def check_short_steps(
    bundle: Bundle,
    steps: Steps,
    reference: Reference,
    samples: Iterable[Sample],
    noise: NoiseEstimator,
) -> Check:
    """Cut each sample into short steps, and compare them with one call of the reference.

    Each piece starts from the state that the one before left, so that state is checked too.
    """
    comparator = Comparator("short steps", reference, noise.loaded.network)
    most = steps.most
    cuttings = [(1, most // 2), (most - 1,), (most // 3, most - 1), (1,), (2 * most // 3,)]
    for sample, cuts in zip(samples, cycle(cuttings), strict=False):
        arrays = {**noise.loaded.resets, **sample.arrays}
        pieces = [range(*ends) for ends in pairwise(sorted({0, *cuts, most}))]
        try:
            expected = reference.run(arrays)
            actual = _in_pieces(bundle, steps, sample.arrays, pieces)
            comparator.add(actual, expected, partial(noise.of_call, reference, arrays, expected))
        except RunError as refusal:
            comparator.skip(refusal)
        except (Mismatch, InputError) as error:
            return comparator.result(f"{error} (in steps of {[len(piece) for piece in pieces]})")
    return comparator.result()


def _in_pieces(bundle: Bundle, steps: Steps, arrays: Arrays, pieces: list[range]) -> Arrays:
    """Step through `arrays` piece by piece, and join the outputs along their time axes."""

    def cut(name: str, piece: range) -> Array:
        return arrays[name].take(piece, steps.axes[name]) if name in steps.axes else arrays[name]

    bundle.reset()
    results = [bundle.step({name: cut(name, piece) for name in arrays}) for piece in pieces]
    joined = {
        name: np.concatenate([result[name] for result in results], steps.axes[name])
        for name in results[-1].keys() & steps.axes.keys()
    }
    return {**results[-1], **joined}
