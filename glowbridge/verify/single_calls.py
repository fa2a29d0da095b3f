"""The basic check: separate calls of `run`, each compared with the reference on the same input."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import InputError
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.runtime import Bundle
from glowbridge.verify.comparison.comparator import Comparator, Mismatch
from glowbridge.verify.comparison.noise import NoiseEstimator
from glowbridge.verify.comparison.tolerance import TOLERANCE, scaled_error
from glowbridge.verify.inputs.lengths import NAN_BYTE
from glowbridge.verify.inputs.sampler import Sample
from glowbridge.verify.lengths.computed import ComputedLengths
from glowbridge.verify.references.loading import Reference
from glowbridge.verify.report import Check


class OutputVariation:
    """Warns of outputs that are constant or saturated on every input, and so hide errors."""

    def __init__(self) -> None:
        self._first: dict[str, Array] = {}
        self._varying: set[str] = set()
        self._unsaturated: set[str] = set()

    def add(self, outputs: Arrays) -> None:
        for name, array in outputs.items():
            first = self._first.setdefault(name, array)
            if name not in self._varying and (
                not array.size or scaled_error(array, first) > TOLERANCE
            ):
                self._varying.add(name)
            if name not in self._unsaturated and (array.size == 0 or not _is_saturated(array)):
                self._unsaturated.add(name)

    def warnings(self) -> list[str]:
        return [
            f"output {name!r} is {'saturated' if name in self._varying else 'constant'} on every "
            "input tried, which can hide an error; try real data with `glowbridge verify --inputs`"
            for name in self._first
            if name not in self._varying or name not in self._unsaturated
        ]


def check_calls(
    name: str,
    bundle: Bundle,
    reference: Reference,
    samples: Iterable[Sample],
    noise: NoiseEstimator,
    variation: OutputVariation | None = None,
    fills: Sequence[int] = (NAN_BYTE,),
) -> Check:
    """Compare `run` after `reset` with the reference, on each sample that the reference takes.

    The bundle runs once for each of `fills`, with that byte beyond its run-time lengths.
    """
    resets, computed = noise.loaded.resets, ComputedLengths(noise.loaded)
    # A state such as a counter is always the same after a reset, so it gets no warning. Other
    # checks vary it.
    carried = {state.output for state in noise.loaded.network.states}
    comparator = Comparator(name, reference, noise.loaded.network)
    for sample in samples:
        arrays, fill = {**resets, **sample.arrays}, fills[0]
        try:
            computed.require_room(bundle, arrays)
            expected = reference.run(arrays)
            measure = partial(noise.of_call, reference, arrays, expected)
            for fill in fills:
                bundle.reset()
                bundle._fill_unused(fill)
                comparator.add(bundle.run(sample.arrays), expected, measure, sample.is_all_zeros)
            if resets.keys() - sample.arrays.keys() and len(fills) == 1:
                # Change the state, so that the next `reset` has something to undo. A check with
                # several fills is about lengths, and comes after one that has done this.
                bundle.step(sample.arrays)
        except RunError as refusal:
            comparator.skip(refusal)
            continue
        except (Mismatch, InputError) as error:
            if not (excuse := computed.excuse(error, arrays)):
                return comparator.failure(error, sample.description, arrays, fill)
            comparator.retract(excuse)
            continue
        if variation is not None and not sample.is_all_zeros:
            variation.add({key: array for key, array in expected.items() if key not in carried})
    return comparator.result()


def _is_saturated(array: Array) -> bool:
    """Whether every value is at a limit of a sigmoid, softmax or tanh, or of an 8-bit type."""
    if array.dtype in (np.int8, np.uint8):
        limits = np.iinfo(array.dtype)
        return bool(np.isin(array, (limits.min, limits.max)).all())
    if array.dtype.kind != "f":
        return False
    size = np.abs(array)
    return bool(((size <= TOLERANCE * min(size.max(), 1)) | (np.abs(size - 1) <= TOLERANCE)).all())
