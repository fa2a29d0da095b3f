"""What the original model makes of a text's ids.

A wrong guess about the model must not pass by being made twice. So the original gets the text at
its true length where it takes that, and a module is left to make its own masks and positions.
Where the length is fixed and the bundle claims to mask its padding, other tokens take its place.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from glowbridge.bundle.manifest import Manifest
from glowbridge.network import Array
from glowbridge.sessions import attempt
from glowbridge.text.feeding import Feeder, Slots, text_part
from glowbridge.text.original import Original
from glowbridge.verify import references
from glowbridge.verify.compare import Trials
from glowbridge.verify.noise import Noise, StreamNoise
from glowbridge.verify.subject import Arrays, Subject

_SEQUENCE_AXIS = 1  # of a decoder's tokens and logits


@dataclass(frozen=True)
class Expected:
    outputs: Arrays
    part: Callable[[Arrays], Arrays]  # cuts a call's outputs down to what `outputs` covers
    trials: Callable[[], Trials]  # of whole outputs, for the noise


class TextCalls:
    """The calls that a bundle's manifest says a text takes."""

    def __init__(self, manifest: Manifest, subject: Subject) -> None:
        assert manifest.text is not None
        self.text, self.axes = manifest.text, subject.network.stream_axes
        self.roles = {k: role for k, role in self.text.roles.items() if role.kind != "encoder"}
        tensors = {tensor.name: tensor for tensor in manifest.inputs}
        self.feeder = Feeder(tensors, self.text.tokens, self.text.one_hot, self.axes)

    def slots(self, ids: Sequence[int]) -> list[Slots]:
        length, padding = self.feeder.length, self.text.padding
        if padding:
            return [Slots.padded(ids, [padding.token] * (length - len(ids)), padding.side)]
        return [Slots.of(ids[at : at + length], at) for at in range(0, len(ids), length)]

    def inputs(self, slots: Slots) -> dict[str, Array]:
        return self.feeder.inputs(slots, self.roles)

    def full_inputs(self, slots: Slots) -> dict[str, Array]:
        """For a call of the compiled length. A stream's outputs don't depend on later tokens."""
        filler = (0,) * (self.feeder.length - len(slots.ids))
        return self.inputs(Slots((*slots.ids, *filler), slots.text, slots.earlier))


class TextReference:
    def __init__(self, calls: TextCalls, subject: Subject) -> None:
        self._calls, self._subject, self._noise = calls, subject, Noise(subject)
        self.reference = references.original(subject)
        self._original = Original(subject.network, lambda: self.reference.run)
        self._random = random.Random(0)

    def expected(self, ids: Sequence[int]) -> Expected | None:
        """None where the original can't take so many tokens, in one call or in several."""
        calls = self._calls.slots(ids)
        return self._padded(ids, calls[0]) if self._calls.text.padding else self._whole(ids, calls)

    def as_fed(self, ids: Sequence[int]) -> Arrays:
        """Its outputs for the very inputs of a bundle that takes the text in one call."""
        return self._run(self._calls.slots(ids)[0])

    def _padded(self, ids: Sequence[int], slots: Slots) -> Expected:
        padding = self._calls.text.padding
        assert padding is not None

        def trials() -> Trials:
            inputs = {**self._subject.resets, **self._calls.inputs(slots)}
            return self._noise.of_call(self.reference, inputs, self.reference.run(inputs))

        is_whole = len(ids) == len(slots.ids)
        if (padding.proof or is_whole) and (alone := self._alone(ids)):
            return Expected(
                alone, lambda full: {k: text_part(full[k], slots, alone[k]) for k in alone}, trials
            )
        if padding.proof != "masked":
            return Expected(self._run(slots), lambda full: full, trials)

        def part(full: Arrays) -> Arrays:
            return {name: text_part(array, slots) for name, array in full.items()}

        others = self._random.choices(ids, k=len(slots.ids) - len(ids))
        return Expected(part(self._run(Slots.padded(ids, others, padding.side))), part, trials)

    def _whole(self, ids: Sequence[int], calls: Sequence[Slots]) -> Expected | None:
        axes, last = dict(self._calls.axes), len(calls[-1].ids)
        if run_sequence := self._subject.source.run_sequence:
            tokens = self._calls.text.tokens
            row = self._calls.inputs(calls[0])[tokens].repeat(len(ids), _SEQUENCE_AXIS)
            row[:] = ids
            outputs: Arrays | None = attempt(run_sequence, {tokens: row})
            axes = dict.fromkeys(outputs or (), _SEQUENCE_AXIS)
        elif len(calls) == 1 or axes.keys() >= {self._calls.text.tokens, *self._calls.roles}:
            outputs = self._alone(ids)
        else:
            outputs = None
        if outputs:
            outputs = _taken(outputs, axes, range(len(ids) - last, len(ids)))
        elif last == self._calls.feeder.length:
            outputs = self._stepped(calls)
        else:
            return None

        def trials() -> Trials:
            drift = StreamNoise(self._noise, self._stepping, self._subject.resets)
            for slots in calls:
                drift.record(self._calls.full_inputs(slots))
            return drift.trials()

        return Expected(outputs, lambda full: _taken(full, axes, range(last)), trials)

    def _alone(self, ids: Sequence[int]) -> Arrays | None:
        """At the true length, without each input that the module can supply itself."""
        inputs = {**self._subject.resets, **self._calls.inputs(Slots.of(ids))}
        outputs = self._original.run_if_able(inputs)
        for name in sorted(self._calls.roles.keys() - set(self._calls.text.stated)):
            fewer = {key: array for key, array in inputs.items() if key != name}
            if outputs and (without := self._original.run_if_able(fewer)):
                inputs, outputs = fewer, without
        # A bare `squeeze` drops the time axis of a single token.
        shapes = self._subject.outputs
        fits = outputs and all(array.ndim == len(shapes[k][1]) for k, array in outputs.items())
        return outputs if fits else None

    def _stepped(self, calls: Sequence[Slots]) -> Arrays:
        state: Arrays = self._subject.resets
        for slots in calls:
            outputs = self._stepping.run({**state, **self._calls.inputs(slots)})
            state = self._subject.carry(outputs)
        return outputs

    def _run(self, slots: Slots) -> Arrays:
        return self._original.run({**self._subject.resets, **self._calls.inputs(slots)})

    @cached_property
    def _stepping(self) -> references.Reference:
        return references.with_state(self._subject, self.reference)


def _taken(outputs: Arrays, axes: dict[str, int], places: range) -> Arrays:
    return {k: x.take(places, axes[k]) if k in axes else x for k, x in outputs.items()}
