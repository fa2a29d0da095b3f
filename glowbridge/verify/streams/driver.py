"""Chooses the lengths of signal at which a stream is compared with its original."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

from glowbridge.bundle.manifest import Manifest
from glowbridge.core.arrays import Arrays
from glowbridge.core.errors import InputError
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.runtime.inputs import calls_from_files
from glowbridge.runtime.streams import length_of
from glowbridge.verify.budget import EmulatedBudget
from glowbridge.verify.localization.localizer import BuildRecipe
from glowbridge.verify.report import Verification
from glowbridge.verify.streams.lengthening import at_length, without_stream

# A long signal spans this many receptive fields and this many full blocks.
_FIELDS, _BLOCKS = 3, 3

# Runs the checks against a whole-signal model, on seeded signals or on the one that is given.
# The recipe loads the whole-signal model that was compiled, at the same length.
RunChecks = Callable[[LoadedModel, BuildRecipe, EmulatedBudget | None, Arrays | None], Verification]


def verify_stream(
    manifest: Manifest,
    loaded: LoadedModel,
    recipe: BuildRecipe,
    budget: EmulatedBudget | None,
    inputs: Arrays | None,
    run_checks: RunChecks,
) -> Verification:
    """Compare on the user's signals, at the model's own length, and at a longer one if needed."""
    stream, whole = loaded.network.stream, without_stream(loaded)
    assert stream is not None
    results, warnings = [], []

    def check(
        model: LoadedModel, budget: EmulatedBudget | None, signal: Arrays | None
    ) -> Verification:
        @cache
        def compiled() -> LoadedModel:
            if (own := recipe.loaded()) is loaded:
                return model
            assert own.network.stream is not None
            name, axis = next(iter(stream.inputs.items()))
            length = model.inputs[name][1][axis]
            return at_length(without_stream(own), own.network.stream, length, recipe.normalize)

        return run_checks(model, replace(recipe, loaded=compiled), budget, signal)

    def rounds() -> Iterator[Verification]:
        for signal in calls_from_files(manifest, inputs).values() if inputs else ():
            length = length_of(manifest, signal)
            if stream.window and length < stream.window:
                raise InputError(f"a signal of {length} doesn't fill the window of {stream.window}")
            try:
                model = (
                    whole if stream.window else at_length(whole, stream, length, recipe.normalize)
                )
            except RunError as cause:
                raise InputError(
                    f"the model can't be run on a signal of {length} positions ({cause}); "
                    f"give one of {stream.signal}"
                ) from cause
            yield check(model, budget, signal)
        yield check(whole, budget, None)
        least = max(_FIELDS * stream.receptive_field, _BLOCKS * stream.block)
        if stream.window or stream.signal >= least:
            return
        length = -(-least // stream.signal) * stream.signal
        short = f"only signals of {stream.signal} positions were compared"
        if (longer := budget and budget.for_signals_of(length)) and longer.refusal:
            warnings.append(f"{short}, since longer ones take too long to emulate")
            return
        try:
            model = at_length(whole, stream, length, recipe.normalize)
        except RunError as cause:
            warnings.append(f"{short}, since the model is fixed to that length ({cause})")
            return
        yield check(model, longer, None)

    for result in rounds():
        results.append(result)
        if result.status != "passed":
            break
    warnings += [warning for result in results for warning in result.warnings]
    return results[-1].model_copy(
        update={
            "checks": tuple(check for result in results for check in result.checks),
            "notes": tuple(dict.fromkeys(note for result in results for note in result.notes)),
            "warnings": tuple(dict.fromkeys(warnings)),
        }
    )
