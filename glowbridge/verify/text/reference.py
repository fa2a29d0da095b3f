"""What the original model makes of a text's ids.

A wrong guess about the model must not pass by being made twice. So the original gets the text at
its true length where it takes that, and a module is left to make its own masks and positions.
Where the length is fixed and the bundle claims to mask its padding, other tokens take its place.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from glowbridge.core.arrays import Arrays
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import guarded
from glowbridge.text.feeder import TokenBlock, strip_padding, unpadded_slices
from glowbridge.text.reference_model import ReferenceModel
from glowbridge.verify.comparison.noise import NoiseEstimator, StreamNoiseEstimator
from glowbridge.verify.comparison.tolerance import Trials
from glowbridge.verify.references.loading import Reference, original_reference, stateful_reference
from glowbridge.verify.text.tensor_calls import TensorCalls

_SEQUENCE_AXIS = 1  # of a decoder's tokens and logits


@dataclass(frozen=True)
class Expected:
    """The original's outputs, which may cover only the text's part of a call's."""

    parts: Arrays
    slots: TokenBlock
    measure: Callable[[], Trials]  # the noise of the call's whole outputs

    def aligned(self, outputs: Arrays) -> tuple[Arrays, Arrays]:
        """A call's outputs and the expected ones, in the call's shapes, with zeros off the text."""
        actual, wanted = {}, {}
        for name in (name for name in self.parts if name in outputs):
            whole, part = outputs[name], self.parts[name]
            places = unpadded_slices(whole, self.slots, part)
            actual[name], wanted[name] = np.zeros_like(whole), part
            actual[name][places] = whole[places]
            if whole[places].shape == part.shape:
                wanted[name] = np.zeros(whole.shape, part.dtype)
                wanted[name][places] = part
        return actual, wanted

    def trials(self) -> Trials:
        trials = self.measure()
        return None if trials is None else _AlignedTrials(self, trials)


@dataclass(frozen=True)
class _AlignedTrials:
    """Each trial runs only once it is looked at."""

    expected: Expected
    trials: Iterable[tuple[Arrays, Arrays]]

    def __iter__(self) -> Iterator[tuple[Arrays, Arrays]]:
        for plain, perturbed in self.trials:
            yield self.expected.aligned(plain)[0], self.expected.aligned(perturbed)[0]


class TextReference:
    def __init__(self, calls: TensorCalls, loaded: LoadedModel) -> None:
        self._calls, self._loaded, self._noise = calls, loaded, NoiseEstimator(loaded)
        self.reference = original_reference(loaded)
        self._original = ReferenceModel(loaded.network, lambda: self.reference.run)
        self._random = random.Random(0)

    def expected(self, ids: Sequence[int]) -> Expected | None:
        """None where the original can't take so many tokens, in one call or in several."""
        calls = self._calls.slots(ids)
        if self._calls.text.padding:
            return Expected(
                self._padded(ids, calls[0]), calls[0], partial(self._noise_of, calls[0])
            )
        outputs = self._last_block(ids, calls)
        return Expected(outputs, calls[-1], partial(self._drift_of, calls)) if outputs else None

    def run(self, slots: TokenBlock) -> Arrays:
        """Its outputs for the very inputs that the bundle gets."""
        return self._original.run({**self._loaded.resets, **self._calls.inputs(slots)})

    def _padded(self, ids: Sequence[int], slots: TokenBlock) -> Arrays:
        padding = self._calls.text.padding
        assert padding is not None
        if (padding.proof or len(ids) == len(slots.ids)) and (unpadded := self._unpadded(ids)):
            return unpadded
        if padding.proof != "masked":
            return self.run(slots)
        others = self._random.choices(ids, k=len(slots.ids) - len(ids))
        outputs = self.run(TokenBlock.padded(ids, others, padding.side))
        return {name: strip_padding(array, slots) for name, array in outputs.items()}

    def _last_block(self, ids: Sequence[int], calls: Sequence[TokenBlock]) -> Arrays | None:
        """From one run over the whole text or, failing that, from a run for each block."""
        axes, tokens, last = self._calls.axes, self._calls.text.tokens, len(calls[-1].ids)
        whole: Arrays | None = None
        if run_sequence := self._loaded.source.run_sequence:
            whole = guarded(run_sequence, {tokens: np.array([ids])})
            axes = dict.fromkeys(whole or (), _SEQUENCE_AXIS)
        elif len(calls) == 1 or axes.keys() >= {tokens, *self._calls.roles}:
            whole = self._unpadded(ids)
        places = range(len(ids) - last, len(ids))
        if whole and all(whole[k].shape[axes[k]] == len(ids) for k in whole.keys() & axes.keys()):
            return {k: x.take(places, axes[k]) if k in axes else x for k, x in whole.items()}
        if last < self._calls.feeder.length:
            return None
        state: Arrays = self._loaded.resets
        for slots in calls:
            outputs = self._stateful.run({**state, **self._calls.inputs(slots)})
            state = self._loaded.carry(outputs)
        return outputs

    def _unpadded(self, ids: Sequence[int]) -> Arrays | None:
        """At the true length, without each input that the module can supply itself."""
        inputs = {**self._loaded.resets, **self._calls.inputs(TokenBlock.of(ids))}
        outputs = self._original.try_run(inputs)
        for name in sorted(self._calls.roles.keys() - set(self._calls.text.stated)):
            fewer = {key: array for key, array in inputs.items() if key != name}
            if outputs and (without := self._original.try_run(fewer)):
                inputs, outputs = fewer, without
        # A bare `squeeze` drops the time axis of a single token.
        shapes = self._loaded.outputs
        fits = outputs and all(array.ndim == len(shapes[k][1]) for k, array in outputs.items())
        return outputs if fits else None

    def _noise_of(self, slots: TokenBlock) -> Trials:
        inputs = {**self._loaded.resets, **self._calls.inputs(slots)}
        return self._noise.of_call(self.reference, inputs, self.reference.run(inputs))

    def _drift_of(self, calls: Sequence[TokenBlock]) -> Trials:
        drift = StreamNoiseEstimator(self._noise, self._stateful, self._loaded.resets)
        for slots in calls:
            drift.record(self._calls.full_inputs(slots))
        return drift.trials()

    @cached_property
    def _stateful(self) -> Reference:
        return stateful_reference(self._loaded, self.reference)
