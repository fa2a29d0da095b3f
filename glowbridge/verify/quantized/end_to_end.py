"""Compares the normalized model with an original that can't expose its quantized tensors.

Only the outputs can be compared, and each model rounds in its own way, so a single call may differ
by any amount. The check therefore uses the median error: a fault in the export or in normalizing
shows on most calls, and a flipped rounding does not. Where flips are that common, they also show in
the perturbed model, and widen the tolerance.
"""

from contextlib import suppress
from statistics import median_low

from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.verify.comparison.noise import NoiseEstimator
from glowbridge.verify.comparison.tolerance import MARGIN, TOLERANCE, relative_error
from glowbridge.verify.inputs.sampler import PATTERN_COUNT, Sampler
from glowbridge.verify.references.engines import open_normalized
from glowbridge.verify.references.loading import Reference, framework_reference
from glowbridge.verify.report import Check, OutputResult

# The tolerance for another framework or a fused operator, which has its own integer arithmetic in
# every layer.
_OTHER_ARITHMETIC = 0.05


def check_against_rounded(loaded: LoadedModel) -> Check:
    """Compare with the module whose recurrent layers round their state, as the bundle's don't."""
    run = loaded.source.run_rounded
    assert run is not None
    original = framework_reference("PyTorch", lambda arrays: run(arrays, False), loaded)
    rerounded = framework_reference("PyTorch", lambda arrays: run(arrays, True), loaded)
    check = check_end_to_end(loaded, original, rerounded)
    return check.model_copy(update={"name": "quantized recurrent layers, end to end"})


def check_end_to_end(
    loaded: LoadedModel, original: Reference, rerounded: Reference | None = None
) -> Check:
    """`rerounded` is the original with other roundings. Its usual distance widens the tolerance."""
    normalized = Reference("", open_normalized(loaded.network, loaded.engine).run)
    noise, calls, refusal = NoiseEstimator(loaded), 0, None
    errors: dict[str, list[float]] = {}
    noises: dict[str, float] = {}
    spreads: dict[str, list[float]] = {}
    for sample in Sampler(loaded, seed=4).samples(PATTERN_COUNT):
        arrays = {**loaded.resets, **sample.arrays}
        try:
            expected, actual = original.run(arrays), normalized.run(arrays)
            other = rerounded.run(arrays) if rerounded else expected
        except RunError as error:
            refusal = refusal or str(error)
            continue
        calls += 1
        perturbed = actual
        with suppress(RunError):
            perturbed = noise.run(normalized, arrays, perturbed=True)
        for name in expected.keys() & actual.keys():
            errors.setdefault(name, []).append(relative_error(actual[name], expected[name]))
            noises[name] = max(noises.get(name, 0), relative_error(perturbed[name], actual[name]))
            spreads.setdefault(name, []).append(relative_error(other[name], expected[name]))

    noises = {name: max(noises[name], median_low(found)) for name, found in spreads.items()}
    model = original.opened and original.opened.model
    is_standard = model and not any(entry.domain for entry in model.graph.node)
    least = TOLERANCE if is_standard else _OTHER_ARITHMETIC
    usual = {name: median_low(found) for name, found in sorted(errors.items())}
    wrong = (name for name, error in usual.items() if error > max(least, MARGIN * noises[name]))
    worst = next(wrong, None)
    return Check(
        name="the normalized model, end to end",
        reference=original.description,
        calls=calls,
        outputs=tuple(
            OutputResult(name=k, before_softmax=False, compared=calls, loosened=0, error=error)
            for k, error in usual.items()
        ),
        refusal=refusal,
        failure=worst
        and f"on most inputs, output {worst!r} has a relative error of {usual[worst]:.1e}",
    )
