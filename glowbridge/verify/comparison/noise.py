"""Measures how far rounding alone moves the model's outputs. It never looks at the bundle's.

A right bundle is nearly always within the plain tolerance, so nothing here runs until one isn't.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError, Session
from glowbridge.verify.comparison.perturbed_model import PERTURB, UNDEFINED, export_perturbed
from glowbridge.verify.comparison.tolerance import (
    MAX_TOLERANCE,
    Trials,
    has_diverged,
    relative_error,
)
from glowbridge.verify.references.engines import open_network
from glowbridge.verify.references.loading import Reference

# A tie falls the other way in half of the trials, and an output may hold thousands of ties.
_PERTURBED_TRIALS, _STREAM_TRIALS = 24, 8
_INPUT_TRIALS = 2
_SEED = 1


class _LazyTrials:
    """Trials that run when they are first looked at, and are remembered."""

    def __init__(self, trials: Iterator[tuple[Arrays, Arrays]]) -> None:
        self._trials = trials

    def __iter__(self) -> Iterator[tuple[Arrays, Arrays]]:
        self._trials, copy = itertools.tee(self._trials)
        return copy


class NoiseEstimator:
    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self._random = np.random.default_rng(_SEED)

    def of_call(self, reference: Reference, arrays: Arrays, expected: Arrays) -> Trials:
        if reference.layerwise_trials:
            return reference.layerwise_trials(arrays)
        plain = None
        with suppress(RunError):
            plain = self.run(reference, arrays, perturbed=False)

        def trials() -> Iterator[tuple[Arrays, Arrays]]:
            for _ in range(_PERTURBED_TRIALS):
                with suppress(RunError):
                    if plain is not None:
                        yield plain, self.run(reference, arrays, perturbed=True)
            for _ in range(_INPUT_TRIALS):
                with suppress(RunError):
                    yield expected, reference.run(self._moved_by_one_ulp(arrays))

        is_undefined = (
            plain and plain.get(UNDEFINED) and self._original_is_undefined_too(plain, expected)
        )
        return None if is_undefined else _LazyTrials(trials())

    def _original_is_undefined_too(self, plain: Arrays, expected: Arrays) -> bool:
        """Whether a NaN or an infinity in the twin is in the original too, as far as can be told.

        The twin is made from the normalized model, so a fault in that must not excuse itself.
        """
        floats = {name: array for name, array in expected.items() if array.dtype.kind == "f"}
        is_finite = all(np.isfinite(array).all() for array in floats.values())
        if not is_finite or self.loaded.source.kind == "tensorflow":  # Its layers may drop a NaN.
            return True
        return all(
            relative_error(plain[name], floats[name]) <= MAX_TOLERANCE
            for name in floats
            if name in plain
        )

    def run(self, reference: Reference, arrays: Arrays, *, perturbed: bool) -> Arrays:
        """Run the twin or, if ONNX Runtime can't load that, `reference`."""
        arrays = self._moved_by_one_ulp(arrays) if perturbed else arrays
        if self._perturbed_model is None:
            return reference.run(arrays)
        return self._perturbed_model.run({**arrays, PERTURB: np.array(perturbed, np.float32)})

    @cached_property
    def _perturbed_model(self) -> Session | None:
        own = self.loaded.network
        try:
            return open_network(own, lambda network: export_perturbed(network, network is not own))
        except RunError:
            return None

    def _moved_by_one_ulp(self, arrays: Arrays) -> dict[str, Array]:
        """Move each float by one unit in the last place. Whole numbers may be indices, and stay."""
        moved_arrays = dict(arrays)
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                towards = self._random.choice([-np.inf, np.inf], array.shape).astype(array.dtype)
                moved_arrays[name] = np.where(
                    array == array.round(), array, np.nextafter(array, towards)
                )
        return moved_arrays


class StreamNoiseEstimator:
    """The noise that grows in a stream: a plain run and shaken ones, each with its own state.

    A run catches up with the stream only when its trial is needed, since one often suffices.
    """

    def __init__(self, noise: NoiseEstimator, reference: Reference, start: Arrays) -> None:
        self.diverged = False  # whether rounding alone has led to quite another state
        self._noise, self._reference, self._start = noise, reference, start
        self._steps: list[Arrays] = []
        self._runs: dict[int, tuple[int, Arrays]] = {}  # the steps made, and the last outputs

    def record(self, arrays: Arrays) -> None:
        self._steps.append(arrays)

    def trials(self) -> Trials:
        """The trials of the step recorded last."""
        try:
            plain, _ = self._trial(1)
        except RunError:
            return []

        def trials() -> Iterator[tuple[Arrays, Arrays]]:
            with suppress(RunError):
                yield from map(self._trial, range(1, 1 + _STREAM_TRIALS))

        return None if plain.get(UNDEFINED) else _LazyTrials(trials())

    def _trial(self, number: int) -> tuple[Arrays, Arrays]:
        plain, perturbed = self._catch_up(0), self._catch_up(number)
        outputs = (state.output for state in self._noise.loaded.network.states if self._start)
        self.diverged |= any(has_diverged(plain[name], [perturbed[name]]) for name in outputs)
        return plain, perturbed

    def _catch_up(self, number: int) -> Arrays:
        made, outputs = self._runs.get(number, (0, {}))
        for arrays in self._steps[made:]:
            state = self._noise.loaded.carry(outputs) if made else self._start
            outputs = self._noise.run(self._reference, {**state, **arrays}, perturbed=number > 0)
            made += 1
            self._runs[number] = made, outputs
        return outputs
