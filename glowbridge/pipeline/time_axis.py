"""Runs the original model on a longer sequence, to settle what its graph can't show.

An export for one length can hide the time axis, or bake the length in as a plain number. So the
graph can be wrong either way about whether steps equal one long run.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from glowbridge.network import Network
from glowbridge.options import ModelOptions
from glowbridge.sessions import Refused
from glowbridge.verify import Subject, references
from glowbridge.verify.compare import TOLERANCE, scaled_error
from glowbridge.verify.engines import open_network
from glowbridge.verify.inputs import Sampler
from glowbridge.verify.streams import join_steps, split_long_run
from glowbridge.verify.subject import Arrays

_STEPS = 3
_MOST_GUESSES = 24
_CLEARLY = 10  # One error is clearly above another when it is this many times as large.

_Axes = Mapping[str, int]


def with_time_axis_measured(
    subject: Subject, normalize: Callable[[ModelOptions], Network]
) -> Subject:
    """The subject, normalized again if running the original overturns what the graph showed."""
    options, network = subject.options, subject.network
    if options.time_axes is not None:
        return subject
    if network.streamable and subject.source.run_original and _is_refuted(subject):
        options = replace(options, carry_state=options.carry_state or (), time_axes={})
        return replace(subject, options=options, network=normalize(options))
    if network.unlifted_layers and not network.states and options.carry_state is None:
        found = _search(subject, normalize)
        return found or replace(subject, options=replace(options, time_axes={}))
    return subject


def _is_refuted(subject: Subject) -> bool:
    """Whether the original takes the steps joined, and clearly gives something else."""
    axes = subject.network.stream_axes
    original, steps = references.original(subject).run, _draw_steps(subject, axes)
    try:
        expected = split_long_run(original(join_steps(steps, axes)), _STEPS, subject, axes)
        # One call shows how far rounding alone parts the two.
        rounding = _error_of_steps(subject, steps[:1], [original({**subject.resets, **steps[0]})])
        return _error_of_steps(subject, steps, expected) > _CLEARLY * max(TOLERANCE, 10 * rounding)
    except Refused:
        return False


def _search(subject: Subject, normalize: Callable[[ModelOptions], Network]) -> Subject | None:
    """The subject with some layers' state lifted, if exactly one choice matches a long run."""
    lengths = subject.network.unlifted_layers
    alike = (tuple(k for k in lengths if lengths[k] == length) for length in lengths.values())
    choices = dict.fromkeys([tuple(lengths), *alike, *((name,) for name in lengths)])
    found: dict[tuple[str, ...], Subject] = {}
    for axes, steps, expected in _long_runs_with_memory(subject):
        for layers in itertools.islice(choices, _MOST_GUESSES):
            options = replace(subject.options, carry_state=layers, time_axes=axes)
            lifted = replace(subject, options=options, network=normalize(options))
            with suppress(Refused):
                if _error_of_steps(lifted, steps, expected) <= TOLERANCE:
                    found.setdefault(layers, lifted)
                    break
    # A recurrent layer that sees one position a call is only of use if it runs along time.
    single = [lifted for layers, lifted in found.items() if lengths[layers[0]] == 1]
    best = single or list(found.values())
    return best[0] if len(best) == 1 else None


def _long_runs_with_memory(
    subject: Subject,
) -> Iterator[tuple[_Axes, Sequence[Arrays], Sequence[Arrays]]]:
    """Each way to join the inputs under which later steps depend on earlier ones, and not the
    reverse: the axes, the steps' inputs, and their shares of the long run's outputs."""
    try:
        is_framework = subject.source.run_original is not None
        original = (references.original if is_framework else references.of_any_length)(subject).run
    except Refused:
        return
    for given in itertools.islice(_input_axes(subject), _MOST_GUESSES):
        steps = _draw_steps(subject, given)
        try:
            whole = original(join_steps(steps, given))
            axes = {**given, **_output_axes(subject, whole)}
            expected = split_long_run(whole, _STEPS, subject, axes)
            first, last = (_error(original(steps[at]), expected[at]) for at in (0, -1))
        except Refused:
            continue
        if first <= TOLERANCE and last > _CLEARLY * TOLERANCE:
            yield axes, steps, expected


def _input_axes(subject: Subject) -> Iterator[_Axes]:
    """Guesses at the time axis: one axis of an input, and those of its size in the others."""
    shapes = {name: shape for name, (_, shape) in subject.inputs.items()}
    for size in sorted({size for shape in shapes.values() for size in shape}):
        fitting = [
            [*(axis for axis in reversed(range(len(shape))) if shape[axis] == size), None]
            for shape in shapes.values()
        ]
        for picks in itertools.product(*fitting):
            if axes := {k: axis for k, axis in zip(shapes, picks, strict=True) if axis is not None}:
                yield axes


def _output_axes(subject: Subject, whole: Arrays) -> dict[str, int]:
    return {
        name: axis
        for name, (_, shape) in subject.outputs.items()
        for axis, (short, long) in enumerate(zip(shape, whole[name].shape, strict=False))
        if short != long
    }


def _draw_steps(subject: Subject, axes: _Axes) -> list[Arrays]:
    """Inputs without a time axis hold for the whole run."""
    steps = [sample.arrays for sample in Sampler(subject).samples(_STEPS, in_a_row=_STEPS)]
    steady = {name: array for name, array in steps[0].items() if name not in axes}
    return [{**subject.resets, **step, **steady} for step in steps]


def _error_of_steps(subject: Subject, steps: Sequence[Arrays], expected: Sequence[Arrays]) -> float:
    session = open_network(subject.network)
    state, errors = subject.resets, []
    for inputs, wanted in zip(steps, expected, strict=True):
        outputs = session.run({**inputs, **state})
        state = subject.carry(outputs)
        errors.append(_error(outputs, wanted))
    return max(errors)


def _error(actual: Arrays, expected: Arrays) -> float:
    return float(np.max([0, *(scaled_error(actual[k], array) for k, array in expected.items())]))
