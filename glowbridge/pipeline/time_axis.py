"""Tests whether a recurrent model can be streamed, by running the original on a longer sequence.

The state should be carried between calls only if consecutive steps then equal one long run. An
export for one length can hide the time axis, or bake the length in as a constant, so the graph can
mislead in both directions. This runs right after normalizing, and corrects its decision.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from glowbridge.core.arrays import Arrays
from glowbridge.graph.loaded_model import LoadedModel
from glowbridge.graph.network import Network
from glowbridge.graph.onnx_runtime.session import RunError
from glowbridge.options import ModelOptions
from glowbridge.verify.comparison.tolerance import TOLERANCE, scaled_error
from glowbridge.verify.inputs.sampler import Sampler
from glowbridge.verify.references.engines import open_network
from glowbridge.verify.references.loading import any_length_reference, original_reference
from glowbridge.verify.state.streams import join_steps, split_long_run

_STEPS = 3  # The long run joins this many steps.
_MAX_GUESSES = 24  # At most this many time axes are tried, and as many sets of layers for each.
_MARGIN = 10  # One error is clearly above another when it is this many times as large.

_Axes = Mapping[str, int]


def with_time_axis_measured(
    loaded: LoadedModel, normalize: Callable[[ModelOptions], Network]
) -> LoadedModel:
    """Return the model, normalized again if running the original contradicts the graph."""
    options, network = loaded.options, loaded.network
    # A graph with run-time lengths has no length baked in, so it doesn't mislead.
    if options.time_axes is not None or network.lengths:
        return loaded
    if network.streamable and loaded.source.run_original and _steps_differ_from_long_run(loaded):
        options = replace(options, carry_state=options.carry_state or (), time_axes={})
        return replace(loaded, options=options, network=normalize(options))
    if options.kept_functions:  # Reading a bundle's model must not run the functions in it.
        return loaded
    if network.unlifted_layers and not network.states and options.carry_state is None:
        found = _search_state_to_lift(loaded, normalize)
        return found or replace(loaded, options=replace(options, time_axes={}))
    return loaded


def _steps_differ_from_long_run(loaded: LoadedModel) -> bool:
    """Whether the original accepts the joined steps, and clearly gives a different result."""
    axes = loaded.network.stream_axes
    original, steps = original_reference(loaded).run, _draw_steps(loaded, axes)
    try:
        expected = split_long_run(original(join_steps(steps, axes)), [{}] * _STEPS, loaded, axes)
        # A single call measures the error that rounding alone causes.
        rounding = _error_of_steps(loaded, steps[:1], [original({**loaded.resets, **steps[0]})])
        return _error_of_steps(loaded, steps, expected) > _MARGIN * max(TOLERANCE, 10 * rounding)
    except RunError:
        return False


def _search_state_to_lift(
    loaded: LoadedModel, normalize: Callable[[ModelOptions], Network]
) -> LoadedModel | None:
    """Lift the state of some recurrent layers, if exactly one choice of them matches a long run."""
    lengths = loaded.network.unlifted_layers
    alike = (tuple(k for k in lengths if lengths[k] == length) for length in lengths.values())
    choices = dict.fromkeys([tuple(lengths), *alike, *((name,) for name in lengths)])
    found: dict[tuple[str, ...], LoadedModel] = {}
    for axes, steps, expected in _causal_long_runs(loaded):
        for layers in itertools.islice(choices, _MAX_GUESSES):
            options = replace(loaded.options, carry_state=layers, time_axes=axes)
            lifted = replace(loaded, options=options, network=normalize(options))
            with suppress(RunError):
                if _error_of_steps(lifted, steps, expected) <= TOLERANCE:
                    found.setdefault(layers, lifted)
                    break
    # Prefer a layer that sees one position per call, which is useless unless it runs along time.
    single = [lifted for layers, lifted in found.items() if lengths[layers[0]] == 1]
    best = single or list(found.values())
    return best[0] if len(best) == 1 else None


def _causal_long_runs(
    loaded: LoadedModel,
) -> Iterator[tuple[_Axes, Sequence[Arrays], Sequence[Arrays]]]:
    """Find the time axes along which later steps depend on earlier ones, and not the reverse.

    Each result holds the axes, each step's inputs, and each step's slice of the long run's outputs.
    """
    try:
        is_framework = loaded.source.run_original is not None
        original = (original_reference if is_framework else any_length_reference)(loaded).run
    except RunError:
        return
    for given in itertools.islice(_input_axes(loaded), _MAX_GUESSES):
        steps = _draw_steps(loaded, given)
        try:
            whole = original(join_steps(steps, given))
            axes = {**given, **_output_axes(loaded, whole)}
            expected = split_long_run(whole, [{}] * _STEPS, loaded, axes)
            first, last = (_error(original(steps[at]), expected[at]) for at in (0, -1))
        except RunError:
            continue
        if first <= TOLERANCE and last > _MARGIN * TOLERANCE:
            yield axes, steps, expected


def _input_axes(loaded: LoadedModel) -> Iterator[_Axes]:
    """Yield guesses at the time axis: one axis of an input, and those of its size in the others."""
    shapes = {name: shape for name, (_, shape) in loaded.inputs.items()}
    for size in sorted({size for shape in shapes.values() for size in shape}):
        candidates = [
            [*(axis for axis in reversed(range(len(shape))) if shape[axis] == size), None]
            for shape in shapes.values()
        ]
        for picks in itertools.product(*candidates):
            if axes := {k: axis for k, axis in zip(shapes, picks, strict=True) if axis is not None}:
                yield axes


def _output_axes(loaded: LoadedModel, whole: Arrays) -> dict[str, int]:
    """Find each output's time axis, which is the one that grew in the long run."""
    return {
        name: axis
        for name, (_, shape) in loaded.outputs.items()
        for axis, (short, long) in enumerate(zip(shape, whole[name].shape, strict=False))
        if short != long
    }


def _draw_steps(loaded: LoadedModel, axes: _Axes) -> list[Arrays]:
    """Draw random inputs for a few steps. An input without a time axis is the same in all."""
    steps = [sample.arrays for sample in Sampler(loaded).samples(_STEPS, in_a_row=_STEPS)]
    steady = {name: array for name, array in steps[0].items() if name not in axes}
    return [{**loaded.resets, **step, **steady} for step in steps]


def _error_of_steps(
    loaded: LoadedModel, steps: Sequence[Arrays], expected: Sequence[Arrays]
) -> float:
    """Run the network step by step, carrying its state, and return the largest error."""
    session = open_network(loaded.network)
    state, errors = loaded.resets, []
    for inputs, wanted in zip(steps, expected, strict=True):
        outputs = session.run({**inputs, **state})
        state = loaded.carry(outputs)
        errors.append(_error(outputs, wanted))
    return max(errors)


def _error(actual: Arrays, expected: Arrays) -> float:
    return float(np.max([0, *(scaled_error(actual[k], array) for k, array in expected.items())]))
