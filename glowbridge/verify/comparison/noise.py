"""Measures the model's rounding noise: how far rounding alone moves its outputs.

Each trial runs the perturbed model (`perturbed_model.py`) with and without its perturbation. The
bundle's own outputs are never used, so a wrong bundle can't widen its tolerance. A right bundle is
nearly always within the default tolerance, so nothing here runs until one is not.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from glowbridge.core.arrays import Array, Arrays
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError, Session
from glowbridge.graph.weight_store import moved_to_disk
from glowbridge.verify.comparison import tolerance
from glowbridge.verify.comparison.perturbed_model import PERTURB, UNDEFINED, export_perturbed
from glowbridge.verify.comparison.tolerance import Trials
from glowbridge.verify.references.engines import open_network
from glowbridge.verify.references.loading import Reference

# Many trials are needed: a tie (a comparison or rounding that noise can flip) flips in only half of
# them, and an output may hold thousands of ties.
_PERTURBED_TRIALS, _STREAM_TRIALS = 24, 8
_INPUT_TRIALS = 2  # These run the reference itself, on inputs that are moved by one ULP.
_SEED = 1


class LazyTrials:
    """An iterable that runs each trial when it is first needed, and caches the result."""

    def __init__(self, trials: Iterator[tuple[Arrays, Arrays]]) -> None:
        self._trials = trials

    def __iter__(self) -> Iterator[tuple[Arrays, Arrays]]:
        self._trials, copy = itertools.tee(self._trials)
        return copy


class NoiseEstimator:
    """Measures the rounding noise of single calls of one model."""

    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self._random = np.random.default_rng(_SEED)

    def of_call(self, reference: Reference, arrays: Arrays, expected: Arrays) -> Trials:
        """The trials for one call, or None if ONNX leaves its result undefined."""
        if reference.layerwise_trials:
            return reference.layerwise_trials(arrays)
        plain = None
        with suppress(RunError):
            plain = self.run(reference, arrays, perturbed=False)

        def trials() -> Iterator[tuple[Arrays, Arrays]]:
            for _ in range(_PERTURBED_TRIALS):
                with suppress(RunError):
                    if plain is not None:
                        yield plain, moved_to_disk(self.run(reference, arrays, perturbed=True))
            for _ in range(_INPUT_TRIALS):
                with suppress(RunError):
                    yield expected, reference.run(self._moved_by_one_ulp(arrays))

        undefined = plain and plain.get(UNDEFINED) and self._original_agrees(plain, expected)
        return None if undefined else LazyTrials(trials())

    def _original_agrees(self, plain: Arrays, expected: Arrays) -> bool:
        """Whether a NaN or an infinity in the perturbed model also arises in the original.

        The perturbed model is made from the normalized one, so a fault in normalizing could
        otherwise excuse itself. The answer is inferred from the outputs, since the original's inner
        tensors are hidden.
        """
        floats = {name: array for name, array in expected.items() if array.dtype.kind == "f"}
        is_finite = all(np.isfinite(array).all() for array in floats.values())
        # TensorFlow's layers may drop a NaN.
        if not is_finite or self.loaded.source.kind == "tensorflow":
            return True
        return all(
            tolerance.relative_error(plain[name], floats[name]) <= tolerance.MAX_TOLERANCE
            for name in floats
            if name in plain
        )

    def run(self, reference: Reference, arrays: Arrays, *, perturbed: float) -> Arrays:
        """Run the perturbed model, or `reference` if ONNX Runtime can't load that.

        The injected noise is multiplied by `perturbed`, so false turns it off.
        """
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
        """Move each float by one ULP, except whole numbers, which may be indices.

        A cache is left alone: it is large, and the products that read it are perturbed anyway.
        """
        moved, caches = dict(arrays), {s.input for s in self.loaded.network.states if s.cache}
        for name, array in arrays.items():
            if array.dtype.kind == "f" and name not in caches:
                towards = self._random.choice([-np.inf, np.inf], array.shape).astype(array.dtype)
                moved[name] = np.where(array == array.round(), array, np.nextafter(array, towards))
        return moved


class StreamNoiseEstimator:
    """Measures the rounding noise that builds up in the state over a stream of steps.

    It keeps one plain run and several perturbed ones, each with its own state. A run catches up
    with the stream only when its trial is needed, since one trial is often enough.
    """

    def __init__(self, noise: NoiseEstimator, reference: Reference, start: Arrays) -> None:
        self.diverged = False  # True once rounding alone has led to a very different state.
        self._noise, self._reference, self._start = noise, reference, start
        self._steps: list[Arrays] = []
        # For each run, the number of steps that it has made and its last outputs.
        self._runs: dict[int, tuple[int, Arrays]] = {}

    def record(self, arrays: Arrays) -> None:
        self._steps.append(arrays)

    def trials(self) -> Trials:
        """The trials for the step that was recorded last."""
        try:
            plain, _ = self._trial(1)
        except RunError:
            return []

        def trials() -> Iterator[tuple[Arrays, Arrays]]:
            with suppress(RunError):
                yield from map(self._trial, range(1, 1 + _STREAM_TRIALS))

        return None if plain.get(UNDEFINED) else LazyTrials(trials())

    def _trial(self, number: int) -> tuple[Arrays, Arrays]:
        plain, perturbed = self._catch_up(0), self._catch_up(number)
        outputs = (state.output for state in self._noise.loaded.network.states if self._start)
        self.diverged |= any(
            tolerance.has_diverged(plain[name], [perturbed[name]]) for name in outputs
        )
        return plain, perturbed

    def _catch_up(self, number: int) -> Arrays:
        """Bring a run up to the last step, and return its outputs. Run 0 is the plain one."""
        made, outputs = self._runs.get(number, (0, {}))
        for arrays in self._steps[made:]:
            state = self._noise.loaded.carry(outputs) if made else self._start
            outputs = self._noise.run(self._reference, {**state, **arrays}, perturbed=number > 0)
            made += 1
            self._runs[number] = made, outputs
        return outputs
