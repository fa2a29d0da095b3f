"""Chooses the checks that apply to a bundle, and runs them in order until one fails.

Every bundle gets single calls on seeded inputs. A stateful bundle also gets calls from random
states and the checks in `state/`, and one with run-time lengths gets calls at their edges.
`driver.py` runs one `Verifier` for each reference engine that it tries.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

import numpy as np

from glowbridge import runtime
from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import GlowbridgeError
from glowbridge.core.progress import Progress
from glowbridge.core.strings import listing
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.runtime.inputs import calls_from_files
from glowbridge.verify.budget import EmulatedBudget, calls_within_budget, lengths_within_budget
from glowbridge.verify.comparison.noise import NoiseEstimator
from glowbridge.verify.inconclusive import (
    GIVEN_INPUTS,
    always_empty,
    never_compared,
    why_inconclusive,
)
from glowbridge.verify.inputs.closing import with_closing_token
from glowbridge.verify.inputs.lengths import HUGE_BYTE, NAN_BYTE, edge_lengths, fits
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sample, Sampler
from glowbridge.verify.lengths.refusals import with_regions
from glowbridge.verify.localization.localizer import BuildRecipe, Localizer
from glowbridge.verify.quantized.end_to_end import check_against_rounded
from glowbridge.verify.quantized.layerwise import LayerwiseChecker
from glowbridge.verify.quantized.localization import QuantizedLocalizer
from glowbridge.verify.references import loading
from glowbridge.verify.report import NO_VERIFY_HINT, Check, Status, Verification
from glowbridge.verify.single_calls import OutputVariation, check_calls
from glowbridge.verify.state import streams
from glowbridge.verify.state.decoding import check_decoding
from glowbridge.verify.state.short_steps import check_short_steps

# These are the sizes of the checks, for a model that is cheap enough to run that often.
_CALLS = 64
_STEPS = 256
_SHORT_STEP_SAMPLES = 10
_FEWEST_WITH_ENCODER = 3
# The lengths that are tried cost as much as this many calls at the longest.
_LEAST_EDGE_CALLS, _MOST_EDGE_CALLS = 6, 128
# A layer-by-layer call runs the model three times, and the integer reference too.
_LAYERWISE_RUNS = 3
_FURTHER_TRIES = 8  # The number of retries under an emulator, where each has only a few calls.


class Verifier:
    """One round of checks, whose ONNX references run in `loaded.engine`."""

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
        self._original = self._plain = loading.original_reference(loaded)
        self._stateful = loading.stateful_reference(loaded, self._original)
        if layerwise:
            self._original = layerwise.reference_for(self._original)
            lifted = layerwise.reference_for(self._stateful) if loaded.lifted else None
            self._stateful = lifted or self._original

    def verify(self, inputs: Arrays | None, runner: str) -> Verification:
        """Run the checks until one fails or is inconclusive. `runner` is for the report."""
        self._notes += [self._original.note, self._stateful.note]
        checks, why_not = [], None
        for check in self._checks(inputs):
            checks.append(check)
            if check.failure or (why_not := why_inconclusive(check, may_be_empty=True)):
                break
        last, empty = checks[-1], always_empty(checks)
        excused = {*empty, *self.loaded.network.handed_on}
        results = [x.name for x in self._bundle.manifest.outputs if x.name not in excused]
        reason = why_not or never_compared(checks, results)
        if last.failure:
            reason = f"{last.name}, against {last.reference}: {last.failure}"
        elif reason and last.name != GIVEN_INPUTS:
            reason += f". {NO_VERIFY_HINT}"
        status: Status = "failed" if reason else "unverified" if empty else "passed"
        if status == "unverified":
            reason = (
                f"every input tried leaves {listing(map(repr, empty))} empty, in the bundle as in "
                "the reference, so no values there were compared; "
                "compare them on real data with `glowbridge verify DIR --inputs DATA`"
            )
        return Verification(
            status=status,
            reason=reason,
            runner=runner,
            quantized=self.layerwise.report() if self.layerwise and not reason else None,
            checks=tuple(checks),
            warnings=() if reason else tuple(self._variation.warnings()),
            notes=tuple(dict.fromkeys(filter(None, self._notes))),
        )

    def with_fault_localized(self, failed: Verification, recipe: BuildRecipe) -> Verification:
        """Add the stage and the layer that caused the last check to fail."""
        check = failed.checks[-1]
        if (call := check.failed_call) is None:
            return failed
        self._progress("looking for the first layer that differs")
        reference = self._stateful if self.used_state(check) else self._original
        try:
            self._bundle._fill_unused(call.fill)
            shipped = self._bundle.run(call.arrays)
            if self.layerwise:
                quantized = QuantizedLocalizer(self.layerwise, recipe, call)
                fault = quantized.localize(shipped, reference)
            else:
                localizer = Localizer(shipped, self.loaded, recipe, call)
                fault = localizer.localize(reference, with_state=self.used_state(check))
        except (RunError, GlowbridgeError) as error:
            return failed.with_note(f"the failure could not be traced to a layer: {error}")
        return failed.model_copy(update={"fault": fault})

    def used_state(self, check: Check) -> bool:
        """Whether a check's reference was the one with the state exposed."""
        return check.reference != self._original.description

    def _checks(self, inputs: Arrays | None) -> Iterator[Check]:
        bundle, loaded, noise = self._bundle, self.loaded, self._noise
        if inputs is not None:
            given = []
            for file, arrays in calls_from_files(bundle.manifest, inputs).items():
                # This raises if the user's arrays don't fit, which is no failure of the bundle.
                bundle.run(arrays)
                typed = {k: np.asarray(array, loaded.inputs[k][0]) for k, array in arrays.items()}
                given.append(Sample(file or GIVEN_INPUTS, typed))
            reference = self._stateful if loaded.lifted & typed.keys() else self._original
            yield check_calls(GIVEN_INPUTS, bundle, reference, given, noise, self._variation)

        count = self._calls(PATTERN_COUNT, max(_CALLS, Sampler(loaded).calls_to_cover_tables))
        runs = self._runs(self._with_example(Sampler(loaded).calls(count)), count)
        further = self._further_samples(count)
        if not why_inconclusive(runs, may_be_empty=True):  # Other scales may fill an empty output.
            further = iter([[*Sampler(loaded).rescaled(count)]] if always_empty([runs]) else [])
        while why_inconclusive(runs) and (samples := next(further, None)):
            tried = self._runs(samples, len(samples))
            runs = runs if why_inconclusive(tried) and tried.calls <= runs.calls else tried
        yield runs
        if loaded.network.lengths and (at_edges := self._at_edge_lengths()):
            yield at_edges
        if self._variation.warnings() and (scaled := self._at_other_scales(count)):
            yield scaled
        if self.layerwise and (end_to_end := self.layerwise.end_to_end_check()):
            yield end_to_end
        if loaded.source.run_rounded:
            yield check_against_rounded(loaded)
        if loaded.source.run_calls and not loaded.lifted and not self.layerwise:
            yield self._consecutive_calls()
        if not loaded.network.states:
            return

        # In an encoder-decoder, each of these calls repeats the encoder, which is checked already.
        least = _FEWEST_WITH_ENCODER if loaded.network.handed_on else PATTERN_COUNT
        count = self._calls(least, _CALLS)
        states = Sampler(loaded, with_state=True, seed=1).calls(count)
        drawn = self._with_progress("state", states, count)
        from_states = check_calls("runs from random states", bundle, self._stateful, drawn, noise)
        if why_not := why_inconclusive(from_states, may_be_empty=True):
            # A random array may not be a valid state. The stream of steps below reaches only valid
            # states, and that check must be conclusive.
            self._notes.append(f"{why_not}. The stream of steps is the only check of other states")
        else:
            yield from_states

        for stream in self._streams(self._calls(2 * least, _STEPS)):
            if not why_inconclusive(stepped := self._steps(stream)):
                break
        yield stepped
        if (run_sequence := loaded.source.run_sequence) and (room := bundle.manifest.capacity):
            self._progress("verifying against one long run")
            count = self._calls(2 * least, max(room, 2 * PATTERN_COUNT))
            yield check_decoding(bundle, run_sequence, self._stateful, count, noise)
        if steps := bundle.manifest.steps:
            count = min(self._calls(PATTERN_COUNT, _SHORT_STEP_SAMPLES), len(stream))
            # Reuse the stream's inputs, since the model is known to accept them.
            spread = stream[:: len(stream) // count][:count]
            drawn = self._with_progress("short step", spread, count)
            yield check_short_steps(bundle, steps, self._stateful, drawn, noise)
        if loaded.lifted and loaded.network.streamable:
            self._progress("verifying against one long run")
            if check := self._long_run(stream):
                yield check

    def _consecutive_calls(self) -> Check:
        self._progress("verifying against consecutive calls")
        for stream in self._streams(self._calls(2 * PATTERN_COUNT, _STEPS)):
            check = streams.check_consecutive_calls(
                self._bundle, self._original, stream, self._noise
            )
            if not why_inconclusive(check):
                break
        return check

    def _runs(self, samples: Iterable[Sample], count: int, name: str | None = None) -> Check:
        name = name or ("runs after reset" if self.loaded.network.states else "runs")
        drawn = self._with_progress("input", with_closing_token(samples, self._bundle), count)
        return check_calls(name, self._bundle, self._original, drawn, self._noise, self._variation)

    def _at_edge_lengths(self) -> Check | None:
        """Run at the shortest and longest lengths and around each tile's edge, amid garbage."""
        loaded, bundle = self.loaded, with_regions(self._bundle)
        wanted = edge_lengths(loaded.network, bundle.manifest.plan.tile_edges)
        share = self._calls(_LEAST_EDGE_CALLS, _MOST_EDGE_CALLS)
        chosen = lengths_within_budget(loaded.network, wanted, share)
        drawn = with_closing_token(Sampler(loaded, seed=4).at_lengths(chosen), bundle)
        samples = self._with_progress("length", drawn, len(chosen))
        name, fills = "runs at the edges of the lengths", (NAN_BYTE, HUGE_BYTE)
        check = check_calls(name, bundle, self._original, samples, self._noise, fills=fills)
        if why_not := why_inconclusive(check, may_be_empty=True):
            self._notes.append(f"{why_not}. Only random lengths were compared")
            return None
        if check.refusal:
            self._notes.append(f"{name}: some were not compared: {check.refusal}")
        return check

    def _further_samples(self, count: int) -> Iterator[list[Sample]]:
        """Yield more batches of samples, to try when the first batch was inconclusive.

        A model that takes settings beside its data, or logarithms of it, accepts few random inputs.
        """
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
        """Whether the reference gives finite outputs, which is quicker to try than the emulator."""
        try:
            outputs = self._plain.run({**self.loaded.resets, **sample.arrays})
        except RunError:
            return False
        return all(not array.size or np.isfinite(array).any() for array in outputs.values())

    def _at_other_scales(self, count: int) -> Check | None:
        """Try much smaller and larger inputs, which may move a constant or saturated output."""
        if not any(dtype.kind == "f" for dtype, _ in self.loaded.inputs.values()):
            return None
        count = min(count, 2 * PATTERN_COUNT)
        check = self._runs(Sampler(self.loaded).rescaled(count), count, "runs at other scales")
        return None if why_inconclusive(check) else check

    def _streams(self, count: int) -> Iterator[list[Sample]]:
        """Yield the usual stream of inputs, then fallbacks for a model that can't take it."""
        yield list(Sampler(self.loaded, seed=2).steps(count))
        # One logarithm of a negative number or of zero leaves a NaN or an infinity in the state
        # forever.
        stream = list(Sampler(self.loaded, seed=2).samples(count, max(count // PATTERN_COUNT, 1)))
        yield [sample.without_signs() for sample in stream]
        for example in self._with_example(()):
            arrays = {k: x for k, x in example.arrays.items() if k not in self.loaded.resets}
            yield [Sample(example.description, arrays)] * count

    def _steps(self, stream: list[Sample]) -> Check:
        samples = self._with_progress("step", stream, len(stream))
        return streams.check_steps(
            self._bundle, self._stateful, samples, self._noise, self._variation
        )

    def _long_run(self, stream: list[Sample]) -> Check | None:
        """Compare the steps with one long run of the original, or note why that can't be done."""

        def against(reference: loading.Reference) -> Check:
            return streams.check_long_run(
                self._bundle, reference, self._stateful, stream, self._noise
            )

        cause = "it is fixed to the length of one step"
        try:
            if not self.layerwise:
                return against(self._original)
            cause = "a quantized model is compared layer by layer, at the compiled length"
        except streams.IllConditioned:
            cause = "it is ill-conditioned, so its result is lost in rounding noise"
        except RunError:
            with suppress(RunError, streams.IllConditioned):
                check = against(loading.any_length_reference(self.loaded))
                if not check.failure:
                    return check
                # The model's layers may rely on the declared length, so the bundle is not to blame.
                cause += ", and computes something else when given more"
        self._notes.append(f"the steps are not compared with one long run of the original: {cause}")
        return None

    def _calls(self, least: int, most: int) -> int:
        """The number of calls that a check can afford."""
        if self._budget:
            runs = 2 if self.layerwise and self.layerwise.probe else 1
            return self._budget.calls(most, runs)
        runs = _LAYERWISE_RUNS if self.layerwise else 1
        return calls_within_budget(self.loaded.network, least, most, runs)

    def _with_example(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Yield the user's example inputs, if they fit the bundle, and then `samples`."""
        layouts = self.loaded.inputs
        examples = self.loaded.to_bundle_layout(self.loaded.source.examples)
        fitting = {k: v for k, v in examples.items() if k in layouts and fits(v, layouts[k])}
        if fitting and fitting.keys() >= layouts.keys() - self.loaded.resets.keys():
            yield Sample("the example inputs", fitting)
        yield from samples

    def _with_progress(self, what: str, samples: Iterable[Sample], count: int) -> Iterator[Sample]:
        for number, sample in enumerate(samples, 1):
            self._progress(f"verifying {what} {min(number, count)}/{count}")
            yield sample
