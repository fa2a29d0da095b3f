"""Checks that a stateful bundle carries its state correctly over many steps.

The steps are compared with a reference that is stepped alongside, with one long run of the original
over all the inputs, or with consecutive calls of a PyTorch module.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from glowbridge.core.arrays import Array, Arrays
from glowbridge.core.errors import InputError
from glowbridge.core.strings import format_shape
from glowbridge.graph.lengths import size_at
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.onnx_runtime.session import RunError, guarded
from glowbridge.runtime import Bundle
from glowbridge.runtime.lengths import lengths_of
from glowbridge.verify.comparison.comparator import Comparator, Mismatch
from glowbridge.verify.comparison.noise import NoiseEstimator, StreamNoiseEstimator
from glowbridge.verify.comparison.tolerance import Trials
from glowbridge.verify.inputs.sampler import Sample
from glowbridge.verify.lengths.computed import ComputedLengths
from glowbridge.verify.references.loading import Reference, feeds_of_original
from glowbridge.verify.report import Check
from glowbridge.verify.single_calls import OutputVariation

_STEPS_BETWEEN_RUNS = 16  # A plain `run` is inserted this often, to check that it carries nothing.


class IllConditioned(Exception):
    """The model amplifies rounding noise so much that nothing of a long run can be compared."""


def check_steps(
    bundle: Bundle,
    reference: Reference,
    samples: Iterable[Sample],
    noise: NoiseEstimator,
    variation: OutputVariation,
) -> Check:
    """Step the bundle alongside a reference that carries its own state.

    In a chaotic recurrence, rounding alone soon makes the two diverge. So when the states have
    drifted past the default tolerance, but no further than noise explains, the reference continues
    from the bundle's state. Every step is then still compared tightly, and a dropped update still
    shows. For a quantized model this happens at every step, since the least drift could flip a
    rounding. It does with a cache too, so that each step compares only the entries that it changed.
    """
    loaded = noise.loaded
    comparator = Comparator("a stream of steps", reference, loaded.network)
    carried = {state.output for state in loaded.network.states}
    has_cache = any(state.cache for state in loaded.network.states)
    state, layerwise_trials = loaded.resets, reference.layerwise_trials
    drift, computed = StreamNoiseEstimator(noise, reference, state), ComputedLengths(loaded)
    bundle.reset()
    for sample in samples:
        arrays = {**state, **sample.arrays}
        step = comparator.calls + 1
        try:
            computed.require_room(bundle, arrays)
            expected = reference.run(arrays)
            if not all(np.isfinite(expected[name]).all() for name in carried):
                raise RunError("its state is no longer finite")
            drift.record(sample.arrays)
            if step % _STEPS_BETWEEN_RUNS == 0:
                bundle.run(sample.arrays)  # A `run` between steps must leave the state unchanged.
            actual = bundle.step(sample.arrays)
            measure = partial(layerwise_trials, arrays) if layerwise_trials else drift.trials
            drifted = comparator.add(actual, expected, measure) & carried or layerwise_trials
        except RunError as refusal:
            comparator.skip(refusal)
            continue
        except (Mismatch, InputError) as error:
            if not (excuse := computed.excuse(error, arrays)):
                return comparator.failure(error, f"step {step}", arrays)
            comparator.retract(excuse)
            break  # The bundle's state may now differ from the reference's.
        if not sample.is_all_zeros:  # A delay line's output varies only after some steps.
            variation.add({name: x for name, x in expected.items() if name not in carried})
        state = loaded.carry(actual if drifted or has_cache else expected)
        if drifted or has_cache:
            drift = StreamNoiseEstimator(noise, reference, state)
    return comparator.result()


def check_long_run(
    bundle: Bundle,
    original: Reference,
    stateful: Reference,
    samples: Sequence[Sample],
    noise: NoiseEstimator,
) -> Check:
    """Compare steps with one run of the original on all their inputs, joined along time.

    Raises `RunError` if the original doesn't accept that length.
    """
    loaded = noise.loaded
    axes = loaded.network.stream_axes
    # An input without a time axis, such as a speaker's identity, holds for the whole run.
    steady = {name: array for name, array in samples[0].arrays.items() if name not in axes}
    steps = [{**sample.arrays, **steady} for sample in samples]
    whole = original.run({**loaded.resets, **join_steps(steps, axes)})
    expected = split_long_run(whole, [lengths_of(bundle.manifest, x) for x in steps], loaded, axes)
    comparator = Comparator("steps against one long run", original, loaded.network)
    advice = "; if this model is not meant to be run in pieces, pass --no-state"
    check = _compare_steps(bundle, comparator, stateful, steps, expected, noise, advice)
    if not check.failure and not all(output.compared for output in check.outputs):
        raise IllConditioned
    return check


def check_consecutive_calls(
    bundle: Bundle, original: Reference, samples: Sequence[Sample], noise: NoiseEstimator
) -> Check:
    """Compare steps with consecutive calls of a PyTorch module that keeps its own state.

    The other checks set the state tensors that glowbridge discovered, so they can't reveal one that
    it missed.
    """
    loaded, steps = noise.loaded, [sample.arrays for sample in samples]
    assert loaded.source.run_calls is not None
    comparator = Comparator("steps against consecutive calls", original, loaded.network)
    feeds = [feeds_of_original(loaded, {**loaded.resets, **arrays}) for arrays in steps]
    pairs = {state.input: state.output for state in loaded.network.states}
    try:
        expected = [*map(loaded.to_bundle_layout, guarded(loaded.source.run_calls, feeds, pairs))]
    except RunError as refusal:
        comparator.skip(refusal)
        expected = []
    return _compare_steps(bundle, comparator, original, steps[: len(expected)], expected, noise)


def _compare_steps(
    bundle: Bundle,
    comparator: Comparator,
    stateful: Reference,
    steps: Sequence[Arrays],
    expected: Sequence[Arrays],
    noise: NoiseEstimator,
    advice: str = "",
) -> Check:
    """Compare steps with precomputed results, until rounding alone makes the states diverge."""
    drift = StreamNoiseEstimator(noise, stateful, noise.loaded.resets)
    bundle.reset()
    for number, (arrays, wanted) in enumerate(zip(steps, expected, strict=True), 1):
        drift.record(arrays)
        try:
            comparator.add(bundle.step(arrays), wanted, partial(_until_diverged, drift))
        except (Mismatch, InputError) as error:
            return comparator.result(f"{error} (step {number}){advice}")
        if drift.diverged:
            break
    return comparator.result()


def _until_diverged(drift: StreamNoiseEstimator) -> Trials:
    trials = drift.trials()
    return None if drift.diverged else trials


def join_steps(steps: Sequence[Arrays], axes: Mapping[str, int]) -> dict[str, Array]:
    """Join the steps' inputs for one long run. One without a time axis keeps its first value."""
    return {
        name: np.concatenate([step[name] for step in steps], axes[name]) if name in axes else first
        for name, first in steps[0].items()
    }


def split_long_run(
    whole: Arrays,
    lengths: Sequence[Mapping[str, int]],
    loaded: LoadedModel,
    axes: Mapping[str, int],
) -> list[dict[str, Array]]:
    """Split a long run's outputs into steps. One without a time axis goes to the last step.

    `lengths` has the run-time lengths of each step.
    """
    steps: list[dict[str, Array]] = [{} for _ in lengths]
    for name, (_, shape) in loaded.outputs.items():
        if name not in whole:
            continue
        axis = axes.get(name)
        shapes = np.array([[size_at(size, each) for size in shape] for each in lengths], int)
        ends = shapes.cumsum(0)
        long_shape = tuple(
            int((ends if at == axis else shapes)[-1, at]) for at in range(len(shape))
        )
        if whole[name].shape != long_shape:
            raise RunError(f"its output {name!r} is then not {format_shape(long_shape)}")
        if axis is None:
            steps[-1][name] = whole[name]
        else:
            for step, piece in zip(
                steps, np.split(whole[name], ends[:-1, axis], axis), strict=True
            ):
                step[name] = piece
    return steps
