"""Decides which checks a bundle gets, and runs them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

import numpy as np

from glowbridge import runtime
from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import GlowbridgeError
from glowbridge.core.progress import Progress
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.verify.budget import EmulatedBudget, calls_within_budget
from glowbridge.verify.comparison.noise import NoiseEstimator
from glowbridge.verify.inconclusive import (
    NO_VERIFY_HINT,
    USER_INPUTS,
    never_compared,
    why_inconclusive,
)
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sample, Sampler
from glowbridge.verify.localization.localizer import BuildRecipe, Localizer
from glowbridge.verify.quantized import LayerwiseChecker, localize_quantized
from glowbridge.verify.references.loading import (
    Reference,
    any_length_reference,
    original_reference,
    stateful_reference,
)
from glowbridge.verify.report import Check, Verification
from glowbridge.verify.single_calls import OutputVariation, check_calls
from glowbridge.verify.state.decoding import check_decoding
from glowbridge.verify.state.short_steps import check_short_steps
from glowbridge.verify.state.streams import (
    IllConditioned,
    check_consecutive_calls,
    check_long_run,
    check_steps,
)

_CALLS = 64
_STEPS = 256
_SHORT_STEP_SAMPLES = 10
_LAYERWISE_RUNS = 3  # A call runs the model three times, beside the statement.
_FURTHER_TRIES = 8  # under an emulator, where each has only a few calls


class Verifier:
    """One round of checks, with the references in the engine of `loaded`."""

    def __init__(
        self,
        bundle: runtime.Bundle,
        loaded: LoadedModel,
        budget: EmulatedBudget | None,
        progress: Progress,
        layerwise: LayerwiseChecker | None,
    ) -> None:
        self.layerwise = layerwise
        self._budget = budget
        self._bundle = bundle
        self.loaded = loaded
        self._progress = progress
        self._noise = NoiseEstimator(loaded)
        self._variation = OutputVariation()
        self._notes: list[str | None] = []
        progress("loading the reference")
        self._original = self._plain = original_reference(loaded)
        self._stateful = stateful_reference(loaded, self._original)
        if layerwise:
            self._original = layerwise.reference_for(self._original)
            self._stateful = (
                layerwise.reference_for(self._stateful) if loaded.lifted else self._original
            )

    def verify(self, inputs: Arrays | None, runner: str) -> Verification:
        self._notes += [self._original.note, self._stateful.note]
        checks, inconclusive = [], None
        for check in self._checks(inputs):
            checks.append(check)
            if check.failure or (inconclusive := why_inconclusive(check)):
                break
        last = checks[-1]
        reason: str | None
        if last.failure:
            reason = f"{last.name}, against {last.reference}: {last.failure}"
        else:
            inconclusive = inconclusive or never_compared(checks, self.loaded.outputs)
            reason = (
                inconclusive
                if inconclusive is None or last.name == USER_INPUTS
                else f"{inconclusive}. {NO_VERIFY_HINT}"
            )
        return Verification(
            status="failed" if reason else "passed",
            reason=reason,
            runner=runner,
            quantized=self.layerwise.report() if self.layerwise and not reason else None,
            checks=tuple(checks),
            warnings=() if reason else tuple(self._variation.warnings()),
            notes=tuple(dict.fromkeys(filter(None, self._notes))),
        )

    def with_fault_localized(self, failed: Verification, recipe: BuildRecipe) -> Verification:
        """With the stage and the layer that its last check's failure comes from."""
        check = failed.checks[-1]
        if check.failed_call is None:
            return failed
        self._progress("looking for the first layer that differs")
        reference = self._stateful if self.used_state(check) else self._original
        try:
            shipped = self._bundle.run(check.failed_call.arrays)
            if self.layerwise:
                fault = localize_quantized(
                    shipped, self.layerwise, reference, recipe, check.failed_call
                )
            else:
                localizer = Localizer(shipped, self.loaded, recipe, check.failed_call)
                fault = localizer.localize(reference, with_state=self.used_state(check))
        except (RunError, GlowbridgeError) as error:
            return failed.with_note(f"the failure could not be traced to a layer: {error}")
        return failed.model_copy(update={"fault": fault})

    def used_state(self, check: Check) -> bool:
        """Whether a check's reference was the one with the state exposed."""
        return check.reference != self._original.description

    def _checks(self, inputs: Arrays | None) -> Iterator[Check]:
        bundle, loaded, noise = self._bundle, self.loaded, self._noise
        network = loaded.network
        if inputs is not None:
            bundle.run(inputs)  # Arrays that don't fit are the user's mistake, not the bundle's.
            typed = {k: np.asarray(array, loaded.inputs[k][0]) for k, array in inputs.items()}
            reference = self._stateful if loaded.lifted & typed.keys() else self._original
            given = [Sample(USER_INPUTS, typed)]
            yield check_calls(USER_INPUTS, bundle, reference, given, noise, self._variation)

        count = self._calls(PATTERN_COUNT, max(_CALLS, Sampler(loaded).calls_to_cover_tables))
        runs = self._runs(self._with_example(Sampler(loaded).calls(count)), count)
        further = self._further_samples(count)
        while why_inconclusive(runs) and (samples := next(further, None)):
            tried = self._runs(samples, len(samples))
            runs = runs if why_inconclusive(tried) and tried.calls <= runs.calls else tried
        yield runs
        if self._variation.warnings() and (scaled := self._at_other_scales(count)):
            yield scaled
        if self.layerwise and (end_to_end := self.layerwise.end_to_end_check()):
            yield end_to_end
        if loaded.source.run_calls and not loaded.lifted and not self.layerwise:
            yield self._consecutive_calls()
        if not network.states:
            return

        count = self._calls(PATTERN_COUNT, _CALLS)
        drawn = self._with_progress(
            "state", Sampler(loaded, with_state=True, seed=1).calls(count), count
        )
        from_states = check_calls("runs from random states", bundle, self._stateful, drawn, noise)
        if inconclusive := why_inconclusive(from_states):
            # Not every array is a valid state. The stream has valid ones, and must compare all.
            self._notes.append(
                f"{inconclusive}. The stream of steps is the only check of other states"
            )
        else:
            yield from_states

        for stream in self._streams(self._calls(2 * PATTERN_COUNT, _STEPS)):
            if not why_inconclusive(stepped := self._steps(stream)):
                break
        yield stepped
        if (run_sequence := loaded.source.run_sequence) and (room := bundle.manifest.capacity):
            self._progress("verifying against one long run")
            stream = list(Sampler(loaded, seed=3).samples(min(self._calls(_CALLS, room), room)))
            yield check_decoding(bundle, run_sequence, self._stateful, stream, noise)
        if steps := bundle.manifest.steps:
            count = min(self._calls(PATTERN_COUNT, _SHORT_STEP_SAMPLES), len(stream))
            # The stream's inputs are of a kind that the model is known to take.
            drawn = self._with_progress(
                "short step", stream[:: len(stream) // count][:count], count
            )
            yield check_short_steps(bundle, steps, self._stateful, drawn, noise)
        if loaded.lifted and network.streamable:
            self._progress("verifying against one long run")
            if check := self._long_run(stream):
                yield check

    def _consecutive_calls(self) -> Check:
        self._progress("verifying against consecutive calls")
        for stream in self._streams(self._calls(2 * PATTERN_COUNT, _STEPS)):
            check = check_consecutive_calls(self._bundle, self._original, stream, self._noise)
            if not why_inconclusive(check):
                break
        return check

    def _runs(self, samples: Iterable[Sample], count: int, name: str | None = None) -> Check:
        name = name or ("runs after reset" if self.loaded.network.states else "runs")
        samples = self._with_progress("input", samples, count)
        return check_calls(
            name, self._bundle, self._original, samples, self._noise, self._variation
        )

    def _further_samples(self, count: int) -> Iterator[list[Sample]]:
        """Few inputs may suit a model that takes settings beside its data, or logarithms of it."""
        sampler = Sampler(self.loaded)
        if not self._budget:
            if count < _CALLS:
                yield [*sampler.samples(_CALLS)]
            yield [*sampler.rescaled(_CALLS)]
            return
        usable = filter(self._is_usable, chain(sampler.samples(_CALLS), sampler.rescaled(_CALLS)))
        for _ in range(_FURTHER_TRIES):
            yield [*islice(usable, count)]

    def _is_usable(self, sample: Sample) -> bool:
        """The reference tells this far sooner than an emulator would."""
        try:
            outputs = self._plain.run({**self.loaded.resets, **sample.arrays})
        except RunError:
            return False
        return all(not array.size or np.isfinite(array).any() for array in outputs.values())

    def _at_other_scales(self, count: int) -> Check | None:
        """Much smaller or larger inputs may move an output that is constant or saturated."""
        if not any(dtype.kind == "f" for dtype, _ in self.loaded.inputs.values()):
            return None
        count = min(count, 2 * PATTERN_COUNT)
        check = self._runs(Sampler(self.loaded).rescaled(count), count, "runs at other scales")
        return None if why_inconclusive(check) else check

    def _streams(self, count: int) -> Iterator[list[Sample]]:
        """The usual stream, then others for a model that it doesn't suit."""
        stream = list(Sampler(self.loaded, seed=2).steps(count))
        yield stream
        # One logarithm of a negative number or of zero spoils the state for good.
        stream = list(Sampler(self.loaded, seed=2).samples(count, max(count // PATTERN_COUNT, 1)))
        yield [sample.without_signs() for sample in stream]
        for example in self._with_example(()):
            arrays = {k: x for k, x in example.arrays.items() if k not in self.loaded.resets}
            yield [Sample(example.description, arrays)] * count

    def _steps(self, stream: list[Sample]) -> Check:
        samples = self._with_progress("step", stream, len(stream))
        return check_steps(self._bundle, self._stateful, samples, self._noise)

    def _long_run(self, stream: list[Sample]) -> Check | None:
        def against(reference: Reference) -> Check:
            return check_long_run(self._bundle, reference, self._stateful, stream, self._noise)

        cause = "it is fixed to the length of one step"
        try:
            if not self.layerwise:
                return against(self._original)
            cause = "a quantized model is compared layer by layer, at the compiled length"
        except IllConditioned:
            cause = "rounding noise swamps its result"
        except RunError:
            with suppress(RunError, IllConditioned):
                check = against(any_length_reference(self.loaded))
                if not check.failure:
                    return check
                # Its layers may count on the declared length, so this is no fault of the bundle.
                cause += ", and computes something else when given more"
        self._notes.append(f"the steps are not compared with one long run of the original: {cause}")
        return None

    def _calls(self, least: int, most: int) -> int:
        if self._budget:
            return self._budget.calls(
                most, runs=2 if self.layerwise and self.layerwise.probe else 1
            )
        runs = _LAYERWISE_RUNS if self.layerwise else 1
        return calls_within_budget(self.loaded.network, least, most, runs)

    def _with_example(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        layouts = self.loaded.inputs
        examples = self.loaded.to_bundle_layout(self.loaded.source.examples)
        fitting = {k: v for k, v in examples.items() if layouts.get(k) == (v.dtype, v.shape)}
        if fitting and fitting.keys() >= layouts.keys() - self.loaded.resets.keys():
            yield Sample("the example inputs", fitting)
        yield from samples

    def _with_progress(self, what: str, samples: Iterable[Sample], count: int) -> Iterator[Sample]:
        for number, sample in enumerate(samples, 1):
            self._progress(f"verifying {what} {min(number, count)}/{count}")
            yield sample
