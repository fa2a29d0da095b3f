"""Computes the original model's outputs for a text's token ids.

If the compiler guessed wrongly how to feed the model, the reference must not repeat the guess. So
the original gets the text unpadded where it accepts that, and a PyTorch module makes its own masks
and positions. Where the length is fixed and the bundle claims to mask its padding, the original
gets other tokens as padding.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from glowbridge.core.arrays import Arrays
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import guarded
from glowbridge.text.feeder import TokenBlock, strip_padding, unpadded_slices
from glowbridge.text.reference_model import ReferenceModel
from glowbridge.verify.comparison.noise import LazyTrials, NoiseEstimator, StreamNoiseEstimator
from glowbridge.verify.comparison.tolerance import Trials
from glowbridge.verify.references.loading import Reference, original_reference, stateful_reference
from glowbridge.verify.text.tensor_calls import TensorCalls

_SEQUENCE_AXIS = 1  # This is the time axis of a decoder's tokens and logits.


@dataclass(frozen=True)
class Expected:
    """The original's outputs for a text, which may cover only the unpadded part of the bundle's."""

    parts: Arrays
    block: TokenBlock
    measure: Callable[[], Trials]  # Measures the rounding noise of the whole, padded outputs.

    def aligned(self, outputs: Arrays) -> tuple[Arrays, Arrays]:
        """Return a call's outputs and the expected ones, both in the call's shapes with zero
        padding.
        """
        actual, wanted = {}, {}
        for name in (name for name in self.parts if name in outputs):
            whole, part = outputs[name], self.parts[name]
            places = unpadded_slices(whole, self.block, part)
            actual[name], wanted[name] = np.zeros_like(whole), part
            actual[name][places] = whole[places]
            if whole[places].shape == part.shape:
                wanted[name] = np.zeros(whole.shape, part.dtype)
                wanted[name][places] = part
        return actual, wanted

    def trials(self) -> Trials:
        if (trials := self.measure()) is None:
            return None
        return LazyTrials((self.aligned(one)[0], self.aligned(other)[0]) for one, other in trials)


class TextReference:
    """Runs the original model on token ids."""

    def __init__(self, calls: TensorCalls, loaded: LoadedModel) -> None:
        self._calls, self._loaded, self._noise = calls, loaded, NoiseEstimator(loaded)
        self.reference = original_reference(loaded)
        self._original = ReferenceModel(loaded.network, lambda: self.reference.run)
        self._random = random.Random(0)

    def expected(self, ids: Sequence[int]) -> Expected | None:
        """The outputs for `ids`, or None if the original can't take so many in any way."""
        calls = self._calls.blocks(ids)
        if self._calls.text.padding:
            parts = self._padded(ids, calls[0])
            return Expected(parts, calls[0], partial(self._noise_of, calls[0]))
        if self._calls.text.shortest is not None and (parts := self._unpadded(ids) or {}):
            return Expected(parts, calls[0], partial(self._noise_of, calls[0]))
        outputs = self._last_block(ids, calls)
        return Expected(outputs, calls[-1], partial(self._drift_of, ids)) if outputs else None

    def expected_for_block(self, block: TokenBlock) -> Expected:
        """The outputs for the inputs that the bundle gets, without those for any padding."""
        parts = {name: strip_padding(array, block) for name, array in self.run(block).items()}
        return Expected(parts, block, partial(self._noise_of, block))

    def run(self, block: TokenBlock) -> Arrays:
        """The original's outputs for exactly the inputs that the bundle gets."""
        return self._original.run({**self._loaded.resets, **self._calls.inputs(block)})

    def _padded(self, ids: Sequence[int], block: TokenBlock) -> Arrays:
        padding = self._calls.text.padding
        assert padding is not None
        if (padding.proof or len(ids) == len(block.ids)) and (unpadded := self._unpadded(ids)):
            return unpadded
        if padding.proof != "masked":
            return self.run(block)
        others = self._random.choices(ids, k=len(block.ids) - len(ids))
        outputs = self.run(TokenBlock.padded(ids, others, padding.side))
        return {name: strip_padding(array, block) for name, array in outputs.items()}

    def _last_block(self, ids: Sequence[int], calls: Sequence[TokenBlock]) -> Arrays | None:
        """The last block's outputs, from one run over the whole text or else one run for each
        block.
        """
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
        for block in calls:
            outputs = self._stateful.run({**state, **self._calls.inputs(block)})
            state = self._loaded.carry(outputs)
        return outputs

    def _unpadded(self, ids: Sequence[int]) -> Arrays | None:
        """Run the text at its true length, leaving out each input that the module can supply
        itself.
        """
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

    def _noise_of(self, block: TokenBlock) -> Trials:
        inputs = {**self._loaded.resets, **self._calls.inputs(block)}
        return self._noise.of_call(self.reference, inputs, self.reference.run(inputs))

    def _drift_of(self, ids: Sequence[int]) -> Trials:
        drift = StreamNoiseEstimator(self._noise, self._stateful, self._loaded.resets)
        for inputs in self._calls.steps(ids):
            drift.record(inputs)
        return drift.trials()

    @cached_property
    def _stateful(self) -> Reference:
        return stateful_reference(self._loaded, self.reference)
