"""From a model as the user gave it to a normalized one, or to all that blocks it."""

from dataclasses import replace
from functools import partial
from typing import Any

from glowbridge.backends import glow
from glowbridge.backends.builtin.lower import lower
from glowbridge.backends.builtin.rules import RULES as BUILTIN_RULES
from glowbridge.backends.glow.rules import RULES as GLOW_RULES
from glowbridge.errors import BlockedError
from glowbridge.flags import resolve_state_names
from glowbridge.frontend import Source, load_model
from glowbridge.inspection import BackEnd, all_blockers
from glowbridge.normalize import normalize, survey_blocked, survey_network
from glowbridge.options import InputShape, ModelOptions
from glowbridge.pipeline.shape_order import Reading, read_in_either_order
from glowbridge.pipeline.time_axis import with_time_axis_measured
from glowbridge.progress import Progress
from glowbridge.recurrence import RECURRENT_OPERATORS
from glowbridge.verify import Subject


def choose_back_end(for_glow: bool) -> BackEnd:
    if for_glow:  # which gets recurrent layers unrolled
        return BackEnd("Glow", glow.legalize, {*GLOW_RULES, *RECURRENT_OPERATORS})
    return BackEnd("the built-in back end", lower, BUILTIN_RULES)


def read_subject(
    model: Any,
    example_inputs: Any,
    options: ModelOptions,
    progress: Progress,
    back_end: BackEnd | None = None,
) -> Subject:
    """If the model doesn't normalize, the error names what `back_end` would refuse as well."""
    source, survey = survey_model(model, example_inputs, options, progress)
    if survey.blockers:
        raise BlockedError(all_blockers(survey, back_end) if back_end else survey.blockers)
    return Subject(source, survey.options, survey.network)


def survey_model(
    model: Any, example_inputs: Any, options: ModelOptions, progress: Progress
) -> Reading:
    return read_in_either_order(partial(_read_once, model, example_inputs, progress), options)


def _read_once(
    model: Any, example_inputs: Any, progress: Progress, options: ModelOptions
) -> Reading:
    progress("reading the model")
    source = load_model(model, example_inputs, options)
    options = _completed(options, source)
    progress("normalizing")
    try:
        subject = Subject(source, options, normalize(source.proto, options))
    except BlockedError as error:
        return source, survey_blocked(source.proto, options, error.blockers)
    subject = with_time_axis_measured(subject, partial(normalize, source.proto))
    return source, survey_network(subject.network, subject.options)


def _completed(options: ModelOptions, source: Source) -> ModelOptions:
    """The options, with what only the model can settle. Examples give shapes that no flag does."""
    inputs = {value.name for value in source.proto.graph.input}
    shapes = {
        name: InputShape(example.shape)
        for name, example in source.examples.items()
        if name in inputs and name not in options.constants and example.size
    }
    return resolve_state_names(
        source.without_dropped(replace(options, shapes={**shapes, **options.shapes})), inputs
    )
