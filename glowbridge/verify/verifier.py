"""Runs a bundle's checks in order until one fails, and localizes the failure.

Its subclasses choose the checks: `call_verifier.py`, `state/verifier.py` and `streams/verifier.py`.
`driver.py` runs one `Verifier` for each reference engine that it tries.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from glowbridge import runtime
from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import GlowbridgeError
from glowbridge.core.progress import Progress
from glowbridge.core.strings import listing
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.verify.budget import EmulatedBudget, calls_within_budget
from glowbridge.verify.comparison.noise import NoiseEstimator
from glowbridge.verify.custom_ops import with_functions_tried
from glowbridge.verify.inconclusive import (
    GIVEN_INPUTS,
    always_empty,
    never_compared,
    why_inconclusive,
)
from glowbridge.verify.inputs.lengths import fits
from glowbridge.verify.inputs.sampler import Sample
from glowbridge.verify.localization.localizer import BuildRecipe, Localizer
from glowbridge.verify.quantized.layerwise import LayerwiseChecker
from glowbridge.verify.quantized.localization import QuantizedLocalizer
from glowbridge.verify.references import loading
from glowbridge.verify.report import NO_VERIFY_HINT, Check, Status, Verification
from glowbridge.verify.single_calls import OutputVariation

# A layer-by-layer call runs the model three times, and the integer reference too.
_LAYERWISE_RUNS = 3


class Verifier(ABC):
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
        self._original = with_functions_tried(self._original, loaded)
        self._stateful = (
            with_functions_tried(self._stateful, loaded) if loaded.lifted else self._original
        )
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
            shipped = call.repeat_on(self._bundle)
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

    @abstractmethod
    def _checks(self, inputs: Arrays | None) -> Iterator[Check]:
        """Run the checks one at a time. `inputs` are the user's own, if there are any."""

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
