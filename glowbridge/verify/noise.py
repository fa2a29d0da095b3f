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
from glowbridge.graph.onnx_runtime.session import Refused, Session
from glowbridge.verify.compare import LOOSEST, Trials, is_swamped, relative_error
from glowbridge.verify.engines import open_network
from glowbridge.verify.references import Reference
from glowbridge.verify.twin import SHAKE, UNDEFINED, export_twin

# A tie falls the other way in half of the trials, and an output may hold thousands of ties.
_TWIN_TRIALS, _STREAM_TRIALS = 24, 8
_NUDGED_TRIALS = 2
_SEED = 1


class _OnDemand:
    """Trials that run when they are first looked at, and are remembered."""

    def __init__(self, trials: Iterator[tuple[Arrays, Arrays]]) -> None:
        self._trials = trials

    def __iter__(self) -> Iterator[tuple[Arrays, Arrays]]:
        self._trials, copy = itertools.tee(self._trials)
        return copy


class Noise:
    def __init__(self, loaded: LoadedModel) -> None:
        self.loaded = loaded
        self._random = np.random.default_rng(_SEED)

    def of_call(self, reference: Reference, arrays: Arrays, expected: Arrays) -> Trials:
        if reference.guided_trials:
            return reference.guided_trials(arrays)
        plain = None
        with suppress(Refused):
            plain = self.run(reference, arrays, shaken=False)

        def trials() -> Iterator[tuple[Arrays, Arrays]]:
            for _ in range(_TWIN_TRIALS):
                with suppress(Refused):
                    if plain is not None:
                        yield plain, self.run(reference, arrays, shaken=True)
            for _ in range(_NUDGED_TRIALS):
                with suppress(Refused):
                    yield expected, reference.run(self._nudged(arrays))

        is_open = plain and plain.get(UNDEFINED) and self._is_the_models_own(plain, expected)
        return None if is_open else _OnDemand(trials())

    def _is_the_models_own(self, plain: Arrays, expected: Arrays) -> bool:
        """Whether a NaN or an infinity in the twin is in the original too, as far as can be told.

        The twin is made from the normalized model, so a fault in that must not excuse itself.
        """
        floats = {name: array for name, array in expected.items() if array.dtype.kind == "f"}
        is_finite = all(np.isfinite(array).all() for array in floats.values())
        if not is_finite or self.loaded.source.kind == "tensorflow":  # Its layers may drop a NaN.
            return True
        return all(
            relative_error(plain[name], floats[name]) <= LOOSEST for name in floats if name in plain
        )

    def run(self, reference: Reference, arrays: Arrays, *, shaken: bool) -> Arrays:
        """Run the twin or, if ONNX Runtime can't load that, `reference`."""
        arrays = self._nudged(arrays) if shaken else arrays
        if self._twin is None:
            return reference.run(arrays)
        return self._twin.run({**arrays, SHAKE: np.array(shaken, np.float32)})

    @cached_property
    def _twin(self) -> Session | None:
        own = self.loaded.network
        try:
            return open_network(own, lambda network: export_twin(network, network is not own))
        except Refused:
            return None

    def _nudged(self, arrays: Arrays) -> dict[str, Array]:
        """Move each float by one unit in the last place. Whole numbers may be indices, and stay."""
        nudged = dict(arrays)
        for name, array in arrays.items():
            if array.dtype.kind == "f":
                towards = self._random.choice([-np.inf, np.inf], array.shape).astype(array.dtype)
                nudged[name] = np.where(array == array.round(), array, np.nextafter(array, towards))
        return nudged


class StreamNoise:
    """The noise that grows in a stream: a plain run and shaken ones, each with its own state.

    A run catches up with the stream only when its trial is needed, since one often suffices.
    """

    def __init__(self, noise: Noise, reference: Reference, start: Arrays) -> None:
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
        except Refused:
            return []

        def trials() -> Iterator[tuple[Arrays, Arrays]]:
            with suppress(Refused):
                yield from map(self._trial, range(1, 1 + _STREAM_TRIALS))

        return None if plain.get(UNDEFINED) else _OnDemand(trials())

    def _trial(self, number: int) -> tuple[Arrays, Arrays]:
        plain, shaken = self._catch_up(0), self._catch_up(number)
        outputs = (state.output for state in self._noise.loaded.network.states if self._start)
        self.diverged |= any(is_swamped(plain[name], [shaken[name]]) for name in outputs)
        return plain, shaken

    def _catch_up(self, number: int) -> Arrays:
        made, outputs = self._runs.get(number, (0, {}))
        for arrays in self._steps[made:]:
            state = self._noise.loaded.carry(outputs) if made else self._start
            outputs = self._noise.run(self._reference, {**state, **arrays}, shaken=number > 0)
            made += 1
            self._runs[number] = made, outputs
        return outputs
